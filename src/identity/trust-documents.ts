import { createPublicKey } from "node:crypto";
import { messageOf } from "../lib/errors.ts";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { withoutConstrained } from "./bundle.ts";
import { Certificate, parseCertificates } from "./certificate.ts";
import { Key } from "./keys.ts";
import { isTenantId } from "./spiffe.ts";
import { authorityProblem } from "./svid.ts";
import { type Authority, NO_TRUST, type RootKey, type TrustMaterial } from "./trust.ts";

/** What a published document gives, and why anything in it was left out. */
export interface ParsedTrust {
  material: TrustMaterial;
  problems: string[];
}

export function noTrust(problem: string): ParsedTrust {
  return { material: NO_TRUST, problems: [problem] };
}

/** Skips only the bad entries. Refusing the whole document would keep a removed key in use, or block a good one. */
function readEach<T>(entries: unknown[], problems: string[], read: (entry: JsonObject) => T[]): T[] {
  return entries.flatMap((entry, at) => {
    try {
      if (!isObject(entry)) throw new Error("it is not an object");
      return read(entry);
    } catch (error) {
      problems.push(`entry ${at + 1} is left out: ${messageOf(error)}`);
      return [];
    }
  });
}

function readKey({ kty, crv, x, y, d, alg, use, key_ops: operations }: JsonObject): Key {
  if (d !== undefined) throw new Error("its private half is published");
  const verifies = operations === undefined || (Array.isArray(operations) && operations.includes("verify"));
  if (!verifies || (use !== undefined && use !== "sig")) throw new Error("it is not for verifying signatures");
  if (typeof kty !== "string" || typeof crv !== "string" || typeof x !== "string") {
    throw new Error("it is neither an Ed25519 nor a P-256 key");
  }
  const key = new Key(createPublicKey({ format: "jwk", key: { kty, crv, x, ...(typeof y === "string" && { y }) } }));
  if (alg !== undefined && alg !== key.algorithm) throw new Error("its alg does not fit its curve");
  return key;
}

/** Reads one tenant's JWK Set (RFC 7517 §5). */
export function readRootKeys(tenantId: string, { keys, tenant_id: named = tenantId }: JsonObject): ParsedTrust {
  if (!Array.isArray(keys)) return noTrust("it is not a JWK Set");
  if (named !== tenantId) return noTrust("it is for another tenant");
  const problems: string[] = [];
  const byId = Map.groupBy(keys.filter(isObject), (entry) => entry.kid);
  const rootKeys = readEach(keys, problems, (entry): RootKey[] => {
    if (typeof entry.kid !== "string" || !entry.kid) throw new Error("it has no kid");
    if (byId.get(entry.kid)?.length !== 1) throw new Error("another entry has the same kid");
    return [{ tenantId, keyId: entry.kid, key: readKey(entry) }];
  });
  return { material: { rootKeys, authorities: [] }, problems };
}

function vendorCertificates({ cert_pem: pem }: JsonObject): Certificate[] {
  if (typeof pem !== "string") throw new Error("it has no cert_pem");
  return parseCertificates(pem);
}

/** X509-SVID §6.2: only `x509-svid` entries are CAs. §6.1: each holds exactly one certificate. */
function standardCertificates({ use, x5c }: JsonObject): Certificate[] {
  if (use !== "x509-svid") return [];
  if (!Array.isArray(x5c) || x5c.length !== 1 || typeof x5c[0] !== "string") {
    throw new Error("its x5c must hold exactly one certificate");
  }
  return [new Certificate(Buffer.from(x5c[0], "base64"))];
}

/** Reads one trust domain's CAs, in the vendor's form (`trust_anchors`) or as a standard SPIFFE bundle (`keys`). */
export function readBundle(trustDomain: string, document: JsonObject): ParsedTrust {
  const { trust_domain: named = trustDomain, trust_anchors: anchors, publisher_tenant_id: tenant, binding } = document;
  const isVendors = anchors !== undefined;
  const entries = isVendors ? anchors : document.keys;
  if (!Array.isArray(entries)) return noTrust("it has neither a trust_anchors nor a keys list");
  if (named !== trustDomain) return noTrust("it is for another trust domain");
  if ((isVendors || binding !== undefined) && !(isObject(binding) && binding.status === "ACTIVE")) {
    return noTrust("its binding is not ACTIVE");
  }
  const tenantId = isVendors && typeof tenant === "string" && isTenantId(tenant) ? tenant : undefined;
  const problems: string[] = [];
  const authorities = readEach(entries, problems, (entry): Authority[] =>
    (isVendors ? vendorCertificates : standardCertificates)(entry).map((certificate) => {
      const problem = !certificate.unenforcedExtension && authorityProblem(certificate);
      if (problem) throw new Error(`its certificate ${problem}`);
      return { trustDomain, certificate, tenantId };
    }),
  );
  const { usable, leftOut } = withoutConstrained(authorities.map(({ certificate }) => certificate));
  const trusted = authorities.filter(({ certificate }) => usable.includes(certificate));
  return { material: { rootKeys: [], authorities: trusted }, problems: [...problems, ...leftOut] };
}
