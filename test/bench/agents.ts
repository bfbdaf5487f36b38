import { agentFiles, writeAgentFolder } from "../../src/cli/agent/files.ts";
import { readSiteAuthority } from "../../src/cli/init/identity.ts";
import { agentFolder } from "../../src/config/agent-config.ts";
import { readConfig } from "../../src/config/load.ts";
import { type SpiffeId, trustDomainOf } from "../../src/identity/spiffe.ts";
import { updatePolicyFile } from "../../src/store/policy.ts";
import { cpuTime, fire, keptConnections, memory, percentile } from "../support/load.ts";
import { peerOf } from "../support/peers.ts";
import { newAgent } from "../support/pki.ts";
import { Site } from "../support/site.ts";
import { figure, printTable } from "../support/table.ts";
import { type Contender, compare, IS_QUICK, scaled } from "./measure.ts";
import { a2aShot, inbound, newKey, siteWithAgent, startPinned } from "./stage.ts";

const SETTLE_MS = IS_QUICK ? 0 : 15_000;
const IDLE_MS = IS_QUICK ? 100 : 20_000;

/** Gives a site `count` agents in all, as `agent add` would. They share the first agent's handler. */
async function siteWithAgents(count: number): Promise<{ site: Site; names: string[] }> {
  const site = await siteWithAgent("receiver");
  const [config, issuer] = [readConfig(site.made.config), readSiteAuthority(site.folder)];
  const added_at = new Date().toISOString();
  const agents = Array.from({ length: scaled(count) - 1 }, (_, index) => {
    const name = `agent-${index}`;
    return { name, spiffe_id: `spiffe://${trustDomainOf(site.id)}/agents/${name}` as SpiffeId, added_at };
  });
  for (const { name, spiffe_id: spiffeId } of agents) {
    const plan = { name, spiffeId, profile: "full", handler: site.made.handler_url, described: {}, issuer } as const;
    await writeAgentFolder(agentFolder(site.made.config, name), await agentFiles(plan, config), async () => {});
  }
  await updatePolicyFile(site.path("state"), (policy) => policy.agents.push(...agents));
  return { site, names: agents.map(({ name }) => name) };
}

function callsTo(title: string, site: Site, name: string, key: Record<string, string>): Contender {
  return { ...inbound(title, site, () => a2aShot(key), 16_000), url: `${site.made.url}/agents/${name}/a2a/v1` };
}

async function keyForAll(site: Site): Promise<Record<string, string>> {
  return { authorization: `Bearer ${await site.must("key", "create", "bench", "--for", "all")}` };
}

async function callEach(site: Site, names: readonly string[], key: Record<string, string>): Promise<void> {
  for (const name of names) await fire(callsTo("", site, name, key), [a2aShot(key)], 1);
}

async function idleRow(title: string, pid: number): Promise<string[]> {
  await Bun.sleep(SETTLE_MS);
  const before = cpuTime(pid);
  await Bun.sleep(IDLE_MS);
  return [title, figure(memory(pid)), figure((cpuTime(pid) - before) / (IDLE_MS * 10), 2)];
}

async function idle(): Promise<void> {
  const { site, names } = await siteWithAgents(100);
  const key = await keyForAll(site);
  const pid = await startPinned(site);
  const rows = [await idleRow("Before any call", pid)];
  await callEach(site, names, key);
  rows.push(await idleRow("After a call to each", pid));
  await site.stop();
  rows.push(await idleRow("After a restart, each with state", await startPinned(site)));
  await site.stop();
  printTable("100 idle agents", [["", "Resident MB", "% of a core"], ...rows]);
}

/** The time until the sidecar is ready, and until the directory has had to read every agent's settings. */
async function startRow(title: string, site: Site, key: Record<string, string>, count: number): Promise<string[]> {
  const started = performance.now();
  await startPinned(site);
  const ready = performance.now() - started;
  const { agents } = (await (await site.fetch("/agents", { headers: key })).json()) as { agents: unknown[] };
  if (agents.length !== count) throw new Error(`The directory lists ${agents.length} of ${count} agents.`);
  return [title, figure(ready), figure(performance.now() - started)];
}

