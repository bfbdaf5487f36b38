// A start does not read the whole of a large state file, but damage that has been met once stops every later start.
import { Database } from "bun:sqlite";
import { afterAll, expect, test } from "bun:test";
import { closeSync, existsSync, openSync, readSync, statSync, truncateSync, writeSync } from "node:fs";
import { join } from "node:path";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { cleanUp, tempFolder } from "../support/binary.ts";
import { refusal } from "../support/failures.ts";

afterAll(cleanUp);

const PAGE = 4096;

/** Writes `bytes` over one page, and gives what was there. */
function replacePage(path: string, page: number, bytes: Buffer): Buffer {
  const [fd, before] = [openSync(path, "r+"), Buffer.alloc(PAGE)];
  readSync(fd, before, 0, PAGE, (page - 1) * PAGE);
  writeSync(fd, bytes, 0, PAGE, (page - 1) * PAGE);
  closeSync(fd);
  return before;
}

test("damage in a large file is found at its start or when it is read, and is not forgotten", async () => {
  const path = join(tempFolder(), "state.sqlite");
  await SqliteDatabase.open(path).close();
  const filling = new Database(path);
  filling.run(`PRAGMA journal_mode = OFF; CREATE TABLE notes (body BLOB); INSERT INTO notes
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 70000) SELECT zeroblob(3000) FROM n`);
  const root = filling.query("SELECT rootpage FROM sqlite_schema WHERE name = 'notes'").values()[0]?.[0] as number;
  filling.close();
  const [damage, middle] = [Buffer.alloc(PAGE, 0xff), 40_000];
  const expectRefusal = (): void => expect(() => SqliteDatabase.open(path)).toThrow("is corrupt or truncated");

  const rootPage = replacePage(path, root, damage);
  expectRefusal();
  replacePage(path, root, rootPage);

  const middlePage = replacePage(path, middle, damage);
  const store = SqliteDatabase.open(path);
  expect(await refusal(() => store.read((tx) => tx.get("SELECT count(*) FROM notes")))).toBe(
    "ERR_STATE_STORE_UNAVAILABLE",
  );
  await store.close();
  expectRefusal();
  replacePage(path, middle, middlePage);
  await SqliteDatabase.open(path).close();
  expect(existsSync(`${path}.damaged`)).toBe(false);

  truncateSync(path, statSync(path).size - PAGE);
  expectRefusal();
});
