// Another process copies a frozen database while its owner goes on writing.

import { Database } from "bun:sqlite";
import { afterAll, expect, test } from "bun:test";
import { join } from "node:path";
import { fileStamp } from "../../src/lib/files.ts";
import { damageIn } from "../../src/store/sqlite/copies.ts";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { freeze } from "../../src/store/sqlite/freeze.ts";
import { cleanUp, run, tempFolder } from "../support/binary.ts";

afterAll(cleanUp);

async function open(path: string): Promise<SqliteDatabase> {
  const database = SqliteDatabase.open(path);
  await database.migrate({ name: "rows", steps: ["CREATE TABLE rows (body BLOB)"] });
  return database;
}

const append = (database: SqliteDatabase, bytes = 10): Promise<number> =>
  database.commit((tx) => tx.run("INSERT INTO rows VALUES (zeroblob(?))", bytes));

async function rowsInCopyOf({ path }: SqliteDatabase): Promise<number> {
  const copy = join(tempFolder(), "copy");
  await run(["cp", path as string, copy]);
  expect(damageIn(copy)).toBeUndefined();
  using database = new Database(copy);
  return database.query("SELECT count(*) FROM rows").values()[0]?.[0] as number;
}

test("the files of a group are from one moment, whichever of them is written first", async () => {
  const folder = tempFolder();
  const [first, second] = [await open(join(folder, "first")), await open(join(folder, "second"))];
  let isWriting = true;
  const writing = (async () => {
    while (isWriting) for (const database of [first, second]) await append(database);
  })();
  for (let round = 0; round < 10; round++) {
    const { thaw } = await freeze([round % 2 ? [first, second] : [second, first]]);
    expect([0, 1]).toContain((await rowsInCopyOf(first)) - (await rowsInCopyOf(second)));
    thaw();
  }
  isWriting = false;
  await writing;
  await Promise.all([first.close(), second.close()]);
});

test("a frozen file stays unchanged past the size at which its log is moved, and keeps its lock", async () => {
  const path = join(tempFolder(), "state");
  const database = await open(path);
  await append(database);
  const { stamps, thaw } = await freeze([[database]]);
  await append(database, 30_000_000);
  expect([await rowsInCopyOf(database), stamps]).toEqual([1, [fileStamp(path)]]);
  const script = `new (require("bun:sqlite").Database)(${JSON.stringify(path)}).run("SELECT * FROM rows")`;
  expect((await run([process.execPath, "-e", script])).stderr).toContain("database is locked");
  thaw();
  await append(database);
  expect(stamps).not.toEqual([fileStamp(path)]);
  await database.close();
});
