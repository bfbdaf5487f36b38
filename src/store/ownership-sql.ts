import type { Statement } from "bun:sqlite";
import { OPEN_STATES, TASK_STATES } from "../a2a/objects.ts";
import { TaskLocks } from "../lib/keyed-lock.ts";
import type { OwnershipStore, Retention, TaskQuery, TaskRecord } from "./ownership.ts";
import type { RetentionClock } from "./retention-clock.ts";
import type { Store } from "./sqlite/database.ts";

/** States are stored as their numbers in the protocol. Contexts are counted as state -1. */
const FORMAT = [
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
];

const CONTEXTS = -1;
const ALL_STATES = TASK_STATES.map((_, number) => number);
const OPEN = OPEN_STATES.map((state) => TASK_STATES.indexOf(state));
const LISTED = ALL_STATES.slice(1);
/** A context that is used again within this time is not written again. */
const TOUCH_MS = 60_000;
const MAX_CACHED_OWNERS = 20_000;
const SWEEP_ROWS = 500;
const SWEEP_OWNERS = 100;

interface TaskRow {
  id: string;
  owner: string;
  contextId: string;
  state: number;
  updatedAt: number;
}

const COLUMNS = "tasks.id, context_id AS contextId, state, updated_at AS updatedAt";

function toRecord(row: TaskRow): TaskRecord {
  return { ...row, state: TASK_STATES[row.state] ?? "TASK_STATE_UNSPECIFIED" };
}

function statements(store: Store) {
  const where = (inContext: boolean): string =>
    `${inContext ? "INDEXED BY tasks_by_context WHERE context_id = ?4" : "WHERE ?4 IS NULL"} AND owner = ?1 AND state = ?2 AND updated_at >= ?3`;
  const both = <Row>(sql: (inContext: boolean) => string): Statement<Row>[] => [
    store.query<Row>(sql(false)),
    store.query<Row>(sql(true)),
  ];
  return {
    findOwner: store.query<{ id: number }>("SELECT id FROM owners WHERE name = ?"),
    addOwner: store.query("INSERT INTO owners (name) VALUES (?)"),
    dropOwner: store.query("DELETE FROM owners WHERE id = ?"),
    dropCounts: store.query("DELETE FROM owner_counts WHERE owner = ?"),
    nextOwners: store.query<{ id: number; name: string }>(
      "SELECT id, name FROM owners WHERE id > ? ORDER BY id LIMIT ?",
    ),
    counts: store.query<{ state: number; count: number }>(
      "SELECT state, count FROM owner_counts WHERE owner = ? AND count > 0",
    ),
    openOwners: store.query<{ name: string }>(
      `SELECT DISTINCT name FROM owner_counts JOIN owners ON owners.id = owner WHERE state IN (${OPEN}) AND count > 0`,
    ),
    context: store.query<{ owner: number; used_at: number }>("SELECT owner, used_at FROM contexts WHERE id = ?"),
    addContext: store.query("INSERT INTO contexts VALUES (?, ?, ?)"),
    touchContext: store.query("UPDATE contexts SET used_at = ? WHERE id = ?"),
    dropContexts: store.query(
      "DELETE FROM contexts WHERE id IN (SELECT id FROM contexts WHERE owner = +? AND used_at < ? ORDER BY used_at LIMIT +?)",
    ),
    task: store.query<TaskRow>(
      `SELECT ${COLUMNS}, name AS owner FROM tasks JOIN owners ON owners.id = owner WHERE tasks.id = +?`,
    ),
    addTask: store.query("INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?)"),
    updateTask: store.query("UPDATE tasks SET context_id = ?, state = ?, updated_at = ?, used_at = ? WHERE id = ?"),
    dropTask: store.query("DELETE FROM tasks WHERE id = ?"),
    oldest: store.query<{ id: string; updated_at: number }>(
      "SELECT id, updated_at FROM tasks WHERE owner = +? AND state = +? ORDER BY updated_at LIMIT 1",
    ),
    dropOldTasks: store.query(
      "DELETE FROM tasks WHERE id IN (SELECT id FROM tasks WHERE owner = ?1 AND state = ?2 AND updated_at < ?3 AND used_at < ?3 LIMIT ?4)",
    ),
    page: both<Omit<TaskRow, "owner">>(
      (inContext) =>
        `SELECT ${COLUMNS} FROM tasks ${where(inContext)} AND (updated_at, id) < (?5, ?6) ORDER BY updated_at DESC, id DESC LIMIT ?7`,
    ),
    count: both<{ count: number }>((inContext) => `SELECT count(*) AS count FROM tasks ${where(inContext)}`),
  };
}

/** Ownership in this sidecar's working state. The methods ending in `Now` join a transaction that the caller began. */
export class SqlOwnershipStore implements OwnershipStore {
  readonly #sql: ReturnType<typeof statements>;
  readonly #ownerIds = new Map<string, number>();
  readonly #locks = new TaskLocks();
  #sweptThrough = 0;

