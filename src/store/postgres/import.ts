// Copies rows from a sidecar's SQLite files into an agent's schema. Every table is copied by its column names, so a new
// store needs no code here unless it is one of the exceptions below.

import { OperatorError } from "../../lib/errors.ts";
import { marks } from "../batch.ts";
import { CLOCK_SCHEMA } from "../clock-record.ts";
import type { Database, Schema, SqlValue, Transaction } from "../database.ts";
import { REPLAY_SCHEMA } from "../replay-journal.ts";
import { SCHEMAS } from "../schemas.ts";
import type { PostgresDatabase } from "./database.ts";
import { USED_PROOFS_SCHEMA } from "./replay.ts";

/** A digest of everything that was ever imported. So a second import adds no copies, and revives nothing that expired. */
export const IMPORTS_SCHEMA: Schema = { name: "imports", steps: ["CREATE TABLE imported (digest BLOB PRIMARY KEY)"] };

/** Triggers keep the counts, owners get new numbers, and the rest describe one file and not the agent. */
const NOT_COPIED = [
  "formats",
  "owners",
  "owner_counts",
  "outcome_totals",
  "event_log",
  "clock_history",
  "replay_epoch",
  "replay_claims",
];
/** These name an owner by its number in `owners`. */
const OWNED = ["contexts", "tasks"];
/** Each transaction is short, so that replicas that are already serving are not held up. */
const PAGE_ROWS = 200;

type Row = Record<string, SqlValue>;

export interface TableReport {
  copied: number;
  /** Rows whose key the database already had with other content, or from another replica. Its own row stays. */
  kept: number;
}

/** One agent's import, which counts what it does in each table. */
export class AgentImport {
  readonly report = new Map<string, TableReport>();

  constructor(private readonly target: PostgresDatabase) {}

  /** `source` is brought to the newest formats first, so it must be a copy of the operator's file. */
  async copyDatabase(source: Database): Promise<void> {
    const formats = await source.read((tx) => tx.all<{ name: string }>("SELECT name FROM formats"));
    const names = formats.map((format) => format.name);
    const known = [...SCHEMAS, REPLAY_SCHEMA, CLOCK_SCHEMA];
    const unknown = names.find((name) => !known.some((schema) => schema.name === name));
    if (unknown) throw new OperatorError(`The state holds ${unknown}, from a newer release. Run that release.`);
    for (const schema of SCHEMAS.filter(({ name }) => names.includes(name)))
      await Promise.all([source.migrate(schema), this.target.migrate(schema)]);
    await this.target.migrate(IMPORTS_SCHEMA);

    const sql = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite_%' ORDER BY rowid";
    const tables = (await source.read((tx) => tx.all<{ name: string }>(sql))).map((table) => table.name);
    if (tables.includes("event_log")) await this.#adoptEventLog(source);
    for (const table of tables.filter((name) => !NOT_COPIED.includes(name)))
      await this.copy(table, pagesOf(source, table));
    if (!tables.includes("replay_claims")) return;
    await this.target.migrate(USED_PROOFS_SCHEMA);
    await this.copy("used_proofs", pagesOf(source, "replay_claims", "key, expires_at"));
  }

  /** Where `table` has an owner, the rows give its name. */
  async copy(table: string, pages: AsyncIterable<Row[]>): Promise<void> {
    const report = this.report.getOrInsert(table, { copied: 0, kept: 0 });
    for await (const page of pages) {
      await this.target.administer(async (tx) => {
        const rows = await notYetImported(tx, table, page);
        if (OWNED.includes(table)) await numberOwners(tx, rows);
        if (table === "hosted_messages") await dropTakenKeys(tx, rows);
        if (table === "evidence_receipts") await matchRecords(tx, rows);
        await renumber(tx, table, rows);
        for (const added of await Promise.all(rows.map((row) => insert(tx, table, row))))
          report[added ? "copied" : "kept"]++;
      });
    }
  }

  /** A log that was never used takes the name of the first one imported, so that the agent's cursors stay valid. */
  async #adoptEventLog(source: Database): Promise<void> {
    const log = (await source.read((tx) => tx.get("SELECT name, dropped_through, dropped_tag FROM event_log"))) as Row;
    const sql = `UPDATE event_log SET name = ?, dropped_through = ?, dropped_tag = ?
      WHERE dropped_through = 0 AND NOT EXISTS (SELECT 1 FROM events)
      RETURNING setval(pg_get_serial_sequence('events', 'id'), dropped_through + 1, false)`;
    await this.target.administer((tx) =>
      tx.run(sql, log.name ?? "", log.dropped_through ?? 0, log.dropped_tag ?? null),
    );
  }
}

