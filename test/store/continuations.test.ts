import { afterAll, expect, test } from "bun:test";
import { existsSync, mkdirSync, rmSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import type { Grant } from "../../src/authority/grant.ts";
import type { VerifiedGrant } from "../../src/authority/verifier.ts";
import { Continuations } from "../../src/store/continuations.ts";
import { cleanUp, onCleanUp, tempFolder } from "../support/binary.ts";
import { HUMAN, issuerFor, terms } from "../support/chains.ts";
import { TestClock } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";
import { newAgent, type Workload } from "../support/pki.ts";

afterAll(cleanUp);
const [a, b] = await Promise.all([newAgent("a.example"), newAgent("b.example")]);

function grantFrom(caller: Workload): VerifiedGrant {
  const issuer = issuerFor(caller);
  const grant = issuer.delegate(issuer.mint(terms(caller.id), HUMAN), terms(a.id, "task_ref:t1"), new Map());
  return { ...grant, presenter: caller.id, anchor: caller.organization.ca.certificate, provenance: "direct" };
}

function open(maxBytes?: number, path = join(tempFolder(), "continuations.tmp")) {
  const clock = new TestClock();
  const kept = new Continuations(path, clock, maxBytes);
  onCleanUp(() => kept.close());
  return { kept, clock, path, has: async ({ tokenId }: Grant) => (await kept.find(tokenId, "t1")) !== undefined };
}

test("authority is found only by its whole token id together with its task", async () => {
  const { kept } = open();
  const grant = grantFrom(a);
  await kept.keep(grant, 60_000);
  expect(grant).toMatchObject({ seals: "not found", ...(await kept.find(grant.tokenId, "t1")) });
  expect(await kept.find(grant.tokenId, "t2")).toBeUndefined();
  for (const id of [grant.tokenId.slice(0, 12), grant.rootTokenId, "", "nonsense"]) {
    expect(await kept.find(id, "t1")).toBeUndefined();
  }
});

test.each([
  ["its retention", 60_000, 60_000],
  ["the chain's expiry", 3_600_000, 600_000],
])("it goes at %s, where that comes first", async (_, retentionMs, lifeMs) => {
  const { kept, clock, has } = open();
  const grant = grantFrom(a);
  await kept.keep(grant, retentionMs);
  clock.advance(lifeMs - 1);
  expect(await has(grant)).toBe(true);
  clock.advance(1);
  expect(await has(grant)).toBe(false);
});

test("past its cap an organization loses its own oldest, and nobody else's", async () => {
  const { kept, has } = open(4500);
  const grants = [b, a, a, a, a].map(grantFrom);
  for (const grant of grants) await kept.keep(grant, 60_000);
  expect(await Promise.all(grants.map(has))).toEqual([true, false, false, true, true]);
});

test("its file is private, replaced at a start and removed at the end", async () => {
  const { kept, path } = open();
  const grant = grantFrom(a);
  await kept.keep(grant, 60_000);
  expect(statSync(path).mode & 0o777).toBe(0o600);
  expect(await open(undefined, path).has(grant)).toBe(false);
  kept.close();
  expect(existsSync(path)).toBe(false);
});

test("while its file cannot be made it refuses, and then it recovers", async () => {
  const { kept, path, has } = open();
  const grant = grantFrom(a);
  kept.close();
  rmSync(dirname(path), { recursive: true });
  expect(await refusal(() => kept.keep(grant, 60_000))).toBe("ERR_A2A_AUTHORITY_REGISTRATION_FAILED");
  mkdirSync(dirname(path));
  await kept.keep(grant, 60_000);
  expect(await has(grant)).toBe(true);
});
