// What every store relies on, on each engine. The stores' own tests also run on both.
import { afterAll, describe, expect, test } from "bun:test";
import { OperatorError } from "../../src/lib/errors.ts";
import { batched } from "../../src/store/batch.ts";
import type { Database, Schema, Transaction } from "../../src/store/database.ts";
import { cleanUp } from "../support/binary.ts";
import { ENGINES } from "../support/engines.ts";
import { failure, refusal } from "../support/failures.ts";

afterAll(cleanUp);

const NOTES: Schema = {
  name: "notes",
  steps: ["CREATE TABLE notes (id INTEGER PRIMARY KEY, text TEXT UNIQUE, number INTEGER, bytes BLOB)"],
};

const add = (text: string) => (tx: Transaction) => tx.run("INSERT INTO notes (text) VALUES (?)", text);

async function notes(database: Database, order = "id"): Promise<string[]> {
  const rows = await database.read((tx) => tx.all<{ text: string }>(`SELECT text FROM notes ORDER BY ${order}`));
  return rows.map((row) => row.text);
}

describe.each(ENGINES)("%s", (_, openEmpty) => {
  async function open(): Promise<Database> {
    const database = await openEmpty();
    await database.migrate(NOTES);
    return database;
  }

  test("values come back as they were written", async () => {
    const database = await open();
    const row = { text: "it's ? \0 \x01\x01\x02 😀", number: Number.MAX_SAFE_INTEGER, bytes: Uint8Array.of(0, 255) };
    const found = await database.commit(async (tx) => {
      await tx.run("INSERT INTO notes (text, number, bytes) VALUES (?, ?, ?)", row.text, row.number, row.bytes);
      await tx.run("INSERT INTO notes (text, number, bytes) VALUES (?, ?, ?)", null, null, null);
      return tx.all<typeof row>("SELECT text, number, bytes FROM notes ORDER BY id");
    });
    expect(found.map((one): unknown => ({ ...one, bytes: one.bytes && Uint8Array.from(one.bytes) }))).toEqual([
      row,
      { text: null, number: null, bytes: null },
    ]);
  });

  test("every form of parameter, count, sum and comparison gives the same", async () => {
    const database = await open();
    const answers = await database.commit(async (tx) => [
      await tx.run("INSERT INTO notes (text, number) VALUES (?2, ?1), ('?', ?)", 4, "a", 5),
      await tx.get("SELECT count(*) AS count, sum(coalesce(number, 0)) AS sum, max(number) > ? AS high FROM notes", 4),
      await tx.get("SELECT text FROM notes WHERE number = +? LIMIT +?", 5, 1),
      await tx.get("SELECT text FROM notes WHERE number > ?", 1e300),
      await tx.run("UPDATE notes SET number = 0 WHERE number"),
    ]);
    expect(answers).toEqual([2, { count: 2, sum: 9, high: 1 }, { text: "?" }, undefined, 2]);
  });

  test("text is ordered by its bytes", async () => {
    const database = await open();
    const sorted = ["B", "a", "a\0", "a\0b", "a\x01", "a\x02", "é", "\uffee", "😀"];
    await Promise.all(sorted.toReversed().map((text) => database.commit(add(text))));
    expect(await notes(database, "text")).toEqual(sorted);
  });

  test("units of work do not interleave, and run in the order of their calls", async () => {
    const database = await open();
    const addNext = async (tx: Transaction) => add(String((await tx.all("SELECT id FROM notes")).length))(tx);
    const numbers = Array.from({ length: 120 }, (_, index) => String(index));
    await Promise.all(numbers.map(() => database.commit(addNext)));
    expect(await notes(database)).toEqual(numbers);
  });

  test("work that throws leaves nothing behind, alone or beside other work", async () => {
    const database = await open();
    const failing = (tx: Transaction) => add("undone")(tx).then(() => JSON.parse("{"));
    await expect(database.commit(failing)).rejects.toThrow(SyntaxError);
    const results = await Promise.allSettled(
      [failing, add("a"), failing, add("b")].map((work) => database.commit(work)),
    );
    expect(results.map((result) => result.status)).toEqual(["rejected", "fulfilled", "rejected", "fulfilled"]);
    expect(await notes(database)).toEqual(["a", "b"]);
  });

  test("a statement that fails is a refusal, and the store goes on", async () => {
    const database = await open();
    await database.commit(add("once"));
    expect(await refusal(() => database.commit(add("once")))).toBe("ERR_STATE_STORE_UNAVAILABLE");
    await database.commitDurably(add("later"));
    expect(await notes(database)).toEqual(["once", "later"]);
  });

  test("a batch gives each item its own result, and an item that fails does so alone", async () => {
    const database = await open();
    const addOne = batched(
      (work) => database.commit(work),
      async (tx, texts: string[]) => {
        for (const text of texts) await add(text)(tx);
        if (texts.includes("7")) throw new RangeError();
        return texts.map((text) => `added ${text}`);
      },
    );
    const texts = Array.from({ length: 70 }, (_, index) => String(index));
    const results = await Promise.all(texts.map((text) => addOne(text).catch(() => "failed")));
    expect(results).toEqual(texts.map((text) => (text === "7" ? "failed" : `added ${text}`)));
    expect(await notes(database)).toHaveLength(69);
  });

  test("a later format keeps the rows, and an earlier release then refuses it", async () => {
    const database = await open();
    await database.commit(add("kept"));
    await database.migrate({ ...NOTES, steps: [...NOTES.steps, "ALTER TABLE notes ADD COLUMN more TEXT"] });
    expect(await database.read((tx) => tx.all("SELECT text, more FROM notes"))).toEqual([{ text: "kept", more: null }]);
    const { message } = await failure(OperatorError, () => database.migrate(NOTES));
    expect(message).toContain("holds notes in format 2, from a newer release");
  });

  test("closing finishes the work that has begun, and refuses later work", async () => {
    const database = await open();
    expect((await Promise.all([database.commitDurably(add("pending")), database.close()]))[0]).toBe(1);
    expect(await refusal(() => database.commit(add("late")))).toBe("ERR_STATE_STORE_UNAVAILABLE");
  });
});
