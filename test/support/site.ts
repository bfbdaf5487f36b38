import { randomUUID } from "node:crypto";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parse, stringify } from "yaml";
import { agentAsHuman } from "../../src/authority/human.ts";
import { Issuer } from "../../src/authority/issuer.ts";
import type { Initialized } from "../../src/cli/init.ts";
import { type CallContext, verifyCall } from "../../src/client/context.ts";
import { localToken, pairingSecret, signPairing } from "../../src/client/pairing.ts";
import { Sidecar } from "../../src/client/sidecar.ts";
import { identityOf } from "../../src/config/derive.ts";
import { readConfig } from "../../src/config/load.ts";
import { systemClock } from "../../src/lib/clock.ts";
import { BINARY, background, eventually, onCleanUp, type Ran, run, tempFolder } from "./binary.ts";
import { type Answered, agentMessage, answered, asBytes, type Json, resultFor, sendMessage } from "./messages.ts";
import { portFlags } from "./ports.ts";
import { type PostgresServer, sharedPostgres } from "./postgres.ts";

/** One call that reached the agent with a valid pairing signature. */
export interface AgentCall {
  path: string;
  headers: Headers;
  text: string;
  json: Json;
  context: CallContext;
  signal: AbortSignal;
}

/** Gives a `Response`, or a value to answer as JSON. */
export type Behaviour = (call: AgentCall) => unknown;

export interface MockAgent {
  calls: AgentCall[];
  behaviour: Behaviour;
  stop(): Promise<void>;
}

export interface InitOptions {
  /** The executable that makes and runs the site, if not the one under test. */
  binary?: string;
  /** Leaves the choice of ports to `init`. Its ports are not reserved, so this is only for tests of that choice. */
  choosesPorts?: boolean;
}

export interface StartOptions {
  args?: string[];
  env?: Record<string, string>;
  /** A command to run the sidecar under, such as `taskset`. */
  under?: string[];
}

export const answerOk: Behaviour = ({ json }) => resultFor(json, { message: agentMessage("ok") });

/** One agent's folder, made by `init`, and the compiled sidecar that runs from it. */
export class Site {
  /** What the sidecar has written to stderr and stdout since it was last started. */
  log = "";
  output = "";
  process: Bun.Subprocess | undefined;
  /** The executable for its commands and its next start. A test changes it to upgrade the site. */
  binary = BINARY;
  readonly secret: Buffer;
  readonly localToken: string;
  /** The agent library, pointed at this sidecar. */
  readonly client: Sidecar;
  #issuer: Issuer | undefined;
  #collected: Promise<void> | undefined;

  protected constructor(
    readonly name: string,
    readonly folder: string,
    readonly made: Initialized,
  ) {
    this.secret = pairingSecret(readFileSync(this.path("agent/pairing.secret")));
    this.localToken = localToken(this.secret);
    this.client = new Sidecar({ url: made.loopback_url, secret: this.secret, retryForMs: 5000 });
  }

  static init(name: string, ...flags: string[]): Promise<Site> {
    return Site.initWith({}, name, ...flags);
  }

  static async initWith(
    { binary = BINARY, choosesPorts }: InitOptions,
    name: string,
    ...flags: string[]
  ): Promise<Site> {
    const ports = choosesPorts ? [] : portFlags(flags);
    const folder = join(tempFolder(), name);
    const { code, stdout, stderr } = await run([binary, "init", folder, "--name", name, "--json", ...flags, ...ports]);
    if (code !== 0) throw new Error(stderr);
    const site = Object.assign(new Site(name, folder, JSON.parse(stdout)), { binary });
    return process.env.AAC_TEST_ENGINE === "postgres" && binary === BINARY ? site.usePostgres() : site;
  }

  /** Gives it an empty database of its own. `AAC_TEST_ENGINE=postgres` does this for every site. */
  async usePostgres(server?: PostgresServer): Promise<this> {
    const url = await (server ?? (await sharedPostgres())).createDatabase();
    return this.edit(({ sidecar }) => Object.assign(sidecar, { database_url: url }));
  }

