import { randomUUID } from "node:crypto";
import type { Database } from "../../src/store/database.ts";
import { SqliteDatabase } from "../../src/store/sqlite/database.ts";
import { onCleanUp } from "./binary.ts";
import { openEngine, sharedPostgres } from "./postgres.ts";

let sharedUrl: Promise<string> | undefined;

/** Two replicas' views of one new, empty PostgreSQL schema. */
export async function postgresPair(): Promise<[ReturnType<typeof openEngine>, ReturnType<typeof openEngine>]> {
  if (!sharedUrl) onCleanUp(() => (sharedUrl = undefined));
  sharedUrl ??= sharedPostgres().then((server) => server.createDatabase());
  const [url, schema] = [await sharedUrl, `test_${randomUUID().replaceAll("-", "")}`];
  return [openEngine(url, schema), openEngine(url, schema)];
}

/** For `describe.each`: the name of each engine, and a function that opens an empty database. It needs `cleanUp`. */
export const ENGINES: [name: string, open: () => Promise<Database>][] = [
  ["SQLite", async () => SqliteDatabase.inMemory(2 ** 26)],
  ["PostgreSQL", async () => (await postgresPair())[0]],
];
