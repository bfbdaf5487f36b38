import type { EvidenceRecord, MessageRecord } from "../authority/evidence.ts";
import type { SpendReceipt } from "../authority/spend-receipt.ts";
import { sha256 } from "../identity/keys.ts";
import { Refusal } from "../lib/errors.ts";
import { batched } from "./batch.ts";
import type { Database, Schema, Transaction } from "./database.ts";
import type { RetentionClock } from "./retention-clock.ts";
import { rowBytes } from "./stored-bytes.ts";

/**
 * One row for each message and each verdict. A message without a task has a `taskRefKey` as its `task_id`. `caller_id`
 * is the same for a message that was received and for those that the agent sent for it.
 *
 * Each index with scattered keys costs a page write for each message. So the id of a received message begins as its
 * `caller_id` does, in place of an index on that, and receipts are kept in the order of their messages' arrival.
 */
export const EVIDENCE_SCHEMA: Schema = {
  name: "evidence",
  steps: [
    `CREATE TABLE evidence (created_at INTEGER NOT NULL, id TEXT PRIMARY KEY, kind TEXT NOT NULL, task_id TEXT NOT NULL,
       caller_id TEXT, used_at INTEGER NOT NULL, receipt TEXT, content TEXT NOT NULL);
     CREATE INDEX evidence_by_task ON evidence (task_id);
     CREATE INDEX evidence_by_caller ON evidence (caller_id) WHERE caller_id IS NOT NULL;
     CREATE INDEX evidence_by_age ON evidence (used_at)`,
    `UPDATE evidence SET id = substr(caller_id, 1, 12) || id WHERE kind = 'received' AND caller_id IS NOT NULL;
     DROP INDEX evidence_by_caller;
     CREATE INDEX evidence_by_caller ON evidence (caller_id) WHERE kind <> 'received' AND caller_id IS NOT NULL;
     CREATE TABLE evidence_receipts (created_at INTEGER, id TEXT, receipt TEXT NOT NULL, PRIMARY KEY (created_at, id));
     INSERT INTO evidence_receipts SELECT created_at, id, receipt FROM evidence WHERE receipt IS NOT NULL;
     ALTER TABLE evidence DROP COLUMN receipt`,
  ],
};

const RECEIVED_FROM =
  "id >= substr(?1, 1, 12) AND id < substr(?1, 1, 12) || '~' AND kind = 'received' AND caller_id = ?1";
const ROWS = "SELECT evidence.*, receipt FROM evidence LEFT JOIN evidence_receipts USING (created_at, id) WHERE";
const FIND = {
  task: `${ROWS} task_id = ?1`,
  received: `${ROWS} ${RECEIVED_FROM}`,
  other: `${ROWS} kind <> 'received' AND caller_id = ?1`,
};

/** No id begins with this, whereas every id begins with the empty text. */
const NO_CALLER = "~";
const SWEEP_ROWS = 500;
/** How soon an old row is looked at again if its task was still there. */
const RECHECK_MS = 3_600_000;
export const MAX_EVIDENCE_RECORDS = 5000;

/** A record, and what it is found by. */
export interface EvidenceEntry {
  id: string;
  taskId: string;
  callerId?: string;
  record: EvidenceRecord;
}

interface Row {
  created_at: number;
  id: string;
  kind: EvidenceRecord["kind"];
  task_id: string;
  caller_id: string | null;
  receipt: string | null;
  content: string;
}

/** The id of a message's row. A receipt names all that it is made of, so it can reach no other peer's row. */
export function messageRowId(
  kind: MessageRecord["kind"],
  receiver: string,
  tokenId: string,
  requestHash: string,
): string {
  const digest = sha256(`${kind} ${receiver} ${tokenId} ${requestHash}`, "base64url").slice(0, 22);
  return kind === "received" ? tokenId.slice(0, 12) + digest : digest;
}

/** A caller chooses its `task_ref`, so it is kept apart from task ids. */
export function taskRefKey(taskRef: string): string {
  return `task_ref:${taskRef}`;
}

/** The entry of a message, now that its task is known. */
export function inTask(entry: EvidenceEntry, taskId: string): EvidenceEntry {
  return { ...entry, taskId, record: { ...(entry.record as MessageRecord), task_id: taskId } };
}

