import { Enforcer } from "../agent/enforcer.ts";
import { type AgentSnapshot, buildGeneration, replayProfileOf } from "../agent/snapshot.ts";
import { Resources } from "../agent/state.ts";
import { loopbackUrlOf, warningsOf } from "../config/derive.ts";
import { type Config, readConfig } from "../config/load.ts";
import { statePathsOf } from "../config/state-paths.ts";
import type { PeerClient } from "../egress/peer-client.ts";
import type { Clock } from "../lib/clock.ts";
import { messageOf, OperatorError, Refusal } from "../lib/errors.ts";
import { VERSION } from "../lib/version.ts";
import type { Log } from "../telemetry/log.ts";
import { Expiries } from "./certificate-expiry.ts";
import { FileWatch } from "./file-watch.ts";
import { registerGauges } from "./gauges.ts";
import { Listener, type TlsFiles } from "./listener.ts";
import { PolicyWatch } from "./policy-watch.ts";
import { checkTakeover } from "./reload.ts";
import { Scheduler } from "./scheduler.ts";

/** A call looks at the policy file if nothing has for this long, so that a command holds from the moment it exits. */
const POLICY_FRESH_MS = 5;
const DRAIN_MS = 60_000;
const FLUSH_MS = 1000;

export interface SidecarOptions {
  trustedRelays: readonly string[];
  forgetVendorRetries: boolean;
  log: Log;
  clock: Clock;
}

function tlsOf({ sidecar: { tls_cert_file: chain, tls_key_file: key } }: Config): TlsFiles | undefined {
  if (!chain || !key) return undefined;
  return {
    cert: chain.content.map(({ pem }) => pem).join(""),
    key: key.content.export({ type: "pkcs8", format: "pem" }).toString(),
  };
}

/** Builds every part from a configuration, keeps them current, and stops them. */
export class Sidecar {
  #config: Config;
  #generation: AgentSnapshot;
  #listeners: { external: Listener; loopback: Listener } | undefined;
  #policyPolledAt = 0;
  readonly #policy: PolicyWatch;
  readonly #resources: Resources;
  readonly #enforcer: Enforcer;
  readonly #scheduler: Scheduler;
  readonly #keepsState: boolean;

