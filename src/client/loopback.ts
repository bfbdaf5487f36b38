import { Agent, type IncomingMessage, request } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { signPairing } from "./pairing.ts";

const FIRST_DELAY_MS = 100;
const LONGEST_DELAY_MS = 2000;

/** Marks an answer to a dispatch as the retained outcome of an earlier attempt. */
export const RETAINED_HEADER = "aac-retained";

/** Ours, because the global one may take a proxy from the environment. Idle sockets do not keep the process alive. */
const agent = new Agent({ keepAlive: true, timeout: 5000 });

/** The sidecar refused a call, or could not be reached (`code` is then the system's, such as `ECONNREFUSED`). */
export class SidecarError extends Error {
  override readonly name = "SidecarError";
  /** Set by `dispatch`. Passing it back as `dispatchId`, with the same arguments, can never deliver twice. */
  dispatchId?: string;
  /** True if a peer was to be called and provably did not get the message. False leaves that open. */
  undelivered = false;
  /** Set if the peer was busy or down, so that the message is worth sending again after this long. */
  retryAfterSeconds?: number;
  /** Whether this is the retained outcome of an earlier attempt. */
  isRetained = false;

  constructor(
    readonly code: string,
    message: string,
    /** Zero if there was no answer. */
    readonly status: number = 0,
    readonly detail: string | null = null,
    readonly requestId?: string,
  ) {
    super(`${code}: ${message}${detail ? ` (${detail})` : ""}`);
  }
}

export interface Post {
  path: string;
  body: unknown;
  headers?: Record<string, string>;
  signal?: AbortSignal;
}

interface ErrorEnvelope {
  code?: string;
  message?: string;
  detail?: string | null;
  request_id?: string;
  undelivered?: boolean;
  retry_after_seconds?: number;
}

function parseAnswer({ statusCode: status = 0, headers }: IncomingMessage, text: string): unknown {
  let value: { error?: ErrorEnvelope } | null;
  try {
    value = JSON.parse(text);
  } catch {
    throw new SidecarError(
      "ERR_NOT_A_SIDECAR",
      `HTTP ${status} without JSON. Use the address of the sidecar's loopback listener.`,
      status,
    );
  }
  if (status === 200) return value;
  const { code = "ERR_UNKNOWN", message = `HTTP ${status}`, detail, ...more } = value?.error ?? {};
  throw Object.assign(new SidecarError(code, message, status, detail, more.request_id), {
    undelivered: more.undelivered === true,
    retryAfterSeconds: more.retry_after_seconds,
    isRetained: headers[RETAINED_HEADER] === "true",
  });
}

/** One signed POST. It uses `node:http` because `fetch` would give up on an answer that takes minutes. */
export async function post(
  base: string,
  secret: Uint8Array,
  { path, body: value, headers = {}, signal }: Post,
): Promise<unknown> {
  const body = Buffer.from(JSON.stringify(value));
  // An added agent's base URL has a path, which the signature covers too.
  const url = new URL(new URL(base).pathname.replace(/\/$/, "") + path, base);
  const signed = {
    ...signPairing(secret, { path: url.pathname, headers, body }, Date.now()),
    "content-type": "application/json",
  };
  const [answer, text] = await new Promise<[IncomingMessage, string]>((resolve, reject) => {
    const fail = (error: Error & { code?: string }): void =>
      reject(
        signal?.aborted
          ? signal.reason
          : new SidecarError(error.code ?? "ERR_NETWORK", `No answer from ${base}. Check that the sidecar is running.`),
      );
    request(
      url,
      { method: "POST", headers: { ...signed, "content-length": body.length }, agent, signal },
      (response) => {
        const chunks: Buffer[] = [];
        response.on("data", (chunk: Buffer) => chunks.push(chunk));
        response.on("end", () => resolve([response, Buffer.concat(chunks).toString()]));
        response.on("error", fail);
      },
    )
      .on("error", fail)
      .end(body);
  });
  return parseAnswer(answer, text);
}

/** Repeats `attempt`, with growing pauses, while `isRetryable` says so and for at most `forMs`. */
export async function retrying<T>(
  attempt: () => Promise<T>,
  isRetryable: (error: SidecarError) => boolean,
  forMs: number,
  signal?: AbortSignal,
): Promise<T> {
  let giveUpAt: number | undefined;
  for (let delay = FIRST_DELAY_MS; ; delay = Math.min(2 * delay, LONGEST_DELAY_MS)) {
    try {
      return await attempt();
    } catch (error) {
      giveUpAt ??= performance.now() + forMs;
      if (!(error instanceof SidecarError) || !isRetryable(error)) throw error;
      const pause = Math.max(delay, (error.retryAfterSeconds ?? 0) * 1000);
      if (performance.now() + pause > giveUpAt) throw error;
      await sleep(pause, undefined, { signal });
    }
  }
}
