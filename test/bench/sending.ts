import { join } from "node:path";
import { run, tempFolder } from "../support/binary.ts";
import { fire, inParallel, percentile } from "../support/load.ts";
import { connect, Site } from "../support/site.ts";
import { tlsFilesOf } from "../support/stand-in.ts";
import { figure, printTable } from "../support/table.ts";
import { type Contender, compare, shotsOf } from "./measure.ts";
import { a2aShot, dispatches, inbound, launchAgent, siteWithAgent, startPinned } from "./stage.ts";

/** A command to run a sidecar under, so that its syncs are slow. */
async function slowSyncs(): Promise<string[]> {
  const library = join(tempFolder(), "slow-sync.so");
  const { code, stderr } = await run(["cc", "-shared", "-fPIC", "-o", library, join(import.meta.dir, "slow-sync.c")]);
  if (code !== 0) throw new Error(stderr);
  return ["env", `LD_PRELOAD=${library}`];
}

/** A peer that checks nothing, so that the sender alone sets the pace. */
export async function instantPeer(): Promise<Site> {
  const peer = await Site.init("peer");
  await launchAgent(peer.made.url, tlsFilesOf(peer));
  return peer;
}

async function sender(name: string, peer: Site, under: string[]): Promise<[Contender, inbound: Contender]> {
  const site = await siteWithAgent("sender");
  await site.add(peer);
  await startPinned(site, under);
  return [dispatches(name, site, peer), inbound(name, site, () => a2aShot(peer.credentials(site)), 500)];
}

/** The latency of one inbound caller while 32 others dispatch through the same sidecar. */
async function inboundDuring(sending: Contender, receiving: Contender): Promise<string[]> {
  await fire(receiving, shotsOf({ ...receiving, calls: 5000 }), 8);
  let latencies: number[] | undefined;
  const rounds = Array.from({ length: 6 }, () => shotsOf(sending));
  const load = inParallel(
    1,
    (index) => !latencies && index < rounds.length,
    (index) => fire(sending, rounds[index] ?? [], 32),
  );
  latencies = await fire(receiving, shotsOf(receiving), 1);
  await load;
  return [sending.name, figure(percentile(latencies, 0.5), 2), figure(percentile(latencies, 0.99), 2)];
}

export async function dispatch(): Promise<void> {
  const peer = await instantPeer();
  const senders = [await sender("This disk", peer, [])];
  if (Bun.which("cc")) senders.push(await sender("Each sync takes 2 ms more", peer, await slowSyncs()));
  else console.error("cc is not on the PATH, so slow syncs are not measured.");
  await compare(
    "Durable dispatches",
    senders.map(([sending]) => sending),
  );
  const rows = [["", "p50 ms", "p99 ms"]];
  for (const [sending, receiving] of senders) rows.push(await inboundDuring(sending, receiving));
  printTable("One inbound caller, during those dispatches", rows);
}

export async function endToEnd(): Promise<void> {
  const [from, to] = [await siteWithAgent("from"), await siteWithAgent("to")];
  await connect(from, to);
  await Promise.all([startPinned(from), startPinned(to)]);
  const dispatched = { ...dispatches("Dispatch", from, to, 3000), width: 1 };
  const mirrored = {
    ...dispatched,
    name: "Peer mirror",
    url: `${from.made.loopback_url}/peers/to/a2a/v1`,
    expect: '"result"',
    shot: () => a2aShot({ authorization: `Bearer ${from.localToken}` }),
  };
  await compare("Agent to agent through two sidecars, one caller (the sender's CPU)", [dispatched, mirrored]);
}
