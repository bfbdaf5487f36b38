import type { Human } from "../authority/issuer.ts";
import { expiryOf } from "../authority/limits.ts";
import type { Predicates } from "../authority/predicates.ts";
import type { VerifiedGrant } from "../authority/verifier.ts";
import { bearerChallenge } from "../http/authorization.ts";
import { sha256 } from "../identity/keys.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { type ErrorCode, Refusal } from "../lib/errors.ts";
import type { ApiKey, Scope } from "../store/policy-schema.ts";
import type { Rate } from "../store/rate-counts.ts";

interface Common {
  /** The SPIFFE ID, `key:NAME` or `idp:NAME/SUB`. */
  name: string;
  /** What tasks belong to: the name, a space, then the originating tenant, the key's id or `issuerId`. */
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

interface Bearer extends Common {
  /** The class of action whose limits apply to it, if it has one, and the predicates of that class. */
  classOfAction: string | undefined;
  predicates: Predicates | undefined;
  /** The person who signed in, if the caller is one. */
  person?: Human;
  grant?: undefined;
}

export interface KeyPrincipal extends Bearer {
  kind: "key";
  key: ApiKey;
  /** The hash of the secret that was presented. During a rotation's overlap, a key has two. */
  secretSha256: string;
  rate: Rate | undefined;
}

/** A caller with an access token from an identity provider. */
export interface TokenPrincipal extends Bearer {
  kind: "token";
  subject: Pick<Human, "iss" | "sub">;
}

/** A caller without a chain. */
export type BearerPrincipal = KeyPrincipal | TokenPrincipal;

/** A caller whose credentials were verified. */
export type Principal = WorkloadPrincipal | BearerPrincipal;

/** It is part of a task's owner, so that a provider's name can be given to another issuer without giving it the tasks. */
export function issuerId(issuer: string): string {
  return sha256(issuer).slice(0, 16);
}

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

/** A caller's workload key was withdrawn after its call had been verified. */
export class KeyWithdrawn extends Refusal {
  constructor() {
    super("ERR_DPOP_CHAIN", "the certificate's key was withdrawn by its CA");
  }
}

/** A credential is checked when the headers arrive, but the body may come much later, so it is checked again. */
export function assertUnexpired({ expiresAt, expiredCode }: Principal, nowMs: number): void {
  if (nowMs >= expiresAt) throw new Refusal(expiredCode, "it expired before the agent was called");
}

export function assertScope({ kind, scopes }: Principal, scope: Scope, action: string): void {
  if (scopes.includes(scope)) return;
  const [code, name] =
    kind === "token" ? (["ERR_ACCESS_TOKEN_SCOPE", `a2a.${scope}`] as const) : (["ERR_API_KEY_SCOPE", scope] as const);
  const challenge = bearerChallenge({ error: "insufficient_scope", scope: name });
  throw new Refusal(code, `${action} needs the ${name} scope`, { challenge });
}

export function splitOwner(owner: string): [name: string, tenantOrKeyId: string] {
  const space = owner.indexOf(" ");
  return [owner.slice(0, space), owner.slice(space + 1)];
}
