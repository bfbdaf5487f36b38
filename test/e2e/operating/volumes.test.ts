// State on the volumes that Kubernetes makes, and on one without hard links. A folder that another user has written in is refused.
import { afterAll, describe, expect, test } from "bun:test";
import { chmodSync, chownSync, readdirSync, statSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { cleanUp, eventually, run, tempFolder } from "../../support/binary.ts";
import { Requester, workerSite } from "../../support/hosted.ts";
import { outputOf } from "../../support/release.ts";
import { Site } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

/** What the kubelet does to a volume at each mount, apart from giving it to the group. */
function mountWithFsGroup(folder: string): void {
  for (const name of [".", ...readdirSync(folder, { recursive: true, encoding: "utf8" })]) {
    const stats = statSync(join(folder, name));
    chmodSync(join(folder, name), stats.mode | (stats.isDirectory() ? 0o2770 : 0o660));
  }
}

function modeOf(path: string): string {
  return (statSync(path).mode & 0o777).toString(8);
}

test("a site starts on an emptyDir, and again after fsGroup has opened every agent's files", async () => {
  const site = await workerSite("orders");
  const caller = await Requester.withKey(site, "ci");
  await site.must("agent", "add", "billing", "--profile", "hosted", "--handler", "none");
  chmodSync(site.path("state"), 0o777);
  await site.start();
  const { id } = await caller.open();
  const billing = async (): Promise<number> => (await site.fetch("/agents/billing/healthz")).status;
  expect([await billing(), await site.stop()]).toEqual([200, 0]);

  mountWithFsGroup(site.path("state"));
  expect((await site.cli("check")).code).toBe(0);
  await site.start();
  expect([(await caller.task(id)).id, await billing()]).toEqual([id, 200]);
  expect(["state", "state/policy.json"].map((name) => modeOf(site.path(name)))).toEqual(["700", "600"]);
});

test("a vendor's configuration starts again after fsGroup has opened its files", async () => {
  const site = await (await VendorSite.create("orders")).start();
  await site.stop();
  mountWithFsGroup(site.path("state"));
  await site.start();
  expect((await site.fetch("/readyz")).status).toBe(200);
});

test.skipIf(process.platform !== "linux" || !Bun.which("cc"))("a volume needs no hard links", async () => {
  const [site, library] = [await workerSite("orders"), join(tempFolder(), "no-links.so")];
  const stdin = `#include <errno.h>\n${["link", "linkat"].map((name) => `int ${name}() { errno = EPERM; return -1; }`).join("\n")}`;
  await outputOf(run(["cc", "-shared", "-fPIC", "-w", "-x", "c", "-o", library, "-"], { stdin }));
  const caller = await Requester.withKey(site, "ci");
  await site.start({ env: { LD_PRELOAD: library } });
  expect((await caller.open()).status.state).toBe("TASK_STATE_SUBMITTED");
});

describe.skipIf(process.getuid?.() !== 0 || !Bun.which("setpriv"))("a volume that only root could close", () => {
  const [POD, OTHER] = [65_532, 4243];
  const under = ["setpriv", `--reuid=${POD}`, `--regid=${POD}`, "--clear-groups"];

  async function siteOnVolume(group: number): Promise<Site> {
    const site = await Site.init("orders");
    await site.must("key", "create", "ci");
    // The executable may be in a folder that only root can enter.
    const binary = join(dirname(site.folder), "aac-sidecar");
    await outputOf(run(["cp", site.binary, binary]));
    chmodSync(dirname(site.folder), 0o755);
    await outputOf(run(["chown", "-R", `${POD}:${POD}`, site.folder]));
    chownSync(site.path("state"), 0, group);
    chmodSync(site.path("state"), 0o2777);
    return Object.assign(site, { binary });
  }

  test("serves, but takes no policy and no start from another user's file", async () => {
    const site = await siteOnVolume(POD);
    await (await site.start({ under })).stop();
    mountWithFsGroup(site.path("state"));
    await site.start({ under });
    expect((await site.fetch("/readyz")).status).toBe(200);
    chmodSync(site.path("state/policy.json"), 0o644);
    chownSync(site.path("state/policy.json"), OTHER, OTHER);
    await eventually(async () => (await site.fetch("/readyz")).status === 503);
    await site.stop();
    await expect(site.start({ under })).rejects.toThrow(`policy.json belongs to user ${OTHER}`);

    chownSync(site.path("state"), 0, 0);
    writeFileSync(site.path("state/note"), "");
    await expect(site.start({ under })).rejects.toThrow("Name a folder that this user owns");
  });
});
