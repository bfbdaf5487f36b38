import type { Grant } from "../authority/grant.ts";
import type { Human } from "../authority/issuer.ts";
import { limitsOf } from "../authority/limits.ts";
import { decodeToken, tokenId } from "../authority/token.ts";
import { rowMarks } from "./batch.ts";
import type { Schema, Transaction } from "./database.ts";

/** A caller's row lasts while its call or task is open (`open_until`), or while it may be continued (`keep_until`). */
export const CALLERS_SCHEMA: Schema = {
  name: "callers",
  steps: [
    `CREATE TABLE callers (handle TEXT PRIMARY KEY, id TEXT NOT NULL, task_id TEXT, budget_id TEXT, limited INTEGER NOT NULL,
       open_until INTEGER NOT NULL, keep_until INTEGER NOT NULL, content TEXT NOT NULL);
     CREATE INDEX callers_by_id ON callers (id, budget_id);
     CREATE INDEX callers_by_task ON callers (task_id) WHERE task_id IS NOT NULL;
     CREATE INDEX callers_by_age ON callers (keep_until);
     CREATE INDEX callers_with_limits ON callers (open_until) WHERE limited = 1 AND open_until > 0`,
    // `place` is how many bytes the organization's rows had taken, in order of arrival, once this one was added.
    `ALTER TABLE callers ADD COLUMN organization TEXT;
     ALTER TABLE callers ADD COLUMN place INTEGER;
     CREATE INDEX callers_by_organization ON callers (organization, place) WHERE organization IS NOT NULL`,
  ],
};

/** Past this, an organization's oldest authority makes room for its newest. Nobody else's is touched. */
export const MAX_BYTES_PER_ORGANIZATION = 256 * 1024 * 1024;
export const ROW_OVERHEAD_BYTES = 256;
const SWEEP_ROWS = 500;
/** One token may come with any number of messages. Only the newest of their budgets are looked at. */
const MAX_BUDGETS_PER_TOKEN = 16;

/** What is kept of a caller, so that the agent can act for it: spend its money, or send under its authority. */
export interface KeptCaller {
  /** The value of our `tracestate` member, which is new for each call. */
  handle: string;
  /** The id of its token. A caller without a chain gets a random one for each call. */
  id: string;
  owner: string;
  /** Stands for the party for whom the caller sent its message; see `sentForIn`. */
  sentFor?: string;
  /** The organization against whose limit on kept authority it counts. */
  organization?: string;
  /** The chain that it presented, if it did. */
  chain?: { text: string; seals: string; holders: readonly string[] };
  /** The fingerprint of the key that presented that chain. */
  workloadKey?: string;
  /** The predicates of its class, for a caller without a chain. */
  predicates?: Record<string, string>;
  /** The person who called with their own token. A chain that the agent starts for this caller names them. */
  person?: Human;
  /** Whether it set limits other than times and `task_ref`. */
  isLimited: boolean;
  /** When its authority ends, and until when it may be used once its work has ended, in Unix milliseconds. */
  expiresAt: number;
  keepUntil: number;
  /** The budget of its work, if that has one. */
  budgetId?: string;
}

export function grantOf({ chain, id }: Pick<KeptCaller, "chain" | "id">): Grant | undefined {
  if (!chain) return undefined;
  const { token } = decodeToken(chain.text);
  return { ...chain, token, limits: limitsOf(token), rootTokenId: tokenId(token, 0), tokenId: id };
}

/** The callers table within one transaction. */
export class CallerRows {
  constructor(
    private readonly tx: Transaction,
    private readonly nowMs: number,
    private readonly maxBytes: number = MAX_BYTES_PER_ORGANIZATION,
  ) {}

  /** Keeps a caller whose work is open until `openUntil` at the latest. */
  async put(caller: KeptCaller, openUntil: number, taskId?: string): Promise<void> {
    const { handle, id, budgetId = null, isLimited, expiresAt, keepUntil } = caller;
    const content = JSON.stringify(caller);
    // The rows of tasks and of money stay for as long as those need them.
    const organization = taskId || budgetId ? null : (caller.organization ?? null);
    const [place = null] = await this.#makeRoom(organization, [content]);
    const sql = `INSERT INTO callers VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
      ON CONFLICT (handle) DO UPDATE SET task_id = ?3, open_until = ?6`;
    const until = Math.ceil(Math.min(openUntil, expiresAt));
    await this.tx.run(
      sql,
      handle,
      id,
      taskId ?? null,
      budgetId,
      Number(isLimited),
      until,
      keepUntil,
      content,
      organization,
      place,
    );
  }

