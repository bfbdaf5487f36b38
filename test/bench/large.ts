// Large bodies: what each costs, and what many at once do to memory and to another caller.
import { randomBytes } from "node:crypto";
import { inParallel, keptConnections, memory, type Shot } from "../support/load.ts";
import { type Json, sendMessage } from "../support/messages.ts";
import { figure, printTable } from "../support/table.ts";
import { type Contender, compare, scaled } from "./measure.ts";
import { Rivals } from "./rivals.ts";
import { instantPeer } from "./sending.ts";
import {
  a2aShot,
  asking,
  distinctCopies,
  inbound,
  newKey,
  serverScript,
  siteWithAgent,
  startPinned,
  TEXT,
  withRequests,
} from "./stage.ts";

const MB = 1024 * 1024;
const ROW = { sku: "OAK-2207", description: "Eiken vloerdeel, geölied", quantity: 40, tags: ["fsc", "eu"] };

const file = (): Json[] => [{ raw: randomBytes(5 * MB).toString("base64"), mediaType: "application/pdf" }];
const text = (): Json[] => [{ text: `${TEXT}\n`.repeat(MB / TEXT.length) }];
const rows = (): Json[] => [{ data: { rows: Array(Math.floor(MB / 4 / JSON.stringify(ROW).length)).fill(ROW) } }];
const emptyObjects = (bytes: number): Json[] => Array(Math.floor(bytes / 3)).fill({});

export async function large(): Promise<void> {
  const site = await siteWithAgent("receiver");
  const key = await newKey(site);
  await startPinned(site);
  const servers = [await new Rivals(site).sdk(key), inbound("aac-sidecar", site, () => a2aShot(key))];
  for (const [title, parts, calls] of [
    ["A file of 5 MB", file, 30],
    ["1 MB of text", text, 150],
    ["256 KB of small objects", rows, 200],
  ] as const) {
    const copy = distinctCopies(sendMessage("", { parts: parts() }));
    await compare(
      title,
      servers.map((server) => withRequests(server, copy, { calls, width: 2 })),
    );
  }
}

/** Sends `count` shots, whatever the answers are. Gives how many were served. */
async function flood(
  url: string,
  ca: string | undefined,
  shot: () => Shot,
  count: number,
  width: number,
): Promise<number> {
  using session = keptConnections(ca);
  let served = 0;
  await inParallel(
    width,
    (index) => index < count,
    async () => {
      const answer = await fetch(url, { method: "POST", ...shot(), session }).then((one) => one.text(), String);
      if (answer.includes('"result"')) served++;
    },
  );
  return served;
}

/** The longest that a caller with small messages waits during `load`. It has a process of its own, which `load` cannot delay. */
async function worstWait<T>({ url, ca, shot }: Contender, load: () => Promise<T>): Promise<[T, ms: number]> {
  const { headers, body } = shot();
  const request = JSON.stringify({ url, ca, headers, body: Buffer.from(body).toString() });
  const caller = Bun.spawn([process.execPath, serverScript("steady-caller"), request], { stdin: "pipe" });
  const output = caller.stdout.getReader();
  await output.read();
  const result = await load();
  await caller.stdin.end();
  const worst = Buffer.from((await output.read()).value ?? []).toString();
  if ((await caller.exited) !== 0) throw new Error("The other caller was refused.");
  return [result, Number(worst)];
}

interface Load {
  name: string;
  count: number;
  width?: number;
  request: () => Json;
  profile?: string;
  /** Whether the agent sends it through the peer mirror. */
  isSent?: boolean;
}

const LOADS: Load[] = [
  { name: "Small calls", count: 20_000, width: 32, request: () => sendMessage(TEXT) },
  { name: "297 KB of empty objects", count: 150, request: () => asking("slow", [{ data: emptyObjects(297_000) }]) },
  { name: "16 KB of empty objects", count: 2000, request: () => asking("slow", [{ data: emptyObjects(16_000) }]) },
  { name: "297 KB of invalid parts", count: 320, width: 32, request: () => asking("slow", emptyObjects(297_000)) },
  { name: "Files of 5 MB", count: 200, width: 50, request: () => sendMessage("", { parts: file() }) },
  { name: "Files of 5 MB, hosted", count: 40, width: 8, request: () => asking("task", file()), profile: "hosted" },
  { name: "Files of 5 MB, sent", count: 50, request: () => asking("slow", file()), isSent: true },
];

export async function pressure(): Promise<void> {
  const peer = await instantPeer();
  const table = [["", "Sent", "At once", "Served", "Peak MB", "Other caller's worst ms"]];
  for (const { name, count, width = count, request, profile = "full", isSent } of LOADS) {
    const site = await siteWithAgent("receiver", "--profile", profile);
    await site.add(peer);
    const key = isSent ? { authorization: `Bearer ${site.localToken}` } : await newKey(site);
    const otherKey = { authorization: `Bearer ${await site.must("key", "create", "other")}` };
    const pid = await startPinned(site);
    const other = inbound("", site, () => a2aShot(otherKey));
    const url = isSent ? `${site.made.loopback_url}/peers/peer/a2a/v1` : other.url;
    const copy = distinctCopies(request());
    const load = (): Promise<number> => flood(url, site.ca, () => a2aShot(key, copy()), scaled(count), width);
    const [served, wait] = await worstWait(other, load);
    table.push([name, ...[scaled(count), width, served, memory(pid, "VmHWM"), wait].map((one) => figure(one))]);
    await site.stop();
  }
  printTable("One caller's load, and another caller's wait", table);
}
