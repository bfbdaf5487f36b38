import { createPrivateKey, createPublicKey, type KeyObject, sign, verify } from "node:crypto";
import { nextLoopIteration } from "../lib/event-loop.ts";
import { RecentMap } from "../lib/recent-map.ts";

/** The signature algorithms of AAC, by their JOSE names. */
export type Algorithm = "EdDSA" | "ES256";

const P256_ORDER = 0xffffffff00000000ffffffffffffffffbce6faada7179e84f3b9cac2fc632551n;
const SIGNATURE_BYTES = 64;

/** By the hash of a signature and its data, the key under which it was found valid. */
const validSignatures = new RecentMap<Key>(8192);

const HAS_SPARE_CORE = navigator.hardwareConcurrency > 1;
/** A direct call needs two signature checks: the token's root and the proof. */
const CHECKS_OF_ONE_CALL = 2;
let checksThisTurn = 0;

/** Moving a check to another thread costs time, so it pays only with a spare core and several calls in progress. */
function isWorthAThread(): boolean {
  if (!HAS_SPARE_CORE) return false;
  if (checksThisTurn++ === 0) void nextLoopIteration().then(() => (checksThisTurn = 0));
  return checksThisTurn > CHECKS_OF_ONE_CALL;
}

export function sha256(data: string | Uint8Array, encoding: "hex" | "base64url" = "hex"): string {
  return Bun.CryptoHasher.hash("sha256", data, encoding);
}

/** An Ed25519 or P-256 key, public or private. */
export class Key {
  readonly algorithm: Algorithm;
  #fingerprint: string | undefined;
  readonly #digest: string | null;
  readonly #input: KeyObject | { key: KeyObject; dsaEncoding: "ieee-p1363" };

  constructor(readonly object: KeyObject) {
    if (object.asymmetricKeyType === "ed25519") this.algorithm = "EdDSA";
    else if (object.asymmetricKeyDetails?.namedCurve === "prime256v1") this.algorithm = "ES256";
    else throw new Error("the key is neither Ed25519 nor P-256; use one of those");
    this.#digest = this.algorithm === "ES256" ? "sha256" : null;
    this.#input = this.algorithm === "ES256" ? { key: object, dsaEncoding: "ieee-p1363" } : object;
  }

  /** How a withdrawal names this key. */
  get fingerprint(): string {
    this.#fingerprint ??= keyFingerprint(this.object, "base64url");
    return this.#fingerprint;
  }

  /** ES256 signatures are `r‖s` with a low `s`. */
  sign(data: Uint8Array): Buffer {
    const signature = sign(this.#digest, data, this.#input);
    if (!this.isCanonical(signature)) {
      signature.write((P256_ORDER - scalarS(signature)).toString(16).padStart(64, "0"), 32, "hex");
    }
    return signature;
  }

  async verify(data: Uint8Array, signature: Uint8Array): Promise<boolean> {
    if (signature.length !== SIGNATURE_BYTES) return false;
    if (!isWorthAThread()) return verify(this.#digest, data, this.#input, signature);
    return new Promise((resolve) => {
      verify(this.#digest, data, this.#input, signature, (error, valid) => resolve(!error && valid));
    });
  }

  /**
   * Like `verify`, for a signature that comes with many calls, such as that of a token's root. Only the arithmetic is
   * remembered, so whether the key is still trusted is for the caller to decide each time.
   */
  async verifyRepeated(data: Uint8Array, signature: Uint8Array): Promise<boolean> {
    if (signature.length !== SIGNATURE_BYTES) return false;
    const digest = sha256(Buffer.concat([signature, data]), "base64url");
    if (validSignatures.get(digest) === this) return true;
    const isValid = await this.verify(data, signature);
    if (isValid) validSignatures.set(digest, this);
    return isValid;
  }

  /** Anyone can turn an ECDSA signature into a second valid one, so only low `s` counts where it serves as an id. */
  isCanonical(signature: Buffer): boolean {
    return (
      signature.length === SIGNATURE_BYTES && (this.algorithm === "EdDSA" || scalarS(signature) <= P256_ORDER / 2n)
    );
  }
}

function scalarS(signature: Buffer): bigint {
  return BigInt(`0x${signature.toString("hex", 32)}`);
}

export function parsePrivateKey(pem: string): KeyObject {
  try {
    return createPrivateKey(pem);
  } catch {
    throw new Error("it is not an unencrypted PEM private key; supply one");
  }
}

export function parsePublicKey(pem: string): Key {
  if (!pem.includes("-----BEGIN PUBLIC KEY-----")) throw new Error("it is not a PEM public key; supply one");
  let key: KeyObject;
  try {
    key = createPublicKey(pem);
  } catch {
    throw new Error("it holds a damaged public key; copy the file again");
  }
  return new Key(key);
}

function publicHalf(key: KeyObject): KeyObject {
  return key.type === "public" ? key : createPublicKey(key);
}

export function publicPem(key: KeyObject): string {
  return publicHalf(key).export({ type: "spki", format: "pem" }).toString();
}

/** The SHA-256 of the public key's DER, the same for both halves of a pair. */
export function keyFingerprint(key: KeyObject, encoding: "hex" | "base64url" = "hex"): string {
  return sha256(publicHalf(key).export({ type: "spki", format: "der" }), encoding);
}
