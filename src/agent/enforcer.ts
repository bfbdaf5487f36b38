import { cancelRevokedTasks } from "../backends/revoked-tasks.ts";
import { PolicyAudit } from "../host/policy-audit.ts";
import { peersTrust } from "../peers/peers.ts";
import { emptyPolicy, type Policy } from "../store/policy.ts";
import type { AgentSnapshot } from "./snapshot.ts";
import type { Resources } from "./state.ts";

const RETRY_MS = 60_000;

/** Carries a change of policy or trust through to the calls and tasks that began before it. */
export class Enforcer {
  #policy: Policy | undefined;
  #enforced: [AgentSnapshot, trust: number] | undefined;
  /** When open tasks are next compared with the authorizer, as a reading of `Clock.elapsed`. */
  #cancelAt = 0;
  readonly #audit: PolicyAudit;

  constructor(
    private readonly resources: Resources,
    stateDir: string | undefined,
  ) {
    this.#audit = new PolicyAudit(stateDir, resources);
  }

  /** Takes the trust that a policy gives, and audits how it differs from the last one. */
  adopt(policy: Policy): void {
    const { trustSources } = this.resources;
    const earlier = this.#policy;
    if (policy === earlier) return;
    this.#policy = policy;
    if (!Bun.deepEquals(policy.peers, (earlier ?? emptyPolicy()).peers))
      trustSources.trust.setPeers(peersTrust(policy.peers));
    void this.#audit.record(policy);
  }

  /** Ends the calls that may no longer go on, if anything has changed. */
  endCalls(generation: AgentSnapshot): void {
    const { revocation, trustSources, log } = this.resources;
    const { generation: trust } = trustSources.trust;
    if (this.#enforced?.[0] === generation && this.#enforced[1] === trust) return;
    this.#enforced = [generation, trust];
    this.#cancelAt = 0;
    const ended = revocation.enforce(generation.shared.authorizer);
    if (ended > 0) log.info("calls were ended, as their access was withdrawn", { calls: ended });
  }

  /** Cancels the open tasks of callers that lost access. What an agent would not cancel is tried again later. */
  async cancelTasks({ shared: { authorizer }, a2a }: AgentSnapshot): Promise<void> {
    const { records, events, audit, clock } = this.resources;
    if (!a2a || !events || !authorizer.hasPolicy || clock.elapsed() < this.#cancelAt) return;
    this.#cancelAt = clock.elapsed() + RETRY_MS;
    const report = await cancelRevokedTasks(authorizer, records, a2a.agent).catch((error: unknown) => {
      this.#cancelAt = Math.min(this.#cancelAt, clock.elapsed() + 1000);
      throw error;
    });
    if (report.length > 0) await audit.record(...report);
  }
}
