import { OPEN_STATES, TASK_STATES } from "../a2a/objects.ts";
import { marks, rowMarks } from "./batch.ts";
import type { Transaction } from "./database.ts";
import {
  type ContextRecord,
  MAX_PARTIES,
  type Retention,
  type TaskPage,
  type TaskQuery,
  type TaskRecord,
  type TaskSenders,
} from "./ownership.ts";
import type { RetentionClock } from "./retention-clock.ts";

const CONTEXTS = -1;
const ALL_STATES = TASK_STATES.map((_, number) => number);
export const OPEN_STATE_NUMBERS: readonly number[] = OPEN_STATES.map((state) => TASK_STATES.indexOf(state));
/** A context that is used again within this time is not written again. */
const TOUCH_MS = 60_000;
/** A task keeps its newest signing keys. That is enough, because a withdrawal covers every earlier key of its kind too. */
const MAX_SIGNING_KEYS = 16;
const SWEEP_ROWS = 500;

export interface ContextClaim {
  owner: string;
  contextId: string;
  chosenId?: string;
}

type ContextRow = ContextRecord & { usedAt: number };
type TaskRow = Omit<TaskRecord, "state"> & { state: number };

const COLUMNS = `tasks.id, context_id AS "contextId", state, updated_at AS "updatedAt"`;
const READ_TASK = `SELECT ${COLUMNS}, name AS owner FROM tasks JOIN owners ON owners.id = owner WHERE tasks.id = +?`;
const READ_TO_UPDATE = `SELECT name AS owner, context_id AS "contextId", signing_keys, parties
  FROM tasks JOIN owners ON owners.id = owner WHERE tasks.id = +?`;
const DROP_CONTEXTS =
  "DELETE FROM contexts WHERE id IN (SELECT id FROM contexts WHERE owner = +? AND used_at < ? ORDER BY used_at LIMIT +?)";

export interface SendersRow {
  signing_keys: string;
  parties: string;
}

export function sendersIn({ signing_keys, parties }: SendersRow): TaskSenders {
  return { signingKeys: signing_keys ? signing_keys.split(" ") : [], parties: parties ? parties.split(" ") : [] };
}

/** The columns of a task's senders, once those of another message are added. */
function sendersColumns(earlier: TaskSenders | undefined, added: TaskSenders | undefined): [string, string] {
  const union = (list: keyof TaskSenders): string[] => [
    ...new Set(earlier?.[list].concat(added?.[list] ?? []) ?? added?.[list]),
  ];
  return [
    union("signingKeys").slice(-MAX_SIGNING_KEYS).join(" "),
    union("parties")
      .slice(0, MAX_PARTIES + 1)
      .join(" "),
  ];
}

function toRecord(row: TaskRow): TaskRecord {
  return { ...row, state: TASK_STATES[row.state] ?? "TASK_STATE_UNSPECIFIED" };
}

/** The ownership tables within one transaction, which a hosted task shares with its own rows. */
export class OwnershipRows {
  #owner: { name: string; id: number } | undefined;

  constructor(
    private readonly tx: Transaction,
    private readonly retention: Retention,
    private readonly time: RetentionClock,
  ) {}

  async claimContext(owner: string, contextId: string): Promise<boolean> {
    return (await this.claimContexts([{ owner, contextId }]))[0] === owner;
  }

  contexts(ids: readonly string[]): Promise<ContextRow[]> {
    const sql = `SELECT contexts.id, name AS owner, chosen_id AS "chosenId", used_at AS "usedAt"
      FROM contexts JOIN owners ON owners.id = contexts.owner WHERE contexts.id IN ${marks(ids)}`;
    return this.tx.all(sql, ...ids);
  }

