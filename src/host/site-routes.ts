import type { Connection, Router } from "../api/router.ts";
import type { Config } from "../config/load.ts";
import { basePathOf, splitAgentPath } from "../http/agent-path.ts";
import { pathOf } from "../http/body.ts";
import { refusalResponse } from "../http/responses.ts";
import { Refusal } from "../lib/errors.ts";
import type { Side } from "./host.ts";
import type { RegisteredAgent } from "./registered-agent.ts";
import type { AgentRegistry } from "./registry.ts";

const MONITORING_PATH = /^\/(metrics|readyz)\/?$/;

/** Sends each request to the agent that its path names. */
export class SiteRoutes {
  #site: Config | undefined;
  #basePath = "";

  constructor(
    private readonly agents: AgentRegistry,
    private readonly monitoring: Router,
  ) {}

  fetch(side: Side, request: Request, connection: Connection): Response | Promise<Response> {
    const { name, route } = splitAgentPath(pathOf(request.url), side === "external" ? this.#publicPath() : "");
    if (side === "loopback" && name === undefined && MONITORING_PATH.test(route))
      return this.monitoring.fetch(request, connection);
    const entry = name === undefined ? this.agents.first : this.agents.added(name);
    return entry ? serve(entry, side, request, connection) : refusalResponse(new Refusal("ERR_ROUTE_NOT_FOUND"));
  }

  #publicPath(): string {
    const site = this.agents.first.config;
    if (site !== this.#site) [this.#site, this.#basePath] = [site, basePathOf(site?.a2a?.public_base_url)];
    return this.#basePath;
  }
}

function serve(
  entry: RegisteredAgent,
  side: Side,
  request: Request,
  connection: Connection,
): Response | Promise<Response> {
  const agent = entry.use();
  if (!(agent instanceof Promise)) return agent.snapshot[side].fetch(request, connection);
  return agent.then(
    ({ snapshot }) => snapshot[side].fetch(request, connection),
    (error: unknown) => refusalResponse(Refusal.from(error)),
  );
}
