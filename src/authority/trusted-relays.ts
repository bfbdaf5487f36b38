import { isSpiffeId, isTenantId, type SpiffeId } from "../identity/spiffe.ts";

/** A workload whose word is taken for the unsealed hops of a chain, if one of these tenants started that chain. */
export interface TrustedRelay {
  id: SpiffeId;
  originators: readonly string[];
}

export const TRUSTED_RELAY_FORM = "ID=TENANT[,TENANT]";
export const TRUSTED_RELAY_HINT = `${TRUSTED_RELAY_FORM}: the relay's exact SPIFFE ID, and the id of each tenant whose chains it may present without seals`;

/** Gives undefined unless the text names a workload and at least one tenant. A SPIFFE ID cannot contain `=`. */
export function parseTrustedRelay(text: string): TrustedRelay | undefined {
  const [, id = "", tenants = ""] = /^([^=]+)=(.+)$/.exec(text) ?? [];
  const originators = tenants.split(",").map((tenant) => tenant.trim());
  return isSpiffeId(id) && originators.every(isTenantId) ? { id, originators } : undefined;
}

export function vouchesFor(relays: readonly TrustedRelay[], presenter: SpiffeId, originator: string): boolean {
  return relays.some(({ id, originators }) => id === presenter && originators.includes(originator));
}
