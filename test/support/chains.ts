import { type Human, Issuer, type Terms } from "../../src/authority/issuer.ts";
import { decodePredicates } from "../../src/authority/predicates.ts";
import { PROOF_TYPE, signProof } from "../../src/authority/proof.ts";
import { SEAL_TYPE, signSeal } from "../../src/authority/seals.ts";
import { appendCaveat, encodeToken, type RootFields, signRoot, type Token } from "../../src/authority/token.ts";
import { type Presented, Verifier } from "../../src/authority/verifier.ts";
import { JwsSigner } from "../../src/identity/jws.ts";
import { sha256 } from "../../src/identity/keys.ts";
import type { SpiffeId } from "../../src/identity/spiffe.ts";
import type { Trust } from "../../src/identity/trust.ts";
import type { Clock } from "../../src/lib/clock.ts";
import { MemoryReplay } from "../../src/store/replay-memory.ts";
import { NOW_SECONDS, TestClock } from "./clock.ts";
import { KEY_ID, type Workload } from "./pki.ts";

const RECEIVER_URL = "https://receiver.example/a2a/v1";
export const HUMAN: Human = { iss: "https://login.example", sub: "ada", auth_time_unix_seconds: NOW_SECONDS };
export const TEN_MINUTES = `valid_until:${NOW_SECONDS + 600}`;

export function terms(audience: string, predicates = "", validForMs = 600_000): Terms {
  return { audience, predicates: decodePredicates(predicates), validForMs };
}

export function issuerFor(identity: Workload, clock: Clock = new TestClock()): Issuer {
  const { tenantId, rootKey } = identity.organization;
  return new Issuer({ tenantId, keyId: KEY_ID, rootKey, identity, clock });
}

export function verifierFor(
  self: Pick<Workload, "id">,
  trust: Trust,
  { relays = [], clock = new TestClock() }: { relays?: readonly { id: string }[]; clock?: Clock } = {},
): Verifier {
  const replay = new MemoryReplay({ maxEntries: 100_000, isShared: () => false, journal: undefined, clock });
  const originators = [...trust.configuredNames()];
  const trustedRelays = relays.map((relay) => ({ originators, ...relay, id: relay.id as SpiffeId }));
  return new Verifier({ self: self.id, trust, replay, trustedRelays, clock });
}

export function rootBy({ id, organization }: Workload, fields: Partial<RootFields> = {}): Token {
  const { tenantId, rootKey } = organization;
  const humanHash = sha256(crypto.randomUUID());
  return signRoot(
    { tenantId, keyId: KEY_ID, humanHash, workloadHash: sha256(id), issuedAt: NOW_SECONDS, ...fields },
    rootKey,
  );
}

export type Hop = readonly [creator: Workload, audience: Workload | string, predicates?: string];

/** Writes caveats with none of the issuer's checks, as anyone who holds a token can. */
export function withHops(token: Token, ...hops: Hop[]): Token {
  return hops.reduce(
    (parent, [creator, audience, predicates = ""]) =>
      appendCaveat(parent, {
        predicates,
        creatorHash: sha256(creator.id),
        audience: typeof audience === "string" ? audience : audience.id,
      }),
    token,
  );
}

export function sealBy(signer: Workload, token: Token, hop: number): string {
  return signSeal(new JwsSigner(signer, SEAL_TYPE), encodeToken(token, hop), hop);
}

/** A token as it arrives, with a fresh proof by `presenter`. */
export function presentedBy(presenter: Workload, token: Token, seals = "", nowSeconds = NOW_SECONDS): Presented {
  const tokenText = encodeToken(token);
  const proof = signProof(new JwsSigner(presenter, PROOF_TYPE), tokenText, RECEIVER_URL, nowSeconds);
  return { tokenText, proof, seals, isOurUrl: (htu) => htu === RECEIVER_URL };
}

/** A chain that `first` starts and hands to `second`, as one direct call carries it. */
export function directChain(first: Workload, second: Workload, predicates = "", root: Token = rootBy(first)): Token {
  return withHops(root, [first, first, TEN_MINUTES], [first, second, predicates]);
}
