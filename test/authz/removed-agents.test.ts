import { expect, test } from "bun:test";
import type { Grant } from "../../src/authority/grant.ts";
import { Authorizer, OPEN_ACCESS } from "../../src/authz/authorizer.ts";
import { sha256 } from "../../src/identity/keys.ts";
import type { SpiffeId } from "../../src/identity/spiffe.ts";
import type { Trust } from "../../src/identity/trust.ts";
import { emptyPolicy } from "../../src/store/policy-schema.ts";

const idOf = (name: string): SpiffeId => `spiffe://site.example/agents/${name}` as SpiffeId;

test("a chain that a removed agent passed on is refused, even if it has no seal that names that agent", () => {
  const at = new Date().toISOString();
  const agents = [
    { name: "gone", spiffe_id: idOf("gone"), added_at: at, removed_at: at },
    { name: "here", spiffe_id: idOf("here"), added_at: at },
  ];
  const authorizer = new Authorizer(idOf("first"), OPEN_ACCESS, { ...emptyPolicy(), agents }, {} as Trust);
  const continuing = (name: string) => (): void => {
    const token = { root: { tenantId: "t" }, caveats: [{ creatorHash: sha256(idOf(name)) }] };
    authorizer.permitContinuing({ token, holders: [] } as unknown as Grant);
  };
  expect(continuing("here")).not.toThrow();
  expect(continuing("gone")).toThrow(expect.objectContaining({ code: "ERR_ACCESS_DENIED" }));
});
