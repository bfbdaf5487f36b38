import { describe, expect, test } from "bun:test";
import { PROOF_TYPE } from "../../src/authority/proof.ts";
import { SEAL_TYPE, signSeal } from "../../src/authority/seals.ts";
import { encodeToken, type Token } from "../../src/authority/token.ts";
import type { VerifiedGrant } from "../../src/authority/verifier.ts";
import { JwsSigner } from "../../src/identity/jws.ts";
import { directChain, presentedBy, rootBy, sealBy, TEN_MINUTES, verifierFor, withHops } from "../support/chains.ts";
import { NOW_MS, NOW_SECONDS } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";
import { newAgent, newWorkload, trusting, type Workload } from "../support/pki.ts";

const [a, b, c, receiver, impostor] = await Promise.all([
  newAgent("a.example"),
  newAgent("b.example", "ES256"),
  newAgent("c.example"),
  newAgent("receiver.example"),
  newAgent("a.example"),
]);
const sibling = await newWorkload(b.organization, "sibling");
const trust = trusting([a, b, c]);

/** a to b to c to the receiver, under a root issued two minutes ago. */
const relayed = withHops(
  directChain(a, b, "amount_max:80", rootBy(a, { issuedAt: NOW_SECONDS - 120 })),
  [b, c, "amount_max:70"],
  [c, receiver],
);
const [byA, byB] = [sealBy(a, relayed, 2), sealBy(b, relayed, 3)];

function arrives(token: Token, seals: string[], relays: Workload[] = [], presenter = c): Promise<VerifiedGrant> {
  return verifierFor(receiver, trust, { relays }).verify(presentedBy(presenter, token, seals.join(",")));
}

describe("rule 1: the ends of the chain", () => {
  test.each([
    ["the first caveat is not the originator's", withHops(rootBy(a), [c, c, TEN_MINUTES], [c, receiver])],
    ["the last caveat is not the presenter's", withHops(directChain(a, c), [a, receiver])],
  ])("%s, even from a trusted relay", async (reason, token) => {
    for (const relays of [[], [c]]) {
      expect(await refusal(() => arrives(token, [], relays))).toBe(`ERR_CHAIN_INVALID: ${reason}`);
    }
  });
});

describe("rule 2: each earlier run ends at its creator's seal", () => {
  test("a sealed chain names every holder, whatever the order and spacing of its seals", async () => {
    const expected = { provenance: "sealed", holders: [a.id, a.id, b.id, c.id] };
    expect(await arrives(relayed, [byB, ` ${byA}`])).toMatchObject(expected);
  });

  test.each([
    ["no seals", [], 2],
    ["only the first", [byA], 3],
    ["only the second", [byB], 2],
    ["a seal inside a run, not at its end", [sealBy(a, relayed, 1), byB], 2],
  ])("%s is ERR_CHAIN_UNSEALED", async (_, seals, hop) => {
    expect(await refusal(() => arrives(relayed, seals))).toBe(
      `ERR_CHAIN_UNSEALED: hop ${hop} has no seal, and ${c.id} is not in authority.trusted_relays for ${a.organization.tenantId}`,
    );
  });

  test("an originator that gets its chain back needs its own earlier seal", async () => {
    const token = withHops(directChain(c, b), [b, c], [c, receiver]);
    expect(await refusal(() => arrives(token, [sealBy(b, token, 3)]))).toStartWith("ERR_CHAIN_UNSEALED: hop 2");
  });

  const claiming = (hop: unknown): string => new JwsSigner(a, SEAL_TYPE).sign({ hop });
  test.each([
    ["for another token", [sealBy(a, directChain(a, b), 2), byB]],
    ["another workload made it", [sealBy(c, relayed, 2), byB]],
    ["another workload made it", [byA, sealBy(sibling, relayed, 3)]],
    ["no trusted CA", [sealBy(impostor, relayed, 2), byB]],
    ["signature is wrong", [sealBy({ ...a, key: c.key }, relayed, 2), byB]],
    ["needs typ", [signSeal(new JwsSigner(a, PROOF_TYPE), encodeToken(relayed, 2), 2), byB]],
    ["not a compact JWS", [byA, byB, ""]],
    ["two seals claim one hop", [byA, byA, byB]],
    ["more seals than caveats", Array(5).fill(byA)],
    ...[0, 5, 1.5, "1", null].map((hop) => ["a hop that the token does not have", [byA, byB, claiming(hop)]]),
  ] as [string, string[]][])("a bad seal is ERR_CHAIN_INVALID: %s", async (reason, seals) => {
    expect(await refusal(() => arrives(relayed, seals))).toMatch(new RegExp(`^ERR_CHAIN_INVALID: .*${reason}`));
  });

  test("a sealer's certificate must have been valid at some time since the root's issue", async () => {
    const sealedUnder = async (from: number, until: number): Promise<VerifiedGrant> => {
      const signer = await newWorkload(a.organization, "agent", { from: NOW_MS + from, until: NOW_MS + until });
      return arrives(relayed, [sealBy(signer, relayed, 2), byB]);
    };
    expect(await sealedUnder(-200_000, -100_000)).toHaveProperty("provenance", "sealed");
    expect(await refusal(() => sealedUnder(-200_000, -151_000))).toContain("has expired or is not yet valid");
    expect(await refusal(() => sealedUnder(31_000, 90_000))).toContain("has expired or is not yet valid");
  });

  test("the presenter's own seal is verified only when the chain is continued", async () => {
    const verifier = verifierFor(receiver, trust);
    await verifier.checkBeforeContinuing(await arrives(relayed, [byA, byB, sealBy(c, relayed, 4)]));
    const grant = await arrives(relayed, [byA, byB, sealBy(a, relayed, 4)]);
    expect(await refusal(() => verifier.checkBeforeContinuing(grant))).toContain("the seal for hop 4 is not valid");
  });
});

