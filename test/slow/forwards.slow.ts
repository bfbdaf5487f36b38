// The ends of a stored forward that take a lease, a chain's life or a restore to reach.
import { afterAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { BINARY, cleanUp, eventually, run, tempFolder } from "../support/binary.ts";
import { dispatchOf, obey } from "../support/native.ts";
import { forwardOutlastsOutageAndKill, relayLine, sendersBudget, tree } from "../support/relay-line.ts";
import { holdAnswers } from "../support/site.ts";

afterAll(cleanUp);

test("on PostgreSQL, a forward outlasts a next hop that is down, and a kill, and its amount is reserved once", () =>
  forwardOutlastsOutageAndKill("PostgreSQL"));

describe.each(["SQLite", "PostgreSQL"])("on %s", (engine) => {
  test("a kill while it is under way is audited as uncertain, with nothing sent again or released", async () => {
    const { relay, last, atLast, order } = await relayLine(engine);
    await last.start();
    const release = holdAnswers(atLast);
    const chain = await order();
    await eventually(() => atLast.calls.length);
    await relay.stop("SIGKILL");
    expect(await tree(relay, chain)).toContain("no outcome of that is in these files");
    release();
    await relay.start();
    expect(await dispatchOf(relay, chain)).toMatchObject({ result: "failure", delivery: "uncertain" });
    expect(await tree(relay, chain)).toContain("uncertain, may have been delivered");
    expect([atLast.calls.length, sendersBudget(relay, chain)]).toEqual([1, []]);
  });

  test("it ends as undelivered when its chain expires or its peer is blocked, and its amount is released", async () => {
    const { relay, order } = await relayLine(engine);
    const [brief, blocked] = [await order(3000), await order()];
    expect(await dispatchOf(relay, brief)).toMatchObject({
      delivery: "undelivered",
      failure_detail: "its chain expired before it could be sent: could not connect: ECONNREFUSED",
    });
    await relay.must("peer", "block", "last");
    expect(await dispatchOf(relay, blocked)).toMatchObject({
      delivery: "undelivered",
      failure_code: "ERR_ACCESS_DENIED",
    });
    for (const chain of [brief, blocked])
      expect(await eventually(() => sendersBudget(relay, chain)[0])).toMatchObject({ amount_returned: "300" });
  });
});

test("a next hop whose agent is busy gets it again, with the whole amount", async () => {
  const { relay, last, atLast, order } = await relayLine("SQLite");
  atLast.behaviour = (call) => (atLast.calls.length === 1 ? new Response(null, { status: 429 }) : obey(call));
  await last.start();
  expect(await dispatchOf(relay, await order())).toMatchObject({ result: "success" });
  expect(atLast.calls.map(({ context }) => context.predicates.amount_max)).toEqual(["300", "300"]);
});

test("one that waited during a backup is not sent again after the restore", async () => {
  const { relay, last, atLast, order } = await relayLine("SQLite");
  const [chain, archive, folder] = [await order(), join(tempFolder(), "backup.tgz"), join(tempFolder(), "restored")];
  await relay.must("backup", archive);
  await last.start();
  await dispatchOf(relay, chain);
  await relay.stop();
  expect((await run([BINARY, "restore", archive, folder])).code).toBe(0);
  const restored = await relay.movedTo(folder, relay.made.config.replace(relay.folder, folder)).start();
  expect([(await dispatchOf(restored, chain)).delivery, atLast.calls.length]).toEqual(["uncertain", 1]);
});
