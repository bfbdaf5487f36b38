import { expect } from "bun:test";
import { closeSync, constants, openSync, readSync } from "node:fs";
import { join } from "node:path";
import { eventually, onCleanUp, run, tempFolder } from "../support/binary.ts";
import { FakeWallClock } from "../support/faketime.ts";
import { answered, envelope, sendMessage, verdict } from "../support/messages.ts";
import { standIn } from "../support/stand-in.ts";
import { Deliveries } from "./deliveries.ts";
import { expectRecovery, type Scenario, siteAndPeer } from "./scenario.ts";

async function steppedClock(): Promise<string> {
  const { site, peer } = await siteAndPeer();
  const [agent, atPeer] = [site.agent(), new Deliveries()];
  await standIn(peer, "sidecar", atPeer.listener);
  const clock = new FakeWallClock(site);
  await clock.start();

  const [used, kept] = [peer.credentials(site), envelope(peer.name, { a2a_request: sendMessage("once") })];
  expect(verdict(await answered(site.a2a(sendMessage(), used)))).toBe("200");
  const first = await site.dispatch(kept);
  const verdicts = new Set<string>();
  for (const offset of ["+5m", "-5m", "+3d", "-3d"]) {
    clock.set(offset);
    const [calls, refused] = [agent.calls.length, await peer.call(site)];
    expect(verdict(refused)).toMatch(/^403 ERR_(DPOP_TIME|TOKEN_EXPIRED|CHAIN_INVALID)$/);
    expect([refused.json.error.detail, agent.calls.length]).toEqual([expect.stringMatching(/\d+ s /), calls]);
    verdicts.add(verdict(refused));
    // Long enough for the sweep of expired state, which must not believe the step.
    if (offset === "+3d") await Bun.sleep(5500);
    clock.set("+0");
    await expectRecovery(site, peer);
    expect(verdict(await answered(site.a2a(sendMessage(), used)))).toMatch(/^403 ERR_DPOP_(REPLAY|TIME)$/);
    expect([(await site.dispatch(kept)).text, atPeer.of("once")]).toEqual([first.text, 1]);
  }
  return `${[...verdicts].sort().join(", ")}, each with the skew; no proof or outcome is forgotten; recovers without a restart`;
}

/** The reading end of a named pipe, which a test can pause and close. */
class PipeReader {
  text = "";
  isPaused = false;
  #fd: number | undefined;

  constructor(private readonly path: string) {
    const timer = setInterval(() => this.#drain(), 5);
    onCleanUp(() => {
      clearInterval(timer);
      this.close();
    });
  }

  open(): void {
    this.#fd = openSync(this.path, constants.O_RDONLY | constants.O_NONBLOCK);
  }

  close(): void {
    if (this.#fd !== undefined) closeSync(this.#fd);
    this.#fd = undefined;
  }

  #drain(): void {
    const chunk = Buffer.alloc(65_536);
    try {
      if (this.#fd !== undefined && !this.isPaused) this.text += chunk.toString("utf8", 0, readSync(this.#fd, chunk));
    } catch {
      // The pipe is empty.
    }
  }
}

async function failingSink(): Promise<string> {
  const { site, peer } = await siteAndPeer();
  const [agent, atPeer] = [site.agent(), new Deliveries()];
  await standIn(peer, "sidecar", atPeer.listener);
  const sink = join(tempFolder(), "audit.pipe");
  await run(["mkfifo", sink]);
  const reader = new PipeReader(sink);
  reader.open();
  await site.edit((config) => Object.assign(config.sidecar.telemetry, { sink })).start();

  const faults = [
    [() => Object.assign(reader, { isPaused: true }), () => Object.assign(reader, { isPaused: false })],
    [() => reader.close(), () => reader.open()],
  ] as const;
  for (const [begin, end] of faults) {
    begin();
    const failed = await eventually(async () => [await peer.call(site)].find(({ status }) => status !== 200));
    expect(verdict(failed)).toBe("500 ERR_OUTCOME_WITHHELD");
    const before = [agent.calls.length, atPeer.of("hello")];
    const refusals = [await peer.call(site), await site.dispatch(envelope(peer.name))];
    expect(refusals.map(verdict)).toEqual(["503 ERR_AUDIT_UNAVAILABLE", "503 ERR_AUDIT_UNAVAILABLE"]);
    expect([agent.calls.length, atPeer.of("hello")]).toEqual(before);
    end();
    await expectRecovery(site, peer);
  }
  const accepted = (): number => reader.text.split('"event_type":"a2a_ingress","result":"accepted"').length - 1;
  await eventually(() => accepted() === agent.calls.length);
  for (const line of reader.text.split("\n").slice(0, -1)) expect(JSON.parse(line)).toHaveProperty("event_type");
  return "500 ERR_OUTCOME_WITHHELD for the call in progress, then 503 ERR_AUDIT_UNAVAILABLE; every call that reached the agent is recorded once the sink works; recovers without a restart";
}

export const SURROUNDINGS: Record<string, Scenario> = {
  "the clock steps by 5 minutes and by 3 days, each way": steppedClock,
  "the audit sink blocks, then fails": failingSink,
};
