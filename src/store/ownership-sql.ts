import { OPEN_STATES, TASK_STATES } from "../a2a/objects.ts";
import { batched, marks, rowMarks } from "./batch.ts";
import type { Database, Schema, Transaction } from "./database.ts";
import { type Leases, LocalLeases, type Release } from "./leases.ts";
import {
  type ContextRecord,
  MAX_PARTIES,
  type OwnershipStore,
  type Retention,
  type TaskPage,
  type TaskQuery,
  type TaskRecord,
  type TaskSenders,
} from "./ownership.ts";
import type { RetentionClock } from "./retention-clock.ts";

/**
 * States are stored as their numbers in the protocol. Contexts are counted as state -1. `signing_keys` and `parties`
 * hold the lists of `TaskSenders`, with spaces between.
 */
export const OWNERSHIP_SCHEMA: Schema = {
  name: "ownership",
  steps: [
    `CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
   CREATE TABLE owner_counts (owner INTEGER, state INTEGER, count INTEGER NOT NULL, PRIMARY KEY (owner, state)) WITHOUT ROWID;
   CREATE TABLE contexts (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, used_at INTEGER NOT NULL) WITHOUT ROWID;
   CREATE INDEX contexts_by_use ON contexts (owner, used_at);
   CREATE TABLE tasks (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, context_id TEXT NOT NULL, state INTEGER NOT NULL,
     updated_at INTEGER NOT NULL, used_at INTEGER NOT NULL) WITHOUT ROWID;
   CREATE INDEX tasks_by_state ON tasks (owner, state, updated_at);
   CREATE INDEX tasks_by_context ON tasks (context_id, owner, state, updated_at);
   CREATE TRIGGER context_added AFTER INSERT ON contexts BEGIN
     INSERT INTO owner_counts VALUES (new.owner, -1, 1) ON CONFLICT DO UPDATE SET count = count + 1; END;
   CREATE TRIGGER context_removed AFTER DELETE ON contexts BEGIN
     UPDATE owner_counts SET count = count - 1 WHERE owner = old.owner AND state = -1; END;
   CREATE TRIGGER task_added AFTER INSERT ON tasks BEGIN
     INSERT INTO owner_counts VALUES (new.owner, new.state, 1) ON CONFLICT DO UPDATE SET count = count + 1; END;
   CREATE TRIGGER task_removed AFTER DELETE ON tasks BEGIN
     UPDATE owner_counts SET count = count - 1 WHERE owner = old.owner AND state = old.state; END;
   CREATE TRIGGER task_moved AFTER UPDATE OF state ON tasks WHEN old.state != new.state BEGIN
     UPDATE owner_counts SET count = count - 1 WHERE owner = old.owner AND state = old.state;
     INSERT INTO owner_counts VALUES (new.owner, new.state, 1) ON CONFLICT DO UPDATE SET count = count + 1; END`,
    "ALTER TABLE tasks ADD COLUMN signing_keys TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE tasks ADD COLUMN parties TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE contexts ADD COLUMN chosen_id TEXT",
  ],
  postgres: {
    1: `CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
     CREATE TABLE owner_counts (owner INTEGER, state INTEGER, count INTEGER NOT NULL, PRIMARY KEY (owner, state));
     CREATE TABLE contexts (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, used_at INTEGER NOT NULL);
     CREATE INDEX contexts_by_use ON contexts (owner, used_at);
     CREATE TABLE tasks (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, context_id TEXT NOT NULL, state INTEGER NOT NULL,
       updated_at INTEGER NOT NULL, used_at INTEGER NOT NULL);
     CREATE INDEX tasks_by_state ON tasks (owner, state, updated_at, id);
     CREATE INDEX tasks_by_context ON tasks (context_id, owner, state, updated_at, id);
     CREATE FUNCTION count_contexts() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
       INSERT INTO owner_counts SELECT owner, -1, count(*) * TG_ARGV[0]::int FROM changed GROUP BY owner
         ON CONFLICT (owner, state) DO UPDATE SET count = owner_counts.count + excluded.count;
       RETURN NULL; END $$;
     CREATE TRIGGER contexts_added AFTER INSERT ON contexts REFERENCING NEW TABLE AS changed
       EXECUTE FUNCTION count_contexts(1);
     CREATE TRIGGER contexts_removed AFTER DELETE ON contexts REFERENCING OLD TABLE AS changed
       EXECUTE FUNCTION count_contexts('-1');
     CREATE FUNCTION count_task() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
       IF old.state = new.state THEN RETURN NULL; END IF;
       IF TG_OP <> 'INSERT' THEN
         UPDATE owner_counts SET count = count - 1 WHERE owner = old.owner AND state = old.state;
       END IF;
       IF TG_OP <> 'DELETE' THEN
         INSERT INTO owner_counts VALUES (new.owner, new.state, 1)
           ON CONFLICT (owner, state) DO UPDATE SET count = owner_counts.count + 1;
       END IF;
       RETURN NULL; END $$;
     CREATE TRIGGER task_counted AFTER INSERT OR UPDATE OF state OR DELETE ON tasks
       FOR EACH ROW EXECUTE FUNCTION count_task()`,
  },
};

