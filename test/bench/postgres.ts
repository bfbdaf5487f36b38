// What a call costs on PostgreSQL, at the sidecar and at the database, beside the same call on SQLite.
import { randomUUID } from "node:crypto";
import { cpuTimeWithChildren } from "../support/load.ts";
import { sendMessage } from "../support/messages.ts";
import { PostgresServer } from "../support/postgres.ts";
import type { Site } from "../support/site.ts";
import { type Contender, compare } from "./measure.ts";
import { instantPeer } from "./sending.ts";
import { a2aShot, dispatches, inbound, siteWithAgent, startPinned, TEXT } from "./stage.ts";

/** The server inherits this process's core, so it never runs on the sidecar's. */
export async function postgres(): Promise<void> {
  const [server, peer] = await Promise.all([PostgresServer.start(), instantPeer()]);
  const databaseCpu = (): number => cpuTimeWithChildren(server.process?.pid ?? 0);
  const onBothEngines = async (...flags: string[]): Promise<[Site, Site]> => {
    const sites = [await siteWithAgent("files", ...flags), await siteWithAgent("replica", ...flags)] as [Site, Site];
    await sites[1].usePostgres(server);
    for (const site of sites) {
      await site.add(peer);
      await startPinned(site);
    }
    return sites;
  };
  const measure = (title: string, [files, replica]: [Site, Site], load: (name: string, site: Site) => Contender) =>
    compare(`${title}, by engine`, [load("SQLite", files), { ...load("PostgreSQL", replica), databaseCpu }]);

  const full = await onBothEngines();
  await measure("Verified calls", full, (name, site) => inbound(name, site, () => a2aShot(peer.credentials(site))));
  await measure("Verified calls that each begin a context", full, (name, site) =>
    inbound(name, site, () => a2aShot(peer.credentials(site), sendMessage(TEXT, { contextId: randomUUID() }))),
  );
  await measure("Durable dispatches", full, (name, site) => dispatches(name, site, peer, 4000));
  await measure("New hosted tasks", await onBothEngines("--profile", "hosted"), (name, site) => ({
    ...inbound(name, site, () => a2aShot(peer.credentials(site)), 1000),
    expect: "TASK_STATE_COMPLETED",
  }));
}