  /** Decides the claims in their order, with a few statements for each owner. Gives the owner of each context. */
  async claimContexts(claims: readonly ContextClaim[]): Promise<string[]> {
    const { tx } = this;
    const now = this.time.latest();
    const known = new Map((await this.contexts(claims.map((claim) => claim.contextId))).map((row) => [row.id, row]));
    const [added, touched, renamed] = [new Map<string, ContextRow[]>(), [] as string[], [] as ContextRow[]];
    const results = claims.map(({ owner, contextId: id, chosenId }) => {
      const row = known.get(id);
      if (row && row.owner !== owner) return row.owner;
      const claimed = { id, owner, chosenId: chosenId ?? row?.chosenId ?? null, usedAt: now };
      if (!row) added.getOrInsert(owner, []).push(claimed);
      else if (now - row.usedAt > TOUCH_MS) touched.push(id);
      // A reply may have named a private context again after its record, and with it the chosen id, was forgotten.
      if (row && row.chosenId !== claimed.chosenId) renamed.push(claimed);
      known.set(id, claimed);
      return owner;
    });
    if (touched.length > 0)
      await tx.run(`UPDATE contexts SET used_at = ? WHERE id IN ${marks(touched)}`, now, ...touched);
    for (const [owner, rows] of added) {
      const id = await this.#addOwner(owner);
      const { keepsContexts, maxPerOwner } = this.retention;
      const surplus = keepsContexts ? 0 : (await this.#count(id, [CONTEXTS])) + rows.length - maxPerOwner;
      if (surplus > 0) await tx.run(DROP_CONTEXTS, id, Number.MAX_SAFE_INTEGER, Math.min(surplus, rows.length));
      const values = rows.map((row) => [row.id, id, now, row.chosenId]);
      await tx.run(`INSERT INTO contexts VALUES ${rowMarks(values)}`, ...values.flat());
    }
    for (const { id, chosenId } of renamed)
      await tx.run("UPDATE contexts SET chosen_id = ? WHERE id = ?", chosenId, id);
    return results;
  }

  async task(id: string): Promise<TaskRecord | undefined> {
    const row = await this.tx.get<TaskRow>(READ_TASK, id);
    return row && toRecord(row);
  }

  async recordTask({ id, owner, contextId, state, updatedAt }: TaskRecord, senders?: TaskSenders): Promise<boolean> {
    const [number, now] = [TASK_STATES.indexOf(state), this.time.latest()];
    const known = await this.tx.get<{ owner: string; contextId: string } & SendersRow>(READ_TO_UPDATE, id);
    if (known && known.owner !== owner) return false;
    if (!known) {
      const ownerId = await this.#addOwner(owner);
      if ((await this.#count(ownerId, ALL_STATES)) >= this.retention.maxPerOwner) await this.#evictTask(ownerId);
      const values = [id, ownerId, contextId, number, updatedAt, now, ...sendersColumns(undefined, senders)];
      await this.tx.run(
        "INSERT INTO tasks (id, owner, context_id, state, updated_at, used_at, signing_keys, parties) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        ...values,
      );
      return true;
    }
    if (senders) {
      const [keys, parties] = sendersColumns(sendersIn(known), senders);
      if (keys !== known.signing_keys || parties !== known.parties)
        await this.tx.run("UPDATE tasks SET signing_keys = ?, parties = ? WHERE id = ?", keys, parties, id);
    }
    if (number > 0) {
      const sql = "UPDATE tasks SET context_id = ?, state = ?, updated_at = ?, used_at = ? WHERE id = ?";
      await this.tx.run(sql, contextId || known.contextId, number, updatedAt, now, id);
    }
    return true;
  }

  /** Merges one index range for each state, so the cost follows the page's size and not the owner's. */
  async page(owner: string, { contextId, state, updatedSince, after, limit }: TaskQuery): Promise<TaskPage> {
    const id = await this.#findOwner(owner);
    const scope = contextId === undefined ? "WHERE ?4 = ''" : "INDEXED BY tasks_by_context WHERE context_id = ?4";
    const matching = `FROM tasks ${scope} AND owner = ?1 AND state = ?2 AND updated_at >= ?3`;
    const sql = `SELECT ${COLUMNS} ${matching} AND (updated_at, id) < (?5, ?6) ORDER BY updated_at DESC, id DESC LIMIT ?7`;
    const position = [after?.updatedAt ?? Number.MAX_SAFE_INTEGER, after?.id ?? "", limit];
    const rows: TaskRow[] = [];
    let total = 0;
    for (const group of await this.#counts(id)) {
      if (group.state <= 0 || (state && TASK_STATES[group.state] !== state)) continue;
      const filter = [id, group.state, updatedSince ?? Number.MIN_SAFE_INTEGER, contextId ?? ""];
      rows.push(...(await this.tx.all<TaskRow>(sql, ...filter, ...position)));
      const isWhole = contextId === undefined && updatedSince === undefined;
      const counted = isWhole
        ? group
        : await this.tx.get<{ count: number }>(`SELECT count(*) AS count ${matching}`, ...filter);
      total += counted?.count ?? 0;
    }
    rows.sort((a, b) => b.updatedAt - a.updatedAt || Buffer.compare(Buffer.from(b.id), Buffer.from(a.id)));
    return { records: rows.slice(0, limit).map((row) => toRecord({ ...row, owner })), total };
  }

  async openTasksSentBy(
    owner: string,
    matches: (senders: TaskSenders) => boolean,
    limit: number,
  ): Promise<TaskRecord[]> {
    const ownerId = await this.#findOwner(owner);
    const open = `FROM tasks WHERE owner = ? AND state IN (${OPEN_STATE_NUMBERS})`;
    const groups = await this.tx.all<SendersRow>(`SELECT DISTINCT signing_keys, parties ${open}`, ownerId);
    const matching = groups.filter((row) => matches(sendersIn(row))).slice(0, limit);
    if (matching.length === 0) return [];
    const keys = matching.map((row) => `${row.signing_keys}|${row.parties}`);
    const sql = `SELECT ${COLUMNS} ${open} AND (signing_keys || '|' || parties) IN ${marks(keys)} LIMIT ?`;
    return (await this.tx.all<TaskRow>(sql, ownerId, ...keys, limit)).map((row) => toRecord({ ...row, owner }));
  }

  async openCount(owner: string): Promise<number> {
    return this.#count(await this.#findOwner(owner), OPEN_STATE_NUMBERS);
  }

  /** Forgets a bounded number of one owner's expired records, and says whether more may be due. */
  async sweep(owner: number): Promise<boolean> {
    const before = this.time.cutoff(this.retention.retentionMs);
    const counts = await this.#counts(owner);
    // A peer can issue itself new names, so owners that own nothing must not pile up.
    if (counts.length === 0) {
      await this.tx.run("DELETE FROM owner_counts WHERE owner = ?", owner);
      await this.tx.run("DELETE FROM owners WHERE id = ?", owner);
    }
    const dropTasks = `DELETE FROM tasks WHERE id IN
      (SELECT id FROM tasks WHERE owner = ?1 AND state = ?2 AND updated_at < ?3 AND used_at < ?3 LIMIT ?4)`;
    let dropped = 0;
    for (const { state } of counts) {
      if (state === CONTEXTS && this.retention.keepsContexts) continue;
      dropped += await (state === CONTEXTS
        ? this.tx.run(DROP_CONTEXTS, owner, before - TOUCH_MS, SWEEP_ROWS)
        : this.tx.run(dropTasks, owner, state, before, SWEEP_ROWS));
    }
    return dropped >= SWEEP_ROWS;
  }

  /** Forgets the owner's oldest finished task, or its oldest open one if it has no other kind. */
  async #evictTask(owner: number): Promise<void> {
    const sql = `SELECT ${COLUMNS} FROM tasks WHERE owner = +? AND state = +? ORDER BY updated_at LIMIT 1`;
    const oldest: TaskRow[] = [];
    for (const state of ALL_STATES) oldest.push(...(await this.tx.all<TaskRow>(sql, owner, state)));
    oldest.sort(
      (a, b) =>
        Number(OPEN_STATE_NUMBERS.includes(a.state)) - Number(OPEN_STATE_NUMBERS.includes(b.state)) ||
        a.updatedAt - b.updatedAt,
    );
    await this.tx.run("DELETE FROM tasks WHERE id = ?", oldest[0]?.id ?? "");
  }

  #counts(owner: number): Promise<{ state: number; count: number }[]> {
    return this.tx.all("SELECT state, count FROM owner_counts WHERE owner = ? AND count > 0", owner);
  }

  async #count(owner: number, states: readonly number[]): Promise<number> {
    return (await this.#counts(owner)).reduce((total, row) => total + (states.includes(row.state) ? row.count : 0), 0);
  }

  /** Zero for an owner that has no row. */
  async #findOwner(name: string): Promise<number> {
    if (this.#owner?.name !== name) this.#owner = await this.tx.get("SELECT id, name FROM owners WHERE name = ?", name);
    return this.#owner?.id ?? 0;
  }

  async #addOwner(name: string): Promise<number> {
    if (!(await this.#findOwner(name))) await this.tx.run("INSERT INTO owners (name) VALUES (?)", name);
    return this.#owner?.id ?? this.#findOwner(name);
  }
}
