import { expiryOf } from "../authority/limits.ts";
import type { Predicates } from "../authority/predicates.ts";
import type { VerifiedGrant } from "../authority/verifier.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { type ErrorCode, Refusal } from "../lib/errors.ts";
import type { ApiKey, Scope } from "../store/policy-schema.ts";

interface Common {
  /** The SPIFFE ID, or `key:NAME`. */
  name: string;
  /** What tasks belong to: the name, a space, then the originating tenant or the key's id. */
  owner: string;
  organization: string;
  /** Whose share of capacity its calls use. A workload counts as its organization, which can issue any number of names. */
  account: string;
  /** What it may ask for. An empty list grants nothing. */
  scopes: readonly Scope[];
  /** When its credential runs out, in Unix milliseconds, and the code that it is then refused with. */
  expiresAt: number;
  expiredCode: ErrorCode;
}

export interface WorkloadPrincipal extends Common {
  kind: "workload";
  grant: VerifiedGrant;
}

export interface KeyPrincipal extends Common {
  kind: "key";
  key: ApiKey;
  /** Those of the key's class, if it has one. */
  predicates: Predicates | undefined;
  grant?: undefined;
}

/** A caller whose credentials were verified. */
export type Principal = WorkloadPrincipal | KeyPrincipal;

export function workloadPrincipal(grant: VerifiedGrant): WorkloadPrincipal {
  const { presenter: name, token, limits } = grant;
  const organization = trustDomainOf(name);
  return {
    kind: "workload",
    name,
    owner: `${name} ${token.root.tenantId}`,
    organization,
    account: organization,
    scopes: ["send", "read", "approve"],
    expiresAt: expiryOf(limits) * 1000,
    expiredCode: "ERR_TOKEN_EXPIRED",
    grant,
  };
}

/** A credential is checked when the headers arrive, but the body may come much later, so it is checked again. */
export function assertUnexpired({ expiresAt, expiredCode }: Principal, nowMs: number): void {
  if (nowMs >= expiresAt) throw new Refusal(expiredCode, "it expired before the agent was called");
}

export function assertScope({ scopes }: Principal, scope: Scope, action: string): void {
  if (!scopes.includes(scope)) throw new Refusal("ERR_API_KEY_SCOPE", `${action} needs the ${scope} scope`);
}

export function splitOwner(owner: string): [name: string, tenantOrKeyId: string] {
  const space = owner.indexOf(" ");
  return [owner.slice(0, space), owner.slice(space + 1)];
}
