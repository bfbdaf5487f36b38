import { afterAll, beforeAll, expect, test } from "bun:test";
import { X509Certificate } from "node:crypto";
import { mkdirSync, readFileSync, renameSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { connect as connectTls } from "node:tls";
import { readSiteAuthority } from "../../../src/cli/init/identity.ts";
import {
  type CertificateAuthority,
  createAuthority,
  generateKey,
  issueLeaf,
  privatePem,
  startingAt,
} from "../../../src/identity/issue.ts";
import { decodeSegment, headerChain } from "../../../src/identity/jws.ts";
import { publicPem } from "../../../src/identity/keys.ts";
import { trustDomainOf } from "../../../src/identity/spiffe.ts";
import type { Period } from "../../../src/identity/svid.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { example, runShell } from "../../support/docs.ts";
import { type Answered, answered, envelope } from "../../support/messages.ts";
import { obey, SETTLE, startChain, withNative } from "../../support/native.ts";
import { KEY_ID } from "../../support/pki.ts";
import { connect, Site } from "../../support/site.ts";
import { failuresDuring, logged } from "../../support/traffic.ts";
import { VendorSite } from "../../support/vendor-site.ts";

const HOUR_MS = 3_600_000;
const TAKEN_UP = "changed certificates and keys were taken up";
const HELD_BACK = "taking up changed certificates and keys failed";

afterAll(cleanUp);

interface Leaf {
  ca?: CertificateAuthority;
  validity?: Period;
  host?: string;
}

/** Writes a new key and certificate over `stem`.key and .crt, and gives the serial number. */
async function replace(site: Site, stem: string, { ca, validity, host = "127.0.0.1" }: Leaf = {}): Promise<string> {
  const key = generateKey("ES256");
  const names = stem.endsWith("server") ? { hosts: [host] } : { spiffeId: site.id };
  const leaf = await issueLeaf(
    ca ?? readSiteAuthority(site.folder),
    key,
    names,
    validity ?? startingAt(Date.now(), HOUR_MS),
  );
  writeFileSync(site.path(`${stem}.key`), privatePem(key));
  writeFileSync(site.path(`${stem}.crt`), leaf.pem);
  return leaf.x509.serialNumber;
}

function servedSerial(site: Site): Promise<string> {
  return new Promise((resolve, reject) => {
    const socket = connectTls({ host: "127.0.0.1", port: Number(new URL(site.made.url).port), ca: site.ca }, () => {
      resolve(new X509Certificate(socket.getPeerCertificate().raw).serialNumber);
      socket.end();
    }).on("error", reject);
  });
}

const newAuthority = (): Promise<CertificateAuthority> =>
  createAuthority(generateKey("ES256"), startingAt(Date.now(), HOUR_MS));

let a: Site;
let b: Site;
let calls: (() => Promise<Answered>)[];

beforeAll(async () => {
  [a, b] = await Promise.all([Site.init("a"), Site.init("b")]);
  await connect(a, b);
  for (const site of [a, b]) {
    const agent = withNative(site).agent();
    const answerA2a = agent.behaviour;
    agent.behaviour = (call) => (call.path === "/invoke" ? obey(call) : answerA2a(call));
  }
  await Promise.all([a.start(), b.start()]);
  calls = [
    () => a.dispatch(envelope("b")),
    () => b.dispatch(envelope("a")),
    () => answered(a.fetch("/healthz", { keepalive: false })),
  ];
});

test("every certificate and key is replaced under load, twice, and no call fails", async () => {
  const failures = await failuresDuring(calls, async () => {
    for (const _ of [1, 2]) {
      const [tls, , receipt] = await Promise.all(
        ["server", "workload", "receipt"].map((stem) => replace(a, `sidecar/${stem}`)),
      );
      await eventually(async () => (await servedSerial(a)) === tls);
      await eventually(async () => {
        const [header] = (await startChain(a, SETTLE)).json.terminal_attestation.split(".");
        return headerChain(decodeSegment(header) ?? {})[0].x509.serialNumber === receipt;
      });
    }
  });
  expect(failures).toEqual([]);
});

test("a bad file leaves the old one serving, and the log says what is wrong with it", async () => {
  const write = (name: string, content: string) => () => writeFileSync(a.path(`sidecar/${name}`), content);
  const read = (name: string): string => readFileSync(a.path(`sidecar/${name}`), "utf8");
  const saved = ["server.crt", "server.key", "workload.crt", "workload.key", "root.key"].map((name) =>
    write(name, read(name)),
  );
  const hoursFromNow = (from: number): Leaf => ({
    validity: { from: Date.now() + from * HOUR_MS, until: Date.now() + (from + 1) * HOUR_MS },
  });
  const faults: [string, () => unknown][] = [
    ["damaged certificate", write("server.crt", read("server.crt").slice(0, 200))],
    ["is not for the key", write("workload.key", privatePem(generateKey("EdDSA")))],
    ["does not exist", () => rmSync(a.path("sidecar/server.key"))],
    ["sidecar.tls_cert_file: the new certificate is valid only", () => replace(a, "sidecar/server", hoursFromNow(-2))],
    ["agent.svid_cert_file: the new certificate is valid only", () => replace(a, "sidecar/workload", hoursFromNow(1))],
    ["does not name 127.0.0.1", () => replace(a, "sidecar/server", { host: "other.example" })],
    ["no trusted CA", async () => replace(a, "sidecar/workload", { ca: await newAuthority() })],
    ["give a new key a new id", write("root.key", privatePem(generateKey("EdDSA")))],
  ];
  const serial = await servedSerial(a);
  const failures = await failuresDuring(calls.slice(0, 2), async () => {
    for (const [cause, spoil] of faults) {
      expect(await logged(a, cause, spoil)).toContain(HELD_BACK);
      expect(await servedSerial(a)).toBe(serial);
      for (const restore of saved) restore();
    }
  });
  expect(failures).toEqual([]);
});

test("one bad file does not keep another certificate from being renewed", async () => {
  await logged(b, HELD_BACK, () => writeFileSync(b.path("sidecar/receipt.crt"), ""));
  const serial = await replace(b, "sidecar/server");
  await eventually(async () => (await servedSerial(b)) === serial);
  expect((await a.dispatch(envelope("b"))).status).toBe(200);
});

test("files behind a link that is moved, as certbot and Kubernetes do it, are taken up", async () => {
  const site = await Site.init("linked");
  const publish = async (version: string): Promise<string> => {
    mkdirSync(site.path(version));
    const serial = await replace(site, `${version}/server`);
    symlinkSync(version, site.path("next"));
    renameSync(site.path("next"), site.path("live"));
    return serial;
  };
  await publish("v1");
  site.edit(({ sidecar }) =>
    Object.assign(sidecar, { tls_cert_file: "live/server.crt", tls_key_file: "live/server.key" }),
  );
  await site.start();
  const serial = await publish("v2");
  expect(await eventually(async () => (await servedSerial(site)) === serial)).toBe(true);
});

test("a CA and a root key are rolled over under load, and the old ones then stop working", async () => {
  const [sender, receiver] = await Promise.all([VendorSite.create("sender"), VendorSite.create("receiver")]);
  await connect(sender, receiver);
  const agent = receiver.agent();
  await Promise.all([sender.start(), receiver.start()]);
  const oldCredentials = sender.credentials(receiver);
  const [ca, rootKey, { id, trustDomain }] = [await newAuthority(), generateKey("EdDSA"), sender.tenant];
  const bundle = `spiffe-bundles/${trustDomain}@2.ca.pem`;
  const change = (site: Site, text: string, path: string, content?: string): Promise<string> =>
    logged(site, text, () =>
      content === undefined ? rmSync(site.path(path)) : writeFileSync(site.path(path), content),
    );

  const failures = await failuresDuring([() => sender.dispatch(envelope("receiver"))], async () => {
    await change(receiver, "spiffe_bundles.directory", bundle, ca.certificate.pem);
    await change(receiver, "trust_anchors.directory", `trust-anchors/${id}.v2.pub.pem`, publicPem(rootKey));
    await logged(sender, HELD_BACK, () => replace(sender, "pki/workload", { ca }));
    await change(sender, TAKEN_UP, bundle, ca.certificate.pem);
    writeFileSync(sender.path("pki/root-2.pem"), privatePem(rootKey));
    sender.edit(({ tenant }) => Object.assign(tenant, { key_id: "v2", signing_key_file: "pki/root-2.pem" }));
    await logged(sender, "the configuration was reloaded", () => sender.process?.kill("SIGHUP"));
    await change(receiver, "keeps its last good content", bundle, "half a file");
    await change(receiver, "spiffe_bundles.directory", `spiffe-bundles/${trustDomain}.ca.pem`);
    await change(receiver, "trust_anchors.directory", `trust-anchors/${id}.${KEY_ID}.pub.pem`);
  });
  expect(failures).toEqual([]);
  agent.calls = [];
  expect([(await answered(receiver.a2a({}, oldCredentials))).code, agent.calls]).toEqual([
    "ERR_UNKNOWN_TENANT_KEY",
    [],
  ]);
});

test("expiry warnings scale with the lifetime", async () => {
  const site = await Site.init("ageing");
  const leaving = (hours: number, of: number): Leaf => ({
    validity: { from: Date.now() - (of - hours) * HOUR_MS, until: Date.now() + hours * HOUR_MS },
  });
  await replace(site, "sidecar/server", leaving(10 * 24, 90 * 24));
  await replace(site, "sidecar/workload", leaving(0.5, 1));
  await replace(site, "sidecar/receipt", leaving(-1, 24));
  await site.start();
  expect(site.log.split("\n").filter((line) => line.includes("a certificate"))).toEqual([
    expect.stringMatching(/WARN a certificate expires at .*sidecar.tls_cert_file/),
    expect.stringMatching(/ERROR a certificate expired at .*agent.attestation_cert_file/),
  ]);
  const { code, stdout } = await site.cli("check", "--json");
  expect([code, JSON.parse(stdout)]).toMatchObject([
    1,
    {
      errors: [expect.stringMatching(/^agent.attestation_cert_file/)],
      warnings: [expect.stringMatching(/^sidecar.tls_cert_file/)],
    },
  ]);
});

test("a peer's CA that is running out is named, with the way to replace it", async () => {
  const [site, peer] = await Promise.all([Site.init("watching"), Site.init("fading")]);
  const validity = { from: Date.now() - 9 * HOUR_MS, until: Date.now() + HOUR_MS };
  const { certificate } = await createAuthority(readSiteAuthority(peer.folder).key, validity);
  writeFileSync(peer.path(`trust/${trustDomainOf(peer.id)}.ca.pem`), certificate.pem);
  await site.add(peer);
  await site.start();
  expect(site.log).toMatch(/WARN a peer's CA expires at .*peer add FILE --name fading --replace/);
  const metrics = await (await fetch(`${site.made.loopback_url}/metrics`)).text();
  expect(metrics).toMatch(/^aac_certificate_expiry_seconds\{setting="peers"\} 3[4-6]\d\d\b/m);
});

test("the page's renew commands replace an ageing certificate in a running sidecar", async () => {
  const site = await Site.init("renewed");
  const validity = { from: Date.now() - 9 * HOUR_MS, until: Date.now() + HOUR_MS };
  const ageing = await replace(site, "sidecar/server", { validity });
  await site.start();
  await logged(site, TAKEN_UP, async () => {
    expect((await runShell(example("docs/guides/certificates.md", "renew"), site.folder)).code).toBe(0);
  });
  expect(await servedSerial(site)).not.toBe(ageing);
});
