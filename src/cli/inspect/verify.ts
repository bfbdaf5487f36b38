import { checkWindow, PROOF_TYPE, verifyProof } from "../../authority/proof.ts";
import { SEAL_TYPE } from "../../authority/seals.ts";
import { ReceiptVerifier } from "../../authority/terminal-attestation.ts";
import { decodeToken, tokenId } from "../../authority/token.ts";
import type { TrustedRelay } from "../../authority/trusted-relays.ts";
import { Verifier, verifyChain } from "../../authority/verifier.ts";
import { JwsVerifier, splitJws } from "../../identity/jws.ts";
import { sha256 } from "../../identity/keys.ts";
import { type SpiffeId, trustDomainOf } from "../../identity/spiffe.ts";
import type { Trust } from "../../identity/trust.ts";
import { systemClock } from "../../lib/clock.ts";
import { messageOf, Refusal } from "../../lib/errors.ts";
import { meaningOf, utc } from "../wording.ts";
import type { Credentials, Kind } from "./credentials.ts";
import { readJws } from "./decode.ts";

export interface Verification {
  /** `partial` passed every check that its input allows. `untrusted` is from someone whose keys we lack. */
  verdict: "verified" | "partial" | "expired" | "untrusted" | "invalid";
  reason: string;
  /** What a sidecar would refuse it with. */
  code?: string;
}

export interface TrustContext {
  trust: Trust;
  tenantOf(id: SpiffeId): string | undefined;
  trustedRelays: readonly TrustedRelay[];
}

const UNTRUSTED =
  "so anyone could have made it. Name a configuration that trusts it with -config, or a folder with --trust";

function invalid(error: unknown): Verification {
  if (!(error instanceof Refusal))
    return { verdict: "invalid", reason: `${messageOf(error).replace(/^./, (c) => c.toUpperCase())}.` };
  return { verdict: "invalid", code: error.code, reason: meaningOf(error.code, error.detail) };
}

/** Verifies credentials with the sidecar's own checks. Those that came together are checked against each other. */
export class OfflineVerifier {
  readonly #proofs = new Map<string, string>();
  readonly #tokens = new Map<string, string>();

  constructor(
    private readonly trusted: TrustContext,
    private readonly credentials: Credentials,
  ) {
    const { proof: proofs, token: tokens } = credentials;
    const byHash = new Map(tokens.map((token): [unknown, string] => [sha256(token, "base64url"), token]));
    for (const proof of proofs) {
      // A single proof and a single token are taken as a pair, so that a mismatch between them is reported.
      const token = proofs.length === 1 && tokens.length === 1 ? tokens[0] : byHash.get(readJws(proof)?.claims.ath);
      if (token === undefined) continue;
      this.#tokens.set(proof, token);
      if (!this.#proofs.has(token)) this.#proofs.set(token, proof);
    }
  }

  /** `ownTimeMs` is when the credential claims to have been made. If it was valid then, it has only expired. */
  async verify(kind: Kind, text: string, nowMs: number, ownTimeMs: number | undefined): Promise<Verification> {
    const at = (ms: number): Promise<Verification> => this.#check(kind, text, ms).catch(invalid);
    const now = await at(nowMs);
    if (now.verdict !== "invalid" || ownTimeMs === undefined || ownTimeMs >= nowMs) return now;
    const then = await at(ownTimeMs);
    if (then.verdict !== "verified" && then.verdict !== "partial") return then;
    const reason = `It is no longer valid, but passes at the time that it states. To check it then: --at ${utc(ownTimeMs)}`;
    return { verdict: "expired", code: now.code, reason };
  }

  proofFor(token: string): string | undefined {
    return this.#proofs.get(token);
  }

  async #check(kind: Kind, text: string, nowMs: number): Promise<Verification> {
    if (kind === "token") return this.#token(text, nowMs);
    const jws = splitJws(text);
    const { signer, key } = readJws(text) ?? {};
    if (signer && key && this.trusted.trust.authorities(trustDomainOf(signer)).length === 0) {
      if (!(await key.verify(jws.signingInput, jws.signature))) throw new Error("its signature is wrong");
      const reason = `Its signature fits its certificate, but no CA of ${trustDomainOf(signer)} is trusted here, ${UNTRUSTED}.`;
      return { verdict: "untrusted", reason };
    }
    if (kind === "receipt") return this.#receipt(text, nowMs);
    if (kind === "proof") return this.#proof(text, nowMs);
    await new JwsVerifier(this.trusted.trust, SEAL_TYPE).verify(jws, { from: nowMs, until: nowMs });
    return {
      verdict: "partial",
      reason: "A trusted workload signed it. Add its token and proof to check what it seals.",
    };
  }

