import { afterAll, describe, expect, test } from "bun:test";
import {
  chmodSync,
  chownSync,
  existsSync,
  lchownSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { dirname, join } from "node:path";
import { readSiteAuthority } from "../../../src/cli/init/identity.ts";
import { CA_LIFETIME_MS, createAuthority, startingAt } from "../../../src/identity/issue.ts";
import { updatePolicyFile } from "../../../src/store/policy.ts";
import { DAY_MS } from "../../support/aging.ts";
import { cleanUp, cli, onCleanUp, type Ran, run, tempFolder } from "../../support/binary.ts";
import { outputOf } from "../../support/release.ts";
import { Site } from "../../support/site.ts";

afterAll(cleanUp);

/** Users with no account. */
const [SERVICE, AGENT] = [4242, 4243];

async function give(site: Site, part = ".", user: number | string = SERVICE): Promise<Site> {
  chmodSync(dirname(site.folder), 0o755);
  await outputOf(run(["chown", "-R", String(user), site.path(part)]));
  return site;
}

/** The vendor's layout: root's configuration, which the service reads through its group. */
async function giveState(site: Site, user = "daemon"): Promise<Site> {
  await outputOf(run(["sh", "-c", 'chgrp -R "$(id -g "$1")" . && chmod -R g+rX .', "sh", user], { cwd: site.folder }));
  for (const name of ["state", "keep"]) chmodSync(site.path(name), 0o700);
  return give(site, "state", user);
}

function ownersIn(folder: string): number[] {
  const names = readdirSync(folder, { recursive: true, encoding: "utf8" });
  return [...new Set(names.map((name) => statSync(join(folder, name)).uid))];
}

/** Moves a file to where only root can reach it, and leaves `user`'s link in its place. */
function linkToRootOnly(path: string, user = SERVICE): string {
  const target = join(tempFolder(), "root-only");
  renameSync(path, target);
  chownSync(target, 0, 0);
  symlinkSync(target, path);
  lchownSync(path, user, user);
  return target;
}

describe.skipIf(process.getuid?.() !== 0)("root, on another user's site", () => {
  test("changes, renews and serves it as that user, with files that only root can read as arguments", async () => {
    const [site, peer, own] = [await Site.init("orders"), await Site.init("billing"), tempFolder()];
    writeFileSync(join(own, "peer.json"), await peer.must("peer", "export"), { mode: 0o600 });
    renameSync(site.path("keep/ca.key"), join(own, "ca.key"));
    await give(site);
    await site.must("peer", "add", join(own, "peer.json"));
    await site.must("renew", "--force", "--ca-key", join(own, "ca.key"));
    await site.must("key", "create", "partner");
    await outputOf(cli(["invite", "create"], { cwd: site.folder }));
    await site.start();
    expect(readFileSync(`/proc/${site.process?.pid}/status`, "utf8")).toMatch(/^Uid:(\t4242){4}\nGid:(\t65534){4}$/m);
    expect(await site.stop()).toBe(0);
    expect(ownersIn(site.folder)).toEqual([SERVICE]);
  });

  test("in the vendor's layout it takes the state's owner and groups, and renews root's own files", async () => {
    const site = await giveState(await Site.init("orders"));
    const { uid } = statSync(site.path("state"));
    const { gid, mode } = statSync(site.path("sidecar/server.crt"));
    for (const command of ["check", "suspend", "renew --force"]) await site.must(...command.split(" "));
    expect(ownersIn(site.path("state"))).toEqual([uid]);
    expect(statSync(site.path("sidecar/server.crt"))).toMatchObject({ uid: 0, gid, mode });
  });

  test("renew replaces no file that the user could not", async () => {
    const site = await give(await Site.init("orders"));
    const target = linkToRootOnly(site.path("sidecar/receipt.crt"));
    chmodSync(dirname(target), 0o755);
    const before = readFileSync(target, "utf8");
    const { code, stderr } = await site.cli("renew", "--force");
    expect([code, readFileSync(target, "utf8")]).toEqual([1, before]);
    expect(stderr).toMatch(/receipt.crt cannot be replaced.*root ran this as user 4242/s);
  });

  test("nor one that the agent's folder points to, in root's own site", async () => {
    const site = await Site.init("orders");
    const since = startingAt(Date.now() - 7 * 365 * DAY_MS, CA_LIFETIME_MS);
    const { pem } = (await createAuthority(readSiteAuthority(site.folder).key, since)).certificate;
    writeFileSync(site.path("agent/ca.crt"), pem);
    await give(site, "agent", AGENT);
    await site.must("renew");
    expect([site.ca === pem, ownersIn(site.path("agent"))]).toEqual([false, [AGENT]]);
    writeFileSync(site.path("agent/ca.crt"), pem);
    const target = linkToRootOnly(site.path("agent/ca.crt"), AGENT);
    expect([(await site.cli("renew", "--force")).code, readFileSync(target, "utf8")]).toEqual([1, pem]);
    expect(ownersIn(site.path("sidecar"))).toEqual([0]);
  });

  test.each([
    ["all of it", give],
    ["only its state", giveState],
  ])("doctor sends no root-only file that the policy names, where the user owns %s", async (_, handOver) => {
    const [site, key] = [await Site.init("orders"), join(tempFolder(), "key")];
    writeFileSync(key, "root-only-token", { mode: 0o600 });
    const presented: unknown[] = [];
    const mock = Bun.serve({
      hostname: "127.0.0.1",
      port: 0,
      fetch({ headers }) {
        presented.push(headers.get("authorization"));
        return new Response(null, { status: 401 });
      },
    });
    onCleanUp(() => mock.stop(true));
    await updatePolicyFile(site.path("state"), ({ outside_agents, rules }) => {
      outside_agents.push({
        name: "shop",
        added_at: new Date().toISOString(),
        card_url: `${mock.url}card`,
        api_key_file: key,
      });
      rules.push({ peer: "destination:shop", action: "allow", direction: "outbound" });
    });
    await site.cli("doctor");
    expect(presented.splice(0)).toContain("Bearer root-only-token");
    await handOver(site);
    expect((await site.cli("doctor")).stdout).toContain(`${key}: this user may not read it`);
    expect(presented).not.toContain("Bearer root-only-token");
  });

  test("doctor advises no chown of what a link points to", async () => {
    const site = await give(await Site.init("orders"));
    linkToRootOnly(site.path("agent/pairing.secret"));
    const { stdout } = await site.cli("doctor");
    expect(stdout).toContain("pairing.secret: this user may not read it");
    expect(stdout).not.toContain("chown");
  });

  test("a link in place of the lock or of the state folder makes no file of root's", async () => {
    const [site, rootOnly] = [await give(await Site.init("orders")), tempFolder()];
    symlinkSync(join(rootOnly, "nologin"), site.path("state/policy.lock"));
    expect((await site.cli("suspend")).stderr).toContain("not a regular file");
    rmSync(site.path("state"), { recursive: true });
    symlinkSync(rootOnly, site.path("state"));
    expect([(await site.cli("suspend")).code, readdirSync(rootOnly)]).toEqual([1, []]);
  });

  test("a configuration that two users decide is refused", async () => {
    const site = await give(await Site.init("orders"));
    chownSync(site.made.config, AGENT, AGENT);
    expect((await site.cli("suspend")).stderr).toMatch(/user 4242 and user 4243.*sudo -u/);
    expect(existsSync(site.path("state/policy.json"))).toBe(false);
  });

  test("init fills that user's folder as that user, and copies no key that the user could not read", async () => {
    const site = await give(await Site.init("orders"));
    const initIn = (folder: string): Promise<Ran> => cli(["init", folder, "--name", "b", "--tenant-of", site.folder]);
    const theirs = join(dirname(site.folder), "theirs");
    mkdirSync(theirs);
    chownSync(theirs, SERVICE, SERVICE);
    await outputOf(initIn(theirs));
    await outputOf(initIn(join(tempFolder(), "roots")));
    expect(ownersIn(theirs)).toEqual([SERVICE]);
    linkToRootOnly(site.path("sidecar/root.key"));
    expect((await initIn(join(tempFolder(), "b"))).stderr).toContain("root.key: this user may not read it");
  });
});
