import { Hono } from "hono";
import { type Connection, refusalResponse } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";

export type Router = Hono<{ Bindings: Connection }>;

/** Routes that ignore a trailing slash, and answer everything else with the error envelope. */
export function newRouter(): Router {
  return new Hono<{ Bindings: Connection }>({ strict: false })
    .notFound(() => refusalResponse(new Refusal("ERR_ROUTE_NOT_FOUND")))
    .onError((error) => refusalResponse(Refusal.from(error)));
}
