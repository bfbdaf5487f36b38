// What only the PostgreSQL engine has to get right: several replicas, and a server that can fail or be set up wrongly.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Proof } from "../../src/authority/proof.ts";
import type { SpiffeId } from "../../src/identity/spiffe.ts";
import { systemClock, unixSeconds } from "../../src/lib/clock.ts";
import { OperatorError } from "../../src/lib/errors.ts";
import type { Schema, Transaction } from "../../src/store/database.ts";
import { type Claim, IdempotencyStore } from "../../src/store/idempotency.ts";
import { LEASES_SCHEMA, PostgresLeases } from "../../src/store/postgres/leases.ts";
import { PostgresReplay } from "../../src/store/postgres/replay.ts";
import { parseDatabaseUrl } from "../../src/store/postgres/url.ts";
import { RetentionClock } from "../../src/store/retention-clock.ts";
import { SCHEMAS } from "../../src/store/schemas.ts";
import { cleanUp, eventually } from "../support/binary.ts";
import { TestClock } from "../support/clock.ts";
import { postgresPair } from "../support/engines.ts";
import { failure, refusal } from "../support/failures.ts";
import { openEngine, type PostgresServer, sharedPostgres } from "../support/postgres.ts";

const NOTES: Schema = { name: "notes", steps: ["CREATE TABLE notes (id INTEGER PRIMARY KEY, seen INTEGER UNIQUE)"] };
const UNAVAILABLE = "ERR_STATE_STORE_UNAVAILABLE";

let server: PostgresServer;
beforeAll(async () => {
  server = await sharedPostgres();
});
afterAll(cleanUp);

/** Stores how many rows it saw, so two units that overlap store the same number. */
async function addNext(tx: Transaction): Promise<void> {
  await tx.run("INSERT INTO notes (seen) VALUES (?)", (await tx.all("SELECT id FROM notes")).length);
}

describe("a database URL", () => {
  test.each([
    ["postgres://u:p@db.example/x", true],
    ["postgresql://u:p@10.0.0.1:6432/x?sslmode=require", true],
    ["postgres://u:p@127.0.0.1.example/x", true],
    ["postgres://u:p@127.0.0.1/x?sslrootcert=/ca.pem", true],
    ["postgres://u:p@127.0.0.999/x", true],
    ["postgres://u@localhost/x", false],
    ["postgres://u:p@[::1]/x?sslmode=disable", false],
  ])("%s uses TLS: %p", (url, usesTls) => expect(parseDatabaseUrl(url)).toMatchObject({ usesTls }));

  test.each([
    ["postgres://u:hunter2@db.example/x?sslmode=disable", "must use TLS"],
    ["postgres://u:hunter2@db.example/x?sslmode=prefer", "must use TLS"],
    ["postgres://u:hunter2@127.0.0.1/x?host=db.example", "only the parameters"],
    ["postgres://u:hunter2@db.example/x?options=-c%20synchronous_commit%3Doff", "only the parameters"],
    ["postgres://u:hunter2@db.example/x?sslrootcert=ca.pem", "absolute path"],
    ["postgres://u:hunter2@a.example,b.example/x", "the form"],
    ["postgres://u:hunter2%zz@db.example/x", "percent-encoded"],
    ["postgres://u:hunter2@db.example", "the form"],
    ["mysql://u:hunter2@db.example/x", "the form"],
  ])("%s is refused without being quoted", (url, reason) => {
    expect(parseDatabaseUrl(url)).toContain(reason);
    expect(parseDatabaseUrl(url)).not.toContain("hunter2");
  });
});

