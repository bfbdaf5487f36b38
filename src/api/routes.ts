import type { A2aBackend } from "../backends/backend.ts";
import type { HostedTasks } from "../backends/hosted/tasks.ts";
import type { NativeBackend } from "../backends/native/backend.ts";
import type { PairingSecret } from "../http/pairing-secret.ts";
import type { ConcurrencyLimit } from "../limits/concurrency.ts";
import type { PreAuthBodyLimit } from "../limits/pre-auth-bodies.ts";
import type { AgentContext } from "../pipeline/context.ts";
import type { EventLog } from "../store/events.ts";
import { callerRoutes } from "./caller-routes.ts";
import type { Calls } from "./calls.ts";
import type { PublishedCard } from "./card/published-card.ts";
import { cardRoutes } from "./card/route.ts";
import { type Inviter, invitationRoutes } from "./invitations/route.ts";
import { agentRoutes } from "./local/agent-routes.ts";
import type { Directory } from "./local/directory.ts";
import { mirrorRoutes } from "./local/mirror.ts";
import { nativeRoutes } from "./native/routes.ts";
import { newRouter, type Router } from "./router.ts";

/** What one agent's routes work with. */
export interface Api {
  agent: AgentContext;
  calls: Calls;
  /** The pairing secret. Absent only in `dev_mode`. */
  secret: PairingSecret | undefined;
  preAuthBodies: PreAuthBodyLimit;
  native: { backend: NativeBackend; slots: ConcurrencyLimit };
  /** Needs an `a2a` block. */
  a2a: A2aApi | undefined;
  /** Also needs `sidecar.state_dir`. */
  inviter: Inviter | undefined;
}

export interface A2aApi {
  secret: PairingSecret;
  backend: A2aBackend;
  slots: ConcurrencyLimit;
  maxConcurrent: number;
  card: PublishedCard;
  cardAccess: "public" | "callers";
  directory: Directory;
  /** Absent where no task stays open. */
  events: EventLog | undefined;
  hostedTasks: HostedTasks | undefined;
}

/** What other organizations can reach. */
export function externalRoutes(api: Api): Router {
  const { a2a, inviter } = api;
  const router = newRouter().route("/", nativeRoutes(api));
  if (inviter) router.route("/", invitationRoutes(api, inviter));
  if (!a2a) return router;
  return router.route("/", callerRoutes(api, a2a)).route("/", cardRoutes(api, a2a));
}

/** What the paired agent can reach. */
export function loopbackRoutes(api: Api): Router {
  const { a2a, agent } = api;
  const router = newRouter();
  if (a2a) router.route("/", agentRoutes(api, a2a));
  if (a2a && agent.sending) router.route("/peers", mirrorRoutes(api, a2a));
  return router;
}
