import { accessSync, constants } from "node:fs";
import { adminSocketPath } from "../../host/admin/socket.ts";
import { networkErrorName, provesNothingSent } from "../../http/client.ts";
import { codeOf, OperatorError } from "../../lib/errors.ts";
import type { Input } from "../command.ts";
import { policyHomeOf } from "../context.ts";

/** Longer than the sidecar waits for an agent to cancel a task. */
const ANSWER_MS = 90_000;
const RECONNECT_MS = 500;

export type Query = Record<string, string | undefined>;

/** No sidecar listens on the site's admin socket. */
export class NotRunning extends OperatorError {}

/** Calls the admin API of the sidecar that runs from a state folder. Every failure is an `OperatorError`. */
export class AdminClient {
  readonly #socket: string;

  constructor(stateDir: string) {
    this.#socket = adminSocketPath(stateDir);
  }

  static of(input: Input): AdminClient {
    return new AdminClient(policyHomeOf(input).stateDir);
  }

  async get<T>(path: string, query: Query = {}): Promise<T> {
    const given = Object.entries(query).filter((entry): entry is [string, string] => entry[1] !== undefined);
    return (await this.#request(`${path}?${new URLSearchParams(given)}`, {})).json() as Promise<T>;
  }

  async post<T>(path: string, body: object): Promise<T> {
    return (await this.#request(path, { method: "POST", body: JSON.stringify(body) })).json() as Promise<T>;
  }

  /** Opens an answer that is a stream of lines. They end when `signal` aborts or the sidecar stops. */
  async stream(path: string, signal?: AbortSignal): Promise<AsyncGenerator<string[]>> {
    return batchesOfLines(await this.#request(path, { method: "POST", signal }));
  }

  /** Goes on with the stream `first`, and opens it again whenever it ends. Each such gap is given as undefined. */
  async *reconnecting(path: string, first: AsyncGenerator<string[]>): AsyncGenerator<string[] | undefined> {
    for (let stream: AsyncGenerator<string[]> | undefined = first; ; ) {
      if (stream) {
        yield* stream;
        yield undefined;
      }
      await Bun.sleep(RECONNECT_MS);
      stream = await this.stream(path).catch(() => undefined);
    }
  }

  async #request(path: string, init: RequestInit): Promise<Response> {
    // The time limit covers only the wait for the headers, since a stream has no end.
    const waiting = new AbortController();
    const timer = setTimeout(() => waiting.abort(), ANSWER_MS);
    const signal = AbortSignal.any([waiting.signal, ...(init.signal ? [init.signal] : [])]);
    let response: Response;
    try {
      const options = { ...init, signal, unix: this.#socket, keepalive: false, timeout: false, verbose: false };
      response = await fetch(`http://sidecar${path}`, options as BunFetchRequestInit);
    } catch (error) {
      throw this.#explain(error);
    } finally {
      clearTimeout(timer);
    }
    if (response.ok) return response;
    throw new OperatorError(((await response.json()) as { error: { message: string } }).error.message);
  }

  #explain(error: unknown): OperatorError {
    try {
      accessSync(this.#socket, constants.W_OK);
    } catch (denial) {
      if (codeOf(denial) === "EACCES")
        return new OperatorError(
          `This user may not use ${this.#socket}. Run this as the sidecar's user, or with sudo.`,
        );
    }
    if (provesNothingSent(error) || codeOf(error) === "FailedToOpenSocket") {
      return new NotRunning(
        `The sidecar is not running: nothing listens on ${this.#socket}. Start it, or restart it if it still runs an earlier release.`,
      );
    }
    return new OperatorError(
      `The sidecar did not answer on ${this.#socket} (${networkErrorName(error)}), so it may or may not have acted. See its log.`,
    );
  }
}

async function* batchesOfLines({ body }: Response): AsyncGenerator<string[]> {
  let rest = "";
  try {
    for await (const text of body?.pipeThrough(new TextDecoderStream()) ?? []) {
      const lines = (rest + text).split("\n");
      rest = lines.pop() ?? "";
      const batch = lines.filter(Boolean);
      if (batch.length > 0) yield batch;
    }
  } catch {
    // A connection that breaks ends the stream, as one that closes does.
  }
}
