import { afterEach, beforeEach, describe, expect, setDefaultTimeout, test } from "bun:test";
import { createPublicKey, type KeyObject } from "node:crypto";
import type { Clock } from "../../src/clock.ts";
import type { Certificate } from "../../src/identity/certificate.ts";
import { createAuthority, generateKey, issueLeaf, startingAt } from "../../src/identity/issue.ts";
import { JwsSigner, JwsVerifier, splitJws } from "../../src/identity/jws.ts";
import { Key } from "../../src/identity/keys.ts";
import { MAX_STALE_MS, PolledTrust, UNKNOWN_KEY_FETCH_INTERVAL_MS } from "../../src/identity/polled-trust.ts";
import { Trust } from "../../src/identity/trust.ts";
import type { TrustKind } from "../../src/identity/trust-folder.ts";
import type { JsonObject } from "../../src/json/admit.ts";
import { Log } from "../../src/telemetry/log.ts";
import { HttpClient } from "../../src/transport/http.ts";
import { fetchDocument } from "../../src/transport/outside.ts";

setDefaultTimeout(30_000);

const TENANT = "tnt-00000000-0000-4000-8000-000000000001";
const OTHER_TENANT = "tnt-00000000-0000-4000-8000-000000000002";
const DOMAIN = "a.example";
const KEYS = `/.well-known/aac-root-keys/${TENANT}`;
const BUNDLE = `/.well-known/spiffe-bundle/${DOMAIN}`;
/** Also how often the source looks at the clock, which only the tests move. */
const REFRESH_MS = 10;

const validity = startingAt(Date.now(), 86_400_000);
const [edKey, ecKey] = [generateKey("EdDSA"), generateKey("ES256")];
const [ca, otherCa] = [await createAuthority(edKey, validity), await createAuthority(ecKey, validity)];
const leafKey = generateKey("EdDSA");
const leaf = await issueLeaf(ca, leafKey, { spiffeId: `spiffe://${DOMAIN}/agent` }, validity);

let now: number;
let suspendedMs: number;
const clock: Clock = { now: () => now + suspendedMs, elapsed: () => now };
let published: Record<string, JsonObject | number | string>;
let requests: string[];
let gate: Promise<void> | undefined;
let lines: string[];
let trust: Trust;
let source: PolledTrust;
let server: Bun.Server<undefined>;

beforeEach(() => {
  [now, suspendedMs, published, requests, gate, lines, trust] = [0, 0, {}, [], undefined, [], new Trust()];
  server = Bun.serve({
    hostname: "127.0.0.1",
    port: 0,
    async fetch(request) {
      const { pathname } = new URL(request.url);
      requests.push(pathname);
      await gate;
      const answer = published[pathname] ?? 404;
      if (typeof answer === "number") return new Response("", { status: answer });
      return typeof answer === "string" ? new Response(answer) : Response.json(answer);
    },
  });
});

afterEach(async () => {
  source.stop();
  await server.stop(true);
});

function create(kind: TrustKind, names = [kind === "trust_anchors" ? TENANT : DOMAIN]): PolledTrust {
  const http = new HttpClient();
  const log = new Log("info", clock, (line) => lines.push(line));
  const fetchJson = (url: string): Promise<JsonObject> => fetchDocument(http, url, {});
  source = new PolledTrust({
    kind,
    baseUrl: server.url.href,
    names,
    refreshMs: REFRESH_MS,
    fetchJson,
    trust,
    log,
    clock,
  });
  return source;
}

async function until(condition: () => boolean): Promise<void> {
  for (const end = performance.now() + 15_000; !condition(); await Bun.sleep(2)) {
    if (performance.now() > end) throw new Error(`it never came true: ${condition}`);
  }
}

/** Moves the clock, and waits for the scheduled fetch to end. */
async function nextRefresh(name = TENANT, afterMs = REFRESH_MS): Promise<void> {
  const [before, held] = [requests.length, Promise.withResolvers<void>()];
  gate = held.promise;
  now += afterMs;
  await until(() => requests.length > before);
  const joined = source.refreshFor(name);
  held.resolve();
  await joined;
}

function jwk(kid: string, key: KeyObject = edKey): JsonObject {
  return { ...createPublicKey(key).export({ format: "jwk" }), kid, alg: new Key(key).algorithm };
}

function keyIds(): string[] {
  return trust.rootKeys(TENANT).map((entry) => entry.keyId);
}

