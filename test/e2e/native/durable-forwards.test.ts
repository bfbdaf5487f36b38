// A forward that was acknowledged is delivered once, or the audit says that it was not or may not have been.
import { afterAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { BINARY, cleanUp, eventually, freePort, run, tempFolder } from "../../support/binary.ts";
import type { Answered, Json } from "../../support/messages.ts";
import {
  dispatchOf,
  eventsOfChain,
  forward,
  obey,
  receive,
  SETTLE,
  startChain,
  withNative,
} from "../../support/native.ts";
import { connect, holdAnswers, type MockAgent, Site } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

const eventOf = (site: Site, chain: Answered, type: string): Promise<Json> =>
  eventually(() => eventsOfChain(site, chain).find(({ event_type }) => event_type === type));

const tree = (site: Site, chain: Answered): Promise<string> => site.must("audit", "--chain", chain.json.root_token_id);

interface Line {
  relay: Site;
  last: Site;
  atLast: MockAgent;
  /** Gives the relay 500, of which its agent forwards 300 to the last, which spends 120. */
  order(validForMs?: number): Promise<Answered>;
}

/** The last site is not started. */
async function line(engine: string): Promise<Line> {
  const [origin, relay, last] = await Promise.all([Site.init("origin"), Site.init("relay"), Site.init("last")]);
  if (engine === "PostgreSQL") await relay.usePostgres();
  await Promise.all([connect(withNative(relay), withNative(last)), connect(origin, relay)]);
  await last.add(origin);
  relay.agent(obey);
  await relay.start();
  const decide = forward("last", { ...SETTLE, spent: "120" }, { additional_predicates: { amount_max: 300 } });
  const order = async (validForMs?: number): Promise<Answered> => {
    const grant = { path: "/v1/agent/receive", predicates: { amount_max: "500" }, validForMs };
    const answer = await receive(relay, { decide }, origin.credentials(relay, grant));
    expect(answer.json.status).toBe("dispatched");
    return answer;
  };
  return { relay, last, atLast: last.agent(obey), order };
}

const sendersBudget = (site: Site, chain: Answered): Json[] =>
  eventsOfChain(site, chain).filter(({ event_type, side }) => event_type === "budget" && side === "sender");

describe.each(["SQLite", "PostgreSQL"])("on %s", (engine) => {
  test.concurrent("it outlasts a next hop that is down, and a kill, and its amount is reserved once", async () => {
    const { relay, last, atLast, order } = await line(engine);
    const waited = await order();
    await eventOf(relay, waited, "forward");
    expect(await tree(relay, waited)).toContain("not delivered yet");
    const justAcknowledged = await order();
    await relay.stop("SIGKILL");
    await Promise.all([last.start(), relay.start()]);

    for (const chain of [waited, justAcknowledged]) {
      expect(await dispatchOf(relay, chain)).toMatchObject({ result: "success" });
      expect(sendersBudget(relay, chain)).toMatchObject([{ amount_reserved: "300", amount_spent: "120" }]);
    }
    expect(atLast.calls.map(({ context }) => context.predicates.amount_max)).toEqual(["300", "300"]);
    expect(await tree(relay, waited)).not.toContain("not delivered yet");
  });

  test.concurrent("a kill while it is under way is audited as uncertain, with nothing sent again or released", async () => {
    const { relay, last, atLast, order } = await line(engine);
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

  test.concurrent("it ends as undelivered when its chain expires or its peer is blocked, and its amount is released", async () => {
    const { relay, order } = await line(engine);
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

test.concurrent("a next hop whose agent is busy gets it again, with the whole amount", async () => {
  const { relay, last, atLast, order } = await line("SQLite");
  atLast.behaviour = (call) => (atLast.calls.length === 1 ? new Response(null, { status: 429 }) : obey(call));
  await last.start();
  expect(await dispatchOf(relay, await order())).toMatchObject({ result: "success" });
  expect(atLast.calls.map(({ context }) => context.predicates.amount_max)).toEqual(["300", "300"]);
});

test.concurrent("one that waited during a backup is not sent again after the restore", async () => {
  const { relay, last, atLast, order } = await line("SQLite");
  const [chain, archive, folder] = [await order(), join(tempFolder(), "backup.tgz"), join(tempFolder(), "restored")];
  await relay.must("backup", archive);
  await last.start();
  await dispatchOf(relay, chain);
  await relay.stop();
  expect((await run([BINARY, "restore", archive, folder])).code).toBe(0);
  const restored = await relay.movedTo(folder, relay.made.config.replace(relay.folder, folder)).start();
  expect([(await dispatchOf(restored, chain)).delivery, atLast.calls.length]).toEqual(["uncertain", 1]);
});

test.concurrent("with its state only in memory, a stop audits what still waits as undelivered", async () => {
  const site = await VendorSite.create("plain");
  site.destination("down", site, { url: `http://127.0.0.1:${freePort()}/` }).edit((config) => delete config.a2a);
  site.agent(obey);
  await site.start();
  const chain = await startChain(site, forward("down"));
  await eventOf(site, chain, "forward");
  expect(await site.stop()).toBe(0);
  expect(await dispatchOf(site, chain)).toMatchObject({ delivery: "undelivered", failure_code: "ERR_SHUTTING_DOWN" });
});
