import { randomUUID } from "node:crypto";
import type { Grant } from "../../src/authority/grant.ts";
import { agentAsHuman } from "../../src/authority/human.ts";
import type { Terms } from "../../src/authority/issuer.ts";
import type { Shot } from "../support/load.ts";
import { rpc, sendMessage } from "../support/messages.ts";
import { Site } from "../support/site.ts";
import { figure, printTable } from "../support/table.ts";
import { timeToReady } from "./footprint.ts";
import { type Contender, compare, scaled } from "./measure.ts";
import { receiverFor } from "./receiving.ts";
import { seedOutcomes, seedTasks } from "./seed.ts";
import { instantPeer } from "./sending.ts";
import { a2aShot, dispatches, distinctCopies, inbound, newKey, siteWithAgent, startPinned } from "./stage.ts";

const MILLION = 1_000_000;

export async function bodies(): Promise<void> {
  const caller = await Site.init("caller");
  const site = await receiverFor(caller, "receiver");
  const row = { sku: "OAK-2207", description: "Eiken vloerdeel, geölied", quantity: 40, tags: ["fsc", "eu"] };
  const sized = (kilobytes: number): Contender => {
    const rows = Array.from({ length: (kilobytes * 1024) / JSON.stringify(row).length }, () => row);
    const copy = distinctCopies(sendMessage("", { parts: [{ data: { rows } }] }));
    const shot = (): Shot => a2aShot(caller.credentials(site), copy());
    return inbound(`${kilobytes} KB`, site, shot, Math.min(4000, 128_000 / kilobytes));
  };
  await compare("Verified calls, by the size of a data part", [1, 16, 64, 256].map(sized));
}

/** Each hop is made by another organization than the one before, so each needs its own seal. */
function chainThrough(holders: readonly Site[], to: Site): Record<string, string> {
  const terms = ({ id }: Site): Terms => ({ audience: id, predicates: new Map(), validForMs: 600_000 });
  const [first = to] = holders;
  const taskRef = new Map([["task_ref", `task-${randomUUID()}`]]);
  let grant: Grant = first.issuer.mint(terms(first), agentAsHuman(first.id));
  for (const [hop, holder] of holders.entries()) {
    grant = holder.issuer.delegate(grant, terms(holders[hop + 1] ?? to), taskRef);
  }
  return (holders.at(-1) ?? to).issuer.present(grant, `${to.made.url}/a2a/v1`);
}

export async function hops(): Promise<void> {
  const pair = [await Site.init("even"), await Site.init("odd")] as const;
  // The other profiles would refuse two agents taking turns as a loop.
  const site = await receiverFor(pair[0], "receiver", "--profile", "unary");
  await site.add(pair[1]);
  const long = (count: number): Contender => {
    const holders = Array.from({ length: count }, (_, hop) => pair[hop % 2] ?? site);
    return inbound(`${count}`, site, () => a2aShot(chainThrough(holders, site)), Math.min(4000, 16_000 / count));
  };
  await compare("Verified calls, by the number of sealed hops", [1, 4, 8, 16].map(long));
}

export async function outcomes(): Promise<void> {
  const peer = await instantPeer();
  const [contenders, starts] = [[] as Contender[], [["", "ms"]]];
  for (const stored of [1000, MILLION]) {
    const site = await Site.init("sender");
    await site.add(peer);
    await seedOutcomes(site, scaled(stored));
    starts.push([figure(stored), figure(await timeToReady(site))]);
    await startPinned(site);
    contenders.push(dispatches(figure(stored), site, peer));
  }
  printTable("Time to ready, by retained outcomes", starts);
  await compare("Durable dispatches, by retained outcomes", contenders);
}

export async function hosted(): Promise<void> {
  const kinds: Record<string, Contender[]> = {
    "GetTask by one caller": [],
    GetTask: [],
    "ListTasks, a page of 50": [],
    "New hosted tasks": [],
  };
  const [loneReads, reads, lists, sends] = Object.values(kinds);
  for (const stored of [1000, MILLION]) {
    const site = (await siteWithAgent("host", "--profile", "hosted")).edit((config) => {
      config.a2a.tasks = { max_per_caller: 2 * MILLION };
    });
    const key = await newKey(site);
    const ids = await seedTasks(site, scaled(stored));
    await startPinned(site);
    const anyId = (): string | undefined => ids[Math.floor(Math.random() * ids.length)];
    const done = (shot: () => Shot, calls: number): Contender => ({
      ...inbound(figure(stored), site, shot, calls),
      expect: "TASK_STATE_COMPLETED",
    });
    const read = done(() => a2aShot(key, rpc("GetTask", { id: anyId() })), 8000);
    loneReads?.push({ ...read, width: 1, calls: 4000 });
    reads?.push(read);
    lists?.push(done(() => a2aShot(key, rpc("ListTasks", {})), 1000));
    sends?.push(done(() => a2aShot(key), 5000));
  }
  for (const [kind, contenders] of Object.entries(kinds)) await compare(`${kind}, by stored tasks`, contenders);
}
