import { afterEach, beforeEach, describe, expect, test } from "bun:test";
import type { KeyObject } from "node:crypto";
import { fetchDocument } from "../../src/egress/external-cards.ts";
import { HttpClient } from "../../src/http/client.ts";
import type { Certificate } from "../../src/identity/certificate.ts";
import { createAuthority, generateKey, issueLeaf, startingAt } from "../../src/identity/issue.ts";
import { JwsSigner, JwsVerifier, splitJws } from "../../src/identity/jws.ts";
import { Key } from "../../src/identity/keys.ts";
import {
  PolledTrust,
  type PolledTrustOptions,
  UNKNOWN_KEY_FETCH_INTERVAL_MS,
} from "../../src/identity/polled-trust.ts";
import type { SpiffeId } from "../../src/identity/spiffe.ts";
import { Trust } from "../../src/identity/trust.ts";
import type { TrustKind } from "../../src/identity/trust-folder.ts";
import { type Clock, systemClock } from "../../src/lib/clock.ts";
import type { JsonObject } from "../../src/lib/json/admit.ts";
import { Log } from "../../src/telemetry/log.ts";
import { eventually } from "../support/binary.ts";
import { bundleKey, bundlePath, ControlPlane, keysPath, publicJwk, publishedBundle } from "../support/control-plane.ts";

const TENANT = "tnt-00000000-0000-4000-8000-000000000001";
const OTHER_TENANT = "tnt-00000000-0000-4000-8000-000000000002";
const DOMAIN = "a.example";
const AGENT = `spiffe://${DOMAIN}/agent` as SpiffeId;
const KEYS = keysPath(TENANT);
const BUNDLE = bundlePath(DOMAIN);
/** Also how often the source looks at the clock, which only the tests move. */
const REFRESH_MS = 10;
const MAX_STALE_MS = 3_600_000;

const validity = startingAt(Date.now(), 86_400_000);
const [edKey, ecKey] = [generateKey("EdDSA"), generateKey("ES256")];
const [ca, otherCa] = [await createAuthority(edKey, validity), await createAuthority(ecKey, validity)];
const leafKey = generateKey("EdDSA");
const leaf = await issueLeaf(ca, leafKey, { spiffeId: AGENT }, validity);

let now: number;
let suspendedMs: number;
const clock: Clock = { ...systemClock, now: () => now + suspendedMs, elapsed: () => now };
let plane: ControlPlane;
let published: ControlPlane["published"];
let requests: string[];
let lines: string[];
let trust: Trust;
let source: PolledTrust;

beforeEach(() => {
  [now, suspendedMs, lines, trust, plane] = [0, 0, [], new Trust(), new ControlPlane()];
  ({ published, requests } = plane);
});

afterEach(async () => {
  source.stop();
  await plane.stop();
});

function create(kind: TrustKind, more: Partial<PolledTrustOptions> = {}, earlier?: PolledTrust): PolledTrust {
  const http = new HttpClient();
  const log = new Log("info", clock, (line) => lines.push(line));
  const fetchJson = (url: string): Promise<JsonObject> => fetchDocument(http, url, {});
  const names = [kind === "trust_anchors" ? TENANT : DOMAIN];
  const times = { refreshMs: REFRESH_MS, maxStaleMs: MAX_STALE_MS };
  earlier?.stop();
  source = new PolledTrust(
    { kind, baseUrl: plane.url, names, ...times, fetchJson, trust, log, clock, ...more },
    earlier,
  );
  return source;
}

/** Moves the clock, and waits for the scheduled fetch to end. */
async function nextRefresh(name = TENANT, afterMs = REFRESH_MS): Promise<void> {
  const [before, held] = [requests.length, Promise.withResolvers<void>()];
  plane.gate = held.promise;
  now += afterMs;
  await eventually(() => requests.length > before);
  const joined = source.refreshFor(name);
  held.resolve();
  await joined;
}

