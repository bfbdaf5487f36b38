import type { Connection, Router } from "../api/router.ts";
import type { Config } from "../config/load.ts";
import { basePathOf, splitAgentPath } from "../http/agent-path.ts";
import { pathOf } from "../http/body.ts";
import { refusalResponse } from "../http/responses.ts";
import { Refusal } from "../lib/errors.ts";
import { INVITATION_PATH } from "../peers/invitations.ts";
import { listAgents } from "./agent-directory.ts";
import type { Side } from "./host.ts";
import { hasBearerCredential, type Reach } from "./reach.ts";
import type { RegisteredAgent } from "./registered-agent.ts";
import type { AgentRegistry } from "./registry.ts";

const MONITORING_PATH = { loopback: /^\/(metrics|readyz)\/?$/, external: /^\/readyz\/?$/ };

const DIRECTORY_PATH = /^\/agents\/?$/;
/** The routes that can succeed without admitting their caller. */
const OPEN_PATH = /^\/(healthz|\.well-known\/)/;

/** Sends each request to the agent that its path names. */
export class SiteRoutes {
  #site: Config | undefined;
  #basePath = "";

  constructor(
    private readonly agents: AgentRegistry,
    private readonly reach: Reach,
    private readonly monitoring: Record<Side, Router>,
  ) {}

  fetch(side: Side, request: Request, connection: Connection): Response | Promise<Response> {
    const { name, route } = splitAgentPath(pathOf(request.url), side === "external" ? this.#publicPath() : "");
    if (name === undefined && MONITORING_PATH[side].test(route))
      return this.monitoring[side].fetch(request, connection);
    if (name === undefined) {
      if (side === "loopback" || request.method !== "GET" || !DIRECTORY_PATH.test(route))
        return serve(this.agents.first, side, request, connection);
      return listAgents(this.agents, this.reach, request).catch((error: unknown) =>
        refusalResponse(Refusal.from(error)),
      );
    }
    const entry = this.agents.added(name);
    const answer = entry
      ? serve(entry, side, request, connection)
      : refusalResponse(new Refusal("ERR_ROUTE_NOT_FOUND"));
    // An invitation's secret is a Bearer credential too, but it is no caller's.
    if (side === "loopback" || !hasBearerCredential(request) || route.startsWith(INVITATION_PATH)) return answer;
    return Promise.resolve(answer).then((response) =>
      response.status < 400 && !OPEN_PATH.test(route) ? response : this.reach.conceal(request, entry, response),
    );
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
