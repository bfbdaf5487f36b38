import { type Clock, sleep } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { Side } from "./host.ts";
import type { Listener } from "./listener.ts";
import type { AgentRegistry } from "./registry.ts";

const DRAIN_MS = 60_000;
/** How long the answers of ended calls get to leave. */
export const FLUSH_MS = 1000;
/** A call whose credentials are being checked when a stop begins gets this long to become a verified one. */
const ANONYMOUS_GRACE_MS = 100;

/** Lets the calls in progress finish, for up to a minute. The loopback listener stops last, as they may need it. */
export async function drain(
  registry: AgentRegistry,
  listeners: Record<Side, Listener> | undefined,
  clock: Clock,
): Promise<void> {
  for (const { forwards } of registry.opened()) forwards.drain();
  listeners?.external.stopAccepting();
  const graceEnds = clock.elapsed() + ANONYMOUS_GRACE_MS;
  const isBusy = (): boolean => registry.list().some((entry) => entry.isBusy);
  for (const deadline = clock.elapsed() + DRAIN_MS; isBusy() && clock.elapsed() < deadline + FLUSH_MS; ) {
    const agents = registry.opened();
    const calls = agents.flatMap(({ host }) => [...host.calls.active]);
    // While verified work goes on, an anonymous call delays nothing, and may be the agent's own.
    const endsAnonymous = clock.elapsed() >= graceEnds && !registry.list().some((entry) => entry.hasVerifiedWork);
    for (const call of calls) {
      if (call.isOpenEnded || (call.isAnonymous && endsAnonymous) || clock.elapsed() >= deadline)
        call.lifetime.end(new Refusal("ERR_SHUTTING_DOWN"));
    }
    // Once only the agent's own calls are left, new ones would keep us running for ever.
    const isServing = calls.some(
      ({ route, isAnonymous }) =>
        ["a2a", "receive", "chain_start"].includes(route) && (!isAnonymous || clock.elapsed() < graceEnds),
    );
    if (!isServing && !agents.some(({ state }) => state.hosted?.runs.active.size)) listeners?.loopback.stopAccepting();
    await sleep(clock, 10);
  }
}