  /** Opens the state. Throws `OperatorError`, before any port is bound. */
  constructor(
    config: Config,
    private readonly options: SidecarOptions,
  ) {
    const { forgetVendorRetries, log, clock } = options;
    const paths = statePathsOf(config, clock.now());
    if (paths.vendorRetries && !forgetVendorRetries) throw new OperatorError(paths.vendorRetries);
    this.#config = config;
    this.#keepsState = paths.folder !== undefined;
    this.#policy = new PolicyWatch(config.sidecar.state_dir, log);
    const reach = () => ({ ...this.#generation.shared, peers: this.#generation.a2a?.peers as PeerClient });
    this.#resources = new Resources({ config: () => this.#config, reach }, paths, log, clock);
    this.#enforcer = new Enforcer(this.#resources, config.sidecar.state_dir);
    this.#scheduler = new Scheduler(log);
    this.#generation = this.#build(config, undefined);
  }

  async start(): Promise<void> {
    const { log, clock } = this.options;
    const { hosted, valkey } = this.#resources;
    const { sidecar, a2a, agent } = this.#config;
    await Promise.all([hosted?.tasks.recover(), valkey?.start()]);
    // Proofs are dated in whole seconds, so without a journal this second's could be the last run's.
    if (!this.#keepsState && !valkey) await Bun.sleep(1000 - (clock.now() % 1000));
    const listen = (side: "external" | "loopback", tls?: TlsFiles): Listener =>
      new Listener({
        setting: `sidecar.${side}_port`,
        hostname: sidecar[`${side}_bind_address`],
        port: sidecar[`${side}_port`],
        tls,
        serve: (request, connection) => this.#current()[side].fetch(request, connection),
      });
    this.#listeners = { external: listen("external", tlsOf(this.#config)), loopback: listen("loopback") };
    this.#startChores();
    for (const warning of warningsOf(this.#config)) log.warn(warning);
    log.info(this.#guarantees(), { replay_profile: replayProfileOf(this.#config) });
    log.info("ready", {
      version: VERSION,
      spiffe_id: agent.spiffe_id,
      profile: a2a?.profile,
      url: a2a?.public_base_url,
      loopback: loopbackUrlOf(this.#config),
    });
  }

  /** Reads the configuration file again and reopens the audit file. A bad file leaves the old one serving. */
  reload(): void {
    const { log } = this.options;
    this.#resources.sink?.reopen();
    try {
      const known = warningsOf(this.#config);
      this.#adopt(readConfig(this.#config.source.path));
      for (const warning of warningsOf(this.#config)) if (!known.includes(warning)) log.warn(warning);
      log.info("the configuration was reloaded");
    } catch (error) {
      log.error("the configuration was not reloaded, so the old one stays in use", { cause: messageOf(error) });
    }
  }

  /** Lets calls in flight finish, for up to a minute. The loopback listener goes last, as they may need it. */
  async stop(): Promise<void> {
    const { calls, forwards, hosted } = this.#resources;
    const { clock } = this.options;
    this.#listeners?.external.stopAccepting();
    const isBusy = (): boolean => calls.isBusy || forwards.count + (hosted?.runs.active.size ?? 0) > 0;
    const end = (all: boolean): void => {
      if (all) forwards.lifetime.end(new Refusal("ERR_SHUTTING_DOWN"));
      for (const call of calls.active) if (all || call.isOpenEnded) call.lifetime.end(new Refusal("ERR_SHUTTING_DOWN"));
    };
    for (const deadline = clock.elapsed() + DRAIN_MS; isBusy() && clock.elapsed() < deadline + FLUSH_MS; ) {
      end(clock.elapsed() >= deadline);
      // Once only the agent's own calls are left, new ones would keep us running for ever.
      const isServing = [...calls.active].some(
        ({ route }) => route === "a2a" || route === "receive" || route === "chain_start",
      );
      if (!isServing && !hosted?.runs.active.size) this.#listeners?.loopback.stopAccepting();
      await Bun.sleep(10);
    }
    this.#scheduler.stop();
    await Promise.all(Object.values(this.#listeners ?? {}).map((listener) => listener.close(FLUSH_MS)));
    await this.#resources.close();
  }

  #current(): AgentSnapshot {
    if (this.options.clock.elapsed() - this.#policyPolledAt >= POLICY_FRESH_MS) this.#pollPolicy();
    return this.#generation;
  }

  #pollPolicy(): void {
    this.#policyPolledAt = this.options.clock.elapsed();
    if (this.#policy.poll()) this.#generation = this.#build(this.#config, this.#generation);
    this.#enforcer.endCalls(this.#generation);
  }

  #build(config: Config, earlier: AgentSnapshot | undefined): AgentSnapshot {
    const { policy } = this.#policy;
    if (policy) this.#enforcer.adopt(policy);
    const { trustedRelays } = this.options;
    const onPolicyWritten = (): void => this.#pollPolicy();
    return buildGeneration({ config, policy, resources: this.#resources, trustedRelays, earlier, onPolicyWritten });
  }

  /** Everything that can fail comes before the swap. */
  #adopt(config: Config): void {
    checkTakeover(this.#config, config, this.#resources.trustSources.trust, this.options.clock.now());
    const generation = this.#build(config, this.#generation);
    this.#resources.trustSources.configure(config);
    this.#listeners?.external.setTls(tlsOf(config));
    this.#config = config;
    this.#generation = generation;
    this.options.log.level = config.sidecar.log_level;
    this.#enforcer.endCalls(generation);
  }

  #startChores(): void {
    const scheduler = this.#scheduler;
    const { trustSources, hosted, sending } = this.#resources;
    const { log, clock } = this.options;
    const adopt = (config: Config): void => this.#adopt(config);
    const files = new FileWatch({ config: () => this.#config, adopt, trust: trustSources.trust, log, clock });
    const expiries = new Expiries(this.#resources, () => ({ config: this.#config, policy: this.#policy.policy }));
    const warnOfExpiry = (): void => expiries.warn();
    registerGauges(this.#resources, expiries);
    warnOfExpiry();
    scheduler.every(200, "reading the policy", () => this.#pollPolicy());
    scheduler.every(10_000, "reading the policy", () => this.#policy.retry());
    scheduler.every(200, "canceling the tasks of callers that lost access", () =>
      this.#enforcer.cancelTasks(this.#generation),
    );
    scheduler.every(250, "reading the trust folders", () => trustSources.scan());
    scheduler.every(250, "taking up changed certificates and keys", () => files.poll());
    scheduler.every(10_000, "checking expiry", warnOfExpiry);
    scheduler.every(5000, "forgetting expired state", () => this.#resources.sweep());
    if (hosted) scheduler.every(200, "denying overdue questions", () => hosted.tasks.expire());
    if (sending?.poller) scheduler.every(100, "following sent tasks", () => sending.poller?.tick());
  }

  #guarantees(): string {
    if (this.#resources.valkey) return "each proof is accepted once across the replicas that share this Valkey";
    return this.#keepsState
      ? "each proof is accepted once by this sidecar, across restarts; replicas do not share that record"
      : "each proof is accepted once by this process; with no sidecar.state_dir, a restart forgets who owns which task and context, and refuses proofs made before it";
  }
}
