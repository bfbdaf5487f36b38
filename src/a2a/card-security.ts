import * as z from "zod";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { protoObject } from "./proto.ts";

/** The header that carries a key, and what comes before the key in it. */
export interface KeyHeader {
  name: string;
  prefix: string;
}

export const BEARER_HEADER: KeyHeader = { name: "authorization", prefix: "Bearer " };

/** What another agent's card says about credentials. */
export interface CardSecurity {
  /** Where an API key goes, if the card offers a way that we can follow. */
  keyHeader: KeyHeader | undefined;
  /** The card's OAuth 2 client credentials flow, with the scopes that it requires. */
  clientCredentials: { tokenUrl: string; scopes: string[] } | undefined;
  declaresSchemes: boolean;
  needsCredential: boolean;
}

const text = z.string().optional();

const schemeMembers = protoObject({
  type: text,
  scheme: text,
  name: text,
  location: text,
  in: text,
  flows: protoObject({ clientCredentials: protoObject({ tokenUrl: text }).optional() }).optional(),
});

type Scheme = z.output<typeof schemeMembers> & { kind: "apikey" | "http" | "oauth2" | "openidconnect" };

/** A2A 1.0 names a scheme's kind by the member that holds it, and 0.3 by `type`, as OpenAPI does. */
function readScheme(value: unknown): Scheme | undefined {
  if (!isObject(value)) return undefined;
  const [label = "", members] =
    typeof value.type === "string"
      ? [value.type, value]
      : (Object.entries(value).find(([, item]) => isObject(item)) ?? []);
  const kind = /^(apikey|http|oauth2|openidconnect)/.exec(label.toLowerCase().replaceAll("_", ""))?.[1];
  const { data } = schemeMembers.safeParse(members);
  return kind && data ? { ...data, kind: kind as Scheme["kind"] } : undefined;
}

/** Undefined for a name that is no header name, or that the protocol or the sidecar sets itself. */
export function keyHeaderNamed(given: string): KeyHeader | undefined {
  const name = given.toLowerCase();
  const isReserved = /^(host|connection|upgrade|content-.*|transfer-encoding|proxy-.*|a2a-.*|accept.*)$/.test(name);
  return /^[a-z0-9_-]{1,64}$/.test(name) && !isReserved ? { name, prefix: "" } : undefined;
}

/** A token that the operator got from an OAuth or OpenID provider is presented as a Bearer key is. */
function keyHeaderOf(scheme: Scheme): KeyHeader | undefined {
  if (scheme.kind === "http") return scheme.scheme?.toLowerCase() === "bearer" ? BEARER_HEADER : undefined;
  if (scheme.kind !== "apikey") return BEARER_HEADER;
  return (scheme.location ?? scheme.in)?.toLowerCase() === "header" ? keyHeaderNamed(scheme.name ?? "") : undefined;
}

/** Scopes are `{list: […]}` in A2A 1.0, and a bare list in 0.3 and in the Go SDK. */
function scopesOf(value: unknown): string[] {
  const list = isObject(value) ? value.list : value;
  return Array.isArray(list) ? list.filter((scope) => typeof scope === "string") : [];
}

/** Each requirement is one way to authenticate. We follow only a way that needs a single scheme. */
export function readSecurity(schemes: JsonObject, requirements: readonly JsonObject[]): CardSecurity {
  const declared = Object.keys(schemes).filter((name) => schemes[name] !== null);
  const required = requirements.map((one) => Object.entries("schemes" in one ? (one.schemes ?? {}) : one));
  const ways = required.some((way) => way.length > 0)
    ? required
    : declared.map((name): [string, unknown][] => [[name, []]]);
  const usable = ways.flatMap(([only, ...more]) => {
    const scheme = only && more.length === 0 ? readScheme(schemes[only[0]]) : undefined;
    return scheme ? [{ scheme, scopes: scopesOf(only?.[1]) }] : [];
  });
  const takesKey = ({ scheme }: (typeof usable)[number]): boolean => scheme.kind === "apikey" || scheme.kind === "http";
  const flows = usable.flatMap(({ scheme, scopes }) => {
    const tokenUrl = scheme.flows?.clientCredentials?.tokenUrl;
    return tokenUrl ? [{ tokenUrl, scopes }] : [];
  });
  return {
    keyHeader: [...usable.filter(takesKey), ...usable].map(({ scheme }) => keyHeaderOf(scheme)).find(Boolean),
    clientCredentials: flows[0],
    declaresSchemes: declared.length > 0,
    needsCredential: required.length > 0 && required.every((way) => way.length > 0),
  };
}
