import { Database } from "bun:sqlite";
import { expect } from "bun:test";
import { join } from "node:path";
import { cli, eventually, tempFolder } from "./binary.ts";
import { jsonOf } from "./console.ts";
import { AT_ONCE, Requester, workerSite } from "./hosted.ts";
import { inParallel } from "./load.ts";
import { answered, sendMessage } from "./messages.ts";
import { connect, type Site } from "./site.ts";

/** Restores a backup of `site` into a new folder. The copy has the same ports, so only one of the two can run. */
export async function restoredSite(site: Site, archive: string): Promise<Site> {
  const folder = join(tempFolder(), "restored");
  const { code, stdout, stderr } = await cli(["restore", archive, folder, "--json"]);
  if (code !== 0) throw new Error(stderr);
  return site.movedTo(folder, JSON.parse(stdout).config);
}

function countIn(path: string, rows: string): number {
  using database = new Database(path);
  return database.query(`SELECT count(*) FROM ${rows}`).values()[0]?.[0] as number;
}

/** Backs up a site `count` times while it receives and sends tasks, and then restores and starts each backup. */
export async function backUpUnderLoad(count: number): Promise<void> {
  const [site, peer] = await Promise.all([workerSite("busy"), workerSite("partner")]);
  await connect(site, peer);
  for (const one of [site, peer])
    one.edit(({ a2a }) => Object.assign(a2a, { tasks: { max_open_per_caller: 100_000 } }));
  await Promise.all([site.start(), peer.start()]);
  const caller = await Requester.withKey(site, "ana");
  const acknowledged = { received: 0, sent: 0 };
  let isLoading = true;
  const load = inParallel(
    8,
    () => isLoading,
    async (index) => {
      if (index % 4 > 0) await caller.open("x".repeat(2000));
      else
        expect(
          (await answered(site.mirror("partner", sendMessage("work", {}, AT_ONCE)))).json.result.task,
        ).toBeDefined();
      acknowledged[index % 4 > 0 ? "received" : "sent"]++;
    },
  );
  await eventually(() => acknowledged.sent > 5);

  const backups: [file: string, before: typeof acknowledged][] = [];
  try {
    while (backups.length < count) {
      backups.push([join(tempFolder(), "busy.tar.gz"), { ...acknowledged }]);
      await site.must("backup", backups.at(-1)?.[0] as string);
    }
  } finally {
    isLoading = false;
    await load;
  }
  await Promise.all([site.stop(), peer.stop()]);

  for (const [file, before] of backups) {
    const restored = await restoredSite(site, file);
    const claimed = countIn(restored.path("state/outcomes.sqlite"), "outcomes");
    const followed = countIn(restored.path("state/working.sqlite"), "followed_tasks");
    expect(followed).toBeGreaterThanOrEqual(before.sent);
    // A send that the working state knows of must have its claim, or a retry would send it again.
    expect(claimed).toBeGreaterThanOrEqual(followed);
    await restored.start();
    expect((await jsonOf(restored, "status")).open_tasks).toBeGreaterThanOrEqual(before.received);
    await restored.stop();
  }
}
