import { afterAll, expect, test } from "bun:test";
import { existsSync, mkdirSync, rmSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import { keptCaller } from "../../src/authz/callers.ts";
import { workloadPrincipal } from "../../src/authz/principal.ts";
import type { KeptCaller } from "../../src/store/callers.ts";
import { Continuations } from "../../src/store/continuations.ts";
import { cleanUp, onCleanUp, tempFolder } from "../support/binary.ts";
import { HUMAN, issuerFor, terms } from "../support/chains.ts";
import { NOW_MS, TestClock } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";
import { newAgent, type Workload } from "../support/pki.ts";

afterAll(cleanUp);
const [a, b] = await Promise.all([newAgent("a.example"), newAgent("b.example")]);

function grantFrom(caller: Workload, retentionMs = 60_000): KeptCaller {
  const issuer = issuerFor(caller);
  const grant = issuer.delegate(issuer.mint(terms(caller.id), HUMAN), terms(a.id, "task_ref:t1"), new Map());
  return keptCaller(
    workloadPrincipal({ ...grant, presenter: caller.id, provenance: "direct" }),
    true,
    retentionMs,
    NOW_MS,
  );
}

function open(maxBytes?: number, path = join(tempFolder(), "continuations.tmp")) {
  const clock = new TestClock();
  const kept = new Continuations(path, clock, maxBytes);
  onCleanUp(() => kept.close());
  return { kept, clock, path, has: ({ id }: KeptCaller) => kept.find(id) !== undefined };
}

test("authority is found only by its whole token id or its whole handle", () => {
  const { kept } = open();
  const grant = grantFrom(a);
  kept.keep(grant, "a.example");
  expect([kept.find(grant.id), kept.find(grant.handle)]).toEqual(Array(2).fill({ ...grant, organization: undefined }));
  for (const id of [grant.id.slice(0, 12), grant.handle.slice(0, -1), "", "nonsense"])
    expect(kept.find(id)).toBeUndefined();
});

test.each([
  ["its retention", 60_000, 60_000],
  ["the chain's expiry", 3_600_000, 600_000],
])("it goes at %s, where that comes first", (_, retentionMs, lifeMs) => {
  const { kept, clock, has } = open();
  const grant = grantFrom(a, retentionMs);
  kept.keep(grant, grant.owner);
  clock.advance(lifeMs - 1);
  expect(has(grant)).toBe(true);
  clock.advance(1);
  expect(has(grant)).toBe(false);
});

test("past its cap an organization loses its own oldest, and nobody else's", () => {
  const { kept, has } = open(5000);
  const grants = [b, a, a, a, a].map((caller) => grantFrom(caller));
  for (const grant of grants) kept.keep(grant, grant.owner);
  expect(grants.map(has)).toEqual([true, false, false, true, true]);
});

test("its file is private, replaced at a start and removed at the end", () => {
  const { kept, path } = open();
  const grant = grantFrom(a);
  kept.keep(grant, grant.owner);
  expect(statSync(path).mode & 0o777).toBe(0o600);
  expect(open(undefined, path).has(grant)).toBe(false);
  kept.close();
  expect(existsSync(path)).toBe(false);
});

test("while its file cannot be made it refuses, and then it recovers", async () => {
  const { kept, path, has } = open();
  const grant = grantFrom(a);
  kept.close();
  rmSync(dirname(path), { recursive: true });
  expect(await refusal(() => kept.keep(grant, grant.owner))).toBe("ERR_A2A_AUTHORITY_REGISTRATION_FAILED");
  mkdirSync(dirname(path));
  kept.keep(grant, grant.owner);
  expect(has(grant)).toBe(true);
});