  async #token(tokenText: string, nowMs: number): Promise<Verification> {
    const { trust, trustedRelays } = this.trusted;
    const { token, macMatches } = decodeToken(tokenText);
    const { tenantId, keyId } = token.root;
    if (!macMatches) throw new Refusal("ERR_HMAC_CHAIN_MISMATCH");
    if (!trust.rootKey(tenantId, keyId)) {
      return {
        verdict: "untrusted",
        code: "ERR_UNKNOWN_TENANT_KEY",
        reason: `Its root key is not trusted here, ${UNTRUSTED}.`,
      };
    }
    const proof = this.proofFor(tokenText);
    if (!proof) {
      await verifyChain(tokenText, trust, nowMs);
      const reason =
        "Its root is genuine and current, and its caveats only narrow. But any holder can rewrite the caveats: only the DPoP and AAC-Seals headers show who wrote them. Add those to check the hops.";
      return { verdict: "partial", reason };
    }
    const verifier = new Verifier({
      self: token.caveats.at(-1)?.audience as SpiffeId,
      trust,
      trustedRelays,
      replay: { claim: async () => {}, ready: async () => true },
      clock: { ...systemClock, now: () => nowMs },
    });
    const seals = this.credentials.seal.join(",");
    const { provenance } = await verifier.verify({ tokenText, proof, seals, isOurUrl: () => true });
    const custody =
      provenance === "vouched" ? "a trusted relay vouches for its hops" : "each hop is signed by its holder";
    const reason = `Its root is genuine, its caveats only narrow, and ${custody}. Replay and the receiver's access rules cannot be checked offline.`;
    return { verdict: "verified", reason };
  }

  async #proof(text: string, nowMs: number): Promise<Verification> {
    const verifier = new JwsVerifier(this.trusted.trust, PROOF_TYPE);
    const tokenText = this.#tokens.get(text);
    if (tokenText) {
      await verifyProof(verifier, text, { tokenText, isOurUrl: () => true }, nowMs);
      return { verdict: "verified", reason: "A trusted workload signed it for that token, and it is within its time." };
    }
    const { iat, exp } = (await verifier.verify(splitJws(text), { from: nowMs, until: nowMs })).claims;
    if (typeof iat !== "number" || typeof exp !== "number") throw new Refusal("ERR_DPOP_TIME", "it lacks iat or exp");
    checkWindow(iat, exp, Math.floor(nowMs / 1000));
    return {
      verdict: "partial",
      reason: "A trusted workload signed it, and it is within its time. Add its token to check the rest.",
    };
  }

  async #receipt(text: string, nowMs: number): Promise<Verification> {
    const { trust, tenantOf } = this.trusted;
    const verifier = new ReceiptVerifier(trust, tenantOf);
    const { signer, claims } = await verifier.open(text, nowMs);
    const [only, other] = this.credentials.token;
    const rootTokenId = only && !other ? tokenId(decodeToken(only).token, 0) : claims.root_token_id;
    const verdict = await verifier.verdict(text, { audience: signer, rootTokenId }, nowMs);
    if (verdict === "verified")
      return { verdict, reason: "That agent signed it, and belongs to the tenant that it names." };
    if (verdict === "workload_unresolved") {
      const reason =
        "That agent signed it, but its tenant is not known here. Add its peer file, or list it in workload_projection.";
      return { verdict: "partial", code: verdict, reason };
    }
    const reason =
      verdict === "chain_mismatch"
        ? "It is for another chain than the token's."
        : "Its signer belongs to another tenant.";
    return { verdict: "invalid", code: verdict, reason };
  }
}
