// A worker is given only work that is still wanted, is given it once, and misses none after its state is put back.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { cpSync, readFileSync, rmSync } from "node:fs";
import { parse } from "yaml";
import { cleanUp, eventually, freePort, run, tempFolder } from "../support/binary.ts";
import { AT_ONCE, eventsAbout, eventsAt, heard, Requester, reply, workerSite } from "../support/hosted.ts";
import { answered, type Json, sendMessage } from "../support/messages.ts";
import { sharedPostgres } from "../support/postgres.ts";
import { connect, holdAnswers, Site } from "../support/site.ts";

afterAll(cleanUp);

function typesAbout(events: Json[], { id }: Json): string[] {
  return events.filter(({ payload }) => payload.taskId === id).map(({ type }) => type);
}

function openSeveral(caller: Requester, count: number): Promise<Json[]> {
  return Promise.all(Array.from({ length: count }, () => caller.open()));
}

/** Saves a stopped site's state as an operator's own tools would. Gives the function that puts it back. */
async function saveState(site: Site): Promise<() => Promise<unknown>> {
  const url = parse(readFileSync(site.made.config, "utf8")).sidecar.database_url;
  if (url) {
    const [server, name] = [await sharedPostgres(), new URL(url).pathname.slice(1)];
    await server.admin(`CREATE DATABASE saved TEMPLATE ${name}`);
    return async () => {
      await server.admin(`DROP DATABASE ${name} WITH (FORCE)`);
      await server.admin(`CREATE DATABASE ${name} TEMPLATE saved OWNER sidecar`);
    };
  }
  const copy = tempFolder();
  cpSync(site.path("state"), copy, { recursive: true });
  return async () => {
    rmSync(site.path("state"), { recursive: true });
    cpSync(copy, site.path("state"), { recursive: true });
  };
}

test("init and agent add give a hosted agent no handler unless one is named", async () => {
  const site = await Site.init("desk");
  const ports = ["--listen", `${freePort()}`, "--loopback-port", `${freePort()}`];
  const flags = ["--profile", "hosted", "--json"];
  const made = JSON.parse(
    (await run([site.binary, "init", `${tempFolder()}/new`, "--name", "a", ...flags, ...ports])).stdout,
  );
  expect(parse(readFileSync(made.config, "utf8")).a2a).not.toHaveProperty("local_handler_url");
  const added = JSON.parse(await site.must("agent", "add", "worker", ...flags));
  expect([added.name, added.handler_url]).toEqual(["worker", undefined]);
});

