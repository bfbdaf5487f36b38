import * as z from "zod";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { firstIssue } from "../lib/json/text.ts";
import type { AgentDescription } from "./card.ts";

/** A card cannot be used. The message names the cause and the next step. */
export class CardError extends Error {}

const texts = z.array(z.string());

export const skillSchema = z.object({
  id: z.string(),
  name: z.string(),
  description: z.string().default(""),
  tags: texts.default([]),
  examples: texts.optional(),
  inputModes: texts.optional(),
  outputModes: texts.optional(),
});

/** The JavaScript SDK serves a scheme in its internal form, `{scheme: {$case, value}}`. */
function unwrapScheme(value: unknown): unknown {
  const inner = isObject(value) ? value.scheme : undefined;
  return isObject(inner) && typeof inner.$case === "string" ? { [inner.$case]: inner.value } : value;
}

const scheme = z.preprocess(
  unwrapScheme,
  z.object({
    httpAuthSecurityScheme: z.object({ scheme: z.string() }).optional(),
    apiKeySecurityScheme: z.object({ location: z.string(), name: z.string() }).optional(),
  }),
);

const externalCard = z.object({
  name: z.string(),
  description: z.string().optional(),
  version: z.string().optional(),
  supportedInterfaces: z.array(
    z.object({
      url: z.string(),
      protocolBinding: z.string(),
      protocolVersion: z.string(),
      tenant: z.string().nullish(),
    }),
  ),
  capabilities: z.object({ streaming: z.boolean().nullish() }).nullish(),
  securitySchemes: z.record(z.string(), scheme).nullish(),
  securityRequirements: z.array(z.object({ schemes: z.record(z.string(), z.unknown()).default({}) })).nullish(),
  skills: z.array(skillSchema).nullish(),
});

/** What we use of another agent's card. */
export interface ExternalCard {
  agent: AgentDescription;
  streaming: boolean;
  /** Its JSON-RPC 1.x interfaces, preferred first. */
  interfaces: { url: string; tenant?: string | null }[];
  /** Where an API key goes, if the card offers a way that we can follow. */
  keyHeader: { name: string; prefix: string } | undefined;
  needsCredential: boolean;
}

function keyHeaderOf({
  httpAuthSecurityScheme: http,
  apiKeySecurityScheme: key,
}: z.output<typeof scheme>): ExternalCard["keyHeader"] {
  if (http?.scheme.toLowerCase() === "bearer") return { name: "authorization", prefix: "Bearer " };
  const name = key?.location.toLowerCase() === "header" ? key.name.toLowerCase() : "";
  const isReserved = /^(host|connection|upgrade|content-.*|transfer-encoding|proxy-.*|a2a-.*|accept.*)$/.test(name);
  return /^[a-z0-9_-]{1,64}$/.test(name) && !isReserved ? { name, prefix: "" } : undefined;
}

export function readExternalCard(value: JsonObject): ExternalCard {
  const parsed = externalCard.safeParse(value);
  const interfaces = parsed.data?.supportedInterfaces.filter(
    (one) => one.protocolBinding.toUpperCase() === "JSONRPC" && /^1\.\d/.test(one.protocolVersion),
  );
  if (!interfaces?.length && JSON.stringify([value.protocolVersion, value.supportedInterfaces]).includes('"0.')) {
    throw new CardError("the agent speaks A2A 0.3; upgrade it to @a2a-js/sdk or a2a-sdk 1.0 or later");
  }
  if (!parsed.success) throw new CardError(`it is not an A2A 1.0 Agent Card (${firstIssue(parsed.error)})`);
  if (!interfaces?.length)
    throw new CardError("the card has no JSON-RPC interface for A2A 1.0; ask its operator for one");

  const { name, description, version, skills, capabilities } = parsed.data;
  const schemes = parsed.data.securitySchemes ?? {};
  const required = parsed.data.securityRequirements?.map((one) => Object.keys(one.schemes)) ?? [];
  const ways = required.length > 0 ? required : Object.keys(schemes).map((key) => [key]);
  return {
    agent: { name, description, version, skills: skills?.length ? skills : undefined },
    streaming: capabilities?.streaming ?? false,
    interfaces,
    keyHeader: ways
      .map(([key = "", ...more]) => (more.length === 0 ? keyHeaderOf(schemes[key] ?? {}) : undefined))
      .find(Boolean),
    needsCredential: required.length > 0 && required.every((way) => way.length > 0),
  };
}
