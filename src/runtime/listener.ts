import { codeOf, messageOf, OperatorError } from "../errors.ts";
import { type Connection, IDLE_SECONDS } from "../transport/call.ts";

/** How long a server with a replaced certificate goes on sending its clients to the new one. */
const HANDOVER_MS = 3000;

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

interface Bound {
  server: Bun.Server<undefined>;
  isRetiring: boolean;
}

async function closingAfter(answer: Response | Promise<Response>): Promise<Response> {
  const response = await answer;
  response.headers.set("connection", "close");
  return response;
}

/** One port. Its certificate can be replaced without failing a call. */
export class Listener {
  /** The last one is the current. */
  #bound: Bound[] = [];
  #tls: TlsFiles | undefined;
  /** Only Linux balances one port between two sockets. */
  readonly #canOverlap: boolean;

  constructor(private readonly options: ListenerOptions) {
    const { setting, hostname, port, tls } = options;
    this.#canOverlap = tls !== undefined && process.platform === "linux";
    try {
      // A port that we may bind twice could also be shared by mistake with another sidecar.
      if (this.#canOverlap) Bun.listen({ hostname, port, exclusive: true, socket: { data: () => {} } }).stop(true);
      this.#bind(tls);
    } catch (error) {
      const advice: Record<string, string> = {
        EADDRINUSE: "It is in use. Stop what uses it, or choose another",
        EACCES: "This user may not bind it. Choose one above 1023, or grant CAP_NET_BIND_SERVICE",
      };
      const fix = advice[codeOf(error) ?? ""] ?? `${messageOf(error)}. Check the address and the TLS files`;
      throw new OperatorError(`${setting}: cannot listen on ${hostname}:${port}. ${fix}.`);
    }
  }

  /** Bun cannot change a server's certificate, so a second server takes over the port. */
  setTls(tls: TlsFiles | undefined): void {
    const old = this.#bound.at(-1);
    if (!old || Bun.deepEquals(tls, this.#tls)) return;
    if (!this.#canOverlap) this.#retire(old);
    this.#bind(tls);
    old.isRetiring = true;
    if (this.#canOverlap) setTimeout(() => this.#retire(old), HANDOVER_MS).unref();
  }

  /** Takes no more connections, and asks each client to leave after its answer. */
  stopAccepting(): void {
    for (const bound of this.#bound) this.#retire(bound);
  }

  /** Gives answers that are being written `graceMs` to leave, and cuts whatever is still connected. */
  async close(graceMs: number): Promise<void> {
    const servers = this.#bound.map((bound) => bound.server);
    await Promise.race([Promise.all(servers.map((server) => server.stop())), Bun.sleep(graceMs)]);
    for (const server of servers) void server.stop(true);
  }

  #retire(bound: Bound): void {
    bound.isRetiring = true;
    void bound.server.stop().then(() => {
      this.#bound = this.#bound.filter((other) => other !== bound);
    });
  }

  #bind(tls: TlsFiles | undefined): void {
    const { hostname, port, serve } = this.options;
    const bound: Bound = {
      isRetiring: false,
      server: Bun.serve({
        hostname,
        port,
        tls,
        reusePort: this.#canOverlap,
        development: false,
        idleTimeout: IDLE_SECONDS,
        // Each route counts its own body, and answers with the error envelope.
        maxRequestBodySize: Number.MAX_SAFE_INTEGER,
        fetch: (request, server) => (bound.isRetiring ? closingAfter(serve(request, server)) : serve(request, server)),
      }),
    };
    this.#bound.push(bound);
    this.#tls = tls;
  }
}
