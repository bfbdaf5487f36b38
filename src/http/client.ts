import { X509Certificate } from "node:crypto";
import type { checkServerIdentity } from "node:tls";
import { codeOf } from "../lib/errors.ts";
import type { Lifetime } from "../lib/lifetime.ts";

/** Below the five seconds after which Node and uvicorn close an idle connection. */
const IDLE_SECONDS = 2;
const MAX_IDLE_SOCKETS = 256;

/** Errors that arise before a byte of the request is written. Every other one leaves the outcome unknown. */
const NOT_SENT =
  /^(ECONNREFUSED|ENOTFOUND|EAI_AGAIN|ERR_TLS_CERT_ALTNAME_INVALID|ERR_TLS_KEY_WITHDRAWN|UNABLE_TO_(VERIFY_LEAF_SIGNATURE|GET_ISSUER_CERT(_LOCALLY)?)|CERT_(HAS_EXPIRED|NOT_YET_VALID|SIGNATURE_FAILURE|UNTRUSTED)|DEPTH_ZERO_SELF_SIGNED_CERT|SELF_SIGNED_CERT_IN_CHAIN|INVALID_(CA|PURPOSE)|ERR_PROXY_TUNNEL)$/;

export function provesNothingSent(error: unknown): boolean {
  const { syscall } = error as { syscall?: unknown };
  return NOT_SENT.test(codeOf(error) ?? "") || syscall === "connect" || syscall === "getaddrinfo";
}

/** Whether nothing was sent because the server is down, as during a restart. A wrong name or certificate is not that. */
export function isServerDown(error: unknown): boolean {
  const code = codeOf(error) ?? "";
  return code === "ECONNREFUSED" || code === "EAI_AGAIN" || (error as { syscall?: unknown })?.syscall === "connect";
}

/** Names a network error without its message, which may quote a URL. */
export function networkErrorName(error: unknown): string {
  return codeOf(error) ?? (error instanceof Error ? error.name : "unknown error");
}

/** How to reach a server: its TLS roots as PEM (the system's if absent), and an HTTP proxy if there is one. */
export interface ConnectOptions {
  ca?: string;
  proxy?: string;
  /** Answers in place of the network, for a server that runs in this process. */
  local?(request: Request): Response | Promise<Response>;
  /** The fingerprints of server keys to refuse, although their certificates verify. */
  withdrawnKeys?: readonly string[];
}

export interface HttpRequest {
  headers?: Record<string, string>;
  /** With a body the request is a POST, which is never sent twice. */
  body?: Uint8Array;
}

/** The operating system's roots, or the built-in Mozilla set on a host that has none. */
export async function systemRoots(): Promise<string> {
  const { getCACertificates } = await import("node:tls");
  const system = getCACertificates("system");
  return (system.length > 0 ? system : getCACertificates("bundled")).join("\n");
}

/** The usual check of the host's name, which also refuses these keys. It runs before any request is written. */
async function refusingKeys(withdrawnKeys: readonly string[]): Promise<typeof checkServerIdentity> {
  const tls = await import("node:tls");
  return (host, certificate) => {
    const key = new X509Certificate(certificate.raw).publicKey.export({ type: "spki", format: "der" });
    if (!withdrawnKeys.includes(Bun.CryptoHasher.hash("sha256", key, "base64url"))) {
      return tls.checkServerIdentity(host, certificate);
    }
    return Object.assign(new Error("the server's key was withdrawn by its CA"), { code: "ERR_TLS_KEY_WITHDRAWN" });
  };
}

/** HTTP/1.1 that follows no redirect, inflates nothing and takes no setting from the environment. */
export class HttpClient {
  readonly #sessions = new Map<string, Bun.FetchSession>();
  readonly #byReach = new WeakMap<ConnectOptions, Bun.FetchSession>();
  #systemRoots: Promise<string> | undefined;

  async request(
    url: string,
    connect: ConnectOptions,
    { headers, body }: HttpRequest,
    lifetime: Lifetime,
  ): Promise<Response> {
    if (connect.local) {
      lifetime.throwIfEnded();
      const all = { ...headers, "content-length": String(body?.length ?? 0) };
      const request = new Request(url, { method: body ? "POST" : "GET", headers: all, body, signal: lifetime.signal });
      return lifetime.race(Promise.resolve(connect.local(request)));
    }
    const isSecure = url.startsWith("https:");
    const session = (isSecure ? this.#byReach.get(connect) : undefined) ?? (await this.#session(connect, isSecure));
    lifetime.throwIfEnded();
    return fetch(url, {
      method: body ? "POST" : "GET",
      headers,
      body,
      session,
      signal: lifetime.signal,
      redirect: "manual",
      decompress: false,
      verbose: false,
      timeout: false,
    } as BunFetchRequestInit);
  }

  async #session(connect: ConnectOptions, isSecure: boolean): Promise<Bun.FetchSession> {
    const key = isSecure ? `${connect.proxy} ${connect.ca} ${connect.withdrawnKeys}` : (connect.proxy ?? "");
    if (isSecure && !connect.ca) this.#systemRoots ??= systemRoots();
    const ca = connect.ca ?? (isSecure ? await this.#systemRoots : undefined);
    const identityCheck = connect.withdrawnKeys && { checkServerIdentity: await refusingKeys(connect.withdrawnKeys) };
    let session = this.#sessions.get(key);
    if (!session) {
      session = new Bun.FetchSession({
        proxy: connect.proxy ? { url: connect.proxy, respectNoProxy: false } : false,
        tls: { ca, rejectUnauthorized: true, ...identityCheck },
        keepAlive: { idleTimeout: IDLE_SECONDS, maxIdleSockets: MAX_IDLE_SOCKETS },
      });
      this.#sessions.set(key, session);
    }
    if (isSecure) this.#byReach.set(connect, session);
    return session;
  }
}
