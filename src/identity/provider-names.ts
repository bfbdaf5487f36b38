// A caller from an identity provider is named `idp:PROVIDER/SUB`, and `idp:PROVIDER/*` stands for all of them.

export const PROVIDER_NAME = /^[a-z][a-z0-9_.-]{0,63}$/;
/** The characters of a `sub` that are percent-encoded. A name is then safe in a header and a list, and is no pattern. */
const ESCAPED = /[^!-~]|[%*,]/gu;
const SUBJECT = /^idp:([^/]+)\/(?:\*|(?:(?![%*,])[!-~]|%[0-9A-F]{2})+)$/;
const MAX_LENGTH = 2400;

export function providerCaller(provider: string, sub: string): string {
  const encode = (character: string): string => (character === "*" ? "%2A" : encodeURIComponent(character));
  return `idp:${provider}/${sub.replace(ESCAPED, encode)}`;
}

/** The provider that a caller's name or a pattern belongs to. Undefined for any other text. */
export function providerOf(subject: string): string | undefined {
  const name = subject.length <= MAX_LENGTH ? SUBJECT.exec(subject)?.[1] : undefined;
  return name !== undefined && PROVIDER_NAME.test(name) ? name : undefined;
}

/** A caller's name, followed by the pattern that covers it if it comes from a provider. */
export function subjectsCovering(caller: string): string[] {
  const provider = providerOf(caller);
  return provider === undefined ? [caller] : [caller, `idp:${provider}/*`];
}

/** Whether text can be an OpenID Connect issuer that is safe to put in a header and to print. */
export function isIssuerText(text: unknown): text is string {
  return typeof text === "string" && /^https?:\/\/(?:(?![?#])[!-~]){1,504}$/.test(text);
}
