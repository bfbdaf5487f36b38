import type { SecretFinder } from "./agent-secrets.ts";

/** The value of `a2a.profile`. */
export type Profile = "unary" | "full" | "hosted";

/** What a profile turns on. Code asks for one of these, and never compares the profile's name. */
export interface Capabilities {
  /** Tasks may stay open, so every A2A method, streams and long waits are served. */
  openTasks: boolean;
  /** Messages and replies must fit the vendor's narrow contract: text and JSON parts, and no extensions. */
  vendorContract: boolean;
  /** Callers may present a Bearer credential in place of a chain. */
  bearerCallers: boolean;
  /** The sidecar keeps the tasks, because the agent has no A2A server. */
  hostsTasks: boolean;
  /** `amount_max` is a budget that the ledger enforces, and the mirror keeps a caller's limits. */
  budgets: boolean;
  /** Callers may register webhooks. No profile turns this on by itself; `a2a.push.allowed_origins` does. */
  push?: boolean;
  /** Makes the credential scan stop the agent's own secrets. It is set for every agent that has a pairing secret. */
  findAgentSecret?: SecretFinder;
}

const CAPABILITIES: Record<Profile, Capabilities> = {
  unary: { budgets: false, openTasks: false, vendorContract: true, bearerCallers: false, hostsTasks: false },
  full: { budgets: true, openTasks: true, vendorContract: false, bearerCallers: true, hostsTasks: false },
  hosted: { budgets: true, openTasks: true, vendorContract: false, bearerCallers: true, hostsTasks: true },
};

export function capabilitiesOf(profile: Profile = "unary"): Capabilities {
  return CAPABILITIES[profile];
}
