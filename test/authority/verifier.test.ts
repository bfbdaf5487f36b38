import { describe, expect, test } from "bun:test";
import { compactVerify } from "jose";
import { PROOF_TYPE } from "../../src/authority/proof.ts";
import { SEAL_TYPE } from "../../src/authority/seals.ts";
import { encodeToken, type Token, tokenId } from "../../src/authority/token.ts";
import type { Presented } from "../../src/authority/verifier.ts";
import { decodeSegment, encodeSegment, JwsSigner } from "../../src/identity/jws.ts";
import { codeOf } from "../../src/lib/errors.ts";
import type { JsonObject } from "../../src/lib/json/admit.ts";
import { directChain, presentedBy, rootBy, TEN_MINUTES, verifierFor, withHops } from "../support/chains.ts";
import { NOW_SECONDS as NOW, NOW_MS, TestClock } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";
import { newAgent, newWorkload, trusting, withNegatedS } from "../support/pki.ts";

describe.each(["EdDSA", "ES256"] as const)("with %s keys", async (algorithm) => {
  const [a, b, stranger, impostor, otherKind] = await Promise.all([
    newAgent("a.example", algorithm),
    newAgent("b.example", algorithm),
    newAgent("stranger.example", algorithm),
    newAgent("a.example", algorithm),
    newAgent("a.example", algorithm === "EdDSA" ? "ES256" : "EdDSA"),
  ]);
  const expired = await newWorkload(a.organization, "agent", { from: NOW_MS - 90_000, until: NOW_MS - 31_000 });
  const token = directChain(a, b, "amount_max:80,task_ref:t1");
  const { tenantId } = a.organization;

  /** A verifier that has been running for two minutes. */
  function verify(presented: Presented): Promise<unknown> {
    const clock = new TestClock(NOW_MS - 120_000);
    const verifier = verifierFor(b, trusting([a, b]), { clock });
    clock.advance(120_000);
    return verifier.verify(presented);
  }

  const chain = (made: Token): Presented => presentedBy(a, made);
  const rooted = (root: Token): Presented => chain(directChain(a, b, "", root));
  const lasting = (until: number): Presented => chain(withHops(rootBy(a), [a, a, `valid_until:${until}`], [a, b]));
  const proof = (text: string): Presented => ({ ...chain(token), proof: text });
  const [header = "", payload = ""] = chain(token).proof.split(".");

  function claiming(claims: JsonObject, typ = PROOF_TYPE): Presented {
    return proof(new JwsSigner(a, typ).sign({ ...decodeSegment(payload), ...claims }));
  }

  function headed(members: JsonObject): Presented {
    const input = `${encodeSegment({ ...decodeSegment(header), ...members })}.${payload}`;
    return proof(`${input}.${a.key.sign(Buffer.from(input)).toString("base64url")}`);
  }

  test("a direct call gives its presenter, ids and limits", async () => {
    expect(await verify(chain(token))).toMatchObject({
      presenter: a.id,
      provenance: "direct",
      holders: [a.id, a.id],
      rootTokenId: tokenId(token, 0),
      tokenId: tokenId(token),
      limits: {
        predicates: new Map(Object.entries({ valid_until: `${NOW + 600}`, amount_max: "80", task_ref: "t1" })),
      },
    });
  });

  test("a proof is a JWS that a JOSE library verifies", async () => {
    const { protectedHeader } = await compactVerify(chain(token).proof, a.chain[0].x509.publicKey);
    expect(protectedHeader).toEqual({ alg: algorithm, typ: PROOF_TYPE, x5c: [a.chain[0].x509.raw.toString("base64")] });
  });

  test.each([
    ["a root issued 30 s ahead", rooted(rootBy(a, { issuedAt: NOW + 30 }))],
    ["valid_from 30 s ahead", chain(directChain(a, b, `valid_from:${NOW + 30}`))],
    ["a chain's last second", lasting(NOW + 1)],
    ["a chain of 24 hours", lasting(NOW + 86_400)],
    ["a wildcard holder", chain(withHops(rootBy(a), [a, "spiffe://a.example/*", TEN_MINUTES], [a, b]))],
    ["a proof 30 s ahead", claiming({ iat: NOW + 30, exp: NOW + 90 })],
    ["a proof's last second", claiming({ iat: NOW - 60, exp: NOW })],
    ["an unknown header member", headed({ kid: "k" })],
  ])("%s is accepted", async (_, presented) => expect(await verify(presented)).toHaveProperty("presenter", a.id));

  const wrongMac = { ...token, caveats: token.caveats.map((caveat) => ({ ...caveat, mac: Buffer.alloc(32) })) };
  const leaf = a.chain[0].x509.raw.toString("base64");

  test.each([
    ["ERR_TOKEN_FORMAT", "text that is no token", { ...chain(token), tokenText: "AQAA" }],
    ["ERR_T0_ON_WIRE", "a bare root", chain(rootBy(a))],
    ["ERR_T1_ON_WIRE", "one caveat", chain(withHops(rootBy(a), [a, b, TEN_MINUTES]))],
    ["ERR_UNKNOWN_TENANT_KEY", "an unknown tenant", presentedBy(stranger, directChain(stranger, b))],
    ["ERR_UNKNOWN_TENANT_KEY", "an unknown key id", rooted(rootBy(a, { keyId: "root-2" }))],
    ["ERR_ROOT_SIGNATURE_INVALID", "another trusted tenant's key", rooted(rootBy(b, { tenantId }))],
    ["ERR_ROOT_SIGNATURE_INVALID", "a key of the other kind", rooted(rootBy(otherKind, { tenantId }))],
    ["ERR_HMAC_CHAIN_MISMATCH", "a wrong MAC", chain(wrongMac)],
    ["ERR_UNKNOWN_PREDICATE", "an unregistered name", chain(directChain(a, b, "colour:red"))],
    ["ERR_CHAIN_INVALID", "no expiry", chain(withHops(rootBy(a), [a, a], [a, b]))],
    ["ERR_CHAIN_INVALID", "more than 24 hours", lasting(NOW + 86_401)],
    ["ERR_CHAIN_INVALID", "a root issued 31 s ahead", rooted(rootBy(a, { issuedAt: NOW + 31 }))],
    ["ERR_CHAIN_INVALID", "valid_from 31 s ahead", chain(directChain(a, b, `valid_from:${NOW + 31}`))],
    ["ERR_TOKEN_EXPIRED", "the second of expiry", lasting(NOW)],
    ["ERR_DPOP_SIG", "text that is no JWS", proof("a.b.c")],
    ["ERR_DPOP_SIG", "no signature", proof(`${header}.${payload}.`)],
    ["ERR_DPOP_SIG", "another key's signature", presentedBy({ ...a, key: impostor.key }, token)],
    ["ERR_DPOP_SIG", "a seal's type", claiming({}, SEAL_TYPE)],
    ["ERR_DPOP_SIG", "alg none", headed({ alg: "none" })],
    ["ERR_DPOP_SIG", "an alg that is not the key's", headed({ alg: otherKind.key.algorithm })],
    ["ERR_DPOP_SIG", "crit", headed({ crit: ["exp"] })],
    ["ERR_DPOP_SIG", "no certificate", headed({ x5c: [] })],
    ["ERR_DPOP_SIG", "six certificates", headed({ x5c: Array(6).fill(leaf) })],
    ["ERR_DPOP_SIG", "no jti", claiming({ jti: undefined })],
    ["ERR_DPOP_SIG", "a long jti", claiming({ jti: "j".repeat(257) })],
    ["ERR_DPOP_CHAIN", "bytes that are no certificate", headed({ x5c: ["AAAA"] })],
    ["ERR_DPOP_CHAIN", "an unknown trust domain", presentedBy(stranger, token)],
    ["ERR_DPOP_CHAIN", "the right name from another CA", presentedBy(impostor, token)],
    ["ERR_DPOP_CHAIN", "an expired certificate", presentedBy(expired, token)],
    ["ERR_DPOP_HTM", "another method", claiming({ htm: "GET" })],
    ["ERR_DPOP_HTU", "another URL", claiming({ htu: "https://other.example/a2a/v1" })],
    ["ERR_DPOP_ATH_MISMATCH", "another token", { ...chain(token), tokenText: encodeToken(directChain(a, b)) }],
    ["ERR_DPOP_TTL_TOO_LONG", "61 s", claiming({ exp: NOW + 61 })],
    ["ERR_DPOP_TIME", "a time as text", claiming({ iat: `${NOW}` })],
    ["ERR_DPOP_TIME", "expiry before issue", claiming({ iat: NOW + 2, exp: NOW + 1 })],
    ["ERR_DPOP_TIME: its issue time is 31 s ahead", "a fast clock", claiming({ iat: NOW + 31, exp: NOW + 91 })],
    ["ERR_DPOP_TIME: its issue time is 61 s behind", "a slow clock", claiming({ iat: NOW - 61, exp: NOW - 1 })],
    ["ERR_PRESENTER_NOT_PREVIOUS_HOLDER", "a copied token", presentedBy(b, token)],
    ["ERR_RECIPIENT_NOT_AUTHORIZED", "another receiver", chain(directChain(a, stranger))],
    [
      "ERR_RECIPIENT_NOT_AUTHORIZED",
      "a wildcard receiver",
      chain(withHops(rootBy(a), [a, a, TEN_MINUTES], [a, "spiffe://b.example/*"])),
    ],
  ])("%s for %s", async (code, _, presented) => expect(await refusal(() => verify(presented))).toStartWith(code));

  test("of many copies of one proof at once, one is accepted", async () => {
    const [verifier, presented] = [verifierFor(b, trusting([a])), chain(token)];
    const attempt = (): Promise<unknown> => verifier.verify(presented).then(({ provenance }) => provenance, codeOf);
    const outcomes = await Promise.all(Array.from({ length: 8 }, attempt));
    expect(outcomes.sort()).toEqual([...Array(7).fill("ERR_DPOP_REPLAY"), "direct"]);
  });

  test("a certificate that verified before is refused once its CA is withdrawn", async () => {
    const trust = trusting([a]);
    const verifier = verifierFor(b, trust);
    const grant = await verifier.verify(chain(token));
    trust.set("test", { rootKeys: trust.rootKeys(tenantId), authorities: [] });
    expect(await refusal(() => verifier.verify(chain(token)))).toStartWith("ERR_DPOP_CHAIN");
    trusting([], trust);
    expect(await refusal(() => verifier.checkBeforeContinuing(grant))).toBe("ERR_UNKNOWN_TENANT_KEY");
  });

  test("a certificate that verified before is refused once it expires", async () => {
    const clock = new TestClock();
    const brief = await newWorkload(a.organization, "agent", { from: NOW_MS, until: NOW_MS + 1000 });
    const verifier = verifierFor(b, trusting([a]), { clock });
    await verifier.verify(presentedBy(brief, token));
    clock.advance(32_000);
    expect(await refusal(() => verifier.verify(presentedBy(brief, token)))).toStartWith("ERR_DPOP_CHAIN");
  });

  test("trust sources are asked once for a tenant that is not known yet", async () => {
    const [trust, asked] = [trusting([]), [] as string[]];
    const refreshFor = async (name: string): Promise<void> => {
      asked.push(name);
      trusting([a], trust);
    };
    trust.sources = [{ refreshFor, stop: () => {} }];
    await verifierFor(b, trust).verify(chain(token));
    expect(asked).toEqual([tenantId]);
  });
});

test("a P-256 root cannot be given a second id by negating its signature", async () => {
  const a = await newAgent("a.example", "ES256");
  const { root } = rootBy(a);
  const twin = { root: { ...root, signature: withNegatedS(root.signature) }, caveats: [] };
  expect(await a.organization.rootKey.verify(root.block, twin.root.signature)).toBe(true);
  const presented = presentedBy(a, directChain(a, a, "", twin));
  expect(await refusal(() => verifierFor(a, trusting([a])).verify(presented))).toBe("ERR_ROOT_SIGNATURE_INVALID");
});