/** A table's rows in the order of its primary key. */
async function* pagesOf(source: Database, table: string, columns = "*"): AsyncGenerator<Row[]> {
  const keySql = "SELECT name FROM pragma_table_info(?) WHERE pk > 0 ORDER BY pk";
  const keys = (await source.read((tx) => tx.all<{ name: string }>(keySql, table))).map(({ name }) => `"${name}"`);
  const order = keys.length > 0 ? keys : ["rowid"];
  const owner = OWNED.includes(table) ? ", (SELECT name FROM owners WHERE owners.id = owner) AS owner_name" : "";
  const select = `SELECT ${columns}${owner}, ${order.map((key, index) => `${key} AS key_${index}`)} FROM ${table}`;
  for (let after: SqlValue[] = []; ; ) {
    const where = after.length > 0 ? `WHERE (${order}) > ${marks(after)}` : "";
    const rows = await source.read((tx) =>
      tx.all<Row>(`${select} ${where} ORDER BY ${order} LIMIT ${PAGE_ROWS}`, ...after),
    );
    if (rows.length === 0) return;
    after = order.map((_, index) => rows.at(-1)?.[`key_${index}`] ?? null);
    yield rows.map(({ owner_name: name, ...row }) => {
      for (const index of order.keys()) delete row[`key_${index}`];
      return name ? { ...row, owner: name } : row;
    });
  }
}

/** Records that something is being imported, and says whether that is the first time. */
export async function isFirstImport(tx: Transaction, content: unknown): Promise<boolean> {
  const text = JSON.stringify(content, (_, value: unknown) => (value instanceof Uint8Array ? value.toBase64() : value));
  const digest = Bun.CryptoHasher.hash("sha256", text).subarray(0, 16);
  return (await tx.run("INSERT INTO imported VALUES (?) ON CONFLICT DO NOTHING", digest)) === 1;
}

/** The time of last use is left out, because Valkey gives it a little differently at each reading. */
async function notYetImported(tx: Transaction, table: string, rows: Row[]): Promise<Row[]> {
  const isNew = await Promise.all(rows.map((row) => isFirstImport(tx, [table, { ...row, used_at: undefined }])));
  return rows.filter((_, index) => isNew[index]);
}

async function numberOwners(tx: Transaction, rows: Row[]): Promise<void> {
  const sql = "INSERT INTO owners (name) VALUES (?1) ON CONFLICT (name) DO UPDATE SET name = ?1 RETURNING id";
  for (const [name = "", owned] of Map.groupBy(rows, (row) => row.owner)) {
    const { id } = (await tx.get(sql, name)) as { id: number };
    for (const row of owned) row.owner = id;
  }
}

/** A message that ran at two replicas stays in the history of both tasks, and a repeat of it gets the first. */
async function dropTakenKeys(tx: Transaction, rows: Row[]): Promise<void> {
  const sql = "SELECT 1 FROM hosted_messages WHERE repeat_key = ?";
  await Promise.all(
    rows.map(async (row) => {
      if (row.repeat_key && (await tx.get(sql, row.repeat_key))) row.repeat_key = null;
    }),
  );
}

/** A receipt is found and deleted by its record's time, and the record that stayed may be another replica's. */
async function matchRecords(tx: Transaction, receipts: Row[]): Promise<void> {
  const sql = "SELECT created_at FROM evidence WHERE id = ?";
  await Promise.all(receipts.map(async (row) => Object.assign(row, await tx.get(sql, row.id ?? null))));
}

/** A generated id is kept where it is still free, and otherwise raised, so the rows keep their order. */
async function renumber(tx: Transaction, table: string, rows: Row[]): Promise<void> {
  const sql = `SELECT attname::text AS name, pg_get_serial_sequence(?1, attname) AS sequence FROM pg_attribute
    WHERE attrelid = ?1::regclass AND attidentity <> ''`;
  const column = await tx.get<{ name: string; sequence: string }>(sql, table);
  if (!column || rows.length === 0) return;
  let { next } = (await tx.get("SELECT nextval(?::regclass) AS next", column.sequence)) as { next: number };
  for (const row of rows) {
    next = Math.max(next, Number(row[column.name]));
    row[column.name] = next++;
  }
  await tx.run("SELECT setval(?::regclass, ?, false)", column.sequence, next);
}

async function insert(tx: Transaction, table: string, row: Row): Promise<boolean> {
  const [columns, values] = [Object.keys(row).map((name) => `"${name}"`), Object.values(row)];
  const sql = `INSERT INTO ${table} (${columns}) VALUES ${marks(values)} ON CONFLICT DO NOTHING`;
  return (await tx.run(sql, ...values)) === 1;
}
