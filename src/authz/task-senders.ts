// A task's owner is only the last sender of its chain. This file says what else is kept about those behind its messages,
// so that the task can be canceled when one of them loses access.
import type { Grant } from "../authority/grant.ts";
import { sha256 } from "../identity/keys.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import type { TaskSenders } from "../store/ownership.ts";
import type { Principal } from "./principal.ts";

/** Starts a party that is a trust domain whose CA vouched for a seal. */
export const SEALED_BY = "ca:";

/** Who started or relayed a chain: each SPIFFE ID or pattern that is known, and the hash that each caveat names. */
export function partiesOf({ token, holders }: Grant): string[] {
  return [...holders, ...token.caveats.map(({ creatorHash }) => creatorHash)];
}

/** The keys that authenticated a caller, which a CA can withdraw, and the earlier parties of its chain. */
export function sendersOf({ grant }: Principal): TaskSenders | undefined {
  if (!grant) return undefined;
  const signingKeys = [grant.presenterKey, grant.rootKey].flatMap((key) => key?.fingerprint ?? []);
  if (grant.provenance === "direct") return { signingKeys, parties: [] };
  const sealers = grant.provenance === "sealed" ? grant.holders.map((id) => SEALED_BY + trustDomainOf(id)) : [];
  const parties = new Set([...partiesOf(grant), ...sealers]);
  // The presenter owns the task, and is judged as its owner.
  for (const own of [grant.presenter, sha256(grant.presenter), SEALED_BY + trustDomainOf(grant.presenter)])
    parties.delete(own);
  return { signingKeys, parties: [...parties] };
}
