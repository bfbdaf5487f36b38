import { NATIVE_LIMITS } from "../a2a/native.ts";
import { Agent, type HostServices } from "../agent/agent.ts";
import type { AgentSnapshot } from "../agent/snapshot.ts";
import type { AgentState } from "../agent/state.ts";
import { Calls } from "../api/calls.ts";
import { type Connection, newRouter, type Router } from "../api/router.ts";
import { Audit } from "../audit/audit.ts";
import { LineSink } from "../audit/sink.ts";
import { ProviderKeys } from "../authn/provider-keys.ts";
import { databaseOf } from "../config/database.ts";
import { loopbackUrlOf } from "../config/derive.ts";
import { type Config, readConfig } from "../config/load.ts";
import { statePathsOf } from "../config/state-paths.ts";
import { warningsOf } from "../config/warnings.ts";
import { ExternalAgents, fetchDocument } from "../egress/external-agents.ts";
import { HttpClient } from "../http/client.ts";
import { type Clock, sleep } from "../lib/clock.ts";
import { messageOf, OperatorError, Refusal } from "../lib/errors.ts";
import { VERSION } from "../lib/version.ts";
import { PendingForwards } from "../limits/forwards.ts";
import { MemoryLimit } from "../limits/memory.ts";
import { PreAuthBodyLimit } from "../limits/pre-auth-bodies.ts";
import { createStateDir, POLICY_FRESH_MS } from "../store/policy.ts";
import { SiteDatabase } from "../store/postgres/site.ts";
import type { DatabaseAddress } from "../store/postgres/url.ts";
import type { Log } from "../telemetry/log.ts";
import { Metrics } from "../telemetry/metrics.ts";
import { Expiries } from "./certificate-expiry.ts";
import { FileWatch } from "./file-watch.ts";
import { Listener, type TlsFiles, tlsOf } from "./listener.ts";
import { monitoringRoutes, registerGauges, replayProfileOf } from "./monitoring.ts";
import { PolicyWatch } from "./policy-watch.ts";
import { checkTakeover } from "./reload.ts";
import { Scheduler } from "./scheduler.ts";
import { TrustSources } from "./trust-sources.ts";

const DRAIN_MS = 60_000;
const FLUSH_MS = 1000;

export interface HostOptions {
  trustedRelays: readonly string[];
  forgetVendorRetries: boolean;
  log: Log;
  clock: Clock;
}

export type Side = "external" | "loopback";

/** The process: it opens the agent, listens for it, keeps its settings current, and stops it. */
export class Host {
  readonly #metrics = new Metrics();
  readonly #services: HostServices;
  readonly #trustSources: TrustSources;
  readonly #policy: PolicyWatch;
  readonly #scheduler: Scheduler;
  #sink: LineSink | undefined;
  #listeners: Record<Side, Listener> | undefined;
  #policyReadAt = 0;
  // `open` sets these two before anyone else has the host.
  #agent!: Agent;
  #routers!: Record<Side, Router>;

