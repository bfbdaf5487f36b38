import { UNDELIVERED_HEADER } from "../lib/errors.ts";

const LONGEST_RETRY_AFTER_SECONDS = 86_400;

/** What a server says with HTTP 429 or 503. */
export interface Busy {
  status: number;
  retryAfterSeconds: number | undefined;
  /**
   * Whether it turned the request away without acting on it. A 503 can follow the work: a proxy gives it, often with
   * `Retry-After`, when its connection to the server broke. So it counts only with `AAC-Undelivered: true`.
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

/** Undefined for any other status. */
export function busyOf({ status, headers }: Response): Busy | undefined {
  if (status !== 429 && status !== 503) return undefined;
  const stated = headers.get(UNDELIVERED_HEADER);
  const isTurnedAway = stated === null ? status === 429 : stated === "true";
  return { status, retryAfterSeconds: retryAfterSecondsOf(headers), isTurnedAway };
}
