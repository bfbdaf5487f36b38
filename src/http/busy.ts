import { UNDELIVERED_HEADER } from "../lib/errors.ts";

const LONGEST_RETRY_AFTER_SECONDS = 86_400;

/** What a server says with HTTP 429 or 503. */
export interface Busy {
  status: number;
  retryAfterSeconds: number | undefined;
  /**
   * Whether it turned the request away without acting on it. A server says so of a 503 with `Retry-After`. Some proxies
   * give the same answer when their connection to the server broke, perhaps after the work was done, so theirs does not count.
   */
  isTurnedAway: boolean;
}

/** `Retry-After` is seconds or a date (RFC 9110 §10.2.3). */
function retryAfterSecondsOf(headers: Headers): number | undefined {
  const given = headers.get("retry-after") ?? "";
  const date = /^[A-Z][a-z]{2}/.test(given) ? Date.parse(given) : Number.NaN;
  const seconds = /^\d+$/.test(given) ? Number(given) : Math.ceil((date - Date.now()) / 1000);
  return Number.isNaN(seconds) ? undefined : Math.min(Math.max(1, seconds), LONGEST_RETRY_AFTER_SECONDS);
}

/** RFC 9110 §7.6.3 has a proxy name itself in `Via`. One that does not still answers with an error page. */
function isFromProxy(headers: Headers): boolean {
  return headers.has("via") || /^text\/html\b/i.test(headers.get("content-type") ?? "");
}

/** Undefined for any other status. */
export function busyOf({ status, headers }: Response): Busy | undefined {
  if (status !== 429 && status !== 503) return undefined;
  const stated = headers.get(UNDELIVERED_HEADER);
  const retryAfterSeconds = retryAfterSecondsOf(headers);
  const invitesRepeat = status === 429 || (retryAfterSeconds !== undefined && !isFromProxy(headers));
  return { status, retryAfterSeconds, isTurnedAway: stated === null ? invitesRepeat : stated === "true" };
}
