import { isAbsolute } from "node:path";
import type { Agent } from "../agent/agent.ts";
import type { AgentState } from "../agent/state.ts";
import { writtenFoldersOf } from "../agent/storage.ts";
import { Calls } from "../api/calls.ts";
import type { Connection } from "../api/router.ts";
import { AnonymousRefusals } from "../audit/anonymous-refusals.ts";
import { Audit } from "../audit/audit.ts";
import { AuditRotation } from "../audit/rotation.ts";
import { LineSink } from "../audit/sink.ts";
import { ProviderKeys } from "../authn/provider-keys.ts";
import type { TrustedRelay } from "../authority/trusted-relays.ts";
import { FinishedTasks } from "../backends/proxy/finished-tasks.ts";
import { loopbackUrlOf } from "../config/derive.ts";
import { type Config, readConfig } from "../config/load.ts";
import { statePathsOf } from "../config/state-paths.ts";
import { warningsOf } from "../config/warnings.ts";
import { ExternalAgents } from "../egress/external-agents.ts";
import { fetchDocument } from "../egress/external-cards.ts";
import { HttpClient } from "../http/client.ts";
import { type Clock, sleep } from "../lib/clock.ts";
import { messageOf, OperatorError, Refusal } from "../lib/errors.ts";
import { VERSION } from "../lib/version.ts";
import { DiskLimit } from "../limits/disk.ts";
import { IdleConnectionLimit } from "../limits/idle-connections.ts";
import { PreAuthBodyLimit } from "../limits/pre-auth-bodies.ts";
import { UsageMonitor } from "../limits/usage.ts";
import { CLOCK_UPDATE_MS, ClockRecord } from "../store/clock-record.ts";
import { POLICY_FRESH_MS } from "../store/policy.ts";
import { prepareStateFolder } from "../store/private-paths.ts";
import type { Log } from "../telemetry/log.ts";
import { Metrics } from "../telemetry/metrics.ts";
import type { Tracer } from "../telemetry/tracer.ts";
import type { AdminSite } from "./admin/site.ts";
import { AdminSocket } from "./admin/socket.ts";
import { Expiries } from "./certificate-expiry.ts";
import { drain, FLUSH_MS } from "./drain.ts";
import { FileWatch } from "./file-watch.ts";
import { Listener, type TlsFiles, tlsOf } from "./listener.ts";
import { monitoringRoutes, registerGauges, replayProfileOf } from "./monitoring.ts";
import { SharedPolicySource } from "./policy-sources.ts";
import { PolicyWatch } from "./policy-watch.ts";
import { Reach } from "./reach.ts";
import { Readiness } from "./readiness.ts";
import type { SiteServices } from "./registered-agent.ts";
import { AgentRegistry } from "./registry.ts";
import { checkTakeover } from "./reload.ts";
import { Scheduler } from "./scheduler.ts";
import { SiteRoutes } from "./site-routes.ts";
import { openSiteStorage, type SiteStorage } from "./site-storage.ts";
import { openTracer } from "./tracing.ts";
import { TrustSources } from "./trust-sources.ts";
import { registerUsageGauges, sampleSiteUsage } from "./usage.ts";
import { eventCounter } from "./work-metrics.ts";

/** A call from one of the site's agents to another has no socket that could time out. */
const IN_PROCESS: Connection = { timeout: () => {} };

export interface HostOptions {
  trustedRelays: readonly TrustedRelay[];
  sharedContexts?: boolean;
  forgetVendorRetries: boolean;
  /** Whether the operator accepts the loss of state that the site once had. */
  newState?: boolean;
  log: Log;
  clock: Clock;
}

export type Side = "external" | "loopback";

/** The process: it holds the site's agents, listens for them, keeps their settings current, and stops them. */
export class Host {
  readonly agents: AgentRegistry;
  readonly #metrics = new Metrics();
  readonly #services: SiteServices;
  readonly #trustSources: TrustSources;
  readonly #policy: PolicyWatch;
  /** Undefined unless the policy is in a database. */
  readonly #sharedPolicy: SharedPolicySource | undefined;
  readonly #scheduler: Scheduler;
  readonly #readiness = new Readiness(() => this.#agent);
  /** Both are undefined for a sidecar without a state folder, whose audit stays as the vendor's contract has it. */
  readonly #rotation: AuditRotation | undefined;
  readonly #anonymous: AnonymousRefusals | undefined;
  #sink: LineSink | undefined;
  #listeners: Record<Side, Listener> | undefined;
  #admin: AdminSocket | undefined;
  #policyReadAt = 0;
  /** The generation of the trust against which the calls in progress were last checked. */
  #trustChecked = 0;
  /** The elapsed time at which the host took the site's lock. */
  #lockedAt: number | undefined;
  // `open` sets this before anyone else has the host.
  #routes!: SiteRoutes;

