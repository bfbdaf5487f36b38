import { join } from "node:path";
import { NATIVE_LIMITS } from "../a2a/native.ts";
import { PendingForwards } from "../api/native/forward.ts";
import { Audit } from "../audit/audit.ts";
import { LineSink } from "../audit/sink.ts";
import type { ReplayGuard } from "../authority/replay.ts";
import { Revocation } from "../authz/revocation.ts";
import { HandlerRuns } from "../backends/hosted/handler-runs.ts";
import { type HostedSettings, HostedTasks } from "../backends/hosted/tasks.ts";
import { bodyRulesOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import type { A2aSettings } from "../config/schema.ts";
import { type StatePaths, stateFolderProblem } from "../config/state-paths.ts";
import { ExternalAgents } from "../egress/external-agents.ts";
import { type FollowerReach, RemoteTaskPoller } from "../egress/task-poller.ts";
import { TrustSources } from "../host/trust-sources.ts";
import { Calls } from "../http/call.ts";
import { HttpClient, systemRoots } from "../http/client.ts";
import type { Clock } from "../lib/clock.ts";
import { OperatorError } from "../lib/errors.ts";
import { ConcurrencyLimit } from "../limits/concurrency.ts";
import { MemoryLimit } from "../limits/memory.ts";
import { PreAuthBodyLimit } from "../limits/pre-auth-bodies.ts";
import { MemoryRateCounts, type RateCounts } from "../limits/rates.ts";
import { Continuations } from "../store/continuations.ts";
import { EventLog } from "../store/events.ts";
import { IdempotencyStore, type OutcomeLimits } from "../store/idempotency.ts";
import type { OwnershipStore, Retention } from "../store/ownership.ts";
import { SqlOwnershipStore } from "../store/ownership-sql.ts";
import { createStateDir } from "../store/policy.ts";
import { bootId, ReplayJournal } from "../store/replay-journal.ts";
import { MemoryReplay } from "../store/replay-memory.ts";
import { RetentionClock } from "../store/retention-clock.ts";
import { Store } from "../store/sqlite/database.ts";
import { stateFileProblem } from "../store/sqlite/open.ts";
import { Valkey } from "../store/valkey/client.ts";
import { ValkeyOwnershipStore } from "../store/valkey/ownership.ts";
import { ValkeyRateCounts } from "../store/valkey/rate-counts.ts";
import { ValkeyReplay } from "../store/valkey/replay.ts";
import { withSharedContexts } from "../store/valkey/shared-contexts.ts";
import type { Log } from "../telemetry/log.ts";
import { Metrics } from "../telemetry/metrics.ts";

const MEMORY_STATE_BYTES = 64 * 1024 * 1024;
const MAX_TASKS_PER_CALLER = { onDisk: 1_000_000, inMemory: 10_000 };
/** How long a stepped clock is distrusted when deciding what may be forgotten: the longest retention of outcomes. */
const DISTRUST_MS = 86_400_000;

/** The newest configuration, and what it gives for sending. Long-lived parts read their limits through it. */
export interface Current {
  config(): Config;
  reach(): FollowerReach;
}

/** Everything that lasts as long as the process: state, connections and counters. A reload keeps all of it. */
export class Resources {
  readonly http = new HttpClient();
  readonly metrics = new Metrics();
  readonly revocation = new Revocation();
  readonly slots = { a2a: new ConcurrencyLimit(), native: new ConcurrencyLimit() };
  readonly preAuthBodies = new PreAuthBodyLimit();
  readonly forwards = new PendingForwards();
  readonly trustSources: TrustSources;
  readonly outside: ExternalAgents;
  readonly sink: LineSink | undefined;
  readonly audit: Audit;
  readonly calls: Calls;
  readonly valkey: Valkey | undefined;
  readonly replay: ReplayGuard;
  readonly rateCounts: RateCounts;
  readonly records: OwnershipStore;
  readonly events: EventLog | undefined;
  readonly hosted: { tasks: HostedTasks; runs: HandlerRuns } | undefined;
  readonly sending:
    | { outcomes: IdempotencyStore; continuations: Continuations; poller: RemoteTaskPoller | undefined }
    | undefined;
  readonly #working: Store;
  readonly #outcomeStore: Store | undefined;
  readonly #localRecords: SqlOwnershipStore;

  constructor(
    private readonly current: Current,
    private readonly paths: StatePaths,
    readonly log: Log,
    readonly clock: Clock,
  ) {
    const config = current.config();
    const { sidecar, a2a } = config;
    const time = new RetentionClock(clock, DISTRUST_MS);
    this.trustSources = new TrustSources({ http: this.http, log, clock });
    this.trustSources.configure(config);
    this.outside = new ExternalAgents(this.http, clock);

    prepareFolder(paths, sidecar.state_dir);
    this.#outcomeStore = paths.outcomes ? Store.open(paths.outcomes) : undefined;
    this.#working = paths.working ? Store.open(paths.working) : Store.inMemory(MEMORY_STATE_BYTES);
    this.sink = sidecar.telemetry.sink === "none" ? undefined : new LineSink(sidecar.telemetry.sink, log);
    this.audit = new Audit(this.sink, clock);
    const budget = new MemoryLimit(() =>
      Math.max(current.config().a2a?.max_request_body_bytes ?? 0, NATIVE_LIMITS.maxBytes),
    );
    this.calls = new Calls({ audit: this.audit, metrics: this.metrics, log, clock, budget });

    this.valkey = openValkey(current.config, log);
    this.replay = this.#openReplay(config);
    this.rateCounts = this.valkey ? new ValkeyRateCounts(this.valkey) : new MemoryRateCounts(clock);
    const retention = (): Retention => this.#retention();
    this.#localRecords = new SqlOwnershipStore(this.#working, retention, time);
    const shared = this.valkey && new ValkeyOwnershipStore(this.valkey, retention);
    this.records =
      shared && a2a?.profile === "hosted"
        ? withSharedContexts(this.#localRecords, shared)
        : (shared ?? this.#localRecords);

    this.events = a2a && a2a.profile !== "unary" ? new EventLog(this.#working, time) : undefined;
    if (this.events && a2a?.profile === "hosted") {
      const tasks = new HostedTasks(
        this.#working,
        this.#localRecords,
        this.events,
        () => this.#hostedSettings(),
        clock,
      );
      this.hosted = { tasks, runs: new HandlerRuns(tasks, log) };
    }
    if (this.#outcomeStore && paths.folder) {
      this.sending = {
        outcomes: new IdempotencyStore(this.#outcomeStore, () => this.#outcomeLimits(), time),
        continuations: new Continuations(join(paths.folder, "continuations.tmp"), clock),
        poller: this.events && new RemoteTaskPoller(this.#working, this.events, current.reach, { clock, log }),
      };
    }
  }

  /** Forgets whatever has passed its retention, in pieces that leave room for calls between them. */
  async sweep(): Promise<void> {
    const { events, sending } = this;
    const steps: [Store | undefined, () => boolean | undefined][] = [
      [this.#outcomeStore, () => sending?.outcomes.sweepNow()],
      [this.current.config().a2a && this.#working, () => this.#localRecords.sweepNow()],
      [events && this.#working, () => events?.sweepNow(this.#retention().retentionMs)],
    ];
    for (const [store, step] of steps) while (await store?.commit(step));
  }

  async close(): Promise<void> {
    this.sending?.poller?.stop();
    this.trustSources.stop();
    this.valkey?.close();
    this.sending?.continuations.close();
    await Promise.all([this.#outcomeStore?.close(), this.#working.close(), this.sink?.close()]);
  }

  #openReplay({ replay_protection: settings }: Config): ReplayGuard {
    const { valkey, clock } = this;
    if (valkey) return new ValkeyReplay(valkey, { quarantineMs: settings.cold_start_quarantine_seconds * 1000, clock });
    const journal = this.paths.working ? new ReplayJournal(this.#working, bootId()) : undefined;
    const current = this.current;
    return new MemoryReplay({
      maxEntries: settings.memory_max_entries,
      get shared(): boolean {
        return current.config().access !== undefined;
      },
      journal,
      clock,
    });
  }

  /** A reload never adds or removes this block, so whatever asks for it has it. */
  #a2a(): A2aSettings {
    return this.current.config().a2a as A2aSettings;
  }

  #retention(): Retention {
    const { retention, max_per_caller } = this.#a2a().tasks;
    const isBounded = !this.paths.working && !this.valkey;
    return {
      retentionMs: retention,
      maxPerOwner: max_per_caller ?? MAX_TASKS_PER_CALLER[isBounded ? "inMemory" : "onDisk"],
    };
  }

  #hostedSettings(): HostedSettings {
    const a2a = this.#a2a();
    const maxOpenPerCaller = Math.min(a2a.tasks.max_open_per_caller, this.#retention().maxPerOwner);
    return { label: a2a.ai_label || undefined, limits: bodyRulesOf(a2a).limits, maxOpenPerCaller };
  }

  #outcomeLimits(): OutcomeLimits {
    const egress = this.#a2a().egress_idempotency as NonNullable<A2aSettings["egress_idempotency"]>;
    return {
      retentionMs: egress.retention_seconds * 1000,
      maxEntries: egress.max_entries_per_pair,
      maxBodyBytes: egress.max_cached_response_body_bytes,
      maxReservedBytes: egress.max_reserved_cached_bytes_per_pair,
    };
  }
}

function prepareFolder({ folder, outcomes }: StatePaths, stateDir: string | undefined): void {
  if (stateDir) createStateDir(stateDir);
  const problem = (outcomes && stateFileProblem(outcomes)) || (folder && stateFolderProblem(folder));
  if (problem) throw new OperatorError(problem);
  if (folder) createStateDir(folder);
}

function openValkey(newest: () => Config, log: Log): Valkey | undefined {
  const { replay_protection: settings, agent } = newest();
  if (settings.backend !== "valkey" || !settings.url) return undefined;
  const options = {
    url: settings.url,
    ca: () => newest().sidecar.tls_ca_file?.content ?? systemRoots(),
    connectTimeoutMs: settings.connect_timeout_ms,
    operationTimeoutMs: settings.operation_timeout_ms,
    maxConnections: settings.max_connections,
    namespace: agent.spiffe_id,
  };
  return new Valkey(options, log);
}