  /** The same site, after its files were restored into `folder`. */
  movedTo(folder: string, config: string): Site {
    return new Site(this.name, folder, { ...this.made, config });
  }

  get id(): string {
    return this.made.spiffe_id;
  }

  /** The roots that verify its external listener. */
  get ca(): string {
    return readFileSync(this.path("agent/ca.crt"), "utf8");
  }

  path(relative: string): string {
    return join(this.folder, relative);
  }

  cli(...args: string[]): Promise<Ran> {
    return run([this.binary, ...args, "-config", this.made.config]);
  }

  /** Runs a command that must succeed, and gives its output. */
  async must(...args: string[]): Promise<string> {
    const { code, stdout, stderr } = await this.cli(...args);
    if (code !== 0) throw new Error(`${args.join(" ")} exited with ${code}: ${stderr}`);
    return stdout.trim();
  }

  edit(change: (config: Json) => unknown): this {
    const config = parse(readFileSync(this.made.config, "utf8"));
    change(config);
    writeFileSync(this.made.config, stringify(config));
    return this;
  }

  /** Makes this site trust and know `other`, and allow calls both ways, as its operator would. */
  async add(other: Site): Promise<void> {
    const file = this.path(`${other.name}.peer.json`);
    writeFileSync(file, await other.must("peer", "export"));
    // Release 0.1.0 has no --direction, and always allows both.
    await this.must("peer", "add", file, ...(this.binary === BINARY ? ["--direction", "both"] : []));
  }