  private constructor(
    private config: Config,
    { trustedRelays, sharedContexts = false, log, clock }: HostOptions,
    { inventory, database, policyStore, policySource }: SiteStorage,
    private readonly tracer: Tracer | undefined,
  ) {
    const { telemetry, state_dir: stateDir } = config.sidecar;
    const http = new HttpClient();
    this.#scheduler = new Scheduler(log, clock);
    this.#trustSources = new TrustSources({ http, log, clock });
    this.#trustSources.configure(config);

    if (stateDir && isAbsolute(telemetry.sink))
      this.#rotation = new AuditRotation(telemetry.sink, () => this.config.sidecar.telemetry, clock, log);
    this.#sink = telemetry.sink === "none" ? undefined : new LineSink(telemetry.sink, log, this.#rotation);
    const audit = new Audit(this.#sink, clock, eventCounter(this.#metrics));
    if (stateDir) this.#anonymous = new AnonymousRefusals(audit, clock);
    const { trust } = this.#trustSources;
    this.#policy = new PolicyWatch(policySource, stateDir, trust, audit, log);
    this.#sharedPolicy = policySource instanceof SharedPolicySource ? policySource : undefined;
    this.#services = {
      clock,
      log,
      audit,
      calls: new Calls(audit, this.#metrics, log, clock, tracer, this.#anonymous),
      http,
      trust,
      external: new ExternalAgents(http, clock),
      providerKeys: new ProviderKeys((url, connect) => fetchDocument(http, url, connect), clock),

      preAuthBodies: new PreAuthBodyLimit(),
      finishedTasks: new FinishedTasks(clock),
      disk: new DiskLimit(writtenFoldersOf(config), clock),
      siteUsage: new UsageMonitor(log, clock),
      inventory,
      database,
      policyStore,
      trustedRelays,
      sharedContexts,
      siblings: {
        configOf: (id) => this.agents.get(id)?.config,
        connect: { local: (request) => this.fetch("external", request, IN_PROCESS) },
      },
      clockRecord: new ClockRecord(clock),
      servedSince: () =>
        this.#lockedAt === undefined ? undefined : Math.floor((clock.now() - clock.elapsed() + this.#lockedAt) / 1000),
    };
    this.agents = new AgentRegistry({
      services: this.#services,
      config: () => this.config,
      policy: () => this.#policy.policy,
    });
  }

  /** The first agent, which is always open. */
  get #agent(): Agent {
    return this.agents.first.agent as Agent;
  }

  /** Opens the state, and binds no port yet. Throws `OperatorError`. */
  static async open(config: Config, options: HostOptions): Promise<Host> {
    const paths = statePathsOf(config, options.clock.now());
    if (paths.vendorRetries && !options.forgetVendorRetries) throw new OperatorError(paths.vendorRetries);
    if (config.sidecar.state_dir) prepareStateFolder(config.sidecar.state_dir);
    let host: Host | undefined;
    const storage = await openSiteStorage(() => host?.config ?? config, paths, options);
    host = new Host(config, options, storage, await openTracer(config, options.log));
    await host.agents.first.openAsFirst(paths);
    host.#lockedAt = options.clock.elapsed();
    host.#policy.adopt();
    host.#routes = new SiteRoutes(
      host.agents,
      new Reach(host.agents, () => host.#policy.policy),
      monitoringRoutes(host.#agent, host.#metrics, host.#readiness),
    );
    host.agents.update();
    await host.agents.checkLargeStates();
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
    const expiries = new Expiries(this.#services, () => ({
      config: this.config,
      added: this.agents.loadedConfigs(),
      policy: this.#policy.policy,
    }));
    this.#schedule(expiries);
    if (sidecar.state_dir) await this.#serveAdmin(sidecar.state_dir, expiries);

