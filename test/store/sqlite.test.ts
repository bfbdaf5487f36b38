import { Database } from "bun:sqlite";
import { afterAll, describe, expect, test } from "bun:test";
import { chmodSync, mkdirSync, readFileSync, renameSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { OperatorError } from "../../src/lib/errors.ts";
import type { Transaction } from "../../src/store/database.ts";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { cleanUp, onCleanUp, type Ran, run, tempFolder } from "../support/binary.ts";
import { failure, refusal } from "../support/failures.ts";

afterAll(cleanUp);
const FORMAT = ["CREATE TABLE notes (text TEXT UNIQUE)"];
const UNAVAILABLE = "ERR_STATE_STORE_UNAVAILABLE";

const newPath = (): string => join(tempFolder(), "state.sqlite");
const add = (text: string) => (tx: Transaction) => tx.run("INSERT INTO notes VALUES (?)", text);
const notes = async (store: SqliteDatabase): Promise<string[]> =>
  (await store.read((tx) => tx.all<{ text: string }>("SELECT text FROM notes ORDER BY rowid"))).map((row) => row.text);

async function open(path: string, steps = FORMAT): Promise<SqliteDatabase> {
  const store = SqliteDatabase.open(path);
  onCleanUp(() => store.close());
  await store.migrate({ name: "notes", steps });
  return store;
}

async function openingProblem(path: string, format = FORMAT): Promise<string> {
  return (await failure(OperatorError, () => open(path, format))).message;
}

function inAnotherProcess(path: string, script: string): Promise<Ran> {
  const source = JSON.stringify(join(import.meta.dir, "../../src/store/sqlite/database.ts"));
  const opening = `const store = (await import(${source})).SqliteDatabase.open(${JSON.stringify(path)});`;
  return run([process.execPath, "-e", opening + script]);
}

describe("opening", () => {
  test("the file and its log are private", async () => {
    const path = newPath();
    await open(path);
    expect([path, `${path}-wal`].map((file) => statSync(file).mode & 0o777)).toEqual([0o600, 0o600]);
  });

  test("there is one owner, until it closes", async () => {
    const path = newPath();
    const store = await open(path);
    expect((await inAnotherProcess(path, "")).stderr).toContain(`Another process owns ${path}`);
    expect(await notes(store)).toEqual([]);
    await store.close();
    expect(await inAnotherProcess(path, "")).toMatchObject({ code: 0 });
  });

  test.each<[string, (path: string) => void]>([
    ["Other users may read or write", (path) => chmodSync(path, 0o640)],
    ["is read-only", (path) => chmodSync(path, 0o400)],
    ["is empty", (path) => truncateSync(path, 0)],
    ["corrupt or truncated", (path) => truncateSync(path, 5000)],
    ["corrupt or truncated", (path) => writeFileSync(path, "x".repeat(8192))],
    [
      "not a state file of this program",
      (path) => {
        using other = new Database(path);
        other.run("PRAGMA application_id = 0");
      },
    ],
  ])("a bad file is refused and left as it is: %s", async (problem, damage) => {
    const path = newPath();
    await (await open(path)).close();
    damage(path);
    const before = readFileSync(path);
    expect(await openingProblem(path)).toContain(problem);
    expect(readFileSync(path).equals(before)).toBe(true);
  });

  test("a missing folder, a folder in its place and a log without its file are refused", async () => {
    const path = newPath();
    expect(await openingProblem(join(path, "below"))).toContain("does not exist");
    mkdirSync(path);
    expect(await openingProblem(path)).toContain("is not a file");
    renameSync(path, `${path}-wal`);
    expect(await openingProblem(path)).toContain("is missing, but");
  });

  test("a later format keeps the rows, and an earlier release then refuses the file", async () => {
    const path = newPath();
    const first = await open(path);
    void first.commit(add("kept"));
    await first.close();
    const second = await open(path, [...FORMAT, "ALTER TABLE notes ADD COLUMN more"]);
    expect(await second.read((tx) => tx.all("SELECT * FROM notes"))).toEqual([{ text: "kept", more: null }]);
    await second.close();
    expect(await openingProblem(path)).toContain("holds notes in format 2, from a newer release");
  });
});

describe("committing", () => {
  test("the work of one turn is one commit", async () => {
    const path = newPath();
    const store = await open(path);
    const logGrowth = async (count: number): Promise<number> => {
      const before = statSync(`${path}-wal`).size;
      await Promise.all(Array.from({ length: count }, (_, index) => store.commitDurably(add(`${count} ${index}`))));
      return statSync(`${path}-wal`).size - before;
    };
    expect(await logGrowth(50)).toBe(await logGrowth(1));
    expect(await notes(store)).toHaveLength(51);
  });

  test("what was committed survives kill -9, and what was only written does not appear", async () => {
    const path = newPath();
    await (await open(path)).close();
    await inAnotherProcess(
      path,
      `const insert = "INSERT INTO notes VALUES (?)";
      await store.commit((tx) => tx.run(insert, "committed"));
      store.commit(async (tx) => (await tx.run(insert, "written")) && process.kill(process.pid, "SIGKILL"));`,
    );
    expect(await notes(await open(path))).toEqual(["committed"]);
  });

  test("a failed write fails all who shared its commit", async () => {
    const store = await open(newPath());
    await store.commit(add("old"));
    const outcomes = ["new", "old"].map((text) => refusal(() => store.commit(add(text))));
    expect(await Promise.all(outcomes)).toEqual([UNAVAILABLE, UNAVAILABLE]);
    await store.commit(add("later"));
    expect(await notes(store)).toEqual(["old", "later"]);
  });

  test("work that throws leaves nothing behind, and leaves the others' alone", async () => {
    const store = await open(newPath());
    const other = store.commit(add("kept"));
    await expect(store.commit((tx) => add("undone")(tx).then(() => JSON.parse("{")))).rejects.toThrow(SyntaxError);
    await other;
    expect(await notes(store)).toEqual(["kept"]);
  });

  test("units of work do not interleave", async () => {
    const store = await open(newPath());
    const addNext = async (tx: Transaction) => add(String((await tx.all("SELECT * FROM notes")).length))(tx);
    await Promise.all([1, 2, 3].map(() => store.commit(addNext)));
    expect(await notes(store)).toEqual(["0", "1", "2"]);
  });

  test("a full store refuses, and works again once there is room", async () => {
    const store = SqliteDatabase.inMemory(65_536);
    await store.migrate({ name: "notes", steps: FORMAT });
    await store.commitDurably(add("a".repeat(15_000)));
    expect(await refusal(() => store.commitDurably(add("b".repeat(15_000))))).toBe(UNAVAILABLE);
    await store.commitDurably((tx) => tx.run("DELETE FROM notes"));
    await store.commitDurably(add("b".repeat(15_000)));
    expect(await notes(store)).toHaveLength(1);
  });

  test("closing finishes pending work, may be repeated, and refuses later work", async () => {
    const path = newPath();
    const store = await open(path);
    await Promise.all([store.commitDurably(add("pending")), store.close(), store.close()]);
    expect(await refusal(() => store.commit(add("late")))).toBe(UNAVAILABLE);
    expect(await notes(await open(path))).toEqual(["pending"]);
  });
});
