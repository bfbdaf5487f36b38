import { afterAll, expect, test } from "bun:test";
import {
  chmodSync,
  chownSync,
  lstatSync,
  readdirSync,
  readFileSync,
  renameSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { readSiteAuthority } from "../../../src/cli/init/identity.ts";
import { renewCertificates } from "../../../src/cli/renew/reissue.ts";
import { SITE_FILES } from "../../../src/cli/site-files.ts";
import { readConfig } from "../../../src/config/load.ts";
import { CA_LIFETIME_MS, createAuthority, generateKey, privatePem, startingAt } from "../../../src/identity/issue.ts";
import { trustDomainOf } from "../../../src/identity/spiffe.ts";
import { verifySvid } from "../../../src/identity/svid.ts";
import { age, certificateAt, DAY_MS, LEAVES } from "../../support/aging.ts";
import { cleanUp, eventually, run, tempFolder } from "../../support/binary.ts";
import { envelope, type Json } from "../../support/messages.ts";
import { connect, Site } from "../../support/site.ts";

afterAll(cleanUp);

async function renew(site: Site, ...flags: string[]): Promise<{ code: number; stderr: string; statuses: string }> {
  const { code, stdout, stderr } = await site.cli("renew", "--json", ...flags);
  const statuses = JSON.parse(stdout).certificates.map(({ kind, status }: Json) => `${kind}:${status}`);
  return { code, stderr, statuses: [...new Set(statuses)].join(" ") };
}

function trustedCa(site: Site): string {
  return site.path(`trust/${trustDomainOf(site.id)}.ca.pem`);
}

function contents(site: Site): string[] {
  return readdirSync(site.path("sidecar")).map((name) => readFileSync(site.path(`sidecar/${name}`), "utf8"));
}

test("only what has used two thirds of its life is renewed, keeping its key, owner, mode and the rest of its file", async () => {
  const site = await Site.init("orders");
  await Promise.all([age(site, "tls", 240), age(site, "svid", 245), age(site, "attestation", 400)]);
  const [svid, receipt] = [site.path(SITE_FILES.svidCert), site.path(SITE_FILES.attestationCert)];
  writeFileSync(svid, `# kept\r\n${readFileSync(svid, "utf8").replaceAll("\n", "\r\n")}${site.ca}`);
  chmodSync(svid, 0o664);
  if (process.getuid?.() === 0) chownSync(svid, 1234, 5678);
  renameSync(receipt, `${receipt}.real`);
  symlinkSync(`${receipt}.real`, receipt);
  const [{ uid, gid, mode }, old, before] = [statSync(svid), certificateAt(svid), contents(site)];

  expect((await renew(site, "--dry-run")).statuses).toBe("ca:current tls:current workload:due receipt:due");
  expect(contents(site)).toEqual(before);
  expect(await renew(site)).toEqual({
    code: 0,
    stderr: "",
    statuses: "ca:current tls:current workload:renewed receipt:renewed",
  });
  expect(statSync(svid)).toMatchObject({ uid, gid, mode });
  expect(lstatSync(receipt).isSymbolicLink()).toBe(true);
  expect(readFileSync(svid, "utf8")).toStartWith("# kept\r\n");
  expect(readFileSync(svid, "utf8")).toEndWith(site.ca);
  expect(certificateAt(svid).x509.publicKey.equals(old.x509.publicKey)).toBe(true);
  expect(certificateAt(svid).notAfter).toBeGreaterThan(Date.now() + 364 * DAY_MS);
  expect(contents(site)).toHaveLength(before.length);
  expect((await renew(site)).statuses).toBe("ca:current tls:current workload:current receipt:current");
});

test("a running sidecar takes up a renewed CA and leaves, and a peer with the old peer file goes on in both directions", async () => {
  const [site, peer] = await Promise.all([Site.init("orders"), Site.init("billing")]);
  const { key } = readSiteAuthority(site.folder);
  const old = await createAuthority(key, startingAt(Date.now() - 7 * 365 * DAY_MS, CA_LIFETIME_MS));
  for (const file of [site.path(SITE_FILES.caCert), site.path(SITE_FILES.agentCaCert), trustedCa(site)])
    writeFileSync(file, old.certificate.pem);
  await connect(site, peer);
  await Promise.all(LEAVES.map((leaf) => age(site, leaf, 400)));
  await Promise.all([site.start(), peer.start()]);
  const agents = [site.agent(), peer.agent()];
  const statuses = async (): Promise<string> =>
    (await Promise.all([site.dispatch(envelope("billing")), peer.dispatch(envelope("orders"))]))
      .map(({ status }) => status)
      .join();
  expect(await statuses()).toBe("502,502");
  expect(agents.flatMap(({ calls }) => calls)).toEqual([]);

  const renewed = await renew(site);
  expect(renewed.statuses).toBe("ca:renewed tls:renewed workload:renewed receipt:renewed");
  expect(renewed.stderr).toContain(new Date(old.certificate.notAfter).toISOString().slice(0, 10));
  for (const file of [site.path(SITE_FILES.caCert), trustedCa(site)]) expect(readFileSync(file, "utf8")).toBe(site.ca);
  await eventually(async () => (await statuses()) === "200,200");

  writeFileSync(peer.path("new.json"), await site.must("peer", "export"));
  await peer.must("peer", "add", peer.path("new.json"), "--name", site.name, "--replace");
  await eventually(async () => (await statuses()) === "200,200");
});

test("with a monthly run, no certificate comes near its end in 25 years, and the first CA vouches until its own", async () => {
  const site = await Site.init("orders");
  const first = certificateAt(trustedCa(site));
  let config = readConfig(site.made.config);
  let caRenewals = 0;
  for (let nowMs = Date.now(); nowMs < first.notBefore + 25 * 365 * DAY_MS; nowMs += 30 * DAY_MS) {
    const renewals = await renewCertificates(config, { nowMs });
    if (renewals.some(({ status }) => status === "renewed")) config = readConfig(site.made.config);
    if (renewals[0]?.status === "renewed") caRenewals++;
    for (const { certificate } of renewals) expect(certificate.notAfter - nowMs).toBeGreaterThan(120 * DAY_MS);
    const ca = nowMs < first.notAfter ? first : certificateAt(trustedCa(site));
    expect<string>(verifySvid(config.agent.svid_cert_file.content, () => [ca], { from: nowMs, until: nowMs }).id).toBe(
      site.id,
    );
  }
  expect(caRenewals).toBe(3);
});

test("another issuer's certificate is left alone, even by --force", async () => {
  const [cert, key] = ["cert.pem", "key.pem"].map((name) => join(tempFolder(), name)) as [string, string];
  const request =
    "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext subjectAltName=DNS:localhost";
  await run([...request.split(" "), "-keyout", key, "-out", cert]);
  const site = await Site.init("orders", "--url", "https://localhost:8443", "--tls-cert", cert, "--tls-key", key);
  const before = readFileSync(cert, "utf8");
  expect(await renew(site, "--force")).toMatchObject({
    code: 0,
    statuses: "ca:current tls:foreign workload:renewed receipt:renewed",
  });
  expect(readFileSync(cert, "utf8")).toBe(before);
});

test("--force gives the TLS certificate a new address beside the old", async () => {
  const site = await Site.init("orders");
  site.edit((config) => Object.assign(config.a2a, { public_base_url: "https://orders.example" }));
  await site.must("renew", "--force");
  expect(certificateAt(site.path(SITE_FILES.tlsCert)).x509.subjectAltName).toBe(
    "IP Address:127.0.0.1, DNS:orders.example",
  );
});

test("a missing or wrong CA key, or a clock that is behind, changes nothing and names the fix", async () => {
  const site = await Site.init("orders");
  const [kept, wrong] = [site.path("elsewhere.key"), site.path("wrong.key")];
  const ca = readSiteAuthority(site.folder);
  renameSync(site.path(SITE_FILES.caKey), kept);
  writeFileSync(wrong, privatePem(generateKey("ES256")));
  expect((await renew(site)).code).toBe(0);

  await Promise.all([age(site, "svid", 300, ca), age(site, "tls", -30, ca)]);
  const before = contents(site);
  for (const [flags, words] of [
    [[], "Name it with --ca-key"],
    [["--ca-key", wrong], "did not issue"],
  ] as const) {
    const { code, stderr, statuses } = await renew(site, ...flags);
    expect([code, statuses]).toEqual([1, "ca:current tls:failed workload:failed receipt:current"]);
    expect(stderr).toContain(words);
    expect(stderr).toContain("check this host's clock");
  }
  expect(contents(site)).toEqual(before);
  expect(await renew(site, "--ca-key", kept, "--force")).toMatchObject({ code: 0, stderr: "" });
  expect((await site.cli("check")).code).toBe(0);
});
