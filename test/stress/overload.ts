import { expect } from "bun:test";
import { once } from "node:events";
import { connect as connectTcp, type Socket } from "node:net";
import { connect as connectTls } from "node:tls";
import { eventually, onCleanUp } from "../support/binary.ts";
import { descriptors, inParallel, memory, percentile } from "../support/load.ts";
import { envelope, rpc, sendMessage, verdict } from "../support/messages.ts";
import { answerOk, type Site } from "../support/site.ts";
import { standIn } from "../support/stand-in.ts";
import { figure } from "../support/table.ts";
import { Deliveries } from "./deliveries.ts";
import { pidOf, type Run, type Scenario, siteAndPeer } from "./scenario.ts";

const MAX_MB = 256;
const USUAL_CALLERS = 32;
/** Connections that either side may keep for reuse. */
const SPARE_DESCRIPTORS = 80;

function until(ms: number): () => boolean {
  const deadline = performance.now() + ms;
  return () => performance.now() < deadline;
}

/** Gives a function that waits for the descriptors to fall back, and says what memory then is. */
function baselineOf(site: Site, { isShort }: Run): () => Promise<string> {
  const pid = pidOf(site);
  const before = { descriptors: descriptors(pid), memory: memory(pid) };
  return async () => {
    const peak = memory(pid, "VmHWM");
    expect(peak).toBeLessThan(MAX_MB);
    await eventually(() => descriptors(pid) <= before.descriptors + SPARE_DESCRIPTORS, 100_000);
    if (!isShort) await Bun.sleep(90_000);
    return `Memory ${figure(before.memory)} MB before, ${figure(peak)} at the peak and ${figure(memory(pid))} after; descriptors ${before.descriptors} before and ${descriptors(pid)} after`;
  };
}

async function tenfoldLoad(run: Run): Promise<string> {
  const { site, peer } = await siteAndPeer();
  const agent = site.agent((call) => Bun.sleep(100).then(() => answerOk(call)));
  await site.edit(({ a2a }) => Object.assign(a2a, { max_concurrent_requests: 2 * USUAL_CALLERS })).start();
  const key = { authorization: `Bearer ${await site.must("key", "create", "honest")}` };
  await site.a2a(sendMessage(), key);
  const backToBaseline = baselineOf(site, run);

  const [isOn, latencies] = [until(run.isShort ? 2000 : 20_000), new Map<string, number[]>()];
  const flood = inParallel(10 * USUAL_CALLERS, isOn, async () => {
    const started = performance.now();
    const answer = verdict(await peer.call(site));
    latencies.getOrInsert(answer, []).push(performance.now() - started);
  });
  let honest = 0;
  for (; isOn(); honest++) expect((await site.a2a(sendMessage(), key)).status).toBe(200);
  await flood;
  expect([...latencies.keys()].sort()).toEqual(["200", "503 ERR_A2A_OVERLOADED"]);
  const [served = [], refused = []] = [latencies.get("200"), latencies.get("503 ERR_A2A_OVERLOADED")];
  expect(agent.calls.length).toBe(1 + honest + served.length);
  return `${figure(served.length)} served and ${figure(refused.length)} refused with 503 (median ${figure(percentile(refused, 0.5))} ms, with 320 in flight); all ${honest} calls of another caller served. ${await backToBaseline()}`;
}

/** How far each kind of connection gets before it stalls. */
const STALLS = [
  undefined,
  "",
  `POST /a2a/v1 HTTP/1.1\r\nHost: x\r\nX-Padding: ${"x".repeat(60_000)}`,
  "POST /a2a/v1 HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: 1000000\r\n\r\n",
];

async function stalled(site: Site, start: string | undefined): Promise<Socket> {
  const { hostname: host, port } = new URL(site.made.url);
  const address = { host, port: Number(port) };
  const socket = start === undefined ? connectTcp(address) : connectTls({ ...address, ca: site.ca });
  await once(socket, start === undefined ? "connect" : "secureConnect");
  socket.on("error", () => {}).resume();
  if (start) socket.write(start);
  return socket;
}

async function idleConnections(run: Run): Promise<string> {
  const { site, peer } = await siteAndPeer();
  site.agent();
  await site.start();
  await peer.call(site);
  const backToBaseline = baselineOf(site, run);

  const [count, sockets, dripping] = [run.isShort ? 200 : 2000, [] as Socket[], [] as Socket[]];
  const timer = setInterval(() => dripping.map((socket) => socket.destroyed || socket.write("x")), 1000);
  const hangUp = (): void => {
    clearInterval(timer);
    for (const socket of sockets) socket.destroy();
  };
  onCleanUp(hangUp);
  await inParallel(
    16,
    (index) => index < count,
    async (index) => {
      const start = STALLS[index % STALLS.length];
      const socket = await stalled(site, start);
      sockets.push(socket);
      if (start) dripping.push(socket);
    },
  );
  for (let call = 0; call < 200; call++) expect(verdict(await peer.call(site))).toBe("200");
  const started = performance.now();
  if (run.isShort) hangUp();
  await eventually(() => sockets.every((socket) => socket.destroyed), 120_000);
  const closedAfter = figure((performance.now() - started) / 1000);
  return `200 honest calls served meanwhile; all ${figure(count)} closed within ${closedAfter} s. ${await backToBaseline()}`;
}

/** Tasks, reads, dispatches and refusals, at a pace that stays within a day's retained outcomes. */
async function soak({ isShort }: Run): Promise<string> {
  const { site, peer } = await siteAndPeer("--profile", "hosted");
  const answering = new Deliveries().listener;
  await Promise.all([standIn(site, "agent", answering), standIn(peer, "sidecar", answering)]);
  await site.start();
  const [minuteMs, samples] = [isShort ? 200 : 60_000, [] as number[]];
  const sampler = setInterval(() => samples.push(memory(pidOf(site))), minuteMs / 20);
  let calls = 0;
  await inParallel(USUAL_CALLERS, until(10 * minuteMs), async () => {
    const { id } = (await peer.call(site)).json.result.task;
    const answers = [
      await peer.call(site, rpc("GetTask", { id })),
      await site.dispatch(envelope(peer.name)),
      await site.call(site, sendMessage(), { dpop: "not.a.proof" }),
    ];
    expect(answers.map(verdict)).toEqual(["200", "200", "403 ERR_DPOP_SIG"]);
    calls += 4;
    await Bun.sleep(50);
  }).finally(() => clearInterval(sampler));
  const tenth = samples.length / 10;
  const byMinute = Array.from({ length: 10 }, (_, at) => percentile(samples.slice(at * tenth, (at + 1) * tenth), 0.5));
  // Proofs are remembered for two minutes, so memory may grow until then.
  expect(byMinute[9]).toBeLessThan(isShort ? MAX_MB : (byMinute[3] ?? 0) * 1.1);
  return `${figure(calls)} calls. MB by minute: ${byMinute.map((value) => figure(value)).join(", ")}`;
}

export const OVERLOAD: Record<string, Scenario> = {
  "ten times the usual load": tenfoldLoad,
  "idle and dripping connections with no credentials": idleConnections,
  soak,
};