function vendorBundle(...certificates: Certificate[]): JsonObject {
  return {
    publisher_tenant_id: TENANT,
    trust_domain: DOMAIN,
    trust_anchors: certificates.map(({ pem }) => ({ cert_pem: pem })),
    binding: { status: "ACTIVE", binding_version: 1 },
  };
}

describe("root keys", () => {
  test("names are reserved from the constructor on, so a peer file cannot speak for them", () => {
    create("trust_anchors");
    trust.setPeers({ rootKeys: [{ tenantId: TENANT, keyId: "k", key: new Key(edKey) }], authorities: [] });
    expect([keyIds(), requests]).toEqual([[], []]);
  });

  test("both algorithms load, and an entry that is unfit is left out alone", async () => {
    const unfit = [
      { ...jwk("private"), ...edKey.export({ format: "jwk" }) },
      { ...jwk("alg"), alg: "ES256" },
      { ...jwk("use"), use: "enc" },
      { ...jwk("ops"), key_ops: ["deriveKey"] },
      { ...jwk("curve"), crv: "X25519", alg: undefined },
      { ...jwk("point", ecKey), y: "AAAA" },
      { kty: "oct", k: "AAAA", kid: "secret" },
      jwk(""),
      jwk("twice"),
      jwk("twice", ecKey),
      null,
    ];
    published[KEYS] = { keys: [jwk("ed"), ...unfit, jwk("ec", ecKey)] };
    await create("trust_anchors").start();
    expect(keyIds()).toEqual(["ed", "ec"]);
    const data = Buffer.from("signed");
    expect(await trust.rootKey(TENANT, "ec")?.verify(data, new Key(ecKey).sign(data))).toBe(true);
    expect(lines.join()).toContain("entry 2 is left out");
  });

  test("a removed key goes at the next refresh, and an unchanged set changes nothing", async () => {
    published[KEYS] = { keys: [jwk("old"), jwk("new", ecKey)] };
    await create("trust_anchors").start();
    const { generation } = trust;
    published[KEYS] = { keys: [jwk("new", ecKey), jwk("old")] };
    await nextRefresh();
    expect(trust.generation).toBe(generation);
    published[KEYS] = { keys: [jwk("new", ecKey)] };
    await nextRefresh();
    expect(keyIds()).toEqual(["new"]);
    published[KEYS] = { keys: [jwk("new")] };
    await nextRefresh();
    expect(trust.rootKey(TENANT, "new")?.algorithm).toBe("EdDSA");
  });

  test.each<[number | JsonObject]>([
    [404],
    [410],
    [{ keys: [] }],
    [{}],
    [{ keys: [jwk("k")], tenant_id: OTHER_TENANT }],
  ])("answer %# removes that tenant's trust and no other's", async (answer) => {
    published[KEYS] = published[KEYS.replace(TENANT, OTHER_TENANT)] = { keys: [jwk("k")] };
    await create("trust_anchors", [TENANT, OTHER_TENANT]).start();
    published[KEYS] = answer;
    await source.refreshFor(TENANT);
    expect([keyIds(), trust.rootKeys(OTHER_TENANT).length]).toEqual([[], 1]);
    expect(trust.configuredNames()).toContain(TENANT);
  });

  test.each([503, 403, 302, "<html>"])(
    "an outage (%p) serves stale keys up to the limit, then none",
    async (answer) => {
      published[KEYS] = { keys: [jwk("k")] };
      await create("trust_anchors").start();
      published[KEYS] = answer;
      await nextRefresh();
      await nextRefresh(TENANT, MAX_STALE_MS - REFRESH_MS);
      expect(keyIds()).toEqual(["k"]);
      expect(lines.filter((line) => line.includes("could not be refreshed"))).toHaveLength(1);
      await nextRefresh();
      expect(keyIds()).toEqual([]);
      published[KEYS] = { keys: [jwk("k")] };
      await nextRefresh();
      expect(keyIds()).toEqual(["k"]);
    },
  );

  test("stale keys go even while a fetch hangs, and time spent suspended counts", async () => {
    published[KEYS] = { keys: [jwk("k")] };
    await create("trust_anchors").start();
    const held = Promise.withResolvers<void>();
    gate = held.promise;
    now += REFRESH_MS;
    await until(() => requests.length === 2);
    suspendedMs = MAX_STALE_MS;
    await until(() => keyIds().length === 0);
    held.resolve();
  });

  test("a source that is down at the start gives no trust and stops nothing", async () => {
    published[KEYS] = 503;
    await create("trust_anchors").start();
    expect(keyIds()).toEqual([]);
  });

  test("unknown keys cause one fetch in an interval, and names off the list none", async () => {
    const fetchJson = async (url: string): Promise<JsonObject> => ({ keys: [jwk(`k${requests.push(url)}`)] });
    const log = new Log("error", clock);
    const options = { baseUrl: server.url.href, names: [TENANT], refreshMs: 2 ** 40, fetchJson, trust, log, clock };
    source = new PolledTrust({ kind: "trust_anchors", ...options });
    await source.start();
    const storm = (): Promise<unknown> =>
      Promise.all([TENANT, OTHER_TENANT, "../x", TENANT, TENANT].map((name) => source.refreshFor(name)));
    await storm();
    now += UNKNOWN_KEY_FETCH_INTERVAL_MS - 1;
    await storm();
    expect(keyIds()).toEqual(["k2"]);
    now += 1;
    await storm();
    expect(requests).toEqual(Array(3).fill(server.url.origin + KEYS));
  });

  test("once stopped, it neither fetches nor changes trust", async () => {
    published[KEYS] = { keys: [jwk("k")] };
    const started = create("trust_anchors").start();
    source.stop();
    await started;
    await source.refreshFor(TENANT);
    expect([keyIds(), requests.length]).toEqual([[], 1]);
  });
});

