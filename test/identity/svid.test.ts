import "reflect-metadata";
import { describe, expect, test } from "bun:test";
import * as x509 from "@peculiar/x509";
import { Certificate } from "../../src/identity/certificate.ts";
import { SvidError, verifySvid } from "../../src/identity/svid.ts";
import { NOW_MS } from "../support/clock.ts";
import { failure } from "../support/failures.ts";

const ID = "spiffe://a.example/agent";
const HOUR_MS = 3_600_000;
const RSA = { name: "RSASSA-PKCS1-v1_5", hash: "SHA-256", publicExponent: Uint8Array.of(1, 0, 1), modulusLength: 2048 };
const ALGORITHMS = {
  Ed25519: { name: "Ed25519" },
  "P-256": { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" },
  "P-384": { name: "ECDSA", namedCurve: "P-384", hash: "SHA-384" },
  "P-256 with SHA-1": { name: "ECDSA", namedCurve: "P-256", hash: "SHA-1" },
  "RSA 2048": RSA,
  "RSA 1024": { ...RSA, modulusLength: 1024 },
};
const { digitalSignature, keyCertSign, keyEncipherment } = x509.KeyUsageFlags;

interface Profile {
  algorithm?: keyof typeof ALGORITHMS;
  subject?: string;
  from?: number;
  until?: number;
  /** Each replaces the usual one of its type. */
  extensions?: x509.Extension[];
}

interface Issued {
  certificate: Certificate;
  subject: string;
  algorithm: (typeof ALGORITHMS)[keyof typeof ALGORITHMS];
  signingKey: CryptoKey;
}

const constraints = (ca: boolean, length?: number) => new x509.BasicConstraintsExtension(ca, length, true);
const usage = (flags: number) => new x509.KeyUsagesExtension(flags, true);
const serverOnly = new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth]);
const uris = (...values: string[]) =>
  new x509.SubjectAlternativeNameExtension(values.map((value) => ({ type: "url", value })));
const opaque = (oid: string, critical: boolean) => new x509.Extension(oid, critical, Uint8Array.of(0x30, 0));

/** Makes certificates as a site's own issuer might, which the product's issuing code cannot. */
async function issue(usual: x509.Extension[], profile: Profile, issuer?: Issued): Promise<Issued> {
  const { subject = `CN=${crypto.randomUUID()}`, from = -HOUR_MS, until = HOUR_MS, extensions = [] } = profile;
  const algorithm = ALGORITHMS[profile.algorithm ?? "Ed25519"];
  const keys = (await crypto.subtle.generateKey(algorithm, true, ["sign", "verify"])) as CryptoKeyPair;
  const own = { subject, algorithm, signingKey: keys.privateKey };
  const signer = issuer ?? own;
  const made = await x509.X509CertificateGenerator.create({
    subject,
    issuer: signer.subject,
    notBefore: new Date(NOW_MS + from),
    notAfter: new Date(NOW_MS + until),
    publicKey: keys.publicKey,
    signingKey: signer.signingKey,
    signingAlgorithm: signer.algorithm,
    extensions: [...usual.filter(({ type }) => !extensions.some((one) => one.type === type)), ...extensions],
  });
  return { ...own, certificate: new Certificate(new Uint8Array(made.rawData)) };
}

const ca = (profile: Profile = {}, issuer?: Issued) => issue([constraints(true), usage(keyCertSign)], profile, issuer);
const leaf = (issuer: Issued, profile: Profile = {}) =>
  issue([constraints(false), usage(digitalSignature), uris(ID)], profile, issuer);

function verify([first, ...rest]: [Issued, ...Issued[]], anchors: Issued[], domain = "a.example") {
  const certificates = (all: Issued[]): Certificate[] => all.map((one) => one.certificate);
  const authoritiesOf = (asked: string): Certificate[] => (asked === domain ? certificates(anchors) : []);
  return verifySvid([first.certificate, ...certificates(rest)], authoritiesOf, { from: NOW_MS, until: NOW_MS });
}

/** Builds a path from the root down, and verifies it against that root. */
async function verifyPath(top: Profile, middle: Profile[], bottom: Profile) {
  const root = await ca(top);
  const intermediates: Issued[] = [];
  for (const profile of middle) intermediates.unshift(await ca(profile, intermediates[0] ?? root));
  return verify([await leaf(intermediates[0] ?? root, bottom), ...intermediates], [root]);
}

async function reason(work: () => unknown): Promise<string> {
  return (await failure(SvidError, work)).message;
}

const having = (...extensions: x509.Extension[]): Profile => ({ extensions });

