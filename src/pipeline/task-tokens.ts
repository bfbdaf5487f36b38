import type { Operation } from "../a2a/operation.ts";
import { taskIdOf } from "../a2a/request.ts";
import type { Grant } from "../authority/grant.ts";
import { expiryOf } from "../authority/limits.ts";
import type { Call } from "../http/call.ts";
import { RecentMap } from "../lib/recent-map.ts";
import type { Destination } from "../peers/destination.ts";
import { type Basis, delegate } from "./authority.ts";
import type { AgentContext } from "./context.ts";

const MAX_TOKENS = 1024;
/** A token serves another poll while it has this long to live. */
const LEAST_LIFE_MS = 60_000;
/** A turn or a stream may need its authority for long, so it takes a token only while this share of its life is left. */
const LEAST_SHARE = 0.95;

/** A change of the configuration gives the agent a new context, and so new tokens. */
const tokensOf = new WeakMap<AgentContext, RecentMap<{ destination: Destination; grant: Grant }>>();

/** A token from the future was made while the clock was ahead, and the peer would refuse it. */
function isFresh({ token, limits }: Grant, isPoll: boolean, nowMs: number): boolean {
  const [fromMs, untilMs] = [token.root.issuedAt * 1000, expiryOf(limits) * 1000];
  return fromMs <= nowMs && untilMs - nowMs > Math.max(LEAST_LIFE_MS, isPoll ? 0 : LEAST_SHARE * (untilMs - fromMs));
}

/**
 * The token for one send. The polls and later turns of one task under the agent's own authority share a token unless they
 * bring limits, so that the peer verifies its root once. Each still has a proof of its own.
 */
export function tokenFor(
  agent: AgentContext,
  call: Call,
  operation: Operation,
  destination: Destination,
  basis: Basis,
): Grant | undefined {
  const { origination, caller, predicates, draw } = basis;
  const taskId = operation.kind === "a2a" ? taskIdOf(operation.request) : undefined;
  const isPoll = operation.kind === "a2a" && operation.request.method === "GetTask";
  if (!taskId || !origination || caller || predicates.size > 0 || (isPoll ? draw?.amount : draw))
    return delegate(agent, call, operation, destination, basis);
  const { iss, sub, verified, auth_time_unix_seconds: signedInAt } = origination.human;
  // The mirror makes up a task_ref for each request, and the time of a sign-in unless it has the person's token.
  const isMirror = call.route === "mirror";
  const stated = [isMirror ? undefined : basis.taskRef, isMirror && !verified ? undefined : signedInAt];
  const key = JSON.stringify([destination.name, taskId, origination.className, iss, sub, verified, stated]);
  const tokens = tokensOf.getOrInsertComputed(agent, () => new RecentMap(MAX_TOKENS));
  const kept = tokens.get(key);
  if (kept?.destination === destination && isFresh(kept.grant, isPoll, agent.clock.now())) return kept.grant;
  const grant = delegate(agent, call, operation, destination, basis);
  if (grant) tokens.set(key, { destination, grant });
  return grant;
}