describe("CA bundles", () => {
  const pems = (): string[] => trust.authorities(DOMAIN).map((certificate) => certificate.pem);

  test("the vendor's form gives CAs and their tenant, but no leaf", async () => {
    published[BUNDLE] = vendorBundle(ca.certificate, leaf, otherCa.certificate);
    await create("spiffe_bundles").start();
    expect([pems(), trust.tenantOf(DOMAIN)]).toEqual([[ca.certificate.pem, otherCa.certificate.pem], TENANT]);
    published[BUNDLE] = { ...vendorBundle(ca.certificate, otherCa.certificate), publisher_tenant_id: OTHER_TENANT };
    await nextRefresh(DOMAIN);
    expect(trust.tenantOf(DOMAIN)).toBe(OTHER_TENANT);
  });

  test("the standard form gives only its x509-svid keys, and no tenant", async () => {
    const entry = (use: string, ...certificates: Certificate[]): JsonObject => ({
      use,
      x5c: certificates.map(({ x509 }) => x509.raw.toString("base64")),
    });
    const other = otherCa.certificate;
    const keys = [entry("jwt-svid", other), entry("x509-svid", ca.certificate), entry("x509-svid", other, other)];
    published[BUNDLE] = { keys: [...keys, { use: "x509-svid", x5c: ["AAAA"] }], spiffe_sequence: 1 };
    await create("spiffe_bundles").start();
    expect([pems(), trust.tenantOf(DOMAIN)]).toEqual([[ca.certificate.pem], undefined]);
  });

  test.each<[JsonObject]>([
    [{ binding: { status: "REVOKED" } }],
    [{ binding: undefined }],
    [{ trust_domain: "b.example" }],
    [{ trust_anchors: "none" }],
  ])("%j withdraws the domain's trust", async (change) => {
    published[BUNDLE] = vendorBundle(ca.certificate);
    await create("spiffe_bundles").start();
    published[BUNDLE] = { ...vendorBundle(ca.certificate), ...change };
    await nextRefresh(DOMAIN);
    expect([pems(), trust.authorities("b.example")]).toEqual([[], []]);
  });

  test("a new CA is fetched on first sight, and a removed one stops a certificate that was cached", async () => {
    published[BUNDLE] = vendorBundle(otherCa.certificate);
    await create("spiffe_bundles").start();
    trust.sources = [source];
    const jws = splitJws(new JwsSigner({ key: new Key(leafKey), chain: [leaf] }, "test").sign({}));
    const verifier = new JwsVerifier(trust, "test");
    const verifies = (): Promise<boolean> => verifier.verify(jws, validity).then(Boolean, () => false);
    published[BUNDLE] = vendorBundle(ca.certificate);
    expect(await verifies()).toBe(true);
    published[BUNDLE] = vendorBundle(otherCa.certificate);
    await nextRefresh(DOMAIN);
    expect(await verifies()).toBe(false);
  });
});
