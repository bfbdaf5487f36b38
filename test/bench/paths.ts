// The paths beside a warm call that is answered with a message, each against its peer.
import { agentAsHuman } from "../../src/authority/human.ts";
import { cpuTime, fire, percentile, type Shot } from "../support/load.ts";
import { asBytes, type Json, rpc, sendMessage } from "../support/messages.ts";
import { Site } from "../support/site.ts";
import { figure, printTable } from "../support/table.ts";
import { type Contender, compare, IS_QUICK, scaled, shotsOf } from "./measure.ts";
import { ifInstalled, receiverFor } from "./receiving.ts";
import { Rivals } from "./rivals.ts";
import { PACED_EVENTS } from "./servers/behaviours.ts";
import { a2aShot, asking, inbound, newKey, siteWithAgent, startPinned, TEXT, withRequests } from "./stage.ts";

const COLD_CALLS = 200;
const PROGRESS_EVENTS = 1000;

async function resultOf({ url, ca }: Contender, shot: Shot): Promise<Json> {
  const response = await fetch(url, { method: "POST", ...shot, tls: { ca } });
  return ((await response.json()) as Json).result;
}

/** A running site with an API key, and calls with that key. */
async function keyed(name: string, ...flags: string[]): Promise<[Contender, Site, Record<string, string>]> {
  const site = await siteWithAgent("receiver", ...flags);
  const key = await newKey(site);
  await startPinned(site);
  return [inbound(name, site, () => a2aShot(key)), site, key];
}

export async function tasks(): Promise<void> {
  const caller = await Site.init("caller");
  const site = await receiverFor(caller, "receiver");
  const rivals = new Rivals(site);
  const ours = inbound("aac-sidecar", site, () => a2aShot(caller.credentials(site)), 5000);
  const sends = [await rivals.sdk(), ours].map((one) => withRequests(one, () => asking("task")));
  await compare("Verified calls that are answered with a new task", sends);

  const terms = { predicates: new Map(), validForMs: 3_600_000 };
  const root = caller.issuer.mint({ ...terms, audience: caller.id }, agentAsHuman(caller.id));
  const grant = caller.issuer.delegate(root, { ...terms, audience: site.id }, new Map([["task_ref", "polled"]]));
  const present = (request: Json): Shot => a2aShot(caller.issuer.present(grant, ours.url), request);
  const poll = rpc("GetTask", { id: (await resultOf(ours, present(asking("task")))).task.id });
  await compare("Polls of one task under its token", [
    ...(await ifInstalled("haproxy", () => rivals.haproxy())).map((rival) => withRequests(rival, () => poll)),
    { ...ours, shot: () => present(poll) },
  ]);
}

export async function accessTokens(): Promise<void> {
  // The provider prints warnings as it loads.
  const provider = await (await import("../support/oidc.ts")).OpenIdProvider.start();
  const site = (await siteWithAgent("receiver")).edit((config) => {
    config.identity_providers = [provider.settings()];
  });
  await site.must("peer", "allow", "idp:acme/*");
  await startPinned(site);
  const headers = { authorization: `Bearer ${await provider.program()}` };
  await compare("Calls with an access token", [
    await new Rivals(site).sdkWithJwt(),
    inbound("aac-sidecar", site, () => a2aShot(headers)),
  ]);
}

export async function dialects(): Promise<void> {
  const [ours, site, key] = await keyed("1.0 JSON-RPC");
  const headers = { ...key, "content-type": "application/json" };
  const message = (): Json => ({
    kind: "message",
    messageId: crypto.randomUUID(),
    role: "user",
    parts: [{ kind: "text", text: TEXT }],
  });
  await compare("Calls with an API key, by dialect", [
    ours,
    {
      ...ours,
      name: "0.3 JSON-RPC",
      shot: () => ({ headers, body: asBytes(rpc("message/send", { message: message() })) }),
    },
    withRequests(ours, () => sendMessage(TEXT).params, {
      name: "1.0 HTTP+JSON",
      url: `${site.made.url}/a2a/rest/message:send`,
      expect: "Quoted.",
    }),
  ]);
}