function jwk(kid: string, key: KeyObject = edKey): JsonObject {
  return publicJwk(kid, key);
}

function keyIds(): string[] {
  return trust.rootKeys(TENANT).map((entry) => entry.keyId);
}

function vendorBundle(...certificates: Certificate[]): JsonObject {
  return publishedBundle(TENANT, DOMAIN, ...certificates);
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
    await create("trust_anchors", { names: [TENANT, OTHER_TENANT] }).start();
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
    plane.gate = held.promise;
    now += REFRESH_MS;
    await eventually(() => requests.length === 2);
    suspendedMs = MAX_STALE_MS;
    await eventually(() => keyIds().length === 0);
    // The wall clock may be wrong, so its word cancels no task.
    expect(trust.isUnreadable(TENANT)).toBe(true);
    now += MAX_STALE_MS;
    await eventually(() => !trust.isUnreadable(TENANT));
    held.resolve();
  });

  test("a source that is down at the start gives no trust and stops nothing", async () => {
    published[KEYS] = 503;
    await create("trust_anchors").start();
    expect(keyIds()).toEqual([]);
  });

  test("unknown keys cause one fetch in an interval, and names off the list none", async () => {
    const fetchJson = async (url: string): Promise<JsonObject> => ({ keys: [jwk(`k${requests.push(url)}`)] });
    await create("trust_anchors", { refreshMs: 2 ** 40, fetchJson }).start();
    const storm = (): Promise<unknown> =>
      Promise.all([TENANT, OTHER_TENANT, "../x", TENANT, TENANT].map((name) => source.refreshFor(name)));
    await storm();
    now += UNKNOWN_KEY_FETCH_INTERVAL_MS - 1;
    await storm();
    expect(keyIds()).toEqual(["k2"]);
    now += 1;
    await storm();
    expect(requests).toEqual(Array(3).fill(plane.url + KEYS));
  });

  test("a reload keeps keys from the same URL at their age, and none from another", async () => {
    published[KEYS] = { keys: [jwk("k")] };
    await create("trust_anchors").start();
    const first = source;
    create("trust_anchors", { baseUrl: `${plane.url}/other` }, first);
    expect(keyIds()).toEqual([]);
    plane.outage = 503;
    now += MAX_STALE_MS;
    await create("trust_anchors", { names: [OTHER_TENANT, TENANT] }, first).start();
    expect(keyIds()).toEqual(["k"]);
    await nextRefresh();
    expect(keyIds()).toEqual([]);
  });

  test.each(["/base", "/base/", "/base?region=eu"])("documents lie under the path of the URL %s", async (base) => {
    await create("trust_anchors", { baseUrl: plane.url + base }).start();
    expect(requests).toEqual([`/base${KEYS}`]);
  });

  test("a key set saved with a BOM and CRLF reads as a clean one", async () => {
    published[KEYS] = `\ufeff${JSON.stringify({ keys: [jwk("k")] }, null, 2)}\n\n`.replaceAll("\n", "\r\n");
    await create("trust_anchors").start();
    expect(keyIds()).toEqual(["k"]);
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
    const other = otherCa.certificate;
    const keys = [
      bundleKey("jwt-svid", other),
      bundleKey("x509-svid", ca.certificate),
      bundleKey("x509-svid", other, other),
    ];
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
    const jws = splitJws(new JwsSigner({ id: AGENT, key: new Key(leafKey), chain: [leaf] }, "test").sign({}));
    const verifier = new JwsVerifier(trust, "test");
    const verifies = (): Promise<boolean> => verifier.verify(jws, validity).then(Boolean, () => false);
    published[BUNDLE] = vendorBundle(ca.certificate);
    expect(await verifies()).toBe(true);
    published[BUNDLE] = vendorBundle(otherCa.certificate);
    await nextRefresh(DOMAIN);
    expect(await verifies()).toBe(false);
  });
});