    for (const warning of warningsOf(config)) log.warn(warning);
    const suspended = this.#policy.policy?.suspended;
    if (suspended) log.warn("every call is refused until `aac-sidecar resume`", { reason: suspended.reason });
    log.info(replayGuarantee(this.#agent.state), { replay_profile: replayProfileOf(config) });
    log.info("ready", {
      version: VERSION,
      spiffe_id: agent.spiffe_id,
      profile: a2a?.profile,
      url: a2a?.public_base_url,
      loopback: loopbackUrlOf(config),
      agents: this.agents.list().length,
    });
  }

  /** Answers one request to a listener. */
  fetch(side: Side, request: Request, connection: Connection): Response | Promise<Response> {
    if (this.#sharedPolicy?.isCurrent === false)
      return this.#refreshPolicy().then(() => this.#routes.fetch(side, request, connection));
    if (this.#sharedPolicy || this.#services.clock.elapsed() - this.#policyReadAt >= POLICY_FRESH_MS)
      this.#readPolicy();
    return this.#routes.fetch(side, request, connection);
  }

  /** Reads the configuration file again and reopens the audit file. A bad file leaves the old one serving. */
  reload(): void {
    const { log } = this.#services;
    this.#sink?.reopen();
    this.agents.reread();
    try {
      const known = warningsOf(this.config);
      this.#adopt(readConfig(this.config.source.path));
      for (const warning of warningsOf(this.config)) if (!known.includes(warning)) log.warn(warning);
      log.info("the configuration was reloaded");
    } catch (error) {
      log.error("the configuration was not reloaded, so the old one stays in use", { cause: messageOf(error) });
    }
  }

  /** Lets the calls in progress finish, and then closes everything. */
  async stop(): Promise<void> {
    this.#readiness.isStopping = true;
    await drain(this.agents, this.#listeners, this.#services.clock);
    this.#scheduler.stop();
    this.#admin?.close();
    this.#trustSources.stop();
    await Promise.all(this.agents.opened().map((agent) => agent.stopJobs()));
    await Promise.all(Object.values(this.#listeners ?? {}).map((listener) => listener.close(FLUSH_MS)));
    void this.#anonymous?.flush();
    await Promise.all([this.agents.close(), this.#sink?.close()]);
    await Promise.all([this.#services.database?.close(), this.tracer?.close()]);
  }

  /** Asks the database first, if the policy is there. A stream would not hear of a revocation without it, so it is ended. */
  async #refreshPolicy(maxAgeMs?: number): Promise<void> {
    await this.#sharedPolicy?.refresh(maxAgeMs);
    this.#readPolicy();
    if (!this.#sharedPolicy?.isAway) return;
    for (const { host } of this.agents.opened())
      for (const call of host.calls.active)
        if (call.isStreaming) call.lifetime.end(new Refusal("ERR_POLICY_UNAVAILABLE"));
  }

  #readPolicy(): void {
    this.#policyReadAt = this.#services.clock.elapsed();
    if (this.#policy.poll()) this.agents.update();
    else if (this.#trustChecked !== this.#services.trust.generation) this.agents.refreshActive();
    this.#trustChecked = this.#services.trust.generation;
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
    this.#agent.snapshot = snapshot;
    this.agents.update();
  }

  /** Calls are served even if the socket cannot be made. The scheduler then logs why, and tries again. */
  async #serveAdmin(stateDir: string, expiries: Expiries): Promise<void> {
    const { clock } = this.#services;
    const site: AdminSite = {
      services: this.#services,
      agents: this.agents,
      expiries,
      config: () => this.config,
      policy: () => this.#policy.policy,
      started: { at: clock.now(), elapsed: clock.elapsed() },
    };
    const admin = new AdminSocket(stateDir, async () => {
      const { adminRoutes } = await import("./admin/routes.ts");
      await this.#refreshPolicy();
      return adminRoutes(site);
    });
    this.#admin = admin;
    await admin.listen().catch(() => {});
    this.#scheduler.every(5000, "opening the admin socket", () => admin.listen());
  }

  #schedule(expiries: Expiries): void {
    const scheduler = this.#scheduler;
    const { trust, log, clock } = this.#services;

    const files = new FileWatch({
      config: () => this.config,
      adopt: (config) => this.#adopt(config),
      trust,
      log,
      clock,
    });
    registerGauges(this.agents, this.#metrics, expiries);
    registerUsageGauges(this.agents, this.#metrics);
    expiries.warn();

    scheduler.every(200, "reading the policy", () => this.#refreshPolicy());
    scheduler.every(10_000, "reading the policy", () => this.#policy.retry());

    scheduler.every(250, "reading the trust folders", () => this.#trustSources.scan());
    scheduler.every(250, "taking up changed certificates and keys", () => files.poll());
    scheduler.every(200, "checking the limits", () => sampleSiteUsage(this.#services, this.agents, this.#sink));
    scheduler.every(CLOCK_UPDATE_MS, "recording the time", () => this.#services.clockRecord.update());
    scheduler.every(10_000, "checking expiry", () => expiries.warn());
    scheduler.every(10_000, "auditing anonymous refusals", () => this.#anonymous?.flush());
    scheduler.every(1000, "compressing the rotated audit files", () => this.#rotation?.tidy());
    const idle = new IdleConnectionLimit(
      this.config.sidecar.external_port,
      () => this.agents.remotes(),
      this.#services.siteUsage,
      log,
      clock,
    );
    scheduler.every(100, "closing idle connections", () => idle.enforce());
    this.agents.schedule(scheduler, ({ isStrict } = { isStrict: false }) =>
      isStrict || this.#sharedPolicy?.isCurrent === false ? this.#refreshPolicy(0) : this.#readPolicy(),
    );
  }
}

function replayGuarantee({ valkey, isDurable, isShared }: AgentState): string {
  if (isShared && !valkey) return "each proof is accepted once across the replicas that share this database";
  if (valkey) return "each proof is accepted once across the replicas that share this Valkey";
  return isDurable
    ? "each proof is accepted once by this sidecar, across restarts; replicas do not share that record"
    : "each proof is accepted once by this process; with no sidecar.state_dir, a restart forgets who owns which task and context, and refuses proofs made before it";
}
