import "reflect-metadata";
import { createPublicKey, generateKeyPairSync, type KeyObject, randomBytes } from "node:crypto";
import { isIP } from "node:net";
import * as x509 from "@peculiar/x509";
import { DAY_MS } from "../lib/clock.ts";
import { Certificate } from "./certificate.ts";
import { type Algorithm, Key, keyFingerprint } from "./keys.ts";
import type { Period } from "./svid.ts";

/** Lets a host whose clock is a little behind accept a new certificate. */
const BACKDATE_MS = 300_000;
const CA_NAME_PREFIX = "CN=aac-sidecar CA ";

export const CA_LIFETIME_MS = 3650 * DAY_MS;
export const LEAF_LIFETIME_MS = 365 * DAY_MS;

export interface CertificateAuthority {
  certificate: Certificate;
  key: KeyObject;
}

export function generateKey(algorithm: Algorithm): KeyObject {
  const pair =
    algorithm === "EdDSA" ? generateKeyPairSync("ed25519") : generateKeyPairSync("ec", { namedCurve: "P-256" });
  return pair.privateKey;
}

export function privatePem(key: KeyObject): string {
  return key.export({ type: "pkcs8", format: "pem" }).toString();
}

export function startingAt(nowMs: number, lifetimeMs: number): Period {
  return { from: nowMs - BACKDATE_MS, until: nowMs + lifetimeMs };
}

async function issue(
  subject: { name: string; key: KeyObject; extensions: x509.Extension[] },
  issuer: { name: x509.Name | string; key: KeyObject },
  validity: Period,
): Promise<Certificate> {
  const spki = (key: KeyObject): x509.PublicKey =>
    new x509.PublicKey(new Uint8Array(createPublicKey(key).export({ type: "spki", format: "der" })));
  const signingAlgorithm =
    new Key(issuer.key).algorithm === "EdDSA"
      ? { name: "Ed25519" }
      : { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" };
  const pkcs8 = new Uint8Array(issuer.key.export({ type: "pkcs8", format: "der" }));
  const certificate = await x509.X509CertificateGenerator.create({
    serialNumber: `01${randomBytes(15).toString("hex")}`,
    subject: subject.name,
    issuer: issuer.name,
    notBefore: new Date(validity.from),
    notAfter: new Date(validity.until),
    publicKey: spki(subject.key),
    signingKey: await crypto.subtle.importKey("pkcs8", pkcs8, signingAlgorithm, false, ["sign"]),
    signingAlgorithm,
    extensions: [
      ...subject.extensions,
      await x509.SubjectKeyIdentifierExtension.create(spki(subject.key)),
      await x509.AuthorityKeyIdentifierExtension.create(spki(issuer.key)),
    ],
  });
  return new Certificate(new Uint8Array(certificate.rawData));
}

export async function createAuthority(key: KeyObject, validity: Period): Promise<CertificateAuthority> {
  const name = CA_NAME_PREFIX + keyFingerprint(key).slice(0, 16);
  const extensions = [
    new x509.BasicConstraintsExtension(true, 0, true),
    new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign | x509.KeyUsageFlags.cRLSign, true),
  ];
  return { key, certificate: await issue({ name, key, extensions }, { name, key }, validity) };
}

/** Whether a certificate names a CA of `createAuthority` as its issuer. Only that CA's key can confirm it. */
export function namesOurIssuer({ x509: { issuer } }: Certificate): boolean {
  return issuer?.startsWith(CA_NAME_PREFIX) === true;
}

/** A workload's certificate when given its SPIFFE ID, or a TLS server's when given its host names. */
export function issueLeaf(
  ca: CertificateAuthority,
  key: KeyObject,
  names: { spiffeId: string } | { hosts: readonly string[] },
  validity: Period,
): Promise<Certificate> {
  const { clientAuth, serverAuth } = x509.ExtendedKeyUsage;
  const alternatives: x509.JsonGeneralName[] =
    "hosts" in names
      ? names.hosts.map((value) => ({ type: isIP(value) ? "ip" : "dns", value }))
      : [{ type: "url", value: names.spiffeId }];
  const extensions = [
    new x509.BasicConstraintsExtension(false, undefined, true),
    new x509.KeyUsagesExtension(x509.KeyUsageFlags.digitalSignature, true),
    new x509.ExtendedKeyUsageExtension("hosts" in names ? [serverAuth] : [clientAuth, serverAuth]),
    new x509.SubjectAlternativeNameExtension(alternatives, !("hosts" in names)),
  ];
  const issuer = { name: new x509.X509Certificate(ca.certificate.pem).subjectName, key: ca.key };
  return issue({ name: "hosts" in names ? "O=aac-sidecar" : "", key, extensions }, issuer, validity);
}