/** The CPU time for each call after the first, one at a time. */
async function coldCost(server: Contender): Promise<number> {
  const [first, ...rest] = shotsOf({ ...server, calls: COLD_CALLS }) as [Shot, ...Shot[]];
  await fire(server, [first], 1);
  const before = cpuTime(server.pid);
  await fire(server, rest, 1);
  return (cpuTime(server.pid) - before) / rest.length;
}

export async function cold(): Promise<void> {
  const caller = await Site.init("caller");
  const [ours, theirs] = [[] as number[], [] as number[]];
  while (ours.length < (IS_QUICK ? 1 : 7)) {
    const site = await receiverFor(caller, "receiver");
    ours.push(await coldCost(inbound("", site, () => a2aShot(caller.credentials(site)))));
    theirs.push(await coldCost(await new Rivals(site).sdk(undefined, { isProbed: false })));
  }
  const [sdk, sidecar] = [percentile(theirs, 0.5), percentile(ours, 0.5)];
  printTable(`Verified calls 2 to ${COLD_CALLS} after a start`, [
    ["", "CPU µs", "CPU ratio"],
    ["Official SDK server, two jose checks", figure(sdk), "1.00"],
    ["aac-sidecar", figure(sidecar), figure(sidecar / sdk, 2)],
  ]);
}

/** A hosted task of a worker that has reported progress this many times. */
async function taskWithProgress(host: Contender, site: Site, count: number): Promise<Contender> {
  const opening = sendMessage(TEXT, {}, { configuration: { returnImmediately: true } });
  const { id } = (await resultOf(host, a2aShot(host.shot().headers, opening))).task;
  for (let step = 0; step < count; step++) {
    const { status } = await site.paired(`/v1/agent/tasks/${id}/reply`, {
      intent: "progress",
      parts: [{ text: `Step ${step}.` }],
    });
    if (status !== 200) throw new Error(`A report of progress was answered with ${status}.`);
  }
  return withRequests(host, () => rpc("GetTask", { id }), { name: figure(count), calls: count > 1 ? 1000 : 4000 });
}

export async function lists(): Promise<void> {
  const [[full, site, key], [hosted]] = [await keyed("full"), await keyed("hosted", "--profile", "hosted")];
  const servers = [await new Rivals(site).sdk(key), full, hosted];
  for (const server of servers) {
    const sends = withRequests(server, () => asking("task"));
    await fire(server, Array.from({ length: 50 }, sends.shot), 1);
  }
  const list = rpc("ListTasks", {});
  await compare(
    "ListTasks, a page of 50",
    servers.map((server) => withRequests(server, () => list, { calls: 400, width: 8, expect: "TASK_STATE_COMPLETED" })),
  );
  // In `full`, a finished task is reused only by a list that asks for the same length of history.
  let historyLength = 1;
  const unseen = (): Json => rpc("ListTasks", { historyLength: historyLength++ });
  await compare(
    "ListTasks, a page of 50 that was not listed before",
    servers.map((server) => withRequests(server, unseen, { calls: 100, width: 8, expect: "TASK_STATE_COMPLETED" })),
  );

  const worker = (await Site.init("worker", "--profile", "hosted")).edit((config) => {
    config.a2a.local_handler_url = undefined;
  });
  const workerKey = await newKey(worker);
  await startPinned(worker);
  const host = inbound("", worker, () => a2aShot(workerKey));
  await compare("GetTask, by the progress events of the task", [
    await taskWithProgress(host, worker, 1),
    await taskWithProgress(host, worker, scaled(PROGRESS_EVENTS)),
  ]);
}

export async function streams(): Promise<void> {
  const [ours, site, key] = await keyed("aac-sidecar");
  const paced = { calls: 50, width: 50, expect: "TASK_STATE_COMPLETED" };
  await compare(
    `Streams of ${PACED_EVENTS} paced events`,
    [await new Rivals(site).sdk(key), ours].map((server) => withRequests(server, () => asking("paced"), paced)),
  );
}