/** The signed records of one agent's tasks. They hold hashes of messages, and never their text. */
export class EvidenceStore {
  readonly #addReceipt = batched(
    (work) => this.database.commit(work),
    (tx, receipts: [receipt: string, id: string][]) => {
      const sql =
        "INSERT INTO evidence_receipts SELECT created_at, id, ? FROM evidence WHERE id = ? ON CONFLICT DO NOTHING";
      return Promise.all(receipts.map((values) => tx.run(sql, ...values)));
    },
  );
  constructor(
    private readonly database: Database,
    private readonly time: RetentionClock,
  ) {}

  /** Resolves to about how many bytes the row takes, as `putWithin` does. */
  put(entry: EvidenceEntry): Promise<number> {
    return this.database.commit((tx) => this.putWithin(tx, entry));
  }

  /** A row stays with the first task that it is filed under. If the same request opens another task, that gets a copy. */
  async putWithin(tx: Transaction, { id, taskId, callerId, record }: EvidenceEntry): Promise<number> {
    const content = JSON.stringify(record);
    const sql = `INSERT INTO evidence VALUES (?1, ?2, ?3, ?4, ?5, ?1, ?6) ON CONFLICT (id) DO UPDATE
      SET task_id = ?4, content = ?6 WHERE evidence.task_id = ?4 OR evidence.task_id LIKE 'task_ref:%'`;
    const write = (rowId: string): Promise<number> =>
      tx.run(sql, this.time.latest(), rowId, record.kind, taskId, callerId ?? null, content);
    if ((await write(id)) === 0 && record.kind !== "verdict" && record.task_id) await write(`${id} ${taskId}`);
    return rowBytes(content);
  }

  /** Keeps a receipt with each message that it covers and that has none yet. */
  async addReceipt(
    kind: MessageRecord["kind"],
    signer: string,
    { hops }: Pick<SpendReceipt, "hops">,
    receipt: string,
  ): Promise<void> {
    await Promise.all(
      hops.map((hop) => this.#addReceipt([receipt, messageRowId(kind, signer, hop.token_id, hop.request_sha256)])),
    );
  }

  /** The message that opened one of our own tasks. */
  async openingOf(tx: Transaction, taskId: string): Promise<MessageRecord | undefined> {
    const sql = "SELECT content FROM evidence WHERE task_id = +? AND kind = 'received' ORDER BY created_at LIMIT 1";
    const row = await tx.get<{ content: string }>(sql, taskId);
    return row && JSON.parse(row.content);
  }

  /** The messages that one of our own tasks has accepted. */
  async messagesOf(tx: Transaction, taskId: string): Promise<MessageRecord[]> {
    const sql = "SELECT content FROM evidence WHERE task_id = ? AND kind = 'received'";
    return (await tx.all<{ content: string }>(sql, taskId)).map(({ content }) => JSON.parse(content));
  }

  /**
   * For a task of ours: its messages and verdicts, and all that the agent sent for it. For a task at a peer: what we sent
   * to it, and the messages and verdicts of the task that it was sent for, but nothing that went to other peers.
   */
  about(taskId: string): Promise<EvidenceRecord[]> {
    return this.database.read(async (tx) => {
      const find = (by: keyof typeof FIND, value: string): Promise<Row[]> =>
        tx.all(`${FIND[by]} LIMIT ${MAX_EVIDENCE_RECORDS + 1}`, value);
      const byId = await find("task", taskId);
      const named = byId.length > 0 ? byId : await find("task", taskRefKey(taskId));
      const isOurs = named.some(({ kind }) => kind !== "sent");
      const rows = new Map(named.filter(({ kind }) => isOurs === (kind !== "sent")).map((row) => [row.id, row]));
      const add = (found: Row[], isSent: boolean): void => {
        for (const row of found) if ((row.kind === "sent") === isSent) rows.set(row.id, row);
        if (rows.size > MAX_EVIDENCE_RECORDS)
          throw new Refusal("ERR_REQUEST_TOO_LARGE", `the task has over ${MAX_EVIDENCE_RECORDS} records`);
      };
      for (const callerId of new Set([...rows.values()].flatMap((row) => row.caller_id ?? [])))
        for (const by of ["received", "other"] as const) add(await find(by, callerId), isOurs);
      const received = [...rows.values()].filter(({ kind }) => kind === "received");
      if (!isOurs) for (const id of new Set(received.map((row) => row.task_id))) add(await find("task", id), false);
      const tasks = new Map(received.map((row) => [row.caller_id, (JSON.parse(row.content) as MessageRecord).task_id]));
      return [...rows.values()]
        .sort((a, b) => a.created_at - b.created_at)
        .map(({ kind, caller_id, receipt, content }) => ({
          ...JSON.parse(content),
          for_task: kind === "sent" ? tasks.get(caller_id) : undefined,
          receipt: receipt ?? undefined,
        }));
    });
  }

  /** Drops the rows that are older than `retentionMs`, unless their task, or the task that they were sent for, remains. */
  async sweep(retentionMs: number): Promise<void> {
    const isNeeded = `SELECT 1 AS found FROM tasks WHERE id = ?2
      UNION ALL SELECT 1 FROM tasks WHERE id IN (SELECT task_id FROM evidence WHERE ${RECEIVED_FROM}) LIMIT 1`;
    const step = async (tx: Transaction): Promise<boolean> => {
      const before = this.time.cutoff(retentionMs);
      const sql = `SELECT created_at, id, task_id, caller_id FROM evidence WHERE used_at < ? LIMIT ${SWEEP_ROWS}`;
      const rows = await tx.all<Row>(sql, before);
      for (const { created_at, id, task_id, caller_id } of rows) {
        if (await tx.get(isNeeded, caller_id ?? NO_CALLER, task_id)) {
          await tx.run("UPDATE evidence SET used_at = ? WHERE id = ?", before + Math.min(retentionMs, RECHECK_MS), id);
          continue;
        }
        await tx.run("DELETE FROM evidence WHERE id = ?", id);
        await tx.run("DELETE FROM evidence_receipts WHERE created_at = ? AND id = ?", created_at, id);
      }
      return rows.length === SWEEP_ROWS;
    };
    while (await this.database.commit(step));
  }
}
