// Trust follows what a control plane publishes, outlives an outage for a while, and then fails closed.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { appendFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parse } from "yaml";
import { createAuthority, generateKey, startingAt } from "../../../src/identity/issue.ts";
import { publicPem } from "../../../src/identity/keys.ts";
import { cleanUp, eventually, onCleanUp, tempFolder } from "../../support/binary.ts";
import {
  bundleKey,
  bundlePath,
  ControlPlane,
  keysPath,
  publicJwk,
  publishedBundle,
} from "../../support/control-plane.ts";
import { example } from "../../support/docs.ts";
import { answered, envelope, eventsOf, type Json, rpc, sendMessage } from "../../support/messages.ts";
import { KEY_ID } from "../../support/pki.ts";
import { type ServerTls, serverTls } from "../../support/server-tls.ts";
import type { MockAgent } from "../../support/site.ts";
import { logged } from "../../support/traffic.ts";
import { VendorSite } from "../../support/vendor-site.ts";

const PAGE = "docs/guides/polled-trust.md";
const UNKNOWN_KEY = "403 ERR_UNKNOWN_TENANT_KEY";
const UNTRUSTED = "403 ERR_DPOP_CHAIN";
const BRISK = { refresh_interval: "1s" };
const otherCa = (await createAuthority(generateKey("ES256"), startingAt(Date.now(), 86_400_000))).certificate;

let partner: VendorSite;
let tls: ServerTls;
let keys: string;
let bundle: string;

beforeAll(async () => {
  [partner, tls] = await Promise.all([VendorSite.create("partner"), serverTls()]);
  [keys, bundle] = [keysPath(partner.tenant.id), bundlePath(partner.tenant.trustDomain)];
});
afterAll(cleanUp);

/** Publishes the manual's documents, with the partner's values in them. */
function publishPartner(plane: ControlPlane): void {
  const { id, rootKey, ca } = partner.tenant;
  const [keySet, cas] = [JSON.parse(example(PAGE, "keys")), JSON.parse(example(PAGE, "bundle"))];
  Object.assign(keySet.keys[0], { kid: KEY_ID, x: publicJwk(KEY_ID, rootKey).x });
  cas.trust_anchors[0].cert_pem = ca.certificate.pem;
  Object.assign(plane.published, { [keys]: keySet, [bundle]: { ...cas, publisher_tenant_id: id } });
}

interface Polling {
  site: VendorSite;
  agent: MockAgent;
  plane: ControlPlane;
  /** How a new call ends. The agent must have been called if, and only if, it is "ok". */
  outcome(from?: VendorSite): Promise<string>;
  /** Waits until the sidecar has taken in what is now published at `path`. */
  refreshed(path: string): Promise<unknown>;
}

/** A sidecar, not yet started, with the manual's settings and `times` in both blocks. */
async function polling(times: Json, plane = new ControlPlane(tls)): Promise<Polling> {
  onCleanUp(() => void plane.stop());
  publishPartner(plane);
  const site = await VendorSite.create("receiver");
  const agent = site.agent();
  appendFileSync(site.path("pki/outbound-ca.pem"), tls.ca);
  site.edit((config) => {
    const { trust_anchors, spiffe_bundles } = parse(example(PAGE, "settings"));
    const own = { control_plane_url: plane.url, ...times };
    config.trust_anchors = { ...trust_anchors, ...own, tenant_ids: [partner.tenant.id] };
    config.spiffe_bundles = { ...spiffe_bundles, ...own };
  });
  return {
    site,
    agent,
    plane,
    async outcome(from = partner) {
      const before = agent.calls.length;
      const { status, code } = await answered(site.a2a(sendMessage(), from.credentials(site)));
      expect(agent.calls.length - before).toBe(code ? 0 : 1);
      return code ? `${status} ${code}` : "ok";
    },
    refreshed(path) {
      // Fetches of one document never overlap, so the second shows that the first has been taken in.
      const target = plane.fetchesOf(path) + 2;
      return eventually(() => plane.fetchesOf(path) >= target);
    },
  };
}