  constructor(
    private readonly store: Store,
    private readonly retention: () => Retention,
    private readonly time: RetentionClock,
  ) {
    store.migrate("ownership", FORMAT);
    this.#sql = statements(store);
    store.onRollback(() => this.#ownerIds.clear());
  }

  claimContext(owner: string, contextId: string): Promise<boolean> {
    return this.store.commit(() => this.claimContextNow(owner, contextId));
  }

  claimContextNow(owner: string, contextId: string): boolean {
    const [id, now] = [this.#ownerId(owner), this.time.latest()];
    const known = this.#sql.context.get(contextId);
    if (known) {
      if (known.owner === id && now - known.used_at > TOUCH_MS) this.#sql.touchContext.run(now, contextId);
      return known.owner === id;
    }
    if (this.#count(id, [CONTEXTS]) >= this.retention().maxPerOwner)
      this.#sql.dropContexts.run(id, Number.MAX_SAFE_INTEGER, 1);
    this.#sql.addContext.run(contextId, id, now);
    return true;
  }

  async task(id: string): Promise<TaskRecord | undefined> {
    const row = this.store.read(() => this.#sql.task.get(id));
    return row ? toRecord(row) : undefined;
  }

  recordTask(record: TaskRecord): Promise<boolean> {
    return this.store.commit(() => this.recordTaskNow(record));
  }

  recordTaskNow({ id, owner, contextId, state, updatedAt }: TaskRecord): boolean {
    const [number, now] = [TASK_STATES.indexOf(state), this.time.latest()];
    const known = this.#sql.task.get(id);
    if (known) {
      if (known.owner === owner && number > 0)
        this.#sql.updateTask.run(contextId || known.contextId, number, updatedAt, now, id);
      return known.owner === owner;
    }
    const ownerId = this.#ownerId(owner);
    if (this.#count(ownerId, ALL_STATES) >= this.retention().maxPerOwner) this.#evictTask(ownerId);
    this.#sql.addTask.run(id, ownerId, contextId, number, updatedAt, now);
    return true;
  }

  async forgetTask(id: string): Promise<void> {
    await this.store.commit(() => this.#sql.dropTask.run(id));
  }

  async page(owner: string, query: TaskQuery): Promise<{ records: TaskRecord[]; total: number }> {
    return this.store.read(() => this.pageNow(owner, query));
  }

  /** Merges one index range for each state, so the cost follows the page's size and not the owner's. */
  pageNow(
    owner: string,
    { contextId, state, updatedSince, after, limit }: TaskQuery,
  ): { records: TaskRecord[]; total: number } {
    const id = this.#sql.findOwner.get(owner)?.id;
    const wanted = state ? LISTED.filter((number) => TASK_STATES[number] === state) : LISTED;
    const counts = id === undefined ? [] : this.#sql.counts.all(id).filter((row) => wanted.includes(row.state));
    const variant = contextId === undefined ? 0 : 1;
    const rows: Omit<TaskRow, "owner">[] = [];
    let total = 0;
    for (const { state: number, count } of counts) {
      const filter = [id, number, updatedSince ?? Number.MIN_SAFE_INTEGER, contextId ?? null];
      rows.push(
        ...(this.#sql.page[variant]?.all(
          ...filter,
          after?.updatedAt ?? Number.MAX_SAFE_INTEGER,
          after?.id ?? "",
          limit,
        ) ?? []),
      );
      total +=
        contextId === undefined && updatedSince === undefined
          ? count
          : (this.#sql.count[variant]?.get(...filter)?.count ?? 0);
    }
    rows.sort((a, b) => b.updatedAt - a.updatedAt || Buffer.compare(Buffer.from(b.id), Buffer.from(a.id)));
    return { records: rows.slice(0, limit).map((row) => toRecord({ ...row, owner })), total };
  }

  openCountNow(owner: string): number {
    return this.#count(this.#ownerIds.get(owner) ?? this.#sql.findOwner.get(owner)?.id ?? 0, OPEN);
  }

  async ownersWithOpenTasks(): Promise<string[]> {
    return this.store.read(() => this.#sql.openOwners.all().map((row) => row.name));
  }

  async lockTask(id: string): Promise<(() => void) | undefined> {
    return this.#locks.take(id);
  }

  /** Forgets a bounded number of expired records, and says whether more may be due. */
  sweepNow(): boolean {
    const before = this.time.earliest() - this.retention().retentionMs;
    const owners = this.#sql.nextOwners.all(this.#sweptThrough, SWEEP_OWNERS);
    for (const { id, name } of owners) {
      const counts = this.#sql.counts.all(id);
      if (counts.length === 0) this.#forgetOwner(id, name);
      let changes = 0;
      for (const { state } of counts) {
        const dropped =
          state === CONTEXTS
            ? this.#sql.dropContexts.run(id, before - TOUCH_MS, SWEEP_ROWS)
            : this.#sql.dropOldTasks.run(id, state, before, SWEEP_ROWS);
        changes += dropped.changes;
      }
      if (changes >= SWEEP_ROWS) return true;
      this.#sweptThrough = id;
    }
    if (owners.length < SWEEP_OWNERS) this.#sweptThrough = 0;
    return this.#sweptThrough > 0;
  }

  /** A peer can issue itself new names, so those that own nothing must not pile up. */
  #forgetOwner(id: number, name: string): void {
    this.#sql.dropCounts.run(id);
    this.#sql.dropOwner.run(id);
    this.#ownerIds.delete(name);
  }

  /** An open task goes only if the owner has no other kind. */
  #evictTask(owner: number): void {
    const oldestIn = (states: number[]): string | undefined =>
      states.flatMap((state) => this.#sql.oldest.get(owner, state) ?? []).sort((a, b) => a.updated_at - b.updated_at)[0]
        ?.id;
    this.#sql.dropTask.run(oldestIn(ALL_STATES.filter((state) => !OPEN.includes(state))) ?? oldestIn(OPEN) ?? "");
  }

  #count(owner: number, states: readonly number[]): number {
    return this.#sql.counts.all(owner).reduce((total, row) => total + (states.includes(row.state) ? row.count : 0), 0);
  }

  #ownerId(owner: string): number {
    let id = this.#ownerIds.get(owner);
    if (id === undefined) {
      id = this.#sql.findOwner.get(owner)?.id ?? Number(this.#sql.addOwner.run(owner).lastInsertRowid);
      if (this.#ownerIds.size >= MAX_CACHED_OWNERS) this.#ownerIds.clear();
      this.#ownerIds.set(owner, id);
    }
    return id;
  }
}
