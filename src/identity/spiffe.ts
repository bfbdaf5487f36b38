declare const valid: unique symbol;

/** One workload's exact SPIFFE ID. A string gets this type only by passing `isSpiffeId`. */
export type SpiffeId = string & { readonly [valid]: true };

const SCHEME = "spiffe://";
const MAX_LENGTH = 2048;
const DOMAIN = "[a-z0-9._-]{1,255}";
const SEGMENT = "/(?!\\.\\.?(?:/|$))[A-Za-z0-9._-]+";
const EXACT = new RegExp(`^${SCHEME}${DOMAIN}(?:${SEGMENT})+$`);
const WILDCARD = new RegExp(`^${SCHEME}${DOMAIN}(?:${SEGMENT})*/\\*$`);
const TRUST_DOMAIN = new RegExp(`^${DOMAIN}$`);

export function isSpiffeId(text: string): text is SpiffeId {
  return text.length <= MAX_LENGTH && EXACT.test(text);
}

/** An exact ID, or one that ends in `/*` and covers every path below it. */
export function isSpiffePattern(text: string): boolean {
  return isSpiffeId(text) || (text.length <= MAX_LENGTH && WILDCARD.test(text));
}

export function isWildcard(pattern: string): boolean {
  return pattern.endsWith("/*");
}

export function matchesPattern(pattern: string, id: SpiffeId): boolean {
  return isWildcard(pattern) ? id.startsWith(pattern.slice(0, -1)) : id === pattern;
}

/** Takes an ID or a pattern. */
export function trustDomainOf(id: string): string {
  return id.slice(SCHEME.length, id.indexOf("/", SCHEME.length));
}

export function isTrustDomain(text: string): boolean {
  return TRUST_DOMAIN.test(text);
}

export function isTenantId(text: string): boolean {
  return /^tnt-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/.test(text);
}