describe("rule 3: each creator was named by the caveat before", () => {
  const unnamed = withHops(directChain(a, b), [sibling, c], [c, receiver]);
  const underWildcard = (creator: Workload): Token =>
    withHops(rootBy(a), [a, a, TEN_MINUTES], [a, "spiffe://b.example/*"], [creator, c], [c, receiver]);
  const breach = "ERR_CHAIN_INVALID: hop 3 was added by a workload that hop 2 does not name";

  test("a seal does not make up for not being named", async () => {
    const seals = [sealBy(a, unnamed, 2), sealBy(sibling, unnamed, 3)];
    expect(await refusal(() => arrives(unnamed, seals))).toBe(breach);
  });

  test("a holder cannot hand a copied chain to itself", async () => {
    const token = withHops(directChain(a, b), [c, c], [c, receiver]);
    for (const relays of [[], [c]])
      expect(await refusal(() => arrives(token, [sealBy(a, token, 2)], relays))).toBe(breach);
  });

  test("a wildcard names the workloads below it and no others", async () => {
    const sealed = (creator: Workload, token = underWildcard(creator)): Promise<VerifiedGrant> =>
      arrives(token, [sealBy(a, token, 2), sealBy(creator, token, 3)]);
    expect((await sealed(sibling)).holders[2]).toBe(sibling.id);
    expect(await refusal(async () => sealed(await newWorkload(a.organization, "other")))).toBe(breach);
  });

  test("a trusted relay skips it only for an unsealed creator after a wildcard", async () => {
    expect((await arrives(underWildcard(sibling), [], [c])).holders[2]).toBe("spiffe://b.example/*");
    expect(await refusal(() => arrives(unnamed, [], [c]))).toBe(breach);
  });
});

describe("a trusted relay", () => {
  test.each([
    ["no seals", [], "vouched"],
    ["one seal missing", [byA], "vouched"],
    ["a bad seal", [sealBy(c, relayed, 2), byB], "vouched"],
    ["every seal", [byA, byB], "sealed"],
  ])("with %s", async (_, seals, provenance) => {
    expect(await arrives(relayed, seals, [c])).toMatchObject({ provenance, holders: [a.id, a.id, b.id, c.id] });
  });

  test("counts only as the presenter", async () => {
    expect(await refusal(() => arrives(relayed, [byB], [a, b]))).toStartWith("ERR_CHAIN_UNSEALED");
  });

  test("cannot widen what the caveats say", async () => {
    const token = withHops(directChain(a, c, "amount_max:80"), [c, receiver, "amount_max:81"]);
    expect(await refusal(() => arrives(token, [], [c]))).toContain("widen amount_max");
  });
});
