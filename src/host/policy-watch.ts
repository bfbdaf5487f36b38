import type { Audit } from "../audit/audit.ts";
import type { Trust } from "../identity/trust.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { trustOf } from "../peers/peer-file.ts";
import { peersTrust } from "../peers/peers.ts";
import { emptyPolicy, type Policy } from "../store/policy-schema.ts";
import type { Log } from "../telemetry/log.ts";
import { PolicyAudit } from "./policy-audit.ts";
import type { PolicySource } from "./policy-sources.ts";

/** The policy as it was last read. It passes the peers on to the trust, and each change on to the audit. */
export class PolicyWatch {
  /** Undefined while it cannot be read, or has vanished. */
  policy: Policy | undefined = emptyPolicy();
  #stamp = "absent";
  #hasExisted = false;
  #peers: Policy["peers"] = [];
  readonly #audit: PolicyAudit;

  /** Throws if the policy cannot be read at the start. */
  constructor(
    private readonly source: PolicySource | undefined,
    stateDir: string | undefined,
    private readonly trust: Trust,
    audit: Audit,
    private readonly log: Log,
  ) {
    this.#audit = new PolicyAudit(stateDir, { audit, log });
    if (!source) return;
    this.#stamp = source.stamp();
    this.policy = this.#read(source);
  }

  /** Reads the policy again if it has changed, and says whether it had. */
  poll(): boolean {
    if (!this.source) return false;
    const stamp = this.source.stamp();
    if (stamp === this.#stamp) return false;
    this.#stamp = stamp;
    try {
      this.policy = this.#read(this.source);
    } catch (error) {
      this.policy = undefined;
      this.log.error("the policy cannot be read, so calls are refused", { cause: messageOf(error) });
    }
    this.adopt();
    return true;
  }

  /** Puts the policy that was read into effect. */
  adopt(): void {
    if (!this.policy) return;
    const { peers } = this.policy;
    if (!Bun.deepEquals(peers, this.#peers)) this.trust.setPeers(peersTrust(peers));
    this.trust.setWithdrawals(this.policy.withdrawals);
    this.#peers = peers;
    void this.#audit.record(this.policy);
  }

  /** Makes the next poll read the file, in case the last failure was not the file's. */
  retry(): void {
    if (!this.policy) this.#stamp = "";
  }

  #read(source: PolicySource): Policy {
    const policy = source.read(this.policy);
    if (!policy && this.#hasExisted) throw new OperatorError(`${source.name} is gone. Restore it.`);
    this.#hasExisted = policy !== undefined;
    for (const { name, peer } of policy?.peers ?? []) {
      try {
        trustOf(peer);
      } catch {
        throw new OperatorError(`${source.name} has damaged keys for the peer ${name}. Restore it from a backup.`);
      }
    }
    return policy ?? emptyPolicy();
  }
}
