import * as z from "zod";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { firstIssue } from "../lib/json/text.ts";
import type { AgentDescription } from "./card.ts";
import { type CardSecurity, readSecurity } from "./card-security.ts";
import { protoList, protoObject, protoStruct } from "./proto.ts";
import { PROTOCOLS, type Protocol } from "./protocol.ts";

/** A card cannot be used. The message names the cause and the next step. */
export class CardError extends Error {}

const text = z.string().optional();
const texts = z.array(z.string());

/** A skill as a peer file holds it. */
export const skillSchema = z.object({
  id: z.string(),
  name: z.string(),
  description: z.string().default(""),
  tags: texts.default([]),
  examples: texts.optional(),
  inputModes: texts.optional(),
  outputModes: texts.optional(),
});

/** A2A 0.3 calls the binding `transport`. */
const interfaces = protoList(
  protoObject({ url: z.string(), protocolBinding: text, transport: text, protocolVersion: text, tenant: text }),
);

const externalCard = protoObject({
  name: z.string(),
  description: text,
  version: text,
  provider: protoObject({ organization: text, url: text }).optional(),
  documentationUrl: text,
  iconUrl: text,
  supportedInterfaces: interfaces.default([]),
  capabilities: protoObject({
    streaming: z.boolean().optional(),
    pushNotifications: z.boolean().optional(),
    extendedAgentCard: z.boolean().optional(),
    extensions: protoList(
      protoObject({
        uri: z.string().default(""),
        description: text,
        required: z.boolean().optional(),
        params: protoStruct.optional(),
      }),
    ).optional(),
  }).default({}),
  defaultInputModes: texts.optional(),
  defaultOutputModes: texts.optional(),
  skills: protoList(
    protoObject({ ...skillSchema.shape, id: z.string().default(""), name: z.string().default("") }),
  ).optional(),
  securitySchemes: protoStruct.default({}),
  securityRequirements: protoList(protoStruct).default([]),
  // The rest are the members of A2A 0.3 that 1.0 replaced.
  url: text,
  preferredTransport: text,
  protocolVersion: text,
  additionalInterfaces: interfaces.default([]),
  security: protoList(protoStruct).default([]),
  supportsAuthenticatedExtendedCard: z.boolean().optional(),
});

export interface CardInterface {
  url: string;
  protocol: Protocol;
  tenant?: string;
}

/** What we use of another agent's card. */
export interface ExternalCard extends CardSecurity {
  agent: AgentDescription;
  streaming: boolean;
  offersPush: boolean;
  hasExtendedCard: boolean;
  /** The interfaces that we can call, in the order of `PROTOCOLS` and then in the card's own. Never empty. */
  interfaces: CardInterface[];
}

/** The JavaScript SDK serves each one-of in its internal form, `{scheme: {$case: NAME, value}}`, for `{NAME: value}`. */
export function withoutCaseWrappers(value: unknown): unknown {
  if (!isObject(value)) return value;
  return Object.fromEntries(
    Object.entries(value).map(([name, item]) =>
      isObject(item) && typeof item.$case === "string"
        ? [item.$case, withoutCaseWrappers(item.value)]
        : [name, withoutCaseWrappers(item)],
    ),
  );
}

/** Servers that still say 0.2 have the methods of 0.3. */
function protocolOf(binding: string, version: string): Protocol | undefined {
  const name = binding.toUpperCase().replace(/[^A-Z]/g, "");
  if (/^v?0\.[23](\.|$)/.test(version)) return name === "JSONRPC" ? "0.3" : undefined;
  if (!/^v?1(\.|$)/.test(version)) return undefined;
  return name === "JSONRPC" ? "1.0" : name === "HTTPJSON" || name === "REST" ? "1.0-rest" : undefined;
}

function interfacesOf(card: z.output<typeof externalCard>): CardInterface[] {
  const { supportedInterfaces: current, url, preferredTransport: transport, additionalInterfaces } = card;
  const older: typeof current = url ? [{ url, transport }, ...additionalInterfaces] : [];
  const [listed, version] = current.length > 0 ? [current, "1.0"] : [older, "0.3"];
  return listed
    .flatMap((one) => {
      const binding = one.protocolBinding || one.transport || "JSONRPC";
      const protocol = protocolOf(binding, one.protocolVersion || card.protocolVersion || version);
      return protocol ? [{ url: one.url, protocol, tenant: one.tenant || undefined }] : [];
    })
    .sort((a, b) => PROTOCOLS.indexOf(a.protocol) - PROTOCOLS.indexOf(b.protocol));
}

function unlessEmpty<Item>(list: Item[] | undefined): Item[] | undefined {
  return list?.length ? list : undefined;
}

/** Reads a card of A2A 1.0 or 0.3, as any official SDK writes it. A null member is an absent one. Throws `CardError`. */
export function readExternalCard(value: JsonObject): ExternalCard {
  const parsed = externalCard.safeParse(value);
  if (!parsed.success) throw new CardError(`it is not an Agent Card (${firstIssue(parsed.error)})`);
  const card = parsed.data;
  const callable = interfacesOf(card);
  if (callable.length === 0) {
    throw new CardError(
      "it lists no interface for A2A 1.0 over JSON-RPC or HTTP+JSON, or for 0.3 over JSON-RPC; ask its operator for one",
    );
  }
  const { name, description, version, documentationUrl, iconUrl, provider, capabilities } = card;
  const requirements = unlessEmpty(card.securityRequirements) ?? card.security;
  return {
    agent: {
      name,
      description,
      version,
      documentationUrl,
      iconUrl,
      provider:
        provider?.organization && provider.url ? { organization: provider.organization, url: provider.url } : undefined,
      defaultInputModes: unlessEmpty(card.defaultInputModes),
      defaultOutputModes: unlessEmpty(card.defaultOutputModes),
      extensions: unlessEmpty(capabilities.extensions?.filter(({ uri }) => uri)),
      skills: unlessEmpty(card.skills?.map((one) => ({ ...one, id: one.id || one.name, name: one.name || one.id }))),
    },
    streaming: capabilities.streaming ?? false,
    offersPush: capabilities.pushNotifications ?? false,
    hasExtendedCard: capabilities.extendedAgentCard ?? card.supportsAuthenticatedExtendedCard ?? false,
    interfaces: callable,
    ...readSecurity(withoutCaseWrappers(card.securitySchemes) as JsonObject, requirements),
  };
}
