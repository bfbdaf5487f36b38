import type { Agent } from "../agent/agent.ts";
import { expiryOfCertificate, ownCertificates } from "../config/expiry.ts";
import { longestLived } from "../identity/certificate.ts";
import { trustDomainOf } from "../identity/spiffe.ts";

/** Anyone may ask on the external listener, so the replay store's answer serves all who ask there within this time. */
const SHARED_ANSWER_MS = 250;

/** Why a sidecar should get no calls. */
export type NotReady = "stopping" | "policy" | "audit" | "certificate" | "corrupt_state" | "replay_store";

/** Decides what `/readyz` answers. It looks only at what the whole site depends on, so an added agent's fault is left out. */
export class Readiness {
  isStopping = false;
  #replay: { isReady: Promise<boolean>; askedAt: number } | undefined;

  constructor(private readonly firstAgent: () => Agent) {}

  /** Undefined if the sidecar is ready. With `isPublic`, the replay store may not be asked again. */
  async fault({ isPublic }: { isPublic: boolean }): Promise<NotReady | undefined> {
    const { host, state, snapshot } = this.firstAgent();
    if (this.isStopping) return "stopping";
    if (!snapshot.policy) return "policy";
    if (!host.audit.writable) return "audit";
    if (!this.#hasValidCertificates()) return "certificate";
    if (state.sqliteFiles.some(({ isCorrupt }) => isCorrupt)) return "corrupt_state";
    const now = host.clock.elapsed();
    if (!isPublic || !this.#replay || now - this.#replay.askedAt >= SHARED_ANSWER_MS)
      this.#replay = { isReady: Promise.resolve(state.replay.ready()), askedAt: now };
    return (await this.#replay.isReady) ? undefined : "replay_store";
  }

  #hasValidCertificates(): boolean {
    const { host, snapshot } = this.firstAgent();
    const ownCa = longestLived(host.trust.authorities(trustDomainOf(snapshot.config.agent.spiffe_id)));
    return [...ownCertificates(snapshot.config).values(), ...(ownCa ? [ownCa] : [])].every((certificate) =>
      ["valid", "expiring"].includes(expiryOfCertificate(certificate, host.clock.now()).state),
    );
  }
}
