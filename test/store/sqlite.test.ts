import { Database } from "bun:sqlite";
import { afterAll, describe, expect, test } from "bun:test";
import { chmodSync, mkdirSync, readFileSync, renameSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { OperatorError } from "../../src/lib/errors.ts";
import { Store } from "../../src/store/sqlite/database.ts";
import { cleanUp, onCleanUp, type Ran, run, tempFolder } from "../support/binary.ts";
import { failure, refusal } from "../support/failures.ts";

afterAll(cleanUp);
const FORMAT = ["CREATE TABLE notes (text TEXT UNIQUE)"];
const UNAVAILABLE = "ERR_STATE_STORE_UNAVAILABLE";

const newPath = (): string => join(tempFolder(), "state.sqlite");
const add = (store: Store, text: string) => () => store.query("INSERT INTO notes VALUES (?)").run(text);
const notes = (store: Store): unknown[] => store.query("SELECT text FROM notes ORDER BY rowid").values().flat();

function open(path: string, format = FORMAT): Store {
  const store = Store.open(path);
  onCleanUp(() => store.close());
  store.migrate("notes", format);
  return store;
}

async function openingProblem(path: string, format = FORMAT): Promise<string> {
  return (await failure(OperatorError, () => open(path, format))).message;
}

function inAnotherProcess(path: string, script: string): Promise<Ran> {
  const source = JSON.stringify(join(import.meta.dir, "../../src/store/sqlite/database.ts"));
  const opening = `const store = (await import(${source})).Store.open(${JSON.stringify(path)});`;
  return run([process.execPath, "-e", opening + script]);
}

describe("opening", () => {
  test("the file and its log are private", () => {
    const path = newPath();
    open(path);
    expect([path, `${path}-wal`].map((file) => statSync(file).mode & 0o777)).toEqual([0o600, 0o600]);
  });

  test("there is one owner, until it closes", async () => {
    const path = newPath();
    const store = open(path);
    const held = store.query("SELECT * FROM notes");
    expect((await inAnotherProcess(path, "")).stderr).toContain(`Another process owns ${path}`);
    expect(held.all()).toEqual([]);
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
    await open(path).close();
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
    const first = open(path);
    first.write(add(first, "kept"));
    await first.close();
    const second = open(path, [...FORMAT, "ALTER TABLE notes ADD COLUMN more"]);
    expect(second.query("SELECT * FROM notes").values()).toEqual([["kept", null]]);
    await second.close();
    expect(await openingProblem(path)).toContain("holds notes in format 2, from a newer release");
  });
});

describe("committing", () => {
  test("the work of one turn is one commit", async () => {
    const path = newPath();
    const store = open(path);
    const logGrowth = async (count: number): Promise<number> => {
      const before = statSync(`${path}-wal`).size;
      await Promise.all(Array.from({ length: count }, (_, index) => store.durably(add(store, `${count} ${index}`))));
      return statSync(`${path}-wal`).size - before;
    };
    expect(await logGrowth(50)).toBe(await logGrowth(1));
    expect(notes(store)).toHaveLength(51);
  });

  test("what was committed survives kill -9, and what was only written does not appear", async () => {
    const path = newPath();
    await open(path).close();
    await inAnotherProcess(
      path,
      `const insert = store.query("INSERT INTO notes VALUES (?)");
      await store.commit(() => insert.run("committed"));
      store.write(() => insert.run("written"));
      process.kill(process.pid, "SIGKILL");`,
    );
    expect(notes(open(path))).toEqual(["committed"]);
  });

  test("a failed write fails all who shared its commit, and listeners see the rows that remain", async () => {
    const store = open(newPath());
    await store.commit(add(store, "old"));
    const seen: unknown[] = [];
    store.onRollback(() => seen.push(notes(store)));
    const outcomes = ["new", "old"].map((text) => refusal(() => store.commit(add(store, text))));
    expect(await Promise.all(outcomes)).toEqual([UNAVAILABLE, UNAVAILABLE]);
    expect(seen).toEqual([["old"]]);
    await store.commit(add(store, "later"));
    expect(notes(store)).toEqual(["old", "later"]);
  });

  test("work that declines leaves the others' alone", async () => {
    const store = open(newPath());
    const other = store.commit(add(store, "kept"));
    expect(() => store.write(() => JSON.parse("{"))).toThrow(SyntaxError);
    await other;
    expect(notes(store)).toEqual(["kept"]);
  });

  test("a full store refuses, and works again once there is room", async () => {
    const store = Store.inMemory(65_536);
    store.migrate("notes", FORMAT);
    await store.durably(add(store, "a".repeat(15_000)));
    expect(await refusal(() => store.durably(add(store, "b".repeat(15_000))))).toBe(UNAVAILABLE);
    await store.durably(() => store.query("DELETE FROM notes").run());
    await store.durably(add(store, "b".repeat(15_000)));
    expect(notes(store)).toHaveLength(1);
  });

  test("closing finishes pending work, may be repeated, and refuses later work", async () => {
    const path = newPath();
    const store = open(path);
    await Promise.all([store.durably(add(store, "pending")), store.close(), store.close()]);
    expect(await refusal(() => store.commit(add(store, "late")))).toBe(UNAVAILABLE);
    expect(notes(open(path))).toEqual(["pending"]);
  });
});