test.each<[string, Profile, Profile[], Profile]>([
  ["Ed25519 throughout", {}, [], {}],
  ["a P-256 leaf under RSA", { algorithm: "RSA 2048" }, [], { algorithm: "P-256" }],
  ["P-384 over RSA over P-256", { algorithm: "P-384" }, [{ algorithm: "RSA 2048" }, { algorithm: "P-256" }], {}],
  ["path lengths that are just enough", having(constraints(true, 1)), [having(constraints(true, 0))], {}],
  ["a CA with a SPIFFE name, as SPIRE's has", having(uris("spiffe://a.example")), [], { subject: "" }],
  ["unknown extensions that are not critical", having(opaque("1.2.3", false)), [], having(opaque("1.2.3", false))],
  ["a leaf 30 s past its end", {}, [], { until: -30_000 }],
  ["a leaf 30 s before its start", {}, [], { from: 30_000 }],
])("%s is accepted", async (_, top, middle, bottom) => {
  expect<string>((await verifyPath(top, middle, bottom)).id).toBe(ID);
});

const OUT_OF_DATE: [string, Profile][] = [
  ["expired or is not yet valid", { until: -31_000 }],
  ["expired or is not yet valid", { from: 31_000 }],
];

describe.each<[string, Profile]>([
  ...OUT_OF_DATE,
  ["not a CA", having(constraints(false))],
  ["not a CA that may sign certificates", having(usage(digitalSignature))],
  ["allows fewer CAs below it", having(constraints(true, 0))],
  ["2048 bits or more", { algorithm: "RSA 1024" }],
  ["weak or unknown algorithm", { algorithm: "P-256 with SHA-1" }],
  ["without clientAuth", having(serverOnly)],
  ["extension 1.2.3", having(opaque("1.2.3", true))],
  ["extension 2.5.29.30", having(opaque("2.5.29.30", false))],
])("a CA is refused: %s", (expected, profile) => {
  test("as the root", async () => expect(await reason(() => verifyPath(profile, [{}], {}))).toContain(expected));
  test("as an intermediate", async () => {
    expect(await reason(() => verifyPath({}, [profile, {}], {}))).toContain(expected);
  });
});

test.each<[string, Profile]>([
  ...OUT_OF_DATE,
  ["a CA certificate cannot identify", having(constraints(true))],
  ["no other URI", having(uris("https://a.example/", ID))],
  ["key usage", having(usage(keyEncipherment))],
  ["key usage", having(serverOnly)],
  ["extension 1.2.3", having(opaque("1.2.3", true))],
  ["Ed25519 or P-256", { algorithm: "P-384" }],
  ["Ed25519 or P-256", { algorithm: "RSA 1024" }],
  ["exactly one valid SPIFFE ID", having(uris("https://a.example/agent"))],
  ["exactly one valid SPIFFE ID", having(uris(ID, "SPIFFE://a.example/admin"))],
  ["exactly one valid SPIFFE ID", having(uris("spiffe://a.example/*"))],
  ["exactly one valid SPIFFE ID", having(uris(`https://x.example/, URI:${ID}`))],
])("a leaf is refused: %s", async (expected, profile) => {
  expect(await reason(() => verifyPath({}, [], profile))).toContain(expected);
});

describe("the way to a trusted CA", async () => {
  const root = await ca();
  const upper = await ca({}, root);
  const lower = await ca({}, upper);
  const [direct, deep] = [await leaf(root), await leaf(lower)];
  const NO_PATH = "no trusted CA of its trust domain issued the certificate";

  test("may include the root, or end at a trusted intermediate", () => {
    expect(verify([deep, lower, upper, root], [root]).anchor).toBe(root.certificate);
    expect(verify([deep, lower], [upper]).anchor).toBe(upper.certificate);
  });

  test("must be whole and in order", async () => {
    expect(await reason(() => verify([deep, upper], [root]))).toBe(NO_PATH);
    expect(await reason(() => verify([deep, upper, lower], [root]))).toBe(NO_PATH);
  });

  test("does not lead through another trust domain's CA", async () => {
    expect(await reason(() => verify([direct], [root], "b.example"))).toBe(NO_PATH);
  });

  test.each(["Ed25519", "P-256"] as const)("is not opened by a %s CA with the same name", async (algorithm) => {
    const namesake = await ca({ subject: root.subject, algorithm });
    const forged = await leaf(namesake);
    expect(await reason(() => verify([forged, namesake], [root]))).toBe(NO_PATH);
    expect(verify([direct], [namesake, root]).anchor).toBe(root.certificate);
  });

  test("does not lead through a workload's certificate", async () => {
    const minted = await leaf(direct);
    expect(await reason(() => verify([minted, direct], [root]))).toContain("is not a CA");
  });

  test("does not lead through a key that cannot be decoded", async () => {
    const der = Buffer.from(lower.certificate.x509.raw);
    const ed25519Key = Buffer.from("06032b6570032100", "hex");
    der[der.indexOf(ed25519Key) + 4] = 0x7f;
    const damaged = { ...lower, certificate: new Certificate(der) };
    expect(await reason(() => verify([deep, damaged, upper], [root]))).toStartWith("an intermediate certificate needs");
  });
});

test("a certificate that has one extension twice is not read", async () => {
  await expect(leaf(await ca(), having(uris(ID), uris("spiffe://a.example/admin")))).rejects.toThrow("malformed");
});
