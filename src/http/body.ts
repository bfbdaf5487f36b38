import { verifyPairing } from "../client/pairing.ts";
import type { Clock } from "../lib/clock.ts";
import { CallerGone, type ErrorCode, Refusal } from "../lib/errors.ts";
import { isPlainJson, readBytes } from "../lib/json/admit.ts";
import { JsonFault } from "../lib/json/counter.ts";
import type { HttpCall } from "./call.ts";
import { acceptedSecrets, type PairingSecret } from "./pairing-secret.ts";

/** How one route refuses a body before it looks inside. The vendor's codes differ between A2A and native routes. */
export interface BodyPolicy {
  maxBytes: number;
  /** Names the limit, for the refusal. */
  limit: string;
  mediaTypeCode: ErrorCode;
  /** A media type that is accepted beside `application/json`. */
  otherMediaType?: string;
}

export function slowBody(): Refusal {
  return new Refusal("ERR_INVALID_REQUEST", "the body did not arrive in time, so nothing ran", { status: 408 });
}

/** Runs `read` within the call's lifetime. Of the faults in JSON, it turns only a passed size into a refusal. */
export async function readBody<T>(
  call: HttpCall,
  policy: BodyPolicy,
  read: (request: Request) => Promise<T>,
): Promise<T> {
  const { request, lifetime } = call;
  const tooLarge = (): Refusal =>
    new Refusal("ERR_REQUEST_TOO_LARGE", `the body is over ${policy.limit} (${policy.maxBytes} bytes)`);
  if (Number(request.headers.get("content-length")) > policy.maxBytes) throw tooLarge();
  if (!isPlainJson(request.headers, policy.otherMediaType)) {
    throw new Refusal(policy.mediaTypeCode, "the body must be application/json, uncompressed", { status: 415 });
  }
  try {
    return await lifetime.race(read(request));
  } catch (error) {
    if (error instanceof JsonFault) throw error.kind === "size" ? tooLarge() : error;
    throw lifetime.reason ?? (error instanceof Refusal ? error : new CallerGone());
  }
}

/** Reads a body that only the paired agent may send. `refuse` makes the route's 401. */
export async function readPairedBody(
  call: HttpCall,
  policy: BodyPolicy,
  { secret, clock }: { secret: PairingSecret; clock: Clock },
  refuse: () => Refusal = () => new Refusal("ERR_PAIRING_AUTH_FAILED"),
): Promise<Uint8Array> {
  call.isAnonymous = true;
  const body = await readBody(call, policy, (request) => readBytes(request, policy.maxBytes));
  call.bodyBytes = body.length;
  const { method, url, headers } = call.request;
  const request = { method, path: pathOf(url), headers, body };
  if (!acceptedSecrets(secret).some((one) => verifyPairing(one, request, clock.now()))) throw refuse();
  call.isAnonymous = false;
  return body;
}

export function pathOf(url: string): string {
  const query = url.indexOf("?");
  return url.slice(url.indexOf("/", 8), query < 0 ? undefined : query);
}