async function thousand(): Promise<void> {
  const { site, names } = await siteWithAgents(1000);
  const key = await keyForAll(site);
  const rows = [await startRow("New agents", site, key, names.length + 1)];
  await callEach(site, names, key);
  await site.stop();
  rows.push(await startRow("Agents with state", site, key, names.length + 1));
  printTable("Starting 1,000 agents", [["", "ms to ready", "ms until all are listed"], ...rows]);

  const lone = await siteWithAgent("lone");
  const loneKey = await newKey(lone);
  await startPinned(lone);
  await Bun.sleep(SETTLE_MS);
  await compare("Calls with an API key, by the number of agents", [
    inbound("A lone agent", lone, () => a2aShot(loneKey), 16_000),
    callsTo("One of 1,000 agents", site, names.at(-1) ?? "", key),
  ]);
  await Promise.all([site.stop(), lone.stop()]);
}

/** The latencies of calls that are made one after the other until `work` ends. */
async function latenciesDuring(site: Site, key: Record<string, string>, work: Promise<unknown>): Promise<number[]> {
  using session = keptConnections(site.ca);
  const latencies: number[] = [];
  let isDone = false;
  const done = work.finally(() => {
    isDone = true;
  });
  while (!isDone) {
    const started = performance.now();
    const text = await (await fetch(`${site.made.url}/a2a/v1`, { method: "POST", ...a2aShot(key), session })).text();
    if (!text.includes('"result"')) throw new Error(text);
    latencies.push(performance.now() - started);
    // The commands share this core, and must not be starved.
    await Bun.sleep(2);
  }
  await done;
  return latencies;
}

export async function policyChanges(): Promise<void> {
  const site = await siteWithAgent("receiver");
  const key = await newKey(site);
  const peers = (await Promise.all(Array.from({ length: scaled(1000) }, () => newAgent()))).map((one) =>
    peerOf(one, { tls_cas: one.organization.ca.certificate.pem }),
  );
  await updatePolicyFile(site.path("state"), (policy) => {
    for (const [index, peer] of peers.entries()) {
      policy.peers.push({ name: `peer-${index}`, added_at: new Date().toISOString(), peer });
      for (const direction of ["inbound", "outbound"] as const)
        policy.rules.push({ peer: peer.spiffe_id, action: "allow", direction });
    }
  });
  const newcomer = await Site.init("newcomer");
  await Bun.write(site.path("newcomer.json"), await newcomer.must("peer", "export"));
  const started = performance.now();
  await startPinned(site);
  const ready = performance.now() - started;
  await fire(
    inbound("", site, () => a2aShot(key)),
    Array.from({ length: scaled(2000) }, () => a2aShot(key)),
    8,
  );

  const changes: Record<string, () => Promise<unknown>> = {
    "No change": () => Bun.sleep(IS_QUICK ? 10 : 2000),
    "key create": () => site.must("key", "create", "another"),
    "peer block": () => site.must("peer", "block", "peer-1"),
    "peer add": () => site.must("peer", "add", site.path("newcomer.json")),
    "peer remove": () => site.must("peer", "remove", "newcomer"),
    "agent add": () => site.must("agent", "add", "second"),
  };
  const rows: string[][] = [];
  for (const [title, change] of Object.entries(changes)) {
    const latencies = await latenciesDuring(
      site,
      key,
      change().then(() => Bun.sleep(IS_QUICK ? 0 : 300)),
    );
    rows.push([title, figure(percentile(latencies, 0.5), 1), figure(Math.max(...latencies), 1)]);
  }
  printTable("Calls during a policy change, with 1,000 peers", [["", "Median ms", "Slowest ms"], ...rows]);
  printTable("Start with 1,000 peers", [
    ["", "ms"],
    ["From spawn to ready", figure(ready)],
  ]);
}

export async function agents(): Promise<void> {
  await idle();
  await thousand();
}
