import { messageOf } from "../lib/errors.ts";
import { fileStamp } from "../lib/files.ts";
import { emptyPolicy, markPolicy, type Policy, policyPath, readPolicy } from "../store/policy.ts";
import type { Log } from "../telemetry/log.ts";

/** The policy file as it was last read. */
export class PolicyWatch {
  /** Undefined while the file cannot be read, or has vanished. */
  policy: Policy | undefined = emptyPolicy();
  #stamp = "absent";

  /** Throws if the policy cannot be read at the start. */
  constructor(
    private readonly stateDir: string | undefined,
    private readonly log: Log,
  ) {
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
    return true;
  }

  /** Makes the next poll read the file, in case the last failure was not the file's. */
  retry(): void {
    if (!this.policy) this.#stamp = "";
  }

  /** A replica's policy is copied in, so no command has marked it. */
  #read(stateDir: string): Policy | undefined {
    const policy = readPolicy(stateDir);
    try {
      if (policy) markPolicy(stateDir);
    } catch (error) {
      this.log.warn("a restart would not notice if the policy file were lost", { cause: messageOf(error) });
    }
    return policy;
  }
}
