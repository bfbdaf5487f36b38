import type { JsonObject } from "../lib/json/admit.ts";
import type { Budget, Reservation } from "./budget.ts";
import type { Schema, Transaction } from "./database.ts";

/** Amounts can pass what a double holds, so they are stored as decimal text, alone or inside JSON. */
export const LEDGER_SCHEMA: Schema = {
  name: "ledger",
  steps: [
    `CREATE TABLE ledger_accounts (name TEXT PRIMARY KEY, reserved TEXT NOT NULL, spent TEXT NOT NULL, expires_at INTEGER NOT NULL);
     CREATE INDEX ledger_accounts_by_expiry ON ledger_accounts (expires_at);
     CREATE TABLE ledger_budgets (id TEXT PRIMARY KEY, task_id TEXT, expires_at INTEGER NOT NULL, content TEXT NOT NULL);
     CREATE INDEX ledger_budgets_by_task ON ledger_budgets (task_id) WHERE task_id IS NOT NULL;
     CREATE INDEX ledger_budgets_by_expiry ON ledger_budgets (expires_at);
     CREATE TABLE ledger_spends (id TEXT PRIMARY KEY, amount TEXT NOT NULL, expires_at INTEGER NOT NULL);
     CREATE INDEX ledger_spends_by_expiry ON ledger_spends (expires_at);
     CREATE TABLE ledger_sends (id TEXT PRIMARY KEY, expires_at INTEGER NOT NULL, content TEXT NOT NULL);
     CREATE INDEX ledger_sends_by_expiry ON ledger_sends (expires_at)`,
  ],
};

const SWEEP_ROWS = 500;
const AMOUNT_FIELDS = ["amount", "spent", "outstanding", "settled", "final"];

/** A limit that many reservations share: one hop of a chain at this agent, or one period of a class's budget. */
export interface Account {
  name: string;
  limit: bigint;
  /** When nothing more can be charged to it, in Unix milliseconds. */
  expiresAt: number;
}

/** An amount that this agent gave to a peer. */
export interface Send {
  /** The id of the token that carries it. */
  tokenId: string;
  rootTokenId: string;
  audience: string;
  requestHash: string;
  amount: bigint;
  /** The reservation that it was taken from, if it was passed on. */
  source?: { budgetId: string; index: number };
  /** The period of its class's budget, if it started a chain under one. */
  account?: string;
  /** How many later sends would have had the same token. */
  repeats?: number;
  /** What the peer spent of it, once that is known. */
  final?: bigint;
}

/** A replacer would do the same, and would keep `JSON.stringify` off its fast path. */
function withDecimals(value: Reservation | Send): JsonObject {
  const stored: JsonObject = { ...value };
  for (const field of AMOUNT_FIELDS) if (typeof stored[field] === "bigint") stored[field] = String(stored[field]);
  return stored;
}

function withAmounts<T>(stored: JsonObject): T {
  for (const field of AMOUNT_FIELDS) if (typeof stored[field] === "string") stored[field] = BigInt(stored[field]);
  return stored as T;
}

function decodeBudget({ content }: { content: string }): Budget {
  const budget = JSON.parse(content);
  return { ...budget, reservations: budget.reservations.map(withAmounts<Reservation>) };
}

/** The ledger's tables within one transaction. */
export class LedgerRows {
  constructor(
    private readonly tx: Transaction,
    /** Budgets and sends are kept until then, so that a late reader of a task still gets its receipt. */
    private readonly keepUntil: number,
  ) {}

  async balance(name: string): Promise<{ reserved: bigint; spent: bigint }> {
    const row = await this.tx.get<{ reserved: string; spent: string }>(
      "SELECT reserved, spent FROM ledger_accounts WHERE name = ?",
      name,
    );
    return { reserved: BigInt(row?.reserved ?? 0), spent: BigInt(row?.spent ?? 0) };
  }

  /** Sets what is reserved in an account. */
  async putReserved({ name, expiresAt }: Account, reserved: bigint): Promise<void> {
    const sql = "INSERT INTO ledger_accounts VALUES (?1, ?2, '0', ?3) ON CONFLICT (name) DO UPDATE SET reserved = ?2";
    await this.tx.run(sql, name, String(reserved), expiresAt);
  }

  /** Ends a reservation of `amount` in an account, of which `cost` was spent. */
  async settle(name: string, amount: bigint, cost: bigint): Promise<void> {
    const { reserved, spent } = await this.balance(name);
    await this.tx.run(
      "UPDATE ledger_accounts SET reserved = ?, spent = ? WHERE name = ?",
      String(reserved - amount),
      String(spent + cost),
      name,
    );
  }

  async budget(id: string): Promise<Budget | undefined> {
    const row = await this.tx.get<{ content: string }>("SELECT content FROM ledger_budgets WHERE id = ?", id);
    return row && decodeBudget(row);
  }

  /** A task has several budgets only if its agent answered several new messages with that one task. */
  async budgetsOfTask(taskId: string): Promise<Budget[]> {
    const sql = "SELECT content FROM ledger_budgets WHERE task_id = +? ORDER BY id";
    return (await this.tx.all<{ content: string }>(sql, taskId)).map(decodeBudget);
  }

  /** A budget keeps the task that it was first given. */
  async putBudget(budget: Budget, taskId?: string): Promise<void> {
    const sql = `INSERT INTO ledger_budgets VALUES (?1, ?2, ?3, ?4) ON CONFLICT (id) DO UPDATE
      SET task_id = coalesce(ledger_budgets.task_id, ?2), content = ?4`;
    const content = JSON.stringify({ ...budget, reservations: budget.reservations.map(withDecimals) });
    await this.tx.run(sql, budget.id, taskId ?? null, this.keepUntil, content);
  }

  async recordedSpend(budgetId: string, id: string): Promise<bigint | undefined> {
    const row = await this.tx.get<{ amount: string }>(
      "SELECT amount FROM ledger_spends WHERE id = ?",
      `${budgetId} ${id}`,
    );
    return row && BigInt(row.amount);
  }

  async putSpend(budgetId: string, id: string, amount: bigint): Promise<void> {
    await this.tx.run(
      "INSERT INTO ledger_spends VALUES (?, ?, ?)",
      `${budgetId} ${id}`,
      String(amount),
      this.keepUntil,
    );
  }

  async send(tokenId: string): Promise<Send | undefined> {
    const row = await this.tx.get<{ content: string }>("SELECT content FROM ledger_sends WHERE id = ?", tokenId);
    return row && withAmounts<Send>(JSON.parse(row.content));
  }

  async putSend(send: Send): Promise<void> {
    const sql = "INSERT INTO ledger_sends VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET content = ?3";
    await this.tx.run(sql, send.tokenId, this.keepUntil, JSON.stringify(withDecimals(send)));
  }

  /** Drops a bounded number of rows that expired before `beforeMs`, and says whether more may be due. */
  async sweep(beforeMs: number): Promise<boolean> {
    let most = 0;
    for (const [table, key] of Object.entries({ accounts: "name", budgets: "id", spends: "id", sends: "id" })) {
      const expired = `SELECT ${key} FROM ledger_${table} WHERE expires_at < ? LIMIT ${SWEEP_ROWS}`;
      most = Math.max(most, await this.tx.run(`DELETE FROM ledger_${table} WHERE ${key} IN (${expired})`, beforeMs));
    }
    return most === SWEEP_ROWS;
  }
}
