// A peer's keys can change in the documented steps, and no peer file can take another's place or names.
import { afterAll, expect, test } from "bun:test";
import { copyFileSync, rmSync, writeFileSync } from "node:fs";
import { CA_LIFETIME_MS, createAuthority, generateKey, privatePem, startingAt } from "../../../src/identity/issue.ts";
import { publicPem } from "../../../src/identity/keys.ts";
import { age, LEAVES } from "../../support/aging.ts";
import { cleanUp, eventually, type Ran } from "../../support/binary.ts";
import { envelope, verdict } from "../../support/messages.ts";
import { connect, Site } from "../../support/site.ts";
import { logged } from "../../support/traffic.ts";

afterAll(cleanUp);

async function addExport(us: Site, peer: Site, ...flags: string[]): Promise<Ran> {
  writeFileSync(us.path("new.json"), await peer.must("peer", "export"));
  return us.cli("peer", "add", us.path("new.json"), ...flags);
}

async function replace(us: Site, ...peers: Site[]): Promise<void> {
  for (const peer of peers)
    expect(await addExport(us, peer, "--name", peer.name, "--replace")).toMatchObject({ code: 0 });
}

test("a file cannot choose the peer that it replaces", async () => {
  const asBank = () => Site.init("bank", "--trust-domain", "bank.example");
  const [us, bank, impostor] = await Promise.all([Site.init("us"), asBank(), asBank()]);
  await us.add(bank);
  (await us.start()).agent();
  expect(await addExport(us, impostor, "--replace")).toMatchObject({
    code: 2,
    stderr: expect.stringContaining("--name"),
  });
  expect((await addExport(us, impostor, "--name", "other", "--replace")).stderr).toContain("already the peer bank");
  expect([(await bank.call(us)).status, (await impostor.call(us)).status]).toEqual([200, 403]);
});

test("a chosen trust domain cannot bring another organization's derived tenant id", async () => {
  const [us, carol, squatter] = await Promise.all([
    Site.init("us"),
    Site.init("carol"),
    Site.init("squatter", "--trust-domain", "squatter.example"),
  ]);
  squatter.edit(({ tenant }) => Object.assign(tenant, { id: carol.made.tenant_id }));
  const token = await (await us.start()).must("invite", "create", "--to", "squatter.example");
  for (const refused of [await addExport(us, squatter), await squatter.cli("invite", "accept", token)])
    expect(refused).toMatchObject({ code: 1, stderr: expect.stringContaining("belongs to another CA key") });
  await us.add(carol);
});

test("a CA rolls over with calls going both ways at every step", async () => {
  const [us, peer] = await Promise.all([Site.init("us"), Site.init("peer", "--trust-domain", "peer.example")]);
  await connect(us, peer);
  for (const site of [us, peer]) (await site.start()).agent();
  const expectBothWays = async (): Promise<void> =>
    expect([await us.dispatch(envelope("peer")), await peer.dispatch(envelope("us"))].map(verdict)).toEqual([
      "200",
      "200",
    ]);
  const underOldCa = peer.credentials(us);

  const ca = await createAuthority(generateKey("ES256"), startingAt(Date.now(), CA_LIFETIME_MS));
  await logged(peer, "trust files were reloaded", () =>
    writeFileSync(peer.path("trust/peer.example@2.ca.pem"), ca.certificate.pem),
  );
  await replace(us, peer);
  await expectBothWays();

  // A restart closes the connections that were made under the old TLS certificate.
  await peer.stop();
  for (const leaf of LEAVES) await age(peer, leaf, 0, ca);
  await peer.start();
  await expectBothWays();

  rmSync(peer.path("trust/peer.example.ca.pem"));
  await replace(us, peer);
  await expectBothWays();
  expect((await peer.call(us, undefined, underOldCa)).code).toBe("ERR_DPOP_CHAIN");
});

test.each([1, 2])("a root key rolls over at a peer that has added %d of the tenant's agents", async (count) => {
  const [us, peer] = await Promise.all([Site.init("us"), Site.init("peer")]);
  const agents = count === 1 ? [peer] : [peer, await Site.init("sibling", "--tenant-of", peer.folder)];
  for (const agent of agents) await us.add(agent);
  await peer.add(us);
  (await us.start()).agent();
  await peer.start();
  // `call` goes on minting with the key that it first read.
  const underOldKey = async (): Promise<string> => verdict(await peer.call(us));
  const key = generateKey("EdDSA");
  const fileOf = (keyId: string): string => `trust/${peer.made.tenant_id}.${keyId}.pub.pem`;

  for (const agent of agents) writeFileSync(agent.path(fileOf("root-v2")), publicPem(key));
  const copies = count === 1 ? [] : [fileOf("root-v1"), fileOf("root-v2")];
  for (const file of copies) copyFileSync(peer.path(file), us.path(file));
  await replace(us, ...agents);
  for (const file of copies) rmSync(us.path(file));
  expect(await underOldKey()).toBe("200");

  for (const agent of agents) {
    writeFileSync(agent.path("sidecar/root-v2.key"), privatePem(key), { mode: 0o600 });
    agent.edit(({ tenant }) => Object.assign(tenant, { key_id: "root-v2", signing_key_file: "sidecar/root-v2.key" }));
  }
  await logged(peer, "the configuration was reloaded", () => peer.process?.kill("SIGHUP"));
  expect([verdict(await peer.dispatch(envelope("us"))), await underOldKey()]).toEqual(["200", "200"]);

  for (const agent of agents) rmSync(agent.path(fileOf("root-v1")));
  await replace(us, ...agents);
  await eventually(async () => (await underOldKey()) === "403 ERR_UNKNOWN_TENANT_KEY");
  expect(verdict(await peer.dispatch(envelope("us")))).toBe("200");
});
