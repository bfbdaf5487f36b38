// Adding, changing and removing agents, and what one agent's trouble means for the others.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { AddedAgent, bearer, reload } from "../../support/added-agent.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { Requester, reply } from "../../support/hosted.ts";
import { type Answered, answered, eventsOf, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { holdAnswers, type MockAgent, Site } from "../../support/site.ts";
import { keyPrincipal, streaming } from "../../support/task-agent.ts";
import { notifying, WebhookServer } from "../../support/webhook.ts";

let site: Site;
let steady: AddedAgent;
let steadyAgent: MockAgent;
const webhooks = new WebhookServer();

/** Calls an agent as the site's first agent, which every other admits. */
const call = (agent: Site): Promise<Answered> => site.call(agent);

async function added(name: string, ...flags: string[]): Promise<[AddedAgent, MockAgent]> {
  const agent = await AddedAgent.to(site, name, ...flags);
  return [agent, agent.agent()];
}

beforeAll(async () => {
  site = await Site.init("first");
  site.edit(({ a2a }) => Object.assign(a2a, { push: { allowed_origins: [webhooks.url] } }));
  site.agent();
  await site.start();
  [steady, steadyAgent] = await added("steady");
});
afterAll(cleanUp);

test("an agent is served as soon as it is added, and each agent is a destination of the others", async () => {
  expect(await site.must("send", "steady", "hello")).toBe("ok");
  expect(await site.must("send", "first", "hello", "--as", "steady")).toBe("ok");
  expect(steadyAgent.calls.at(-1)?.context.caller).toBe(site.id);
  const [peer] = await steady.client.peers();
  expect(peer).toMatchObject({ name: "first", mirror_url: `${steady.made.loopback_url}/peers/first/` });
  const events = site.audit().filter(({ event_type }) => event_type.startsWith("a2a_"));
  expect(events.map(({ event_type, agent }) => [event_type, agent])).toEqual([
    ["a2a_ingress", "steady"],
    ["a2a_egress", undefined],
    ["a2a_ingress", undefined],
    ["a2a_egress", "steady"],
  ]);
  const metrics = await (await fetch(`${site.made.loopback_url}/metrics`)).text();
  expect(metrics).toContain('aac_calls_total{route="a2a",code="ok",agent="steady"} 1');
});

test("a stream and a large reply pass from one agent to another", async () => {
  const worker = await AddedAgent.worker(site, "streamer");
  const events = eventsOf(await steady.mirror("streamer", streaming(sendMessage())));
  const { task } = (await events.next()).value.result;
  const text = "x".repeat(300_000);
  await reply(worker, task.id, "complete", text);
  expect(JSON.stringify(await Array.fromAsync(events))).toContain(text);
  expect((await answered(steady.mirror("streamer", rpc("GetTask", { id: task.id })))).text).toContain(text);
});

test("a call goes on while another agent is added, changed and removed, and only the removed one's calls end", async () => {
  const release = holdAnswers(steadyAgent);
  const before = steadyAgent.calls.length;
  const undisturbed = call(steady);
  await eventually(() => steadyAgent.calls.length > before);

  const [brief, briefAgent] = await added("brief");
  expect(verdict(await call(brief))).toBe("200");
  brief.edit(({ a2a }) => Object.assign(a2a, { profile: "hosted" }));
  await reload(site);
  expect((await call(brief)).json.result.task.status.state).toBe("TASK_STATE_COMPLETED");
  holdAnswers(briefAgent);
  const ended = call(brief);
  await eventually(() => briefAgent.calls.length === 3);
  const credentials = brief.credentials(steady);
  await site.must("agent", "remove", "brief");
  expect(verdict(await ended)).toBe("403 ERR_ACCESS_DENIED");
  expect(verdict(await call(brief))).toBe("404 ERR_ROUTE_NOT_FOUND");
  expect(verdict(await answered(steady.a2a(sendMessage(), credentials)))).toBe("403 ERR_ACCESS_DENIED");

  release();
  expect(verdict(await undisturbed)).toBe("200");
  expect(existsSync(brief.path("sidecar/workload.key"))).toBe(true);
  expect((await site.cli("agent", "add", "brief")).stderr).toContain("was removed");
  expect(JSON.parse(await site.must("agent", "list", "--json")).removed).toEqual(["brief"]);
});

test.each([
  ["steady", "already belongs"],
  ["first", "already belongs"],
  ["all", "reserved"],
  ["v1", "reserved"],
  ["../up", "NAME takes"],
])("the name %s is refused", async (name, problem) => {
  const { code, stderr } = await site.cli("agent", "add", name);
  expect([code > 0, stderr]).toEqual([true, expect.stringContaining(problem)]);
});

test("a dead handler and a flood stop only their own agent", async () => {
  const [flooded, floodedAgent] = await added("flooded");
  const release = holdAnswers(floodedAgent);
  const large = (to: Site): Promise<Answered> => site.call(to, sendMessage("x".repeat(7_000_000)));
  const held: Promise<Answered>[] = [];
  let refused: Answered | undefined;
  while (!refused) {
    held.push(large(flooded).then((answer) => (refused ??= answer)));
    await eventually(() => refused ?? floodedAgent.calls.length === held.length);
  }
  expect(verdict(refused)).toBe("503 ERR_A2A_OVERLOADED");
  expect(verdict(await large(steady))).toBe("200");
  release();
  await Promise.all(held);
  await floodedAgent.stop();
  expect([verdict(await call(flooded)), verdict(await call(steady))]).toEqual(["502 ERR_AGENT_UNREACHABLE", "200"]);
});

test("broken settings keep the old ones at a reload, and stop only that agent at a start", async () => {
  const [broken] = await added("broken");
  expect(verdict(await call(broken))).toBe("200");
  const good = readFileSync(broken.path("agent.yaml"), "utf8");
  writeFileSync(broken.path("agent.yaml"), `${good}  deadline_seconds: never\n`);
  await reload(site);
  expect(verdict(await call(broken))).toBe("200");
  await eventually(() => /old ones stay in use.*a2a\.deadline_seconds.*agent="broken"/.test(site.log));
  for (const command of ["check", "doctor", "renew"]) {
    const { code, stdout, stderr } = await site.cli(command);
    expect([command, code, stdout + stderr]).toEqual([
      command,
      1,
      expect.stringMatching(/agent broken[\s\S]*deadline_seconds/),
    ]);
  }

  await site.stop();
  await site.start();
  expect([verdict(await call(broken)), verdict(await call(steady))]).toEqual(["503 ERR_AGENT_UNAVAILABLE", "200"]);
  writeFileSync(broken.path("agent.yaml"), `\ufeff${good.replaceAll("\n", "\r\n")}\r\n\r\n`);
  await eventually(async () => (await call(broken)).status === 200);
});

test("renew reissues every agent's certificates, and the sidecar takes them up", async () => {
  const certificate = (): string => readFileSync(steady.path("sidecar/workload.crt"), "utf8");
  const old = certificate();
  const { certificates } = JSON.parse(await site.must("renew", "--force", "--json"));
  const renewed = certificates.filter(({ status }: Json) => status === "renewed").map(({ file }: Json) => file);
  expect(renewed).toContain(steady.path("sidecar/receipt.crt"));
  expect(renewed.filter((file: string) => /server\.crt|brief/.test(file))).toEqual([site.path("sidecar/server.crt")]);
  expect(certificate()).not.toBe(old);
  expect(await site.must("send", "first", "hello", "--as", "steady")).toBe("ok");
});

test("after a restart, an agent that gets no request still meets its deadlines and sends its notifications", async () => {
  const worker = await AddedAgent.worker(site, "sleeper");
  const key = await site.must("key", "create", "customer", "--for", "sleeper");
  const url = webhooks.newUrl();
  const { id } = await new Requester(keyPrincipal(worker, key)).send("hello", {}, notifying(url));
  await reply(worker, id, "ask_caller", "May I?", { approval: true, deadline_seconds: 2 });
  await site.stop("SIGKILL");
  await site.start();
  // The overdue question is denied, which puts the task back to work.
  await eventually(() => webhooks.states(url).join().endsWith("INPUT_REQUIRED,WORKING"));
  expect(verdict(await answered(worker.a2a(rpc("GetTask", { id }), bearer(key))))).toBe("200");
});

test("a shutdown waits for an added agent's call", async () => {
  const release = holdAnswers(steadyAgent);
  const before = steadyAgent.calls.length;
  const pending = call(steady);
  await eventually(() => steadyAgent.calls.length > before);
  const stopped = site.stop();
  await eventually(() => site.log.includes("stopping"));
  release();
  expect([verdict(await pending), await stopped]).toEqual(["200", 0]);
});
