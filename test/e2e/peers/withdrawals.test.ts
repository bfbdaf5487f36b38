// After `rotate --leaked` and one `peer add --replace`, the old key is useless at the partner, and stays so.
import { afterAll, expect, test } from "bun:test";
import { copyFileSync, cpSync, readFileSync, writeFileSync } from "node:fs";
import { agentAsHuman } from "../../../src/authority/human.ts";
import { Issuer } from "../../../src/authority/issuer.ts";
import { Sidecar } from "../../../src/client/sidecar.ts";
import { readAgentConfig } from "../../../src/config/agent-config.ts";
import { identityOf } from "../../../src/config/derive.ts";
import { readPrivateKey } from "../../../src/config/file-fields.ts";
import { readConfig } from "../../../src/config/load.ts";
import { trustDomainOf } from "../../../src/identity/spiffe.ts";
import { fingerprintOf, signWithdrawal } from "../../../src/identity/withdrawal.ts";
import { systemClock } from "../../../src/lib/clock.ts";
import { writePeerFile } from "../../../src/peers/peer-file.ts";
import { cleanUp, eventually, onCleanUp, type Ran } from "../../support/binary.ts";
import { example, runShell } from "../../support/docs.ts";
import { answered, envelope, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { connect, holdAnswers, Site } from "../../support/site.ts";
import { sendsTo } from "../../support/task-agent.ts";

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
  const callsBefore = sendsTo(theirAgent).length;
  const waiting = us.call(partner);
  await eventually(() => sendsTo(theirAgent).length > callsBefore);
  copyFileSync(us.path("orders.json"), partner.path("orders.json"));
  expect(await runShell(example(PAGE, "partner"), partner.folder)).toMatchObject({ code: 0 });
  expect(verdict(await waiting)).toBe(REFUSED);
  release();
  expect([verdict(await us.call(partner)), sendsTo(theirAgent).length]).toEqual([REFUSED, callsBefore + 1]);
  // The call ended before it named its task, so the sidecar looks for that task in order to cancel it.
  await eventually(() => theirAgent.calls.some(({ json }) => json.method === "ListTasks"));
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

test("on a site with several agents, a leak of one agent's key ends that key alone, and otherwise every agent's", async () => {
  const [us, partner] = await Promise.all([Site.init("orders"), Site.init("billing")]);
  for (const name of ["stock", "broken"]) await us.must("agent", "add", name);
  writeFileSync(partner.path("all.json"), await us.must("peer", "export", "--as", "orders,stock"));
  await partner.must("peer", "add", partner.path("all.json"), "--direction", "both");
  writeFileSync(us.path("billing.json"), await partner.must("peer", "export"));
  await us.must("peer", "add", us.path("billing.json"), "--direction", "both", "--for", "all");
  partner.agent();
  await Promise.all([us.start(), partner.start()]);

  const site = readConfig(us.made.config);
  const thieves = [site, readAgentConfig(site, "stock")].map((config) => {
    const [identity, { id: tenantId, key_id: keyId = "", signing_key_file: root }] = [
      identityOf(config),
      config.tenant,
    ];
    const issuer = new Issuer({ tenantId, keyId, rootKey: root?.content, identity, clock: systemClock });
    const terms = (audience: string) => ({ audience, predicates: new Map([["task_ref", "t"]]), validForMs: 600_000 });
    const grant = issuer.delegate(
      issuer.mint(terms(identity.id), agentAsHuman(identity.id)),
      terms(partner.id),
      new Map(),
    );
    return () => answered(partner.a2a(sendMessage(), issuer.present(grant, `${partner.made.url}/a2a/v1`)));
  });
  const thievesGet = (): Promise<string[]> => Promise.all(thieves.map(async (call) => verdict(await call())));
  const shareFirstAgent = async (): Promise<number> =>
    (await addFile(partner, "orders", await us.must("peer", "export"))).code;
  const stockSends = async (): Promise<boolean> =>
    (await us.cli("send", "billing", "hello", "--as", "stock")).code === 0;
  expect([await thievesGet(), await stockSends()]).toEqual([["200", "200"], true]);

  await us.must("rotate", "workload", "--leaked", "--as", "stock");
  expect([await shareFirstAgent(), await thievesGet()]).toEqual([0, ["200", REFUSED]]);
  await eventually(stockSends);

  writeFileSync(us.path("agents/broken/agent.yaml"), "agent: [");
  const { code, stdout, stderr } = await us.cli("rotate", "workload", "--leaked", "--json");
  expect([code, JSON.parse(stdout).withdrawn.length, stderr]).toEqual([1, 6, expect.stringContaining("--as broken")]);
  expect([await shareFirstAgent(), await thievesGet()]).toEqual([0, [REFUSED, REFUSED]]);
  await eventually(stockSends);

  const secret = readFileSync(us.path("agents/stock/agent/pairing.secret"), "utf8");
  await us.must("rotate", "pairing", "--as", "stock");
  const withOldSecret = new Sidecar({ url: `${us.made.loopback_url}/agents/stock`, secret });
  expect([await stockSends(), (await withOldSecret.peers()).length > 0]).toEqual([true, true]);
});

test("peer add says so if a withdrawn root key stays trusted through the partner's trust folder", async () => {
  const [us, partner] = await pair("--trust-domain", "orders.example");
  const copyTrust = (): void => cpSync(us.path("trust"), partner.path("trust"), { recursive: true });
  copyTrust();
  await us.must("rotate", "root", "--leaked");
  const file = await us.must("peer", "export");
  expect((await addFile(partner, "orders", file)).stderr).toContain("already trusted with other keys");
  copyTrust();
  expect(await addFile(partner, "orders", file)).toMatchObject({
    code: 0,
    stderr: expect.stringMatching(/warning: .*root-v1/),
  });
});