test.concurrent("a removed root key stops working, and works again when it is back", async () => {
  const { site, plane, outcome, refreshed } = await polling(BRISK);
  await site.start();
  expect(await outcome()).toBe("ok");
  plane.published[keys] = { keys: [publicJwk("root-v2", generateKey("ES256"))] };
  await refreshed(keys);
  expect(await outcome()).toBe(UNKNOWN_KEY);
  publishPartner(plane);
  await eventually(async () => (await outcome()) === "ok");
});

test.concurrent("a removed CA stops a certificate that was cached, and the standard form brings it back", async () => {
  const { site, plane, outcome, refreshed } = await polling(BRISK);
  await site.start();
  const { id, trustDomain, ca } = partner.tenant;
  expect(await outcome()).toBe("ok");
  plane.published[bundle] = publishedBundle(id, trustDomain, otherCa);
  await refreshed(bundle);
  expect(await outcome()).toBe(UNTRUSTED);
  plane.published[bundle] = { keys: [bundleKey("x509-svid", otherCa), bundleKey("x509-svid", ca.certificate)] };
  await eventually(async () => (await outcome()) === "ok");
});

test.concurrent("a receipt's tenant is the bundle's publisher", async () => {
  const { site, agent, plane, refreshed } = await polling(BRISK);
  site.trust(partner).destination("partner", partner, { url: `${partner.made.url}/v1/agent/receive` });
  await Promise.all([site.start(), partner.trust(site).start()]);
  const { id, trustDomain, ca } = partner.tenant;
  partner.agent(() => ({ action: "settle", settlement_id: "s-1" }));
  agent.behaviour = () => ({ action: "forward", destination: "partner", payload: {} });
  const { class_of_action, human_originator } = envelope("partner").authority;
  const verdicts: unknown[] = [];
  for (const document of [
    { keys: [bundleKey("x509-svid", ca.certificate)] },
    publishedBundle(site.tenant.id, trustDomain, ca.certificate),
    publishedBundle(id, trustDomain, ca.certificate),
  ]) {
    plane.published[bundle] = document;
    await refreshed(bundle);
    const { json } = await site.paired("/v1/agent/mint-root", { class_of_action, human_originator, payload: {} });
    const event = await eventually(() =>
      site.audit().find((one) => one.event_type === "dispatch" && one.root_token_id === json.root_token_id),
    );
    verdicts.push(event.terminal_attestation_verification);
  }
  expect(verdicts).toEqual(["workload_unresolved", "identity_mismatch", "verified"]);
});

test.concurrent("an outage serves stale trust, through a reload too, until max_stale has passed", async () => {
  const { site, plane, outcome, refreshed } = await polling(BRISK);
  await site.start();
  const reloadWith = async (maxStale: string): Promise<void> => {
    const before = site.log.length;
    site.edit((config) => Object.assign(config.trust_anchors, { max_stale: maxStale })).process?.kill("SIGHUP");
    await eventually(() => site.log.includes("the configuration was reloaded", before));
  };
  expect(await outcome()).toBe("ok");
  plane.outage = 503;
  await refreshed(keys);
  expect(await outcome()).toBe("ok");
  await eventually(() => site.log.includes("polled trust could not be refreshed"));
  await reloadWith("2h");
  expect(await outcome()).toBe("ok");
  await reloadWith("1s");
  await eventually(() => site.log.includes("polled trust is too stale and was withdrawn"));
  expect(await outcome()).toBe(UNKNOWN_KEY);
  plane.outage = undefined;
  await eventually(async () => (await outcome()) === "ok");
});

/** A running sidecar with one open task of the partner, whom a rule allows by its tenant. */
async function withOpenTask(): Promise<Polling & { ask(method: string): Promise<Response> }> {
  const subject = await polling(BRISK);
  const { site } = subject;
  site.edit((config) => {
    config.sidecar.state_dir = "state";
    config.access = { rules: [{ peer: `tenant:${partner.tenant.id}`, action: "allow" }] };
    Object.assign(config.a2a, { profile: "hosted", local_handler_url: undefined });
  });
  await site.start();
  const request = sendMessage("hello", {}, { configuration: { returnImmediately: true } });
  const { id } = (await answered(site.a2a(request, partner.credentials(site)))).json.result.task;
  return { ...subject, ask: (method) => site.a2a(rpc(method, { id }), partner.credentials(site)) };
}