describe.each(["SQLite", "PostgreSQL"])("on %s", (engine) => {
  const onEngine = async (site: Site): Promise<Site> => (engine === "SQLite" ? site : site.usePostgres());
  let site: Site;
  let ada: Requester;

  beforeAll(async () => {
    site = await onEngine(await workerSite("desk"));
    ada = await Requester.withKey(site, "ada");
    await site.start();
  });

  test("the tasks of a revoked key are not handed out, even before they are canceled", async () => {
    const thief = await Requester.withKey(site, "thief");
    const stolen = await openSeveral(thief, 3);
    await thief.answer(stolen[0].id, { text: "and this" });
    const wanted = await ada.open();
    await site.must("key", "revoke", "thief");
    const atOnce = await eventsAt(site);
    expect(stolen.flatMap((task) => typesAbout(atOnce, task)).filter((type) => type !== "a2a.task.canceled")).toEqual(
      [],
    );
    for (const { id } of stolen) await heard(site, "a2a.task.canceled", ({ taskId }) => taskId === id);
    const later = await eventsAt(site);
    expect(stolen.map((task) => typesAbout(later, task))).toEqual(Array(3).fill(["a2a.task.canceled"]));
    expect(typesAbout(later, wanted)).toEqual(["a2a.task.created"]);
  });

  test("a suspension that keeps tasks holds their events until it is lifted", async () => {
    const { cursor } = (await site.paired("/v1/agent/events", {})).json;
    const { id } = await ada.open();
    await site.must("suspend", "--keep-tasks");
    expect((await site.paired("/v1/agent/events", { after: cursor })).json).toEqual({ events: [], cursor });
    const waiting = site.paired("/v1/agent/events", { after: cursor, wait_seconds: 30 });
    await site.must("resume");
    expect((await waiting).json.events).toMatchObject([{ payload: { taskId: id } }]);
  });

  test("a reader gets past any number of finished tasks in one request", async () => {
    const { cursor } = (await site.paired("/v1/agent/events", {})).json;
    await Promise.all((await openSeveral(ada, 210)).map(({ id }) => reply(site, id, "complete")));
    const { id } = await ada.open();
    const { events } = (await site.paired("/v1/agent/events", { after: cursor })).json;
    expect(events).toMatchObject([{ payload: { taskId: id } }]);
  });

  test.if(engine === "SQLite")("the library gives a slow worker no task that ended while it was busy", async () => {
    const cursor = (await eventsAt(site)).at(-1).id;
    const [first, second, third] = [await ada.open(), await ada.open(), await ada.open()];
    const events = site.client.events({ after: cursor });
    expect((await events.next()).value.payload.taskId).toBe(first.id);
    await Promise.all([site.must("task", "cancel", second.id), Bun.sleep(1100)]);
    expect((await events.next()).value.payload.taskId).toBe(third.id);
    await events.return(undefined);
  });

  test("after the state is put back, a later cursor is refused, an earlier one misses nothing, and no id repeats", async () => {
    const read = (after: string): ReturnType<Site["paired"]> => site.paired("/v1/agent/events", { after });
    const before = (await eventsAt(site)).at(-1).id;
    await site.stop();
    const putBack = await saveState(site);
    await site.start();
    await openSeveral(ada, 2);
    const lost = (await read(before)).json;
    await site.stop();
    await putBack();
    await site.start();

    expect((await read(lost.cursor)).status).toBe(410);
    const fresh = await openSeveral(ada, 3);
    for (const { id } of lost.events) {
      const { status, json } = await read(id);
      expect([status, json.error.detail]).toEqual([410, expect.stringContaining("put back")]);
    }
    const { events } = (await read(before)).json;
    expect(events.map(({ payload }: Json) => payload.taskId).sort()).toEqual(fresh.map(({ id }) => id).sort());
    expect(new Set([...events, ...lost.events].map(({ id }) => id)).size).toBe(5);
  });

  test("a message that missed its handler reaches no worker, costs nothing, and is delivered when repeated", async () => {
    const [desk, buyer] = await Promise.all([
      Site.init("desk", "--profile", "hosted").then(onEngine),
      Site.init("buyer"),
    ]);
    await connect(desk, buyer);
    await Promise.all([desk.start(), buyer.start()]);
    const waiting = desk.paired("/v1/agent/events", { wait_seconds: 30 });
    const request = sendMessage("pay", { contextId: "one" });
    const limits = { "x-aac-predicates": '{"amount_max":"500"}' };
    const send = async (): Promise<Json> => (await answered(buyer.mirror("desk", request, limits))).json.result.task;
    const missed = await send();
    expect(missed.status.message.parts.at(-1).data.error.type).toBe("agent_unreachable");
    expect((await buyer.client.send("desk", "pay", { predicates: { amount_max: 5 } })).spent).toBe("0");

    const agent = desk.agent();
    const delivered = await send();
    expect([delivered.status.state, (await send()).id]).toEqual(["TASK_STATE_COMPLETED", delivered.id]);
    expect(agent.calls.map(({ json }) => json.params.metadata["aac/history"])).toEqual([[]]);

    // Workers hear of a task once its handler has left it to them, or before a later message to it.
    const caller = await Requester.withKey(desk, "ada");
    agent.behaviour = () => new Response(null, { status: 202 });
    const release = holdAnswers(agent);
    const [plain, added] = [await caller.open("x".repeat(5000)), await caller.send("b", {}, AT_ONCE)];
    await eventually(() => agent.calls.length === 3);
    expect(await eventsAt(desk)).toEqual([]);
    await caller.answer(added.id, { text: "more" });
    expect(typesAbout((await waiting).json.events, added)).toEqual(["a2a.task.created", "a2a.task.message"]);
    release();
    expect((await heard(desk, "a2a.task.created", ({ taskId }) => taskId === plain.id)).parts[0].text).toHaveLength(
      5000,
    );
    expect(await eventsAbout(desk, added.id)).toHaveLength(2);
  });
});
