import { describe, expect, test } from "bun:test";
import { decide, type Situation } from "../../src/authz/decide.ts";
import { type Rule, RuleIndex } from "../../src/authz/rules.ts";
import { sha256 } from "../../src/identity/keys.ts";
import { isSubject } from "../../src/store/policy-schema.ts";

describe("the five steps", () => {
  /** Each cell is the verdict and its step: under a whitelist, then under a blacklist. */
  const TABLE = [
    // suspended, same organization, public: no rule, allow rule, block rule
    [false, false, false, "no5 yes5", "yes5 yes5", "no2 no2"],
    [false, false, true, "yes4 yes4", "yes4 yes4", "no2 no2"],
    [false, true, false, "yes3 yes3", "yes3 yes3", "no2 no2"],
    [false, true, true, "yes3 yes3", "yes3 yes3", "no2 no2"],
    [true, false, false, "no1 no1", "no1 no1", "no1 no1"],
    [true, false, true, "no1 no1", "no1 no1", "no1 no1"],
    [true, true, false, "no1 no1", "no1 no1", "no1 no1"],
    [true, true, true, "no1 no1", "no1 no1", "no1 no1"],
  ] as const;

  test.each([...TABLE])(
    "suspended %p, same organization %p, public %p",
    (suspended, sameOrganization, isPublic, none, allow, block) => {
      const cell = (rule: Situation["rule"]): string =>
        (["whitelist", "blacklist"] as const)
          .map((filterMode) => decide({ suspended, sameOrganization, isPublic, rule, filterMode }))
          .map(({ allowed, step }) => `${allowed ? "yes" : "no"}${step}`)
          .join(" ");
      expect([cell(undefined), cell("allow"), cell("block")]).toEqual([none, allow, block]);
    },
  );
});

describe("rules", () => {
  const agent = "spiffe://a.example/pay/v1";
  const covering = [agent, "spiffe://a.example/pay/*", "spiffe://a.example/*"];
  const rule = (action: Rule["action"], peer: string, direction: Rule["direction"] = "both"): Rule => ({
    peer,
    action,
    direction,
  });

  test("a block wins over an allow, whichever is narrower or comes first", () => {
    for (const allowed of covering) {
      expect(new RuleIndex([rule("allow", allowed)]).lookup("inbound", agent)).toBe("allow");
      for (const blocked of covering) {
        const rules = [rule("allow", allowed), rule("block", blocked)];
        for (const order of [rules, rules.toReversed()])
          expect(new RuleIndex(order).lookup("outbound", agent)).toBe("block");
      }
    }
  });

  test("a rule covers no neighbour, and only its own direction", () => {
    const near = ["spiffe://a.example/pay", `${agent}/*`, "spiffe://a.example/pa/*", "spiffe://a.exampl/*", "key:v1"];
    const index = new RuleIndex([...near.map((peer) => rule("allow", peer)), rule("block", agent, "outbound")]);
    expect([index.lookup("inbound", agent), index.lookup("outbound", agent)]).toEqual([undefined, "block"]);
    expect(index.blocksCreator(sha256(agent))).toBe(false);
  });

  test("a blocked caller can be recognized among a chain's creators", () => {
    const blocks = new RuleIndex([rule("block", agent)]);
    expect([agent, `${agent}s`].map((id) => blocks.blocksCreator(sha256(id)))).toEqual([true, false]);
  });

  test("a subject that could never match is not accepted", () => {
    const good = [...covering, "key:ci", "destination:pay", "tenant:tnt-00000000-0000-4000-8000-000000000001"];
    const bad = ["*", "a.example", "spiffe://a.example", "key:", "key:*", "tenant:acme", "destination:Pay"];
    expect([...good, ...bad].filter(isSubject)).toEqual(good);
  });
});