test.concurrent("a task stays open through a restart in an outage", async () => {
  const { site, plane, refreshed, ask } = await withOpenTask();
  await site.stop();
  plane.outage = 503;
  await site.start();
  await refreshed(bundle);
  plane.outage = undefined;
  const task = await eventually(async () => (await answered(ask("GetTask"))).json.result);
  expect(task.status.state).toBe("TASK_STATE_SUBMITTED");
});

test.concurrent.each(["root key", "CA"])("a stream ends when its caller's %s is replaced", async (replaced) => {
  const { plane, ask } = await withOpenTask();
  const { id, trustDomain } = partner.tenant;
  const events = eventsOf(await ask("SubscribeToTask"));
  expect((await events.next()).value.result.task).toBeDefined();
  if (replaced === "CA") plane.published[bundle] = publishedBundle(id, trustDomain, otherCa);
  else plane.published[keys] = { keys: [publicJwk("next", generateKey("EdDSA"))] };
  expect(JSON.stringify(await Array.fromAsync(events))).toContain("ERR_ACCESS_DENIED");
});

test.concurrent("an unknown key id causes one fetch, and a tenant off the list none", async () => {
  const { site, plane, outcome } = await polling({ refresh_interval: "1h" });
  plane.published[keys] = { keys: [publicJwk("root-v0", generateKey("EdDSA"))] };
  await site.start();
  await eventually(() => site.log.includes('polled trust changed source="trust_anchors"'));
  const stranger = await VendorSite.create("stranger");
  expect(await outcome(stranger)).toBe(UNKNOWN_KEY);
  expect(plane.requests.filter((path) => path !== bundle)).toEqual([keys]);

  const storm = await Promise.all(Array.from({ length: 20 }, () => outcome()));
  publishPartner(plane);
  expect(new Set([...storm, await outcome()])).toEqual(new Set([UNKNOWN_KEY]));
  expect(plane.fetchesOf(keys)).toBe(2);
});

test.concurrent("a sidecar starts in an outage and is ready, and the first call after it fetches what it needs", async () => {
  const { site, plane, outcome } = await polling({ refresh_interval: "1h" });
  plane.outage = 503;
  await site.must("check");
  expect(plane.requests).toEqual([]);
  await site.start();
  await eventually(() => site.log.split("could not be refreshed").length > 2);
  expect((await fetch(`${site.made.loopback_url}/readyz`)).status).toBe(200);
  plane.outage = undefined;
  expect(await outcome()).toBe("ok");
});

test.concurrent("a control plane whose certificate is not trusted gives no trust", async () => {
  const { site, plane, outcome } = await polling({}, new ControlPlane(await serverTls()));
  await site.start({ env: { NODE_TLS_REJECT_UNAUTHORIZED: "0" } });
  expect([await outcome(), plane.requests]).toEqual([UNKNOWN_KEY, []]);
});

test("a root key that is withdrawn while a call waits for a bundle does not let that call in", async () => {
  const { site, plane, outcome } = await polling({ refresh_interval: "10m" });
  const { id, rootKey } = partner.tenant;
  const directory = tempFolder();
  const file = join(directory, `${id}.${KEY_ID}.pub.pem`);
  writeFileSync(file, publicPem(rootKey));
  site.edit((config) => Object.assign(config, { trust_anchors: { source: "filesystem", directory } }));
  const { promise, resolve: release } = Promise.withResolvers<void>();
  plane.gate = promise;
  await site.start();

  const waiting = outcome();
  // A call that was sent later has been through the same first steps, and needs no bundle to be refused.
  expect((await site.call(site)).code).toBe("ERR_UNKNOWN_TENANT_KEY");
  await logged(site, "trust files were reloaded", () => rmSync(file));
  release();
  // The second is for a machine on which the call was overtaken all the same.
  expect(await waiting).toBeOneOf(["403 ERR_ACCESS_DENIED", UNKNOWN_KEY]);
});
