import { isIP } from "node:net";
import { Hono, type MiddlewareHandler } from "hono";
import { splitAgentPath } from "../http/agent-path.ts";
import { pathOf } from "../http/body.ts";
import { refusalResponse } from "../http/responses.ts";
import { Refusal } from "../lib/errors.ts";

/** The part of Bun's server that a route needs. */
export interface Connection {
  /** The address that it is bound to. */
  readonly hostname?: string;
  timeout(request: Request, seconds: number): void;
  requestIP?(request: Request): Bun.SocketAddress | null;
}

type HonoOptions<E extends RouterEnv> = NonNullable<ConstructorParameters<typeof Hono<E>>[0]>;

export type RouterEnv = { Bindings: Connection };
export type Router = Hono<RouterEnv>;

/** One agent's routes, which begin below the site's base path and the agent's own prefix. */
export function mountAgent(routes: Router, basePath: string): Router {
  const getPath = (request: Request): string =>
    splitAgentPath(pathOf(request.url), basePath).route.replace(/(?<=.)\/$/, "");
  return newRouter({ getPath })
    .get("/healthz", (c) => c.json({ status: "ok" }))
    .route("/", routes);
}

/** Routes that ignore a trailing slash, and answer everything else with the error envelope. */
export function newRouter(options: HonoOptions<RouterEnv> = { strict: false }): Router {
  return new Hono<RouterEnv>(options)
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
