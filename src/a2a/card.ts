import { isObject, type JsonObject } from "../lib/json/admit.ts";
import type { Capabilities } from "./capabilities.ts";

export const CARD_PATH = "/.well-known/agent-card.json";
/** Where A2A kept the card before 0.3, and where some clients still look. */
export const OLDER_CARD_PATH = "/.well-known/agent.json";

export const JWKS_PATH = "/.well-known/jwks.json";
export const A2A_PATH = "/a2a/v1";
export const REST_PATH = "/a2a/rest";

export interface Skill {
  id: string;
  name: string;
  description: string;
  tags: string[];
  examples?: string[];
  inputModes?: string[];
  outputModes?: string[];
}

export interface Extension {
  uri: string;
  description?: string;
  required?: boolean;
  params?: JsonObject;
}

/** What an operator says about the agent. */
export interface AgentDescription {
  name?: string;
  description?: string;
  version?: string;
  provider?: { organization: string; url: string };
  documentationUrl?: string;
  iconUrl?: string;
  /** False for an agent that declares no streaming. */
  streaming?: boolean;
  defaultInputModes?: string[];
  defaultOutputModes?: string[];
  extensions?: Extension[];
  skills?: Skill[];
}

/** Each inner record is one way to authenticate, and needs all of its schemes. */
export type Security = readonly Record<string, JsonObject>[];

/** The only media types of the unary profile, and the default in the others. */
export const UNARY_MODES = ["text/plain", "application/json"];

function header(name: string, description: string): JsonObject {
  return { apiKeySecurityScheme: { description, location: "header", name } };
}

export function bearer(description: string): JsonObject {
  return { httpAuthSecurityScheme: { description, scheme: "Bearer" } };
}

/** `providers` are the identity providers whose tokens are accepted. */
export function inboundSecurity(
  offersKeys: boolean,
  providers: readonly { name: string; discoveryUrl: string }[] = [],
): Security {
  const aac = {
    aacAuthority: header("Authorization", "AAC-Macaroon <token>, as an AAC sidecar sends it"),
    aacDpop: header("DPoP", "A proof of possession by the calling workload"),
  };
  const keys: Security = [{ bearer: bearer("An API key") }, { apiKey: header("X-API-Key", "An API key") }];
  const tokens = providers.map(({ name, discoveryUrl }) => ({
    [`idp.${name}`]: {
      openIdConnectSecurityScheme: { description: `An access token from ${name}`, openIdConnectUrl: discoveryUrl },
    },
  }));
  return [...(offersKeys ? keys : []), ...tokens, aac];
}

/** The SDKs leave a requirement with an empty list out of the signature, so a scheme without scopes gets a placeholder. */
function scopesOf(scheme: JsonObject): string[] {
  return "openIdConnectSecurityScheme" in scheme ? ["a2a.send", "a2a.read"] : ["a2a"];
}

/** `url` ends in `A2A_PATH`. A client takes the first interface that it can speak. */
function interfacesAt(url: string, { vendorContract }: Capabilities): JsonObject[] {
  const preferred = { url, protocolBinding: "JSONRPC", protocolVersion: "1.0" };
  if (vendorContract) return [preferred];
  const rest = { ...preferred, url: url.slice(0, -A2A_PATH.length) + REST_PATH, protocolBinding: "HTTP+JSON" };
  return [preferred, rest, { ...preferred, protocolVersion: "0.3" }];
}

function defaultSkill(capabilities: Capabilities): Skill {
  const id = !capabilities.openTasks ? "unary-message" : "message";
  return { id, name: "Message", description: "Takes a message and answers it.", tags: ["a2a"] };
}

/** The card as the Go SDK can parse it: it reads a requirement's scopes only as a bare list, and otherwise fails. */
export function withBareScopes(card: JsonObject): JsonObject {
  const requirements = card.securityRequirements as { schemes: Record<string, { list: string[] }> }[] | undefined;
  const securityRequirements = requirements?.map(({ schemes }) => ({
    schemes: Object.fromEntries(Object.entries(schemes).map(([name, { list }]) => [name, list])),
  }));
  return { ...card, securityRequirements };
}

/** Drops null, `""`, `[]` and `{}` at every depth, as both official SDKs do before they verify a card. */
export function withoutEmptyValues(value: unknown): unknown {
  if (Array.isArray(value)) {
    const items = value.map(withoutEmptyValues).filter((item) => item !== undefined);
    return items.length > 0 ? items : undefined;
  }
  if (!isObject(value)) return value === null || value === "" ? undefined : value;
  const members = Object.entries(value)
    .map(([name, item]) => [name, withoutEmptyValues(item)])
    .filter(([, item]) => item !== undefined);
  return members.length > 0 ? Object.fromEntries(members) : undefined;
}

/** The card has no empty values, because the SDKs and A2A §8.4 disagree on whether a signature covers them. */
export function buildCard(
  agent: AgentDescription,
  { url, capabilities, security }: { url: string; capabilities: Capabilities; security: Security },
): JsonObject {
  const declared = capabilities.vendorContract ? {} : agent;
  return withoutEmptyValues({
    name: agent.name ?? "AAC-enabled agent",
    description: agent.description ?? "An agent that takes A2A messages under verified, delegated authority.",
    version: agent.version ?? "unspecified",
    provider: agent.provider,
    documentationUrl: agent.documentationUrl,
    iconUrl: agent.iconUrl,
    supportedInterfaces: interfacesAt(url, capabilities),
    capabilities: {
      streaming: capabilities.openTasks && agent.streaming !== false,
      extensions: declared.extensions?.map((one) => ({ ...one, required: one.required || undefined })),
      pushNotifications: capabilities.push === true,
      extendedAgentCard: false,
    },
    securitySchemes: Object.assign({}, ...security),
    securityRequirements: security.map((schemes) => ({
      schemes: Object.fromEntries(Object.entries(schemes).map(([name, scheme]) => [name, { list: scopesOf(scheme) }])),
    })),
    defaultInputModes: declared.defaultInputModes ?? UNARY_MODES,
    defaultOutputModes: declared.defaultOutputModes ?? UNARY_MODES,
    skills: agent.skills ?? [defaultSkill(capabilities)],
  }) as JsonObject;
}
