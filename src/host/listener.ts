import { IDLE_SECONDS } from "../api/calls.ts";
import type { Connection } from "../api/router.ts";
import type { Config } from "../config/load.ts";
import { codeOf, messageOf, OperatorError } from "../lib/errors.ts";

/** Where a `node:https` server keeps the Bun server that it listens with. */
const BUN_SERVER = Symbol.for("::bunternal::");

/** How long a closing listener waits for the end of an answer that has been handed to its socket. */
const LAST_BYTES_MS = 50;

export interface TlsFiles {
  cert: string;
  key: string;
}

export interface ListenerOptions {
  /** The setting that names the port. */
  setting: string;
  hostname: string;
  port: number;
  tls: TlsFiles | undefined;
  serve(request: Request, connection: Connection): Response | Promise<Response>;
}

const ADVICE: Record<string, string> = {
  EADDRINUSE: "It is in use. Stop what uses it, or choose another",
  EACCES: "This user may not bind it. Choose one above 1023, or grant CAP_NET_BIND_SERVICE",
};

/** One port. Its certificate can be replaced without touching a connection. */
export class Listener {
  readonly #server: Bun.Server<undefined>;
  #tls: TlsFiles | undefined;
  #drained: Promise<void> | undefined;

  constructor({ setting, hostname, port, tls, serve }: ListenerOptions) {
    this.#tls = tls;
    try {
      this.#server = Bun.serve({
        hostname,
        port,
        tls,
        // Otherwise a second sidecar could bind the same port, and take half of the calls.
        reusePort: false,
        development: false,
        idleTimeout: IDLE_SECONDS,
        // Each route counts its own body, and answers with the error envelope.
        maxRequestBodySize: Number.MAX_SAFE_INTEGER,
        fetch: (request, server) => (this.#drained ? closingAfter(serve(request, server)) : serve(request, server)),
      });
    } catch (error) {
      const fix = ADVICE[codeOf(error) ?? ""] ?? `${messageOf(error)}. Check the address and the TLS files`;
      throw new OperatorError(`${setting}: cannot listen on ${hostname}:${port}. ${fix}.`);
    }
  }

  /**
   * `server.reload` ignores a certificate, and binding again would reset the connections that wait to be accepted.
   * Bun changes one in place only for `node:https`, so our server stands in for such a server's own. That is no public
   * interface: the end-to-end tests of rotation fail under a Bun in which it has changed.
   */
  setTls(tls: TlsFiles | undefined): void {
    if (!tls || this.#drained || Bun.deepEquals(tls, this.#tls)) return;
    const { createServer } = require("node:https") as typeof import("node:https");
    Object.assign(createServer(tls), { [BUN_SERVER]: this.#server }).setSecureContext(tls);
    this.#tls = tls;
  }

  /** Takes no more connections, and asks each client to leave after its answer. */
  stopAccepting(): void {
    this.#drained ??= this.#server.stop();
  }

  /** Gives answers that are being written `graceMs` to leave, and cuts whatever is still connected. */
  async close(graceMs: number): Promise<void> {
    this.stopAccepting();
    // Bun also waits for connections that have sent no whole request, so only the pending requests get the full time.
    const deadline = performance.now() + graceMs;
    while (this.#server.pendingRequests > 0 && performance.now() < deadline) await Bun.sleep(5);
    await Promise.race([this.#drained, Bun.sleep(LAST_BYTES_MS)]);
    void this.#server.stop(true);
  }
}

async function closingAfter(answer: Response | Promise<Response>): Promise<Response> {
  const response = await answer;
  response.headers.set("connection", "close");
  return response;
}

export function tlsOf({ sidecar: { tls_cert_file: chain, tls_key_file: key } }: Config): TlsFiles | undefined {
  if (!chain || !key) return undefined;
  return {
    cert: chain.content.map(({ pem }) => pem).join(""),
    key: key.content.export({ type: "pkcs8", format: "pem" }).toString(),
  };
}
