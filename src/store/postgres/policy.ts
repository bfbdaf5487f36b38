import { messageOf, OperatorError, Refusal } from "../../lib/errors.ts";
import type { Transaction } from "../database.ts";
import { policyFromText, policyText } from "../policy.ts";
import { emptyPolicy, type Policy } from "../policy-schema.ts";
import type { PolicyStore } from "../policy-store.ts";
import type { SiteDatabase } from "./site.ts";

/**
 * A replica admits a call only if it began a successful read of the policy at most this long ago, and a change waits as
 * long before it is reported as done. So a change holds at every replica for every call that begins after its command.
 */
export const SHARED_POLICY_FRESH_MS = 300;

/** The policy as stored. `revision` is new at each change. */
export interface StoredPolicy {
  revision: string;
  /** Null if the reader has this revision already. */
  content: string | null;
}

export function parseStoredPolicy(content: string, earlier?: Policy): Policy {
  return policyFromText(content, "The policy in the database", earlier);
}

export async function readPolicyRow(tx: Transaction): Promise<Policy | undefined> {
  const row = await tx.get<{ content: string }>("SELECT content FROM policy");
  return row && parseStoredPolicy(row.content);
}

export async function writePolicyRow(tx: Transaction, policy: Policy): Promise<void> {
  const sql = "INSERT INTO policy VALUES (1, ?1, ?2) ON CONFLICT (one) DO UPDATE SET revision = ?1, content = ?2";
  await tx.run(sql, crypto.randomUUID(), policyText(policy));
}

/** The policy that all replicas of a site share. */
export class PostgresPolicyStore implements PolicyStore {
  constructor(private readonly site: SiteDatabase) {}

  read(): Promise<Policy | undefined> {
    return this.site.shared.read(readPolicyRow).catch(explain);
  }

  async update<T>(change: (policy: Policy) => T): Promise<T> {
    const result = await this.site.shared
      .commitDurably(async (tx) => {
        const policy = (await readPolicyRow(tx)) ?? emptyPolicy();
        const changed = change(policy);
        await writePolicyRow(tx, policy);
        return changed;
      })
      .catch(explain);
    await Bun.sleep(SHARED_POLICY_FRESH_MS);
    return result;
  }

  /** One statement, which also shows that this is still the site's database. Undefined if it has no policy yet. */
  async poll(known: string | undefined): Promise<StoredPolicy | undefined> {
    const { pool, schema } = this.site.shared;
    const sql = `SELECT revision, CASE WHEN revision <> ? THEN content END AS content
      FROM ${schema}.site LEFT JOIN ${schema}.policy USING (one) WHERE id = ? AND NOT pg_is_in_recovery()`;
    const row = await pool.use(schema, (tx) => tx.get<StoredPolicy>(sql, known ?? "", this.site.id));
    if (!row) throw new Error("the database is not the one that this sidecar started with");
    return row.revision === null ? undefined : row;
  }
}

function explain(error: unknown): never {
  if (!(error instanceof Refusal && error.code === "ERR_STATE_STORE_UNAVAILABLE")) throw error;
  const cause = messageOf(error.cause).replace(/\.$/, "");
  throw new OperatorError(`The policy in the database cannot be reached: ${cause}. Try again when it is back.`);
}
