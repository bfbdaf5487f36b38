// Hosted tasks, streams and events on replicas that share PostgreSQL, and what happens when one of them or it goes away.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { chmodSync, writeFileSync } from "node:fs";
import { UNDELIVERED_HEADER } from "../../../src/lib/errors.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { AT_ONCE, eventsAbout, eventsAt, Requester, reply } from "../../support/hosted.ts";
import { agentMessage, envelope, eventsOf, resultFor, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { PostgresServer } from "../../support/postgres.ts";
import { Replica, startReplicas } from "../../support/replica.ts";
import { type Behaviour, holdAnswers, type MockAgent, Site } from "../../support/site.ts";
import { keyPrincipal, streaming } from "../../support/task-agent.ts";

/** A message with the text "later" is finished through the reply route. */
const handler: Behaviour = ({ json }) =>
  json.params.message.parts[0].text === "later"
    ? new Response(null, { status: 202 })
    : resultFor(json, { message: agentMessage("done") });

let database: PostgresServer;
let url: string;
let one: Replica;
let two: Replica;
let agent: MockAgent;
let atOne: Requester;
let atTwo: Requester;

beforeAll(async () => {
  let site: Site;
  [database, site] = await Promise.all([PostgresServer.start(), Site.init("helper", "--profile", "hosted")]);
  url = await database.createDatabase();
  // As an editor on Windows would save it.
  writeFileSync(site.path("database-url"), `\ufeff${url}?sslrootcert=${database.caFile}\r\n\r\n`);
  site.edit(({ sidecar }) => Object.assign(sidecar, { database_url_file: "database-url" }));
  [one, two, agent] = [Replica.of(site), Replica.of(site), site.agent(handler)];
  await startReplicas(one, two);
  const key = await one.must("key", "create", "ann");
  [atOne, atTwo] = [new Requester(keyPrincipal(one, key)), new Requester(keyPrincipal(two, key))];
});
afterAll(cleanUp);

test("one message that is sent to both at once makes one task, and runs once", async () => {
  const [message, before] = [sendMessage(), agent.calls.length];
  const answers = await Promise.all([atOne, atTwo, atOne, atTwo].map(({ call }) => call(message)));
  const tasks = answers.map(({ json }) => json.result.task);
  expect(tasks.map((task) => [task.id, task.status.state])).toEqual(
    Array(4).fill([tasks[0].id, "TASK_STATE_COMPLETED"]),
  );
  expect(agent.calls).toHaveLength(before + 1);
});

test("a stream sees every update in order, whichever replica wrote it", async () => {
  const events = eventsOf(await atOne.call.open(streaming(sendMessage("later"))));
  const { id } = (await events.next()).value.result.task;
  for (const [index, replica] of [two, one, two].entries()) await reply(replica, id, "progress", `step ${index}`);
  await reply(two, id, "complete");
  const seen = (await Array.fromAsync(events)).map(({ result }) => {
    const { status, artifact } = result.statusUpdate ?? result.artifactUpdate;
    return (artifact ?? status.message)?.parts[0].text ?? status.state;
  });
  expect(seen).toEqual(["step 0", "step 1", "step 2", "done", "TASK_STATE_COMPLETED"]);
});

test("a worker that waits at one replica hears of the other's task, and its cursor works at both", async () => {
  const { cursor } = (await one.paired("/v1/agent/events", { wait_seconds: 0 })).json;
  const waiting = one.paired("/v1/agent/events", { after: cursor, wait_seconds: 20 });
  const { id } = await atTwo.open("later");
  const heard = (await waiting).json;
  expect(heard.events).toMatchObject([{ type: "a2a.task.created", payload: { taskId: id } }]);
  expect((await two.paired("/v1/agent/events", { after: heard.cursor, wait_seconds: 0 })).json.events).toEqual([]);
  expect(await eventsAt(one)).toEqual(await eventsAt(two));
});

test("a cancel at one replica stops the handler call at the other", async () => {
  const [release, before] = [holdAnswers(agent), agent.calls.length];
  const { id } = await atOne.open();
  const call = await eventually(() => agent.calls[before]);
  expect((await atTwo.call(rpc("CancelTask", { id }))).json.result.status.state).toBe("TASK_STATE_CANCELED");
  await eventually(() => call.signal.aborted);
  release();
  expect((await eventsAbout(one, id)).map(({ type }) => type)).toEqual(["a2a.task.canceled"]);
});

test("the handler call of a killed replica ends as unknown, and a start leaves the other's calls alone", async () => {
  const [release, before] = [holdAnswers(agent), agent.calls.length];
  const lost = await atOne.open();
  await eventually(() => agent.calls.length === before + 1);
  await one.stop("SIGKILL");
  // This stands for the ten seconds after which the dead replica's lease runs out.
  await database.admin("UPDATE aac_agent.leases SET renewed_at = now() - interval '1 minute'", url);
  const living = await atTwo.open();
  await startReplicas(one);
  expect(JSON.stringify((await atTwo.reaches(lost.id, "FAILED")).status)).toContain("outcome_unknown");
  release();
  await atOne.reaches(living.id, "COMPLETED");
  expect(agent.calls).toHaveLength(before + 2);
});

test("TLS to the database stays on, whatever the environment says", async () => {
  await two.stop();
  const plain = `${url}?sslmode=disable`;
  await two.start({ env: { PGSSLMODE: "disable", DATABASE_URL: plain, POSTGRES_URL: plain } });
  const sql = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'sidecar'";
  expect(await database.admin(sql)).toEqual([{ ssl: true }]);
});

test("a message whose write failed is refused, and one whose commit went unanswered has an unknown outcome", async () => {
  const hangUp = "BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); PERFORM pg_sleep(1); END";
  await database.admin(`CREATE FUNCTION aac.hang_up() RETURNS trigger LANGUAGE plpgsql AS '${hangUp}'`, url);
  const [before, seen] = [agent.calls.length, [] as unknown[]];
  for (const when of ["IMMEDIATE", "DEFERRED"]) {
    const trigger = `hang_up AFTER INSERT ON aac_agent.hosted_tasks DEFERRABLE INITIALLY ${when} FOR EACH ROW`;
    await database.admin(`CREATE CONSTRAINT TRIGGER ${trigger} EXECUTE FUNCTION aac.hang_up()`, url);
    const answer = await atOne.call(sendMessage());
    await database.admin("DROP TRIGGER hang_up ON aac_agent.hosted_tasks", url);
    seen.push([verdict(answer), answer.headers.get(UNDELIVERED_HEADER)]);
  }
  expect(seen).toEqual([
    ["503 ERR_STATE_STORE_UNAVAILABLE", "false"],
    ["500 ERR_OUTCOME_WITHHELD", "false"],
  ]);
  expect(agent.calls).toHaveLength(before);
});

test("a replica that gets no answer about its policy refuses calls, and is not ready", async () => {
  const [thaw, before] = [await database.freeze(), agent.calls.length];
  try {
    await eventually(() => one.log.includes("did not answer in time"));
    expect([verdict(await atOne.call(sendMessage())), (await one.readiness()).status]).toEqual([
      "503 ERR_POLICY_UNAVAILABLE",
      503,
    ]);
  } finally {
    thaw();
  }
  await Promise.all([one.ready(), two.ready()]);
  expect(agent.calls).toHaveLength(before);
});

test("while the database is down nothing reaches the agent, and an answer that it gave meanwhile is kept", async () => {
  const [release, before] = [holdAnswers(agent), agent.calls.length];
  const blocking = atOne.send();
  const stream = eventsOf(await atTwo.call.open(streaming(sendMessage("later"))));
  await Promise.all([stream.next(), eventually(() => agent.calls.length === before + 2)]);
  await database.crash();
  release();

  expect(JSON.stringify(await Array.fromAsync(stream))).toContain("ERR_POLICY_UNAVAILABLE");
  for (const [replica, { call }] of [[one, atOne] as const, [two, atTwo] as const]) {
    expect((await replica.readiness()).status).toBe(503);
    expect(verdict(await call(sendMessage("hello", {}, AT_ONCE)))).toMatch(
      /^503 ERR_(POLICY|STATE_STORE)_UNAVAILABLE$/,
    );
    expect((await replica.dispatch(envelope("nobody"))).status).toBe(503);
  }
  const command = await one.cli("key", "revoke", "ann");
  expect([command.code, command.stderr.includes("PostgreSQL at 127.0.0.1")]).toEqual([1, true]);
  expect(agent.calls).toHaveLength(before + 2);

  await database.restart();
  expect((await blocking).status.state).toBe("TASK_STATE_COMPLETED");
  await Promise.all([one.ready(), two.ready()]);
  expect((await atTwo.send()).status.state).toBe("TASK_STATE_COMPLETED");
  expect(one.log + two.log + command.stderr).not.toContain("s3cret");
});

test("doctor finds a database password that any user may read", async () => {
  chmodSync(one.path("database-url"), 0o644);
  expect((await one.cli("doctor")).stdout).toContain("database-url is a secret that any user may read");
});

test("another site cannot use the database, and mistakes in its settings are named", async () => {
  const other = await Site.init("other");
  const problem = async (settings: object): Promise<string> =>
    (await other.edit(({ sidecar }) => Object.assign(sidecar, settings)).cli("check")).stderr;
  expect(await problem({ database_url: url })).toContain("Give each site a database of its own");
  expect(await problem({ database_url_file: one.path("database-url") })).toContain("keep one");
  const noFolder = { database_url_file: undefined, state_dir: undefined };
  expect(await problem(noFolder)).toContain("each replica still needs a folder");
});

test("a database that was emptied is refused, by a running replica and at a start", async () => {
  await database.admin("DROP SCHEMA aac CASCADE", url);
  await eventually(async () => (await one.readiness()).status === 503);
  await two.stop();
  await expect(two.start()).rejects.toThrow("it is another or it was emptied");
  expect(verdict(await atOne.call(sendMessage()))).toBe("503 ERR_POLICY_UNAVAILABLE");
});
