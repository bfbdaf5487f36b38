import { createHash, createHmac, timingSafeEqual } from "node:crypto";

const SCHEME = "AAC1-HMAC-SHA256";
const TIMESTAMP = "x-aac-invoke-timestamp";
const SIGNATURE = "x-aac-invoke-signature";
const TOLERANCE_SECONDS = 30;
const MIN_SECRET_BYTES = 32;

export interface PairedRequest {
  method: string;
  path: string;
  /** Every header as it arrived, repeats included. */
  headers: Iterable<readonly [string, string]>;
  body: Uint8Array;
}

/** The key is the file's bytes without surrounding ASCII whitespace or a leading byte order mark. */
export function pairingSecret(file: Uint8Array | string): Buffer {
  const text = Buffer.from(file).toString("latin1");
  const secret = Buffer.from(text.replace(/^(\xef\xbb\xbf)?[\t-\r ]*|[\t-\r ]+$/g, ""), "latin1");
  if (secret.length < MIN_SECRET_BYTES) {
    throw new Error(`the pairing secret has ${secret.length} bytes; give it at least ${MIN_SECRET_BYTES}`);
  }
  return secret;
}

/** What a stock A2A client sends to the peer mirror. It cannot be turned back into the secret. */
export function localToken(secret: Uint8Array): string {
  return createHmac("sha256", secret).update("aac-local-token").digest("hex");
}

export function equalSecrets(given: string, expected: string): boolean {
  const [a, b] = [Buffer.from(given), Buffer.from(expected)];
  return a.length === b.length && timingSafeEqual(a, b);
}

function signature(
  secret: Uint8Array,
  { method, path, body }: Omit<PairedRequest, "headers">,
  timestamp: string,
  headers: Record<string, string>,
): string {
  const covered = Object.keys(headers)
    .filter((name) => name.startsWith("x-aac-") && name !== TIMESTAMP && name !== SIGNATURE)
    .sort()
    .map((name) => `${name}:${headers[name]}`);
  const digest = createHash("sha256").update(body).digest("hex");
  const message = `${SCHEME}\n${method.toUpperCase()}\n${path}\n${timestamp}\n${digest}\n${covered.join("\n")}`;
  return `${SCHEME} ${createHmac("sha256", secret).update(message).digest("hex")}`;
}

/** Returns `headers`, whose names must be lower case, with the two pairing headers added. */
export function signPairing(
  secret: Uint8Array,
  {
    method = "POST",
    path,
    headers,
    body,
  }: { method?: string; path: string; headers: Record<string, string>; body: Uint8Array },
  nowMs: number,
): Record<string, string> {
  const timestamp = String(Math.floor(nowMs / 1000));
  const signed = signature(secret, { method, path, body }, timestamp, headers);
  return { ...headers, [TIMESTAMP]: timestamp, [SIGNATURE]: signed };
}

/** Returns the signed `x-aac-` headers by lower-case name, or undefined if the request is not from the pair. */
export function verifyPairing(
  secret: Uint8Array,
  request: PairedRequest,
  nowMs: number,
): Record<string, string> | undefined {
  const headers: Record<string, string> = {};
  for (const [given, value] of request.headers) {
    const name = given.toLowerCase();
    if (!name.startsWith("x-aac-")) continue;
    if (name in headers) return undefined;
    headers[name] = value;
  }
  const timestamp = headers[TIMESTAMP] ?? "";
  if (!/^\d{1,12}$/.test(timestamp)) return undefined;
  if (Math.abs(Math.floor(nowMs / 1000) - Number(timestamp)) > TOLERANCE_SECONDS) return undefined;
  return equalSecrets(headers[SIGNATURE] ?? "", signature(secret, request, timestamp, headers)) ? headers : undefined;
}
