import { RedisClient } from "bun";
import { codeOf, messageOf, Refusal } from "../../lib/errors.ts";
import type { Log } from "../../telemetry/log.ts";
import { StoreFault } from "../database.ts";

/** Part of every key. A release that changes what a key holds takes the next number. */
const KEY_FORMAT = 1;
/** Commands that may await their answer, for each of `maxConnections`. */
export const PENDING_PER_CONNECTION = 256;
/** A connection is replaced when an answer is this much later than its timeout. */
const STALL_MS = 1000;
const FIRST_RETRY_MS = 50;
const LONGEST_RETRY_MS = 1000;
const URL_FORM = "valkeys://user:password@host:6379/0";

export interface ValkeyOptions {
  /** `valkeys://user:password@host:6379/0`, with the user info percent-encoded. */
  url: string;
  /** The roots as PEM text. Asked for each connection, so that a replaced CA needs no restart. */
  ca(): string | Promise<string>;
  connectTimeoutMs: number;
  operationTimeoutMs: number;
  maxConnections: number;
  /** The receiver's SPIFFE ID, so that replicas of one agent share keys and other agents do not. */
  namespace: string;
}

/** The start of every key of the agent with this SPIFFE ID. */
export function keyPrefix(namespace: string): string {
  return `aac:${KEY_FORMAT}:{${namespace}}:`;
}

function isPercentEncoded(text: string): boolean {
  try {
    decodeURIComponent(text);
    return true;
  } catch {
    return false;
  }
}