  /** Resolves once it is ready. If it exits instead, the error is its log. */
  async start({ args = [], env, under = [] }: StartOptions = {}): Promise<this> {
    const command = [...under, this.binary, "-config", this.made.config, ...args];
    const child = background(command, { env });
    Object.assign(this, { process: child, log: "", output: "" });
    const collect = async (stream: ReadableStream<Uint8Array>, into: "log" | "output"): Promise<void> => {
      for await (const chunk of stream) if (this.process === child) this[into] += Buffer.from(chunk).toString();
    };
    let hasEnded = false;
    this.#collected = Promise.all([collect(child.stderr, "log"), collect(child.stdout, "output")]).then(() => {
      hasEnded = true;
    });
    await eventually(() => hasEnded || this.log.includes(" INFO ready "));
    if (hasEnded) throw new Error(this.log);
    return this;
  }

  /** Resolves to the exit status, once `log` and `output` are whole. */
  async stop(signal: NodeJS.Signals = "SIGTERM"): Promise<number | undefined> {
    const { process: child } = this;
    child?.kill(signal);
    // A wrapper's own children may hold the pipes open after it is killed.
    await Promise.race([this.#collected, child?.exited.then(() => Bun.sleep(1000))]);
    return child?.exited;
  }

  audit(): Json[] {
    const file = this.path("state/audit.jsonl");
    const lines = existsSync(file) ? readFileSync(file, "utf8").split("\n").slice(0, -1) : [];
    return lines.map((line) => JSON.parse(line));
  }

  /** Serves every path at the handler's address. A call without the pairing signature gets 401 and is not listed. */
  agent(behaviour: Behaviour = answerOk): MockAgent {
    const server = Bun.serve({
      hostname: "127.0.0.1",
      port: Number(new URL(this.made.handler_url ?? "").port),
      idleTimeout: 0,
      fetch: async (request) => {
        const { method, url, headers, signal } = request;
        const body = await request.bytes();
        let context: CallContext;
        try {
          context = verifyCall(this.secret, { method, url, headers, body });
        } catch {
          return new Response(null, { status: 401 });
        }
        const text = Buffer.from(body).toString();
        const call = { path: new URL(url).pathname, headers, text, json: JSON.parse(text || "{}"), context, signal };
        agent.calls.push(call);
        const answer = await agent.behaviour(call);
        return answer instanceof Response ? answer : Response.json(answer);
      },
    });
    const agent: MockAgent = { calls: [], behaviour, stop: () => server.stop(true) };
    onCleanUp(() => void agent.stop());
    return agent;
  }

  /** A request to its external listener. */
  fetch(path: string, init: BunFetchRequestInit = {}): Promise<Response> {
    return fetch(this.made.url + path, { ...init, tls: { ca: this.ca }, proxy: false } as BunFetchRequestInit);
  }

  /** An A2A request to its external listener, with `headers` as the credentials. */
  a2a(body: unknown, headers: Record<string, string>, init?: BunFetchRequestInit): Promise<Response> {
    return this.fetch("/a2a/v1", { ...post(body, { "a2a-version": "1.0", ...headers }), ...init });
  }

  /** A direct call to `to`, with fresh credentials. */
  call(to: Site, body: unknown = sendMessage(), headers: Record<string, string> = {}): Promise<Answered> {
    return answered(to.a2a(body, { ...this.credentials(to), ...headers }));
  }

  /** A stock client's request to the peer mirror. */
  mirror(peer: string, body: unknown, headers?: Record<string, string>, init?: RequestInit): Promise<Response> {
    const all = { "a2a-version": "1.0", authorization: `Bearer ${this.localToken}`, ...headers };
    return fetch(`${this.made.loopback_url}/peers/${peer}/a2a/v1`, { ...post(body, all), ...init });
  }

  /** A pairing-signed POST from its agent. A chain start goes to the external listener, the rest to the loopback. */
  paired(path: string, value: unknown, covered: Record<string, string> = {}): Promise<Answered> {
    const body = asBytes(value);
    const init = post(body, signPairing(this.secret, { path, headers: covered, body }, Date.now()));
    return answered(
      /mint-root|delegations/.test(path) ? this.fetch(path, init) : fetch(this.made.loopback_url + path, init),
    );
  }

  dispatch(envelope: unknown): Promise<Answered> {
    return this.paired("/v1/agent/a2a/dispatch", envelope, { "x-aac-envelope-schema": "aac.a2a.egress.v1" });
  }

  /** Mints and signs with this site's keys, as its sidecar would. */
  get issuer(): Issuer {
    if (!this.#issuer) {
      const config = readConfig(this.made.config);
      const { id: tenantId, key_id: keyId = "", signing_key_file: root } = config.tenant;
      this.#issuer = new Issuer({
        tenantId,
        keyId,
        rootKey: root?.content,
        identity: identityOf(config),
        clock: systemClock,
      });
    }
    return this.#issuer;
  }

  /** Fresh AAC headers for one direct call from this site to `to`. */
  credentials(to: Site, { path = "/a2a/v1", predicates = {}, validForMs = 600_000 } = {}): Record<string, string> {
    const root = this.issuer.mint({ audience: this.id, predicates: new Map(), validForMs }, agentAsHuman(this.id));
    const own = new Map(Object.entries({ task_ref: `task-${randomUUID()}`, ...predicates }));
    const grant = this.issuer.delegate(root, { audience: to.id, predicates: own, validForMs }, new Map());
    return this.issuer.present(grant, to.made.url + path);
  }
}

/** Makes an agent keep every answer back until the function that this returns is called. */
export function holdAnswers(agent: MockAgent): () => void {
  const { promise, resolve } = Promise.withResolvers<void>();
  const { behaviour } = agent;
  agent.behaviour = (call) => promise.then(() => behaviour(call));
  return () => {
    agent.behaviour = behaviour;
    resolve();
  };
}

export function post(body: unknown, headers: Record<string, string>): RequestInit {
  return { method: "POST", body: asBytes(body), headers: { "content-type": "application/json", ...headers } };
}

/** Makes two sites trust and know each other. */
export async function connect(a: Site, b: Site): Promise<void> {
  await Promise.all([a.add(b), b.add(a)]);
}
