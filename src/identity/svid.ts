import type { Certificate } from "./certificate.ts";
import { Key } from "./keys.ts";
import { isSpiffeId, type SpiffeId, trustDomainOf } from "./spiffe.ts";

const TOLERANCE_MS = 30_000;

/** Why a certificate does not identify a workload. The message may be shown to whoever presented it. */
export class SvidError extends Error {}

/** A stretch of Unix time in milliseconds, both ends included. */
export interface Period {
  from: number;
  until: number;
}

/** A workload whose certificate leads to a CA of its own trust domain. */
export interface Svid {
  id: SpiffeId;
  key: Key;
  /** The trusted CA at the end of its path. */
  anchor: Certificate;
  /** When the whole path is valid, tolerance included. */
  validity: Period;
}

export function overlaps(a: Period, b: Period): boolean {
  return Math.max(a.from, b.from) <= Math.min(a.until, b.until);
}

/** The unverified identity that a leaf claims. X509-SVID §2 allows exactly one URI, of any scheme. */
export function claimedId(leaf: Certificate): SpiffeId {
  const [uri, ...others] = leaf.uris;
  if (uri === undefined || others.length > 0 || !isSpiffeId(uri)) {
    throw new SvidError("the certificate must name exactly one valid SPIFFE ID, and no other URI");
  }
  return uri;
}

function hasStrongKey({ publicKey }: Certificate): boolean {
  const { modulusLength = 0, namedCurve = "" } = publicKey?.asymmetricKeyDetails ?? {};
  const type = publicKey?.asymmetricKeyType;
  return type === "ed25519" || (type === "rsa" && modulusLength >= 2048) || /^(prime256v1|secp384r1)$/.test(namedCurve);
}

/** Why a certificate may not act as a CA with `below` CAs under it (RFC 5280 §6.1.4, X509-SVID §3.2), if so. */
export function authorityProblem(ca: Certificate, below = 0): string | undefined {
  if (!ca.isCa || !ca.mayIssue) return "is not a CA that may sign certificates";
  if (below > ca.maxPathLength) return "allows fewer CAs below it";
  if (!hasStrongKey(ca)) return "needs an Ed25519, P-256, P-384 or RSA key of 2048 bits or more";
  if (!ca.mayAuthenticateClient) return "has an extended key usage without clientAuth";
  return ca.unenforcedExtension && `has the extension ${ca.unenforcedExtension}, which is not enforced here`;
}

/** The leaf's key, if it is no CA (X509-SVID §5.2) and may sign and authenticate (§4.3, §4.4). */
function leafKey(leaf: Certificate): Key {
  if (leaf.isCa) throw new SvidError("a CA certificate cannot identify a workload");
  if (leaf.hasAuthorityUsage) throw new SvidError("the certificate's key usage must not have keyCertSign or cRLSign");
  if (!leaf.maySign || !leaf.mayAuthenticateClient) {
    throw new SvidError("the certificate's key usage must allow digitalSignature and clientAuth");
  }
  if (leaf.unenforcedExtension) {
    throw new SvidError(`the certificate has the extension ${leaf.unenforcedExtension}, which is not enforced here`);
  }
  try {
    return new Key(leaf.x509.publicKey);
  } catch {
    throw new SvidError("the certificate's key must be Ed25519 or P-256");
  }
}

/**
 * Validates a leaf and its intermediates, in the order given, against the CAs of the leaf's own trust domain.
 * The path must have been valid at some time in `during`. See X509-SVID §5.1 and RFC 5280 §6.1.
 */
export function verifySvid(
  chain: readonly [Certificate, ...Certificate[]],
  authoritiesOf: (trustDomain: string) => readonly Certificate[],
  during: Period,
): Svid {
  const id = claimedId(chain[0]);
  const key = leafKey(chain[0]);
  const anchors = authoritiesOf(trustDomainOf(id));
  let problem = "no trusted CA of its trust domain issued the certificate";
  for (const [depth, certificate] of anchors.length > 0 ? chain.entries() : []) {
    if (!certificate.stronglySigned) throw new SvidError("a certificate is signed with a weak or unknown algorithm");
    for (const anchor of anchors.filter((candidate) => certificate.isIssuedBy(candidate))) {
      const path = [...chain.slice(0, depth + 1), anchor];
      const validity = {
        from: Math.max(...path.map((link) => link.notBefore)) - TOLERANCE_MS,
        until: Math.min(...path.map((link) => link.notAfter)) + TOLERANCE_MS,
      };
      const unfit = authorityProblem(anchor, depth);
      if (!unfit && overlaps(validity, during)) return { id, key, anchor, validity };
      problem = unfit ? `the trusted CA ${unfit}` : "the certificate or its CA has expired or is not yet valid";
    }
    const issuer = chain[depth + 1];
    if (!issuer) break;
    const unfit = authorityProblem(issuer, depth);
    if (unfit) throw new SvidError(`an intermediate certificate ${unfit}`);
    if (!certificate.isIssuedBy(issuer)) break;
  }
  throw new SvidError(problem);
}
