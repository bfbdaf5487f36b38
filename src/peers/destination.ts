import type { KeyObject } from "node:crypto";
import type { AgentDescription } from "../a2a/card.ts";
import type { KeyHeader } from "../a2a/card-security.ts";
import type { Terms } from "../authority/issuer.ts";
import type { ConnectOptions } from "../http/client.ts";
import { Refusal } from "../lib/errors.ts";

interface Common {
  name: string;
  connect: ConnectOptions;
  /** Absent where the sidecar's default applies. */
  timeoutMs?: number;
  public: boolean;
  /** Whether the agent calls it on its own authority, even while it serves a caller who set limits. */
  ownAuthority?: boolean;
}

/** A peer that verifies AAC authority. */
export interface AacDestination extends Common {
  kind: "aac";
  url: string;
  /** Where native deliveries go. For a configured destination it is `url`. */
  receiveUrl: string;
  terms: Terms;
  classOfAction?: string;
  /** The peer's tenant and its own description, where a peer file gave them. */
  tenantId?: string;
  agent?: AgentDescription;
  streaming: boolean;
}

/** An external agent: an A2A agent with no AAC. It is never sent an AAC credential. */
export interface ExternalDestination extends Common {
  kind: "outside";
  cardUrl: string;
  /** Where to call it, in place of the URL on its card. */
  interfaceUrl?: string;
  apiKey?: string;
  /** Where the key goes, in place of what the card says. */
  apiKeyHeader?: KeyHeader;
  oauth?: OAuthClientSettings;
  cardKey?: KeyObject;
}

/** An OAuth 2 client. Its token URL is the operator's, so a changed card cannot redirect the secret. */
export interface OAuthClientSettings {
  clientId: string;
  clientSecret: string;
  tokenUrl: string;
  scope?: string;
}

export type Destination = AacDestination | ExternalDestination;

/** One agent's destinations, by name. */
export interface Destinations {
  get(name: string): Destination | undefined;
  values(): Iterable<Destination>;
}

export function findDestination(destinations: Destinations, name: string): Destination {
  const destination = destinations.get(name);
  if (!destination) throw new Refusal("ERR_DESTINATION_NOT_FOUND");
  return destination;
}
