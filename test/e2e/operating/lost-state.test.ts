// A site that has lost state it once had does not start until the operator says so, and a corrupt one does not start.
import { afterAll, describe, expect, test } from "bun:test";
import { mkdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { SQL } from "bun";
import { parse } from "yaml";
import { cleanUp, cli, eventually, tempFolder } from "../../support/binary.ts";
import { Requester, workerSite } from "../../support/hosted.ts";
import { Site } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

const NEW_STATE = { args: ["--new-state"] };

/** A site with a policy and a second agent, both of whose agents have run. */
async function usedSite(site: Site): Promise<Site> {
  await site.must("agent", "add", "billing", "--profile", "hosted", "--handler", "none");
  await site.start();
  expect((await site.fetch("/agents/billing/healthz")).status).toBe(200);
  await site.stop();
  return site;
}

async function expectRefusal(site: Site, cause: string): Promise<void> {
  await expect(site.start()).rejects.toThrow(cause);
  expect([await site.stop(), site.log]).toEqual([1, expect.stringContaining("--new-state")]);
}

function remove(site: Site, ...names: string[]): void {
  for (const name of names) rmSync(site.path(name), { recursive: true, force: true });
}

describe.skipIf(process.env.AAC_TEST_ENGINE === "postgres")("on SQLite", () => {
  test("each file of each agent is missed, until it is back or its agent is removed", async () => {
    const site = await usedSite(await Site.init("orders"));
    const files = [
      "outcomes.sqlite",
      "working.sqlite",
      "agents/billing/outcomes.sqlite",
      "agents/billing/working.sqlite",
    ];
    for (const path of [...files, "policy.json"].map((name) => site.path(`state/${name}`))) {
      renameSync(path, site.path("aside"));
      await expectRefusal(site, `${path} is gone`);
      renameSync(site.path("aside"), path);
    }
    remove(site, "state/agents");
    expect(await site.cli("check")).toMatchObject({ code: 1, stderr: expect.stringContaining("has lost state") });
    expect((await site.cli("doctor")).stdout).toContain("has lost state");
    await site.must("agent", "remove", "billing");
    await site.start();
  });

  test("without state/, neither a start nor a command begins anew, until --new-state is given once", async () => {
    const site = await Site.init("orders");
    await site.must("suspend");
    remove(site, "state");
    await expectRefusal(site, "policy.json is gone");
    expect(await site.cli("key", "create", "ci")).toMatchObject({ code: 1, stdout: "" });
    await (await site.start(NEW_STATE)).stop();
    await (await site.start()).stop();
    remove(site, "state");
    mkdirSync(site.path("state"));
    await expectRefusal(site, "working.sqlite is gone");
  });

  test("a site without an inventory, as 0.1.0 left it, is protected at its first start", async () => {
    const site = await Site.init("orders");
    await (await site.start()).stop();
    remove(site, ".inventory", "state/.inventory", "state/outcomes.sqlite");
    await expectRefusal(site, "outcomes.sqlite is gone");
    remove(site, "state");
    await expectRefusal(site, "state is gone or empty");
    await (await site.start(NEW_STATE)).stop();
    await site.start();
  });

  test("a restored site is protected before it has ever run, and a backup does not hide a loss", async () => {
    const site = await usedSite(await Site.init("orders"));
    const restored = async (): Promise<Site> => {
      const [file, folder] = [join(tempFolder(), "backup.tar.gz"), join(tempFolder(), "restored")];
      await site.must("backup", file);
      return site.movedTo(folder, JSON.parse((await cli(["restore", file, folder, "--json"])).stdout).config);
    };
    const whole = await restored();
    remove(whole, "state");
    await expectRefusal(whole, "agents/billing/outcomes.sqlite is gone");
    remove(site, "state/outcomes.sqlite", "state/outcomes.sqlite-wal");
    await expectRefusal(await restored(), "outcomes.sqlite is gone");
  });

  test("damage that no query at the start would meet stops the start, and the file is left as it is", async () => {
    const site = await workerSite("orders");
    const caller = await Requester.withKey(site, "ci");
    await site.start();
    await caller.open("m".repeat(200_000));
    await site.stop();
    const path = site.path("state/working.sqlite");
    const bytes = readFileSync(path);
    const page = (Math.floor(bytes.indexOf("m".repeat(4000)) / 4096) + 5) * 4096;
    writeFileSync(path, bytes.fill(0xff, page, page + 4096));
    await expect(site.start(NEW_STATE)).rejects.toThrow(`${path} is corrupt`);
    expect(readFileSync(path).equals(bytes)).toBe(true);
  });
});

test("a vendor's configuration starts on a volume that is new each time, also with a state_dir", async () => {
  const site = await VendorSite.create("orders");

  for (const state_dir of [site.path("state"), site.path("state"), undefined, undefined]) {
    await site.edit(({ sidecar }) => Object.assign(sidecar, { state_dir })).start();
    expect(await site.stop()).toBe(0);
    remove(site, "state");
    mkdirSync(site.path("state"));
  }
});

test.each(["SQLite", "PostgreSQL"])(
  "on %s, a site that init did not make takes no new state after new_state_until",
  async (engine) => {
    const site = await Site.init("orders");
    if (engine === "PostgreSQL") await site.usePostgres();
    const until = (ms: number): Site =>
      site.edit(({ sidecar }) => Object.assign(sidecar, { new_state_until: new Date(Date.now() + ms).toISOString() }));
    remove(site, "sidecar/.gitignore", ".inventory", "state");
    await (await until(600_000).start()).stop();
    await (await until(-1000).start()).stop();
    remove(site, "state");
    const url = parse(readFileSync(site.made.config, "utf8")).sidecar.database_url;
    if (url) {
      await using sql = new SQL(url);
      await sql`DROP SCHEMA aac, aac_agent CASCADE`;
    }
    for (let starts = 0; starts < 2; starts++) await expectRefusal(site, "holds no state");
    await (await site.start(NEW_STATE)).stop();
    await site.start();
  },
);

test("on PostgreSQL, an emptied database, a lost policy and an agent's lost schema are missed, with or without state/", async () => {
  const site = await usedSite(await (await Site.init("orders")).usePostgres());
  await using sql = new SQL(parse(readFileSync(site.made.config, "utf8")).sidecar.database_url);
  const [{ nspname }] = await sql`SELECT nspname FROM pg_namespace WHERE nspname LIKE 'aac_agent_billing%'`;
  remove(site, "state");
  await site.start();
  await eventually(async () => (await site.fetch("/readyz")).ok);
  await site.stop();
  await sql.unsafe(`DROP SCHEMA ${nspname} CASCADE`);
  await expectRefusal(site, `the schema ${nspname} is gone`);
  await sql`DELETE FROM aac.policy`;
  await expectRefusal(site, "the policy in the database is gone");
  await sql`DROP SCHEMA aac, aac_agent CASCADE`;
  remove(site, "state");
  await expectRefusal(site, "it was emptied");
  expect((await site.cli("key", "create", "ci")).code).toBe(1);
  await (await site.start(NEW_STATE)).stop();
  await (await site.start()).stop();
  remove(site, "state");
  await expectRefusal(
    site.edit(({ sidecar }) => delete sidecar.database_url),
    "names no database",
  );
});
