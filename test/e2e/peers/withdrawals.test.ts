// After `rotate --leaked` and one `peer add --replace`, the old key is useless at the partner, and stays so.
import { afterAll, expect, test } from "bun:test";
import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { identityOf } from "../../../src/config/derive.ts";
import { readPrivateKey } from "../../../src/config/file-fields.ts";
import { readConfig } from "../../../src/config/load.ts";
import { trustDomainOf } from "../../../src/identity/spiffe.ts";
import { fingerprintOf, signWithdrawal } from "../../../src/identity/withdrawal.ts";
import { writePeerFile } from "../../../src/peers/peer-file.ts";
import { cleanUp, eventually, onCleanUp, type Ran } from "../../support/binary.ts";
import { example, runShell } from "../../support/docs.ts";
import { envelope, type Json, verdict } from "../../support/messages.ts";
import { connect, holdAnswers, Site } from "../../support/site.ts";

afterAll(cleanUp);

const PAGE = "docs/guides/rotating-keys.md";
const REFUSED = "403 ERR_DPOP_CHAIN";

async function pair(...flags: string[]): Promise<[us: Site, partner: Site]> {
  const [us, partner] = await Promise.all([Site.init("orders", ...flags), Site.init("billing")]);
  await connect(us, partner);
  return [us, partner];
}

function addFile(site: Site, name: string, file: string | Json): Promise<Ran> {
  writeFileSync(site.path("given.json"), typeof file === "string" ? file : JSON.stringify(file));
  return site.cli("peer", "add", site.path("given.json"), "--name", name, "--replace");
}

/** A peer file's content with `changes`, signed with the keys that `signer` holds now. */
async function fileSigner(signer: Site): Promise<(changes: Json) => Json> {
  const { format, version, signature, ...peer } = JSON.parse(await signer.must("peer", "export"));
  const identity = identityOf(readConfig(signer.made.config));
  return (changes) => writePeerFile({ ...peer, ...changes }, identity);
}

const namesOf = ({ id, made }: Site) => ({ trust_domain: trustDomainOf(id), tenant_id: made.tenant_id });
const keyOf = (site: Site, file: string) => readPrivateKey(site.path(file));

test("a leaked workload key is refused on both sides, its calls end, and nothing brings it back", async () => {
  const [us, partner] = await pair("--trust-domain", "orders.example");
  const [ourAgent, theirAgent] = [us.agent(), partner.agent()];
  await Promise.all([us.start(), partner.start()]);
  // `call` goes on signing with the keys that it first read, as a thief would.
  const oldFile = await us.must("peer", "export");
  const signedByThief = await fileSigner(us);
  const oldReceiptKey = fingerprintOf(keyOf(us, "sidecar/receipt.key"));
  expect(verdict(await us.call(partner))).toBe("200");
  await us.must("rotate", "workload");

  expect(await runShell(example(PAGE, "leaked"), us.folder)).toMatchObject({ code: 0 });
  expect([verdict(await us.call(us)), ourAgent.calls.length]).toEqual([REFUSED, 0]);
  await eventually(async () => verdict(await us.dispatch(envelope("billing"))) === "200");

  const release = holdAnswers(theirAgent);
  const callsBefore = theirAgent.calls.length;
  const waiting = us.call(partner);
  await eventually(() => theirAgent.calls.length > callsBefore);
  copyFileSync(us.path("orders.json"), partner.path("orders.json"));
  expect(await runShell(example(PAGE, "partner"), partner.folder)).toMatchObject({ code: 0 });
  expect(verdict(await waiting)).toBe(REFUSED);
  release();
  expect([verdict(await us.call(partner)), theirAgent.calls.length]).toEqual([REFUSED, callsBefore + 1]);
  expect(verdict(await us.dispatch(envelope("billing")))).toBe("200");
  await eventually(() =>
    partner.audit().some((event) => event.change === "signing_key.withdrawn" && event.subject.endsWith(oldReceiptKey)),
  );

  for (const file of [oldFile, signedByThief({ url: "https://thief.example" })]) {
    expect(await addFile(partner, "orders", file)).toMatchObject({
      code: 1,
      stderr: expect.stringContaining("has withdrawn"),
    });
  }
  await partner.must("peer", "remove", "orders");
  expect((await addFile(partner, "orders", oldFile)).stderr).toContain("has withdrawn");
  // A file that the new key signed, but without the withdrawal, is accepted and undoes nothing.
  expect((await addFile(partner, "orders", (await fileSigner(us))({ withdrawals: undefined }))).code).toBe(0);
  await partner.stop();
  await partner.start();
  expect(verdict(await us.call(partner))).toBe(REFUSED);
});