  private constructor(
    private config: Config,
    { trustedRelays, log, clock }: HostOptions,
    database: SiteDatabase | undefined,
  ) {
    const { telemetry, state_dir: stateDir } = config.sidecar;
    const http = new HttpClient();
    this.#scheduler = new Scheduler(log, clock);
    this.#trustSources = new TrustSources({ http, log, clock });
    this.#trustSources.configure(config);
    if (stateDir) createStateDir(stateDir);
    this.#sink = telemetry.sink === "none" ? undefined : new LineSink(telemetry.sink, log);
    const audit = new Audit(this.#sink, clock);
    const { trust } = this.#trustSources;
    this.#policy = new PolicyWatch(stateDir, trust, audit, log);
    this.#services = {
      clock,
      log,
      audit,
      calls: new Calls(audit, this.#metrics, log, clock),
      http,
      trust,
      external: new ExternalAgents(http, clock),
      providerKeys: new ProviderKeys((url, connect) => fetchDocument(http, url, connect), clock),
      memory: new MemoryLimit(() => Math.max(this.config.a2a?.max_request_body_bytes ?? 0, NATIVE_LIMITS.maxBytes)),
      preAuthBodies: new PreAuthBodyLimit(),
      forwards: new PendingForwards(),
      database,
      trustedRelays,
    };
  }

  /** Opens the state, and binds no port yet. Throws `OperatorError`. */
  static async open(config: Config, options: HostOptions): Promise<Host> {
    const paths = statePathsOf(config, options.clock.now());
    if (paths.vendorRetries && !options.forgetVendorRetries) throw new OperatorError(paths.vendorRetries);
    let host: Host | undefined;
    const address = (): DatabaseAddress => databaseOf((host?.config ?? config).sidecar) as DatabaseAddress;
    const database = databaseOf(config.sidecar) && (await SiteDatabase.open(address, config.agent.spiffe_id));
    host = new Host(config, options, database);
    host.#agent = await Agent.open(host.#services, config, host.#policy.policy, paths);
    host.#policy.adopt();
    host.#serve(host.#agent.snapshot);
    return host;
  }

  async start(): Promise<void> {
    const { log, clock } = this.#services;
    const { config } = this;
    const { sidecar, a2a, agent } = config;
    const { isDurable, valkey } = this.#agent.state;
    // Proofs are dated in whole seconds, so without a journal one from this second could have been used by the last run.
    if (!isDurable && !valkey) await sleep(clock, 1000 - (clock.now() % 1000));
    const listen = (side: Side, tls?: TlsFiles): Listener =>
      new Listener({
        setting: `sidecar.${side}_port`,
        hostname: sidecar[`${side}_bind_address`],
        port: sidecar[`${side}_port`],
        tls,
        serve: (request, connection) => this.fetch(side, request, connection),
      });
    this.#listeners = { external: listen("external", tlsOf(config)), loopback: listen("loopback") };
    this.#schedule();

    for (const warning of warningsOf(config)) log.warn(warning);
    log.info(replayGuarantee(this.#agent.state), { replay_profile: replayProfileOf(config) });
    log.info("ready", {
      version: VERSION,
      spiffe_id: agent.spiffe_id,
      profile: a2a?.profile,
      url: a2a?.public_base_url,
      loopback: loopbackUrlOf(config),
    });
  }

  /** Answers one request to a listener. */
  fetch(side: Side, request: Request, connection: Connection): Response | Promise<Response> {
    if (this.#services.clock.elapsed() - this.#policyReadAt >= POLICY_FRESH_MS) this.#readPolicy();
    return this.#routers[side].fetch(request, connection);
  }

  /** Reads the configuration file again and reopens the audit file. A bad file leaves the old one serving. */
  reload(): void {
    const { log } = this.#services;
    this.#sink?.reopen();
    try {
      const known = warningsOf(this.config);
      this.#adopt(readConfig(this.config.source.path));
      for (const warning of warningsOf(this.config)) if (!known.includes(warning)) log.warn(warning);
      log.info("the configuration was reloaded");
    } catch (error) {
      log.error("the configuration was not reloaded, so the old one stays in use", { cause: messageOf(error) });
    }
  }

  /** Lets calls in flight finish, for up to a minute. The loopback listener goes last, as they may need it. */
  async stop(): Promise<void> {
    const { calls, memory, clock } = this.#services;
    const runs = this.#agent.state.hosted?.runs.active;
    this.#listeners?.external.stopAccepting();
    // A large reply still holds memory while it is written, after its call has ended.
    const isBusy = (): boolean => calls.active.size + memory.used + (runs?.size ?? 0) > 0;
    for (const deadline = clock.elapsed() + DRAIN_MS; isBusy() && clock.elapsed() < deadline + FLUSH_MS; ) {
      for (const call of calls.active) {
        if (call.isOpenEnded || clock.elapsed() >= deadline) call.lifetime.end(new Refusal("ERR_SHUTTING_DOWN"));
      }
      // Once only the agent's own calls are left, new ones would keep us running for ever.
      const isServing = [...calls.active].some(({ route }) => ["a2a", "receive", "chain_start"].includes(route));
      if (!isServing && !runs?.size) this.#listeners?.loopback.stopAccepting();
      await sleep(clock, 10);
    }
    this.#scheduler.stop();
    this.#trustSources.stop();
    await this.#agent.stopPushJobs();
    await Promise.all(Object.values(this.#listeners ?? {}).map((listener) => listener.close(FLUSH_MS)));
    await Promise.all([this.#agent.state.close(), this.#sink?.close()]);
    await this.#services.database?.close();
  }

  #readPolicy(): void {
    this.#policyReadAt = this.#services.clock.elapsed();
    if (this.#policy.poll()) this.#serve(this.#agent.prepare(this.config, this.#policy.policy));
    this.#agent.endRevokedCalls();
  }

  /** Everything that can fail comes before the swap. */
  #adopt(config: Config): void {
    const { trust, clock, log } = this.#services;
    checkTakeover(this.config, config, trust, clock.now());
    const snapshot = this.#agent.prepare(config, this.#policy.policy);
    this.#trustSources.configure(config);
    this.#listeners?.external.setTls(tlsOf(config));
    this.config = config;
    log.level = config.sidecar.log_level;
    this.#serve(snapshot);
  }

  #serve(snapshot: AgentSnapshot): void {
    const mount = (routes: Router): Router =>
      newRouter()
        .get("/healthz", (c) => c.json({ status: "ok" }))
        .route("/", routes);
    this.#agent.snapshot = snapshot;
    this.#routers = {
      external: mount(snapshot.external),
      loopback: mount(snapshot.loopback).route("/", monitoringRoutes(this.#agent, this.#metrics)),
    };
    this.#agent.endRevokedCalls();
  }

  #schedule(): void {
    const [agent, scheduler] = [this.#agent, this.#scheduler];
    const { trust, log, clock } = this.#services;
    const { hosted, sending } = agent.state;
    const files = new FileWatch({
      config: () => this.config,
      adopt: (config) => this.#adopt(config),
      trust,
      log,
      clock,
    });
    const expiries = new Expiries(this.#services, () => ({ config: this.config, policy: this.#policy.policy }));
    registerGauges(agent, this.#metrics, expiries);
    expiries.warn();

    scheduler.every(200, "reading the policy", () => this.#readPolicy());
    scheduler.every(10_000, "reading the policy", () => this.#policy.retry());
    scheduler.every(200, "canceling the tasks of callers that lost access", () => agent.cancelRevokedTasks());
    scheduler.every(250, "reading the trust folders", () => this.#trustSources.scan());
    scheduler.every(250, "taking up changed certificates and keys", () => files.poll());
    scheduler.every(10_000, "checking expiry", () => expiries.warn());
    scheduler.every(5000, "forgetting expired state", () => agent.state.sweep());
    scheduler.every(100, "sending push notifications", () => agent.runPushJobs(() => this.#readPolicy()));
    if (hosted) scheduler.every(200, "denying overdue questions", () => hosted.tasks.expire());
    if (hosted && agent.state.isShared)
      scheduler.every(1000, "looking after handler calls", () => hosted.runs.reconcile());
    if (sending?.poller) scheduler.every(100, "following sent tasks", () => sending.poller?.tick());
  }
}

function replayGuarantee({ valkey, isDurable, isShared }: AgentState): string {
  if (isShared && !valkey) return "each proof is accepted once across the replicas that share this database";
  if (valkey) return "each proof is accepted once across the replicas that share this Valkey";
  return isDurable
    ? "each proof is accepted once by this sidecar, across restarts; replicas do not share that record"
    : "each proof is accepted once by this process; with no sidecar.state_dir, a restart forgets who owns which task and context, and refuses proofs made before it";
}
