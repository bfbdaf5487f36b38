// This build beside the last release, on the paths that both have.

import { percentile } from "../support/load.ts";
import { releasedBinary } from "../support/released.ts";
import { Site } from "../support/site.ts";
import { figure, printTable } from "../support/table.ts";
import { STARTS, timeOneStart } from "./footprint.ts";
import { type Contender, compare } from "./measure.ts";
import { instantPeer } from "./sending.ts";
import { a2aShot, dispatches, inbound, launchAgent, newKey, startPinned } from "./stage.ts";

async function pathsOf(
  name: string,
  binary: string | undefined,
  peer: Site,
  settings = {},
): Promise<Record<string, Contender>> {
  const [full, hosted] = [
    await Site.initWith({ binary }, "full"),
    await Site.initWith({ binary }, "hosted", "--profile", "hosted"),
  ];
  await full.edit(({ a2a }) => Object.assign(a2a, settings)).add(peer);
  const [fullKey, hostedKey] = [await newKey(full), await newKey(hosted)];
  for (const site of [full, hosted]) await launchAgent(site.made.handler_url ?? "").then(() => startPinned(site));
  return {
    "Verified calls": inbound(name, full, () => a2aShot(peer.credentials(full)), 5000),
    "Calls with an API key": inbound(name, full, () => a2aShot(fullKey), 10_000),
    "Hosted tasks": inbound(name, hosted, () => a2aShot(hostedKey), 4000),
    Dispatches: dispatches(name, full, peer, 4000),
  };
}

/** Each build starts a site as its own `init` writes it. They take turns. */
async function compareStarts(released: string): Promise<void> {
  const [old, current] = [await Site.initWith({ binary: released }, "old"), await Site.init("current")];
  const [oldTimes, currentTimes]: [number[], number[]] = [[], []];
  while (oldTimes.length < STARTS) {
    oldTimes.push(await timeOneStart(old));
    currentTimes.push(await timeOneStart(current));
  }
  const [before, now] = [percentile(oldTimes, 0.5), percentile(currentTimes, 0.5)];
  printTable("From spawn to ready", [
    ["", "ms", "Ratio"],
    ["0.1.0", figure(before), figure(1, 2)],
    ["This build", figure(now), figure(now / before, 2)],
  ]);
}

export async function release(): Promise<void> {
  await compareStarts(releasedBinary("0.1.0"));
  const peer = await instantPeer();
  const [before, now] = [
    await pathsOf("0.1.0", await releasedBinary("0.1.0"), peer),
    await pathsOf("This build", undefined, peer),
  ];
  // Release 0.1.0 keeps no record of repeats, so this one is also measured without.
  const alike = await pathsOf("This build, repeat_window: false", undefined, peer, { repeat_window: false });
  for (const [title, contender] of Object.entries(before)) {
    const others = /calls/i.test(title) ? [now, alike] : [now];
    await compare(title, [contender, ...others.map((paths) => paths[title] as Contender)]);
  }
}
