import type { Audit } from "../audit/audit.ts";
import type { Trust } from "../identity/trust.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { fileStamp } from "../lib/files.ts";
import { trustOf } from "../peers/peer-file.ts";
import { peersTrust } from "../peers/peers.ts";
import { markPolicy, policyPath, readPolicy } from "../store/policy.ts";
import { emptyPolicy, type Policy } from "../store/policy-schema.ts";
import type { Log } from "../telemetry/log.ts";
import { PolicyAudit } from "./policy-audit.ts";

/** The policy file as it was last read. It passes the peers on to the trust, and each change on to the audit. */
export class PolicyWatch {
  /** Undefined while the file cannot be read, or has vanished. */
  policy: Policy | undefined = emptyPolicy();
  #stamp = "absent";
  #peers: Policy["peers"] = [];
  readonly #audit: PolicyAudit;

  /** Throws if the policy cannot be read at the start. */
  constructor(
    private readonly stateDir: string | undefined,
    private readonly trust: Trust,
    audit: Audit,
    private readonly log: Log,
  ) {
    this.#audit = new PolicyAudit(stateDir, { audit, log });
    if (!stateDir) return;
    this.#stamp = fileStamp(policyPath(stateDir));
    this.policy = this.#read(stateDir) ?? this.policy;
  }

  /** Reads the file again if it has changed, and says whether it had. */
  poll(): boolean {
    if (!this.stateDir) return false;
    const path = policyPath(this.stateDir);
    const stamp = fileStamp(path);
    if (stamp === this.#stamp) return false;
    this.#stamp = stamp;
    try {
      this.policy = this.#read(this.stateDir);
      if (!this.policy) throw new Error(`${path} is gone. Restore it.`);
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

  /** A replica's policy is copied in, so no command has marked it. */
  #read(stateDir: string): Policy | undefined {
    const policy = readPolicy(stateDir, this.policy);
    for (const { name, peer } of policy?.peers ?? []) {
      try {
        trustOf(peer);
      } catch {
        throw new OperatorError(
          `${policyPath(stateDir)} has damaged keys for the peer ${name}. Restore it from a backup.`,
        );
      }
    }
    try {
      if (policy) markPolicy(stateDir);
    } catch (error) {
      this.log.warn("a restart would not notice if the policy file were lost", { cause: messageOf(error) });
    }
    return policy;
  }
}