/** Why a URL cannot be used, and the fix. It never quotes the URL, which holds a password. */
export function valkeyUrlProblem(url: string): string | undefined {
  const parsed = /\s/.test(url) ? null : URL.parse(url);
  const malformed = `is not a valid URL; write ${URL_FORM}, with the user and password percent-encoded`;
  if (!parsed?.hostname || /[?#]/.test(url) || parsed.port === "0") return malformed;
  if (parsed.protocol !== "valkeys:" && parsed.protocol !== "rediss:") return `must use TLS; write ${URL_FORM}`;
  if (!parsed.username || !parsed.password) return `needs a user and a password; write ${URL_FORM}`;
  if (!isPercentEncoded(parsed.username) || !isPercentEncoded(parsed.password)) return malformed;
  if (!/^(\/\d{0,5})?$/.test(parsed.pathname)) return `must end in a database number; write ${URL_FORM}`;
  return undefined;
}

/** `full` is a server at its `maxmemory`, and `refused` one whose settings or ACL do not allow the work. */
export type ValkeyTrouble = "down" | "timeout" | "full" | "refused";

/** The command may still have run on the server, unless `trouble` is `full`. */
export class ValkeyError extends StoreFault {
  constructor(
    readonly trouble: ValkeyTrouble,
    message: string,
  ) {
    super(message, trouble === "down" || trouble === "timeout");
  }
}

/** Each behaviour of a script when the server is at its `maxmemory`, and the Lua header that selects it. */
const WHEN_FULL = {
  "refuse when full": "#!lua flags=no-cluster",
  "run when full": "#!lua flags=no-cluster,allow-oom",
  "read when full": "",
};

/**
 * Lua that the server runs atomically. It finds its arguments in `args`, the start of its keys in `prefix`, and the
 * server's Unix time in `now` (milliseconds).
 */
export class Script {
  readonly text: string;
  readonly digest: string;

  constructor(whenFull: keyof typeof WHEN_FULL, body: string) {
    this.text = `${WHEN_FULL[whenFull]}
      local prefix, args, time = KEYS[1], ARGV, redis.call('TIME')
      local now = time[1] * 1000 + math.floor(time[2] / 1000)
      ${body}`;
    this.digest = Bun.CryptoHasher.hash("sha1", this.text, "hex");
  }
}

interface Connection {
  client: RedisClient;
  /** Counts commands that have timed out too, since the client still holds them. */
  pending: number;
  sentScripts: Set<Script>;
}

function toValkeyError(error: unknown): ValkeyError {
  if (codeOf(error) !== "ERR_REDIS_SERVER_ERROR") return new ValkeyError("down", "the Valkey connection was lost");
  const reply = messageOf(error).slice(0, 200);
  const passing = /^(READONLY|MASTERDOWN|LOADING|BUSY|NOREPLICAS|MISCONF|NOAUTH)\b/.test(reply);
  return new ValkeyError(/^OOM\b/.test(reply) ? "full" : passing ? "down" : "refused", `Valkey answered: ${reply}`);
}

const CONNECT_ADVICE: [code: RegExp, advice: string][] = [
  [/AUTHENTICATION/, "correct the user or password in replay_protection.url"],
  [/ALTNAME/, "its certificate must name the host in replay_protection.url"],
  [/CERT|SIGNATURE/, "its certificate must be valid, and its CA in sidecar.tls_ca_file"],
  [/INVALID_COMMAND/, "check the database number in replay_protection.url, and that its user may run SELECT"],
  [/TIMEOUT/, "check its address and load, or raise replay_protection.connect_timeout_ms"],
];

/** Reports only the error's code, because a server that does not know HELLO echoes the command with its password. */
function connectProblem(error: unknown): string {
  const code = codeOf(error) ?? "no code";
  const advice = CONNECT_ADVICE.find(([pattern]) => pattern.test(code))?.[1];
  return `connecting failed (${code}); ${advice ?? "check that it serves TLS at replay_protection.url"}`;
}

/**
 * One pipelined connection, so commands run in the order of their calls. Nothing is queued while it is down, and
 * nothing is sent twice.
 */
export class Valkey {
  readonly #options: ValkeyOptions;
  readonly #log: Log;
  readonly #prefix: string;
  readonly #onConnect: (() => void)[] = [];
  #connection: Connection | undefined;
  #connecting: RedisClient | undefined;
  #started: Promise<void> | undefined;
  #retry: ReturnType<typeof setTimeout> | undefined;
  #retryMs = FIRST_RETRY_MS;
  #reported: string | undefined;
  #closed = false;

  constructor(options: ValkeyOptions, log: Log) {
    this.#options = options;
    this.#log = log;
    this.#prefix = keyPrefix(options.namespace);
  }

  /** Resolves after the first attempt to connect, whatever came of it. Attempts go on until `close`. */
  start(): Promise<void> {
    this.#started ??= this.#connect();
    return this.#started;
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#retry);
    this.#connecting?.close();
    if (this.#connection) this.#drop(this.#connection, "closed");
  }

  /** Calls `listener` for every connection, the present one included. */
  onConnect(listener: () => void): void {
    this.#onConnect.push(listener);
    if (this.#connection) listener();
  }

  /** Tells the operator what is wrong with the server, once for as long as it stays the same. */
  report(reason: string): void {
    if (reason !== this.#reported) this.#log.warn("Valkey cannot be used; calls that need it are refused", { reason });
    this.#reported = reason;
  }

  /** Throws `ValkeyError`. */
  run(script: Script, args: readonly (string | number)[]): Promise<unknown> {
    const connection = this.#connection;
    const { maxConnections, operationTimeoutMs } = this.#options;
    if (!connection) return Promise.reject(new ValkeyError("down", "there is no connection to Valkey"));
    if (connection.pending >= maxConnections * PENDING_PER_CONNECTION) {
      return Promise.reject(new ValkeyError("timeout", "too many commands await Valkey's answer"));
    }
    const { promise, resolve, reject } = Promise.withResolvers<unknown>();
    let timer = setTimeout(() => {
      timer = setTimeout(() => this.#drop(connection, "it stopped answering"), STALL_MS).unref();
      // If it was this process that stalled, the answer is waiting in the socket. Let the loop read it first.
      setTimeout(() => reject(new ValkeyError("timeout", "Valkey did not answer in time")), 1);
    }, operationTimeoutMs);
    connection.pending++;
    this.#evaluate(connection, script, ["1", this.#prefix, ...args.map(String)])
      .then(resolve, (error: unknown) => reject(this.#failed(connection, error)))
      .finally(() => {
        connection.pending--;
        clearTimeout(timer);
      });
    return promise;
  }

  /** As `run`, for working state: every failure is `ERR_STATE_STORE_UNAVAILABLE`. */
  async runOnState(script: Script, args: readonly (string | number)[]): Promise<unknown> {
    try {
      return await this.run(script, args);
    } catch (cause) {
      throw new Refusal("ERR_STATE_STORE_UNAVAILABLE", "the Valkey server that replicas share", { cause });
    }
  }

  async #evaluate({ client, sentScripts }: Connection, script: Script, args: string[]): Promise<unknown> {
    if (sentScripts.has(script)) {
      try {
        return await client.send("EVALSHA", [script.digest, ...args]);
      } catch (error) {
        if (!messageOf(error).startsWith("NOSCRIPT")) throw error;
      }
    }
    sentScripts.add(script);
    return client.send("EVAL", [script.text, ...args]);
  }

  #failed(connection: Connection, error: unknown): ValkeyError {
    const failure = toValkeyError(error);
    // After a failover the host name leads to the new primary, but only for a new connection.
    if (/READONLY|MASTERDOWN|NOAUTH/.test(failure.message)) this.#drop(connection, failure.message, LONGEST_RETRY_MS);
    else if (failure.trouble === "refused") this.report(failure.message.replace(/ script: .*/, ""));
    else if (!connection.client.connected) this.#drop(connection, "the connection was lost");
    return failure;
  }

  async #connect(): Promise<void> {
    const { url, ca, connectTimeoutMs } = this.#options;
    if (this.#closed) return;
    const problem = valkeyUrlProblem(url);
    if (problem) return this.report(`its URL ${problem}`);
    let timer: ReturnType<typeof setTimeout> | undefined;
    try {
      const roots = await ca();
      if (this.#closed) return;
      const client = new RedisClient(new URL(url).href, {
        autoReconnect: false,
        enableOfflineQueue: false,
        connectionTimeout: connectTimeoutMs,
        // This is explicit, because NODE_TLS_REJECT_UNAUTHORIZED=0 would otherwise turn verification off.
        tls: { ca: roots, rejectUnauthorized: true },
      });
      this.#connecting = client;
      timer = setTimeout(() => client.close(), connectTimeoutMs + STALL_MS);
      await client.connect();
      if (this.#closed) return client.close();
      this.#adopt({ client, pending: 0, sentScripts: new Set() });
    } catch (error) {
      this.#connecting?.close();
      this.#retryLater(connectProblem(error));
    } finally {
      this.#connecting = undefined;
      clearTimeout(timer);
    }
  }

  #adopt(connection: Connection): void {
    connection.client.onclose = () => this.#drop(connection, "the connection was lost");
    this.#connection = connection;
    this.#retryMs = FIRST_RETRY_MS;
    this.#reported = undefined;
    this.#log.info("connected to Valkey");
    for (const listener of this.#onConnect) listener();
  }

  /** Closing the client fails every command that it holds. */
  #drop(connection: Connection, reason: string, retryMs = FIRST_RETRY_MS): void {
    if (this.#connection !== connection) return;
    this.#connection = undefined;
    this.#retryMs = retryMs;
    connection.client.close();
    this.#retryLater(reason);
  }

  #retryLater(reason: string): void {
    if (this.#closed) return;
    this.report(reason);
    this.#retry = setTimeout(() => this.#connect(), this.#retryMs).unref();
    this.#retryMs = Math.min(2 * this.#retryMs, LONGEST_RETRY_MS);
  }
}