const CONTEXTS = -1;
const ALL_STATES = TASK_STATES.map((_, number) => number);
export const OPEN_STATE_NUMBERS: readonly number[] = OPEN_STATES.map((state) => TASK_STATES.indexOf(state));
/** A context that is used again within this time is not written again. */
const TOUCH_MS = 60_000;
/** A task keeps its newest signing keys. That is enough, because a withdrawal covers every earlier key of its kind too. */
const MAX_SIGNING_KEYS = 16;
const SWEEP_ROWS = 500;
const SWEEP_OWNERS = 100;
const LOCK_RETRIES = 5;
const LOCK_RETRY_MS = 40;

interface ContextClaim {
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

/** Ownership in the agent's database. */
export class SqlOwnershipStore implements OwnershipStore {
  readonly #claimContext = batched(
    (work) => this.database.commit(work),
    (tx, claims: ContextClaim[]) => this.within(tx).claimContexts(claims),
  );

  constructor(
    private readonly database: Database,
    private readonly retention: () => Retention,
    private readonly time: RetentionClock,
    private readonly leases: Leases = new LocalLeases(),
  ) {}

  within(tx: Transaction): OwnershipRows {
    return new OwnershipRows(tx, this.retention(), this.time);
  }

  claimContext(owner: string, contextId: string, chosenId?: string): Promise<string> {
    return this.#claimContext({ owner, contextId, chosenId });
  }

  contexts(ids: readonly string[]): Promise<ContextRecord[]> {
    return this.database.read((tx) => this.within(tx).contexts(ids));
  }

  async task(id: string): Promise<TaskRecord | undefined> {
    const row = await this.database.read((tx) => tx.get<TaskRow>(READ_TASK, id));
    return row && toRecord(row);
  }

  recordTask(record: TaskRecord, senders?: TaskSenders): Promise<boolean> {
    return this.database.commit((tx) => this.within(tx).recordTask(record, senders));
  }

  async forgetTask(id: string): Promise<void> {
    await this.database.commit((tx) => tx.run("DELETE FROM tasks WHERE id = ?", id));
  }

  page(owner: string, query: TaskQuery): Promise<TaskPage> {
    return this.database.read((tx) => this.within(tx).page(owner, query));
  }

  async ownersWithOpenTasks(): Promise<string[]> {
    const sql = `SELECT DISTINCT name FROM owner_counts JOIN owners ON owners.id = owner WHERE state IN (${OPEN_STATE_NUMBERS}) AND count > 0`;
    return (await this.database.read((tx) => tx.all<{ name: string }>(sql))).map((row) => row.name);
  }

  openTasksSentBy(owner: string, matches: (senders: TaskSenders) => boolean, limit: number): Promise<TaskRecord[]> {
    return this.database.read((tx) => this.within(tx).openTasksSentBy(owner, matches, limit));
  }

  /** A replica answers before its release is committed, so a caller's next message gets a moment for that. */
  async lockTask(id: string): Promise<Release | undefined> {
    for (let retries = this.database.isShared ? LOCK_RETRIES : 0; ; retries--) {
      const release = await this.leases.tryAcquire(`task ${id}`);
      if (release || retries === 0) return release;
      await Bun.sleep(LOCK_RETRY_MS);
    }
  }

  /** Forgets expired records, in transactions that are small enough to leave room for calls between them. */
  async sweep(): Promise<void> {
    const sql = "SELECT id FROM owners WHERE id > ? ORDER BY id LIMIT ?";
    let sweptThrough = 0;
    const step = async (tx: Transaction): Promise<boolean> => {
      const owners = await tx.all<{ id: number }>(sql, sweptThrough, SWEEP_OWNERS);
      for (const { id } of owners) {
        if (await this.within(tx).sweep(id)) return true;
        sweptThrough = id;
      }
      return owners.length === SWEEP_OWNERS;
    };
    while (await this.database.commit(step));
  }
}