describe("two replicas", () => {
  test("start together, and create every store once", async () => {
    const pair = await postgresPair();
    await Promise.all(
      pair.map(async (database) => {
        for (const schema of SCHEMAS) await database.migrate(schema);
      }),
    );
    expect(await pair[0].read((tx) => tx.all("SELECT name FROM formats"))).toHaveLength(SCHEMAS.length);
  });

  test("take turns, and ids follow the order of their work", async () => {
    const [one, two] = await postgresPair();
    await one.migrate(NOTES);
    const add = async (index: number): Promise<void> => {
      for (let round = 0; round < 10; round++) await (index % 2 ? one : two).commit(addNext);
    };
    await Promise.all(Array.from({ length: 10 }, (_, index) => add(index)));
    const rows = await two.read((tx) => tx.all<{ seen: number }>("SELECT seen FROM notes ORDER BY id"));
    expect(rows.map((row) => row.seen)).toEqual(Array.from({ length: 100 }, (_, index) => index));
  });

  test("are not held up for long by one that freezes inside a transaction, whose work is then undone", async () => {
    const [one, two] = await postgresPair();
    await one.migrate(NOTES);
    const [begun, thawed] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()];
    const frozen = refusal(() =>
      one.commit((tx) =>
        addNext(tx)
          .then(begun.resolve)
          .then(() => thawed.promise),
      ),
    );
    await begun.promise;
    await two.commit(addNext);
    thawed.resolve();
    expect([await frozen, await one.read((tx) => tx.all("SELECT seen FROM notes"))]).toEqual([
      UNAVAILABLE,
      [{ seen: 0 }],
    ]);
  });

  test("share leases, which are renewed while they are held and pass on when their holder is gone", async () => {
    const [one, two] = await postgresPair();
    await one.migrate(LEASES_SCHEMA);
    const [mine, theirs] = [new PostgresLeases(one, 1500), new PostgresLeases(two, 1500)];
    const release = await mine.tryAcquire("a");
    expect([await mine.tryAcquire("a"), await theirs.tryAcquire("a")]).toEqual([undefined, undefined]);
    release?.();
    await eventually(() => theirs.tryAcquire("a"));
    const renewedAt = () => one.read((tx) => tx.get<{ at: string }>("SELECT renewed_at::text AS at FROM leases"));
    const first = await renewedAt();
    await eventually(async () => (await renewedAt())?.at !== first?.at);
    expect(await one.read((tx) => mine.isHeld(tx, "a"))).toBe(true);
    await two.close();
    (await eventually(() => mine.tryAcquire("a")))();
  });

  test("give one answer for a dispatch, even when one of them gave up waiting for the other", async () => {
    const clock = new TestClock();
    const limits = { retentionMs: 60_000, maxEntries: 9, maxBodyBytes: 999, maxReservedBytes: 9999 };
    const [one, two] = (await Promise.all(
      (
        await postgresPair()
      ).map((database) => IdempotencyStore.open(database, () => limits, new RetentionClock(clock))),
    )) as [IdempotencyStore, IdempotencyStore];
    const request = { key: Buffer.from("a"), fingerprint: Buffer.from("f"), timeoutMs: 1000 };
    const claim = (await one.begin(request)).claim as Claim;
    expect(await refusal(() => two.begin(request))).toBe("ERR_EGRESS_DISPATCH_IN_PROGRESS");
    clock.advance(1000);
    const { retained } = await two.begin(request);
    expect(retained?.status).toBe(502);
    expect<unknown>(await claim.retain({ status: 200, body: Buffer.from("late") })).toEqual(retained);
    await claim.release();
    expect((await two.begin(request)).retained).toEqual(retained);
  });
});

describe("used proofs", () => {
  function proof(ageSeconds = 0): Proof {
    const issuedAt = unixSeconds(systemClock) - ageSeconds;
    return { presenter: "spiffe://a.example/agent" as SpiffeId, jti: randomUUID(), issuedAt, expiresAt: issuedAt + 60 };
  }
  const outcome = (guard: PostgresReplay, presented: Proof): Promise<string> =>
    guard.claim(presented).then(
      () => "ok",
      (error) => error.code,
    );

  test("of many claims of the same proofs at two replicas, one wins each", async () => {
    const guards = await Promise.all((await postgresPair()).map((one) => PostgresReplay.open(one, systemClock)));
    const proofs = Array.from({ length: 40 }, () => proof());
    const claims = guards.flatMap((guard) => [...proofs, ...proofs.toReversed()].map((one) => outcome(guard, one)));
    expect((await Promise.all(claims)).sort()).toEqual([
      ...Array(120).fill("ERR_DPOP_REPLAY"),
      ...Array(40).fill("ok"),
    ]);
  });

  test("a proof stays refused after its claim is swept away", async () => {
    const [database] = await postgresPair();
    const guard = await PostgresReplay.open(database, systemClock, 0);
    const [old, fresh] = [proof(200), proof()];
    expect([await outcome(guard, old), await outcome(guard, fresh)]).toEqual(["ok", "ok"]);
    await guard.sweep();
    await guard.sweep();
    expect(await database.read((tx) => tx.all("SELECT key FROM used_proofs"))).toHaveLength(1);
    expect([await outcome(guard, old), await outcome(guard, fresh)]).toEqual(Array(2).fill("ERR_DPOP_REPLAY"));
  });

  test("an epoch that a clock an hour ahead began is begun again, with the usual quarantine", async () => {
    const [database] = await postgresPair();
    await PostgresReplay.open(database, new TestClock(Date.now() + 3_600_000));
    const clock = new TestClock(Date.now());
    const guard = await PostgresReplay.open(database, clock);
    expect(await outcome(guard, proof())).toBe("ERR_REPLAY_AUTHORITY_QUARANTINED");
    clock.advance(32_000);
    expect(await outcome(guard, proof(-32))).toBe("ok");
  });

  test("a standby takes no claim, and once it is promoted no proof from before then is accepted", async () => {
    const [database] = await postgresPair();
    let skippedMs = 0;
    const clock = { ...systemClock, now: () => systemClock.now() + skippedMs };
    // The sender of `ahead` has a clock that is as far ahead as is allowed.
    const [guard, earlier, ahead] = [await PostgresReplay.open(database, clock, 0), proof(), proof(-30)];
    writeFileSync(join(server.folder, "data/standby.signal"), "");
    await server.restart();
    expect([await outcome(guard, earlier), await guard.ready()]).toEqual(["ERR_REPLAY_AUTHORITY_UNAVAILABLE", false]);
    expect((await failure(OperatorError, () => database.migrate(NOTES))).message).toContain("is a standby");
    await server.admin("SELECT pg_promote()");
    for (const presented of [earlier, ahead, proof()])
      expect(await outcome(guard, presented)).toBe("ERR_REPLAY_AUTHORITY_QUARANTINED");
    skippedMs = 31_000;
    expect([await outcome(guard, ahead), await outcome(guard, proof(-31))]).toEqual(["ERR_DPOP_REPLAY", "ok"]);
  });
});

