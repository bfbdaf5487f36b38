import { isIP } from "node:net";
import { Hono, type MiddlewareHandler } from "hono";
import { refusalResponse } from "../http/responses.ts";
import { Refusal } from "../lib/errors.ts";

/** The part of Bun's server that a route needs. */
export interface Connection {
  /** The address that it is bound to. */
  readonly hostname?: string;
  timeout(request: Request, seconds: number): void;
}

export type RouterEnv = { Bindings: Connection };
export type Router = Hono<RouterEnv>;

/** Routes that ignore a trailing slash, and answer everything else with the error envelope. */
export function newRouter(): Router {
  return new Hono<RouterEnv>({ strict: false })
    .notFound(() => refusalResponse(new Refusal("ERR_ROUTE_NOT_FOUND")))
    .onError((error) => refusalResponse(Refusal.from(error)));
}

/**
 * For routes that need no secret. A web page can point its own name at 127.0.0.1, but its requests then carry that
 * name. A listener on another address is reached by names that we cannot know.
 */
export const refuseOtherHosts: MiddlewareHandler<RouterEnv> = (c, next) => {
  const host = (c.req.header("host") ?? "localhost").replace(/:\d*$/, "").replace(/^\[(.*)\]$/, "$1");
  if (c.env.hostname === "127.0.0.1" && host.toLowerCase() !== "localhost" && !isIP(host)) {
    throw new Refusal("ERR_ROUTE_NOT_FOUND", "the Host header must be localhost or an IP address");
  }
  return next();
};
