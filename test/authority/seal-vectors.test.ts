import { expect, test } from "bun:test";
import vectors from "../../docs/reference/seal-vectors.json";
import { parseTrustedRelay } from "../../src/authority/trusted-relays.ts";
import { Certificate } from "../../src/identity/certificate.ts";
import { parsePublicKey } from "../../src/identity/keys.ts";
import type { SpiffeId } from "../../src/identity/spiffe.ts";
import { Trust } from "../../src/identity/trust.ts";
import { codeOf } from "../../src/lib/errors.ts";
import { verifierFor } from "../support/chains.ts";
import { TestClock } from "../support/clock.ts";

const trust = new Trust();
trust.set("vectors", {
  rootKeys: vectors.root_keys.map((one) => ({
    tenantId: one.tenant_id,
    keyId: one.key_id,
    key: parsePublicKey(one.public_key),
  })),
  authorities: vectors.identity_cas.map((one) => ({
    trustDomain: one.trust_domain,
    certificate: new Certificate(one.certificate),
  })),
});

test.each(vectors.cases)("$name: $expected", async ({ token, proof, seals, trusted_relays, expected }) => {
  const verifier = verifierFor({ id: vectors.receiver as SpiffeId }, trust, {
    relays: trusted_relays.flatMap((entry) => parseTrustedRelay(entry) ?? []),
    clock: new TestClock(vectors.now_unix_seconds * 1000),
  });
  const verified = verifier.verify({ tokenText: token, proof, seals, isOurUrl: (htu) => htu === vectors.url });
  expect(await verified.then(({ provenance }): string => provenance, codeOf)).toBe(expected);
});