describe("the server", () => {
  const problemWith = async (url: string): Promise<string> =>
    (await failure(OperatorError, () => openEngine(url, "test").migrate(NOTES))).message;

  test("is verified when TLS is in use, and a wrong password is never written out", async () => {
    const url = await server.createDatabase();
    const database = openEngine(`${url}?sslrootcert=${server.caFile}`, "test");
    expect(await database.read((tx) => tx.get("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))).toEqual({
      ssl: 1,
    });
    expect(await problemWith(`${url}?sslmode=require`)).toContain("sslrootcert");
    const misnamed = `${url.replace("127.0.0.1", "localhost")}?sslrootcert=${server.caFile}`;
    expect(await problemWith(misnamed)).toContain("must name the host");
    const refused = await problemWith(url.replace("s3cret", "mistaken"));
    expect([refused.includes("user or password"), refused.includes("mistaken")]).toEqual([true, false]);
  });

  test("cannot turn off synchronous commits for the sidecar", async () => {
    const url = await server.createDatabase();
    await server.admin(`ALTER DATABASE ${new URL(url).pathname.slice(1)} SET synchronous_commit = off`);
    const setting = await openEngine(url, "test").commit((tx) => tx.get("SHOW synchronous_commit"));
    expect(setting).toEqual({ synchronous_commit: "on" });
  });

  test("is refused without fsync or TLS, or while it is down, and has lost nothing when it is back", async () => {
    const url = await server.createDatabase();
    const database = openEngine(url, "test");
    await database.migrate(NOTES);
    await database.commit(addNext);
    await server.crash();
    expect(await refusal(() => database.commit(addNext))).toBe(UNAVAILABLE);
    await server.restart({ fsync: "off", ssl: "off" });
    expect(await refusal(() => database.commit(addNext))).toBe(UNAVAILABLE);
    expect(await problemWith(url)).toContain("Set fsync = on");
    expect(await problemWith(`${url}?sslrootcert=${server.caFile}`)).toContain("Turn on ssl");
    await server.restart();
    await database.commit(addNext);
    expect(await database.read((tx) => tx.all("SELECT seen FROM notes"))).toEqual([{ seen: 0 }, { seen: 1 }]);
  });
});

test("`state import` knows every store that SQLite may hold", async () => {
  const folder = join(import.meta.dir, "../../src/store");
  const modules = await Promise.all(
    [...new Bun.Glob("*.ts").scanSync(folder)].map((file) => import(join(folder, file))),
  );
  const declared = modules.flatMap((module) =>
    Object.entries<Schema>(module).filter(([name]) => name.endsWith("_SCHEMA")),
  );
  const unlisted = declared.filter(([, schema]) => !SCHEMAS.includes(schema)).map(([, schema]) => schema.name);
  // The journal of proofs has its own step in the import, a clock's history is not copied, and two exist only in PostgreSQL.
  expect(unlisted.sort()).toEqual(["clock", "rate_counts", "replay", "task_updates"]);
});
