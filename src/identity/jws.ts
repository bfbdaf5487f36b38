import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { RecentMap } from "../lib/recent-map.ts";
import { Certificate } from "./certificate.ts";
import type { Key } from "./keys.ts";
import { type SpiffeId, trustDomainOf } from "./spiffe.ts";
import { claimedId, overlaps, type Period, type Svid, SvidError, verifySvid } from "./svid.ts";
import type { Trust } from "./trust.ts";

const COMPACT = /^([\w-]+)\.([\w-]+)\.([\w-]{85}[AQgw])$/;
const MAX_CHAIN_LENGTH = 5;
const MAX_CERTIFICATE_CHARS = 8192;
const MAX_CACHED_HEADERS = 2048;
const MAX_CACHED_HEADER_CHARS = 8192;

/** The JWS is malformed or its signature is wrong, as opposed to its certificate being untrusted. */
export class JwsError extends Error {}

/** A workload's own key, with its certificate and any intermediates. */
export interface Credential {
  id: SpiffeId;
  key: Key;
  chain: readonly [Certificate, ...Certificate[]];
}

export interface CompactJws {
  header: string;
  payload: string;
  signature: Buffer;
  signingInput: Buffer;
}

export function encodeSegment(value: unknown): string {
  return Buffer.from(JSON.stringify(value)).toString("base64url");
}

export function decodeSegment(segment: string): JsonObject | undefined {
  try {
    const value: unknown = JSON.parse(Buffer.from(segment, "base64url").toString());
    return isObject(value) ? value : undefined;
  } catch {
    return undefined;
  }
}

/** Splits the compact serialization (RFC 7515 §7.1) without verifying it. */
export function splitJws(text: string): CompactJws {
  const [, header, payload, signature] = COMPACT.exec(text) ?? [];
  if (!header || !payload || !signature) throw new JwsError("it is not a compact JWS with a 64-byte signature");
  const signingInput = Buffer.from(text.slice(0, header.length + 1 + payload.length), "latin1");
  return { header, payload, signature: Buffer.from(signature, "base64url"), signingInput };
}

/** The unverified certificates in a header's `x5c`, leaf first (RFC 7515 §4.1.6). */
export function headerChain({ x5c }: JsonObject): [Certificate, ...Certificate[]] {
  const [leaf, ...rest] = Array.isArray(x5c) && x5c.length <= MAX_CHAIN_LENGTH ? (x5c as unknown[]) : [];
  const parse = (entry: unknown): Certificate => {
    if (typeof entry !== "string" || entry.length > MAX_CERTIFICATE_CHARS) {
      throw new JwsError(`x5c must hold 1 to ${MAX_CHAIN_LENGTH} certificates`);
    }
    try {
      return new Certificate(Buffer.from(entry, "base64"));
    } catch {
      throw new SvidError("x5c holds something that is not a certificate");
    }
  };
  return [parse(leaf), ...rest.map(parse)];
}

/**
 * Signs one type of JWS as a workload. Proofs and seals are made for every call, so the header, which carries the
 * certificate and never changes, is encoded once.
 */
export class JwsSigner {
  readonly #header: string;
  readonly #key: Key;

  constructor({ key, chain }: Credential, typ: string, kid?: string) {
    this.#key = key;
    this.#header = encodeSegment({
      alg: key.algorithm,
      kid,
      typ,
      x5c: chain.map(({ x509 }) => x509.raw.toString("base64")),
    });
  }

  sign(claims: JsonObject): string {
    const input = `${this.#header}.${encodeSegment(claims)}`;
    return `${input}.${this.#key.sign(Buffer.from(input, "latin1")).toString("base64url")}`;
  }
}

/** Verifies one type of JWS from trusted workloads. Validated certificates are cached until trust changes. */
export class JwsVerifier {
  readonly #signers = new RecentMap<Svid>(MAX_CACHED_HEADERS);
  #generation = -1;

  constructor(
    private readonly trust: Trust,
    private readonly typ: string,
    private readonly check: "verify" | "verifyRepeated" = "verify",
  ) {}

  /** Throws `JwsError` or `SvidError`. The signer's certificate must have been valid at some time in `during`. */
  async verify(jws: CompactJws, during: Period): Promise<{ signer: Svid; claims: JsonObject }> {
    if (this.#generation !== this.trust.generation) this.#signers.clear();
    this.#generation = this.trust.generation;
    const known = this.#signers.get(jws.header);
    const signer = known && overlaps(known.validity, during) ? known : await this.#signerOf(jws.header, during);
    const generation = this.trust.generation;
    if (!(await signer.key[this.check](jws.signingInput, jws.signature))) throw new JwsError("its signature is wrong");
    const claims = decodeSegment(jws.payload);
    if (!claims) throw new JwsError("its payload is not a JSON object");
    if (signer !== known && generation === this.trust.generation) this.#remember(jws.header, signer);
    return { signer, claims };
  }

  async #signerOf(segment: string, during: Period): Promise<Svid> {
    const header = decodeSegment(segment);
    // RFC 7515 §4.1.11: `crit` lists extensions that must be understood, and we support none.
    if (header?.typ !== this.typ || "crit" in header)
      throw new JwsError(`its header needs typ ${this.typ} and no crit`);
    if (header.alg !== "EdDSA" && header.alg !== "ES256") throw new JwsError("its alg must be EdDSA or ES256");
    const chain = headerChain(header);
    const verify = (): Svid => verifySvid(chain, (domain) => this.trust.authorities(domain), during);
    let signer: Svid;
    try {
      signer = verify();
    } catch {
      await this.trust.refreshFor(trustDomainOf(claimedId(chain[0])));
      signer = verify();
    }
    if (this.trust.isWithdrawn(trustDomainOf(signer.id), signer.key)) {
      throw new SvidError("the certificate's key was withdrawn by its CA");
    }
    if (header.alg !== signer.key.algorithm) throw new JwsError("its alg does not fit the certificate's key");
    return signer;
  }

  #remember(header: string, signer: Svid): void {
    if (header.length > MAX_CACHED_HEADER_CHARS) return;

    // Copy the header, because a slice would keep the whole request header in memory.
    this.#signers.set(Buffer.from(header, "latin1").toString("latin1"), signer);
  }
}
