// A trust domain's CAs can come from a SPIFFE bundle endpoint, and a name-constrained CA spoils only itself.
import { afterAll, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { parse } from "yaml";
import { readCertificates } from "../../../src/config/file-fields.ts";
import { readConfig } from "../../../src/config/load.ts";
import { publicPem } from "../../../src/identity/keys.ts";
import { cleanUp, eventually, onCleanUp } from "../../support/binary.ts";
import { bundleKey, ControlPlane } from "../../support/control-plane.ts";
import { example } from "../../support/docs.ts";
import { verdict } from "../../support/messages.ts";
import { CA, type Issued, issue, svid } from "../../support/openssl.ts";
import { serverTls } from "../../support/server-tls.ts";
import { Site } from "../../support/site.ts";

afterAll(cleanUp);

const DOMAIN = "partner.example";
const plain = await issue("p256", CA);
const constrained = await issue("p256", [...CA, "nameConstraints=critical,permitted;URI:other.example"]);
const belowConstrained = await issue("p256", CA, constrained);
const bundle = [constrained, plain, belowConstrained];

/** A caller whose certificate `ca` issued. Only its keys are used, so it never starts. */
async function callerUnder(ca: Issued): Promise<Site> {
  const [site, leaf] = await Promise.all([Site.init("caller"), svid(`spiffe://${DOMAIN}/caller`, ca)]);
  site.made.spiffe_id = `spiffe://${DOMAIN}/caller`;
  return site.edit((config) => {
    config.agent = { spiffe_id: site.id, svid_cert_file: leaf.cert, svid_key_file: leaf.key };
  });
}

const callers = await Promise.all(bundle.map(callerUnder));
const ONLY_THE_PLAIN_CA = ["403 ERR_DPOP_CHAIN", "200", "403 ERR_DPOP_CHAIN"];

async function receiver(): Promise<Site> {
  const site = await Site.init("receiver");
  await site.must("peer", "allow", `spiffe://${DOMAIN}/*`);
  for (const caller of callers) {
    const { id, key_id, signing_key_file: key } = readConfig(caller.made.config).tenant;
    if (key) writeFileSync(site.path(`trust/${id}.${key_id}.pub.pem`), publicPem(key.content.object));
  }
  return site;
}

const outcomesAt = (site: Site): Promise<string[]> =>
  Promise.all(callers.map(async (caller) => verdict(await caller.call(site))));

test("a bundle file's other CAs are trusted, and nothing under its name-constrained CA is", async () => {
  const site = await receiver();
  writeFileSync(site.path(`trust/${DOMAIN}.ca.pem`), bundle.map(({ cert }) => readFileSync(cert, "utf8")).join(""));
  const agent = (await site.start()).agent();
  expect(await outcomesAt(site)).toEqual(ONLY_THE_PLAIN_CA);
  expect(agent.calls).toHaveLength(1);
  expect(site.log).toMatch(/WARN .*left out.*2\.5\.29\.30/);
});

test("an endpoint is read at exactly its URL, beside the folder, and its changes are followed", async () => {
  const [site, tls] = await Promise.all([receiver(), serverTls()]);
  const spire = new ControlPlane(tls);
  onCleanUp(() => void spire.stop());
  spire.published["/"] = { keys: bundle.map(({ cert }) => bundleKey("x509-svid", ...readCertificates(cert))) };
  writeFileSync(site.path("spire-tls-ca.pem"), tls.ca);
  site.edit((config) => {
    config.spiffe_bundles = parse(example("docs/guides/polled-trust.md", "endpoint")).spiffe_bundles;
    config.spiffe_bundles.endpoints[DOMAIN].url = spire.url;
    config.spiffe_bundles.refresh_interval = "1s";
  });
  const agent = (await site.start()).agent();
  expect(await outcomesAt(site)).toEqual(ONLY_THE_PLAIN_CA);
  expect([agent.calls.length, new Set(spire.requests)]).toEqual([1, new Set(["/"])]);
  expect(verdict(await site.call(site))).toBe("200");

  spire.published["/"] = { keys: [] };
  await eventually(async () => !(await outcomesAt(site)).includes("200"));
});

test("check refuses an endpoint without TLS, and a name that is no trust domain", async () => {
  const site = await Site.init("receiver");
  site.edit((config) => {
    config.spiffe_bundles.endpoints = { "spiffe://a": { url: "https://a.example" }, b: { url: "http://b.example" } };
  });
  const { code, stdout, stderr } = await site.cli("check");
  expect(code).toBe(1);
  for (const problem of ["is not a trust domain", "endpoints.b.url"]) expect(stdout + stderr).toContain(problem);
});
