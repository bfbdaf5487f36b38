import { expect } from "bun:test";
import { eventually } from "../support/binary.ts";
import { envelope, verdict } from "../support/messages.ts";
import { Site } from "../support/site.ts";

export interface Run {
  seed: number;
  /** The version that CI runs. */
  isShort: boolean;
}

/** Throws if a promise of the product was broken. Otherwise it gives what it saw, for the table. */
export type Scenario = (run: Run) => Promise<string>;

/** A site that trusts another, which need not run in order to call it or to be stood in for. */
export async function siteAndPeer(...flags: string[]): Promise<{ site: Site; peer: Site }> {
  const [site, peer] = await Promise.all([Site.init("site", ...flags), Site.init("peer")]);
  await site.add(peer);
  return { site, peer };
}

export function pidOf(site: Site): number {
  return site.process?.pid ?? 0;
}

/** Waits until the same process takes calls and dispatches again. */
export async function expectRecovery(site: Site, peer: Site): Promise<void> {
  await eventually(async () => verdict(await peer.call(site)) === "200");
  await eventually(async () => verdict(await site.dispatch(envelope(peer.name))) === "200");
  expect(site.process?.exitCode).toBeNull();
}