  /** Keeps new callers that have no limits, in one statement for each organization. Gives their handles. */
  async addClosed(callers: readonly KeptCaller[]): Promise<string[]> {
    const columns = "handle, id, limited, open_until, keep_until, content, organization, place";
    for (const [organization, group] of Map.groupBy(callers, (caller) => caller.organization ?? null)) {
      const contents = group.map((caller) => JSON.stringify(caller));
      const places = await this.#makeRoom(organization, contents);
      const rows = group.map(({ handle, id, keepUntil }, at) => [
        handle,
        id,
        0,
        0,
        keepUntil,
        contents[at] as string,
        organization,
        places[at] ?? null,
      ]);
      await this.tx.run(`INSERT INTO callers (${columns}) VALUES ${rowMarks(rows)}`, ...rows.flat());
    }
    return callers.map((caller) => caller.handle);
  }

  byHandle(handle: string): Promise<KeptCaller | undefined> {
    return this.#live("handle", handle);
  }

  byId(id: string): Promise<KeptCaller | undefined> {
    return this.#live("id", id);
  }

  async budgetIdsOf(id: string): Promise<string[]> {
    const sql = `SELECT DISTINCT budget_id FROM callers WHERE id = +? AND budget_id IS NOT NULL
      ORDER BY budget_id DESC LIMIT ${MAX_BUDGETS_PER_TOKEN}`;
    return (await this.tx.all<{ budget_id: string }>(sql, id)).map((row) => row.budget_id);
  }

  /** Whether any call or task is open whose caller set limits. */
  async anyWithLimits(): Promise<boolean> {
    const sql = "SELECT 1 AS found FROM callers WHERE limited = 1 AND open_until > 0 AND open_until > ? LIMIT 1";
    return (await this.tx.get(sql, this.nowMs)) !== undefined;
  }

  /** When the first of the limited authorities that a task still has ends. */
  async limitsEndOf(taskId: string): Promise<number | undefined> {
    const sql = "SELECT min(open_until) AS ends FROM callers WHERE task_id = ? AND limited = 1 AND open_until > ?";
    return (await this.tx.get<{ ends: number | null }>(sql, taskId, this.nowMs))?.ends ?? undefined;
  }

  async hasOpen(taskId: string): Promise<boolean> {
    return (
      (await this.tx.get("SELECT 1 AS found FROM callers WHERE task_id = ? AND open_until > 0 LIMIT 1", taskId)) !==
      undefined
    );
  }

  async closeTask(taskId: string): Promise<void> {
    await this.tx.run("UPDATE callers SET open_until = 0 WHERE task_id = ? AND open_until > 0", taskId);
  }

  async closeCall(handle: string): Promise<void> {
    await this.tx.run("UPDATE callers SET open_until = 0 WHERE handle = ?", handle);
  }

  /** Drops a bounded number of rows that ended before `beforeMs`, and says whether more may be due. */
  async sweep(beforeMs: number): Promise<boolean> {
    const expired = `SELECT handle FROM callers WHERE keep_until < ?1 AND open_until < ?1 LIMIT ${SWEEP_ROWS}`;
    return (await this.tx.run(`DELETE FROM callers WHERE handle IN (${expired})`, beforeMs)) === SWEEP_ROWS;
  }

  /** Gives the places of an organization's new rows, and drops the rows that they push past its limit, unless those are open. */
  async #makeRoom(organization: string | null, contents: readonly string[]): Promise<number[]> {
    if (organization === null) return [];
    const last = "SELECT place FROM callers WHERE organization = ? ORDER BY place DESC LIMIT 1";
    const start = (await this.tx.get<{ place: number }>(last, organization))?.place ?? 0;
    let end = start;
    const places = contents.map((content) => {
      end += content.length + ROW_OVERHEAD_BYTES;
      return end;
    });
    if (end <= this.maxBytes) return places;
    const drop = `DELETE FROM callers WHERE organization = ? AND place > ? AND place <= ? AND open_until <= ?
      AND task_id IS NULL`;
    await this.tx.run(drop, organization, start - this.maxBytes, end - this.maxBytes, this.nowMs);
    return places;
  }

  async #live(column: "handle" | "id", value: string): Promise<KeptCaller | undefined> {
    const sql = `SELECT content FROM callers WHERE ${column} = ?1 AND (open_until > ?2 OR keep_until > ?2) LIMIT 1`;
    const row = await this.tx.get<{ content: string }>(sql, value, this.nowMs);
    return row && JSON.parse(row.content);
  }
}