test("one file ends a leaked root key for every agent of the organization that the partner has added", async () => {
  const [us, partner] = await pair("--trust-domain", "orders.example");
  const sibling = await Site.init("stock", "--tenant-of", us.folder);
  await partner.add(sibling);
  const agent = partner.agent();
  await Promise.all([us.start(), partner.start()]);
  const oldFile = await us.must("peer", "export");
  expect(verdict(await us.call(partner))).toBe("200");

  await us.must("rotate", "root", "--leaked");
  expect((await addFile(partner, "orders", await us.must("peer", "export"))).code).toBe(0);
  for (const thief of [us, sibling]) expect(verdict(await thief.call(partner))).toBe("403 ERR_UNKNOWN_TENANT_KEY");
  expect(agent.calls).toHaveLength(1);
  await eventually(async () => verdict(await us.dispatch(envelope("billing"))) === "200");
  expect((await addFile(partner, "orders", oldFile)).stderr).toContain("has withdrawn");
});

test("nothing is sent to a server that has a leaked TLS key", async () => {
  const [us, partner] = await pair();
  const [cert, key] = ["crt", "key"].map((kind) => readFileSync(us.path(`sidecar/server.${kind}`), "utf8"));
  let requests = 0;
  const port = Number(new URL(us.made.url).port);
  const impostor = Bun.serve({
    hostname: "127.0.0.1",
    port,
    tls: { cert, key },
    fetch: () => Response.json(++requests),
  });
  onCleanUp(() => void impostor.stop(true));
  await partner.start();
  await partner.dispatch(envelope("orders"));
  expect(requests).toBe(1);

  await us.must("rotate", "tls", "--leaked");
  await addFile(partner, "orders", await us.must("peer", "export"));
  expect((await partner.dispatch(envelope("orders"))).status).toBe(502);
  expect([requests, await eventually(() => partner.log.includes("ERR_TLS_KEY_WITHDRAWN"))]).toEqual([1, true]);
  await impostor.stop(true);
  (await us.start()).agent();
  expect(verdict(await partner.dispatch(envelope("orders")))).toBe("200");
});

test("only an organization's own CA can withdraw its keys", async () => {
  const [[us, partner], other] = await Promise.all([pair("--trust-domain", "orders.example"), Site.init("other")]);
  await partner.add(other);
  (await partner.start()).agent();
  const keys = ["workload", "root"].map((kind) => fingerprintOf(keyOf(us, `sidecar/${kind}.key`)));
  const [asUs, asOther] = await Promise.all([fileSigner(us), fileSigner(other)]);
  const otherCa = keyOf(other, "keep/ca.key");

  for (const signer of [keyOf(us, "sidecar/workload.key"), keyOf(us, "sidecar/root.key"), otherCa]) {
    const file = asUs({ withdrawals: [signWithdrawal({ ...namesOf(us), keys }, signer)] });
    expect((await addFile(partner, "orders", file)).stderr).toContain("the organization's CA did not sign it");
  }
  const forUs = asOther({ withdrawals: [signWithdrawal({ ...namesOf(us), keys }, otherCa)] });
  expect((await addFile(partner, "other", forUs)).stderr).toContain("for another organization");
  const forItself = asOther({ withdrawals: [signWithdrawal({ ...namesOf(other), keys }, otherCa)] });
  expect((await addFile(partner, "other", forItself)).code).toBe(0);
  expect(verdict(await us.call(partner))).toBe("200");
});
