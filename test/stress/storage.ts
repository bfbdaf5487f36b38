import { expect } from "bun:test";
import { randomBytes, randomUUID } from "node:crypto";
import { chmodSync, cpSync, readFileSync, rmSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { freePort, run, tempFolder } from "../support/binary.ts";
import { envelope, type Json, sendMessage, verdict } from "../support/messages.ts";
import type { Site } from "../support/site.ts";
import { standIn } from "../support/stand-in.ts";
import { Deliveries } from "./deliveries.ts";
import { expectRecovery, pidOf, type Scenario, siteAndPeer } from "./scenario.ts";

const STATE_FILES = ["state/outcomes.sqlite", "state/working.sqlite"];
const PAGE_BYTES = 4096;

async function hostedSite(): Promise<{ site: Site; peer: Site; arrived: Deliveries }> {
  const { site, peer } = await siteAndPeer("--profile", "hosted");
  const arrived = new Deliveries();
  await Promise.all([standIn(peer, "sidecar", arrived.listener), standIn(site, "agent", arrived.listener)]);
  return { site, peer, arrived };
}

function newDispatch(peer: Site): Json {
  return envelope(peer.name, { a2a_request: sendMessage(randomUUID()) });
}

/** Calls in both directions while writes fail, then lets them work again and retries every dispatch. */
async function whileUnwritable(
  { site, peer, arrived }: Awaited<ReturnType<typeof hostedSite>>,
  stopWrites: () => unknown,
  allowWrites: () => unknown,
): Promise<string> {
  const kept = newDispatch(peer);
  const first = await site.dispatch(kept);
  await stopWrites();
  const [sent, verdicts] = [[] as Json[], new Set<string>()];
  for (let refused = 0; refused < 20; ) {
    expect(sent.push(newDispatch(peer))).toBeLessThan(1000);
    const before = arrived.distinct;
    const answers = [await site.dispatch(sent.at(-1)), await peer.call(site, sendMessage(randomUUID()))];
    for (const answer of answers) verdicts.add(verdict(answer));
    if (!answers.every(({ status }) => status === 503)) continue;
    expect(arrived.distinct).toBe(before);
    refused++;
  }
  verdicts.delete("200");
  const documented =
    /ERR_((STATE_STORE|AUDIT|REPLAY_AUTHORITY)_UNAVAILABLE|OUTCOME_WITHHELD|A2A_\w+_(UNCERTAIN|FAILED))$/;
  for (const one of verdicts) expect(one).toMatch(documented);

  await allowWrites();
  await expectRecovery(site, peer);
  for (const again of sent) await site.dispatch(again);
  expect((await site.dispatch(kept)).text).toBe(first.text);
  expect(arrived.repeated.filter((text) => text !== "hello")).toEqual([]);
  return `${[...verdicts].sort().join(", ")}; recovers without a restart`;
}

async function writesFail(): Promise<string> {
  const made = await hostedSite();
  await made.site.edit((config) => Object.assign(config.sidecar.telemetry, { sink: "none" })).start();
  const limitFiles = async (bytes: string): Promise<void> => {
    expect((await run(["prlimit", `--pid=${pidOf(made.site)}`, `--fsize=${bytes}:`])).code).toBe(0);
  };
  return whileUnwritable(
    made,
    () => limitFiles("1"),
    () => limitFiles("unlimited"),
  );
}

/** The state folder is a small file system that only the sidecar sees, which needs user namespaces. */
async function fullDisk(): Promise<string> {
  const made = await hostedSite();
  const [state, copy] = [made.site.path("state"), tempFolder()];
  cpSync(state, copy, { recursive: true });
  const mount = 'mount -t tmpfs -o size=8m,mode=700 none "$1" && cp "$2"/* "$1" && shift 2 && exec "$@"';
  await made.site.start({ under: ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", state, copy] });
  const filler = join(`/proc/${pidOf(made.site)}/root`, state, "filler");
  const fill = (): void => expect(() => writeFileSync(filler, Buffer.alloc(8 * 1024 * 1024))).toThrow("ENOSPC");
  return whileUnwritable(made, fill, () => rmSync(filler));
}

function overwrite(path: string, from: number, length: number): void {
  const bytes = readFileSync(path);
  randomBytes(length).copy(bytes, from);
  writeFileSync(path, bytes);
}

const DAMAGE: [how: (path: string) => void, message: RegExp][] = [
  [(path) => chmodSync(path, 0o400), /is read-only\. Run: chmod 600/],
  [(path) => truncateSync(path, 0), /is empty, as a truncated file would be\. Restore/],
  [(path) => truncateSync(path, statSync(path).size - PAGE_BYTES), /is corrupt or truncated\. Restore/],
  [(path) => overwrite(path, 0, PAGE_BYTES), /is corrupt or truncated\. Restore/],
  [(path) => overwrite(path, PAGE_BYTES, statSync(path).size), /is corrupt or truncated\. Restore/],
];

async function damagedState(): Promise<string> {
  const { site, peer, arrived } = await hostedSite();
  await site.start();
  const kept = newDispatch(peer);
  const first = await site.dispatch(kept);
  await site.stop();
  for (const path of STATE_FILES.map((file) => site.path(file))) {
    const whole = readFileSync(path);
    for (const [damage, message] of DAMAGE) {
      damage(path);
      const damaged = readFileSync(path);
      await expect(site.start()).rejects.toThrow(message);
      expect([await site.stop(), site.log.includes(path), readFileSync(path).equals(damaged)]).toEqual([1, true, true]);
      chmodSync(path, 0o600);
      writeFileSync(path, whole);
    }
  }
  await site.start();
  expect([(await site.dispatch(kept)).text, arrived.repeated]).toEqual([first.text, []]);
  return "The start is refused with the file's name and the fix, and the file is left as it is";
}

async function secondOwner(): Promise<string> {
  const { site, peer } = await hostedSite();
  await site.start();
  site.edit(({ sidecar }) => Object.assign(sidecar, { external_port: freePort(), loopback_port: freePort() }));
  const { code, stderr } = await site.cli();
  expect([code, stderr]).toEqual([1, expect.stringContaining("Another process owns")]);
  await expectRecovery(site, peer);
  return "The second is refused at its start, and the first serves on";
}

export const STORAGE: Record<string, Scenario> = {
  "state writes fail": writesFail,
  "read-only, truncated or corrupt state": damagedState,
  "a second owner": secondOwner,
};

export const FULL_DISK: Record<string, Scenario> = { "a full disk": fullDisk };
