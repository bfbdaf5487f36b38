import { join } from "node:path";
import * as z from "zod";
import type { Audit } from "../audit/audit.ts";
import { codeOf, messageOf } from "../lib/errors.ts";
import { replaceFile } from "../lib/files.ts";
import { readText } from "../lib/json/text.ts";
import type { Policy } from "../store/policy-schema.ts";
import type { Log } from "../telemetry/log.ts";
import { type Fact, factSchema, factsOf, policyChanges } from "./policy-changes.ts";

const VERSION = 1;
const fileSchema = z.object({ version: z.literal(VERSION), facts: z.array(factSchema) });

/** Audits each change of the policy. It keeps what it last audited, so a change made while we were down counts too. */
export class PolicyAudit {
  readonly #path: string | undefined;
  #facts: Fact[] | undefined;

  constructor(
    stateDir: string | undefined,
    private readonly deps: { audit: Audit; log: Log },
  ) {
    this.#path = stateDir && join(stateDir, "audited-policy.json");
    try {
      if (this.#path) this.#facts = fileSchema.parse(JSON.parse(readText(this.#path))).facts;
    } catch (error) {
      if (codeOf(error) !== "ENOENT")
        deps.log.warn(`${this.#path} cannot be read, so changes to the policy since the last run are not audited`);
    }
  }

  /** The first policy that a sidecar ever runs with is its starting point, and no change. It never rejects. */
  async record(policy: Policy): Promise<void> {
    const [earlier, facts] = [this.#facts, factsOf(policy)];
    const changes = earlier ? policyChanges(earlier, facts) : [];
    if (earlier && changes.length === 0) return;
    this.#facts = facts;
    const isRecorded = (await Promise.all(changes.map((change) => this.deps.audit.record(change)))).every(Boolean);
    try {
      if (isRecorded && this.#path) replaceFile(this.#path, JSON.stringify({ version: VERSION, facts }), 0o600);
    } catch (error) {
      this.deps.log.warn("the next start may audit some changes to the policy again", { cause: messageOf(error) });
    }
  }
}
