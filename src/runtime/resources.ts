import { join } from "node:path";
import { Lobby } from "../access/lobby.ts";
import { createStateDir } from "../access/policy.ts";
import { ValkeyRateCounts } from "../access/rate-counts-valkey.ts";
import { MemoryRateCounts, type RateCounts } from "../access/rate-limits.ts";
import { Slots } from "../access/slots.ts";
import { Watchlist } from "../access/watchlist.ts";
import { Continuations } from "../authority/continuations.ts";
import type { ReplayGuard } from "../authority/replay.ts";
import { bootId, ReplayJournal } from "../authority/replay-journal.ts";
import { MemoryReplay } from "../authority/replay-memory.ts";
import { ValkeyReplay } from "../authority/replay-valkey.ts";
import type { Clock } from "../clock.ts";
import { bodyRulesOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import type { A2aSettings } from "../config/schema.ts";
import { OperatorError } from "../errors.ts";
import { NATIVE_LIMITS } from "../native/body.ts";
import { PendingForwards } from "../native/forwarder.ts";
import { Follower, type FollowerReach } from "../outbound/follower.ts";
import { type OutcomeLimits, Outcomes } from "../outbound/outcomes.ts";
import { stateFileProblem } from "../state/open.ts";
import { RetentionClock } from "../state/retention-clock.ts";
import { Store } from "../state/store.ts";
import { Valkey } from "../state/valkey.ts";
import { EventLog } from "../tasks/events.ts";
import { HandlerRuns } from "../tasks/hosted/handler-runs.ts";
import { type HostedSettings, HostedTasks } from "../tasks/hosted/tasks.ts";
import type { OwnerRecords, Retention } from "../tasks/records.ts";
import { withSharedContexts } from "../tasks/records-hosted.ts";
import { SqliteOwnerRecords } from "../tasks/records-sqlite.ts";
import { ValkeyOwnerRecords } from "../tasks/records-valkey.ts";
import { Audit } from "../telemetry/audit.ts";
import type { Log } from "../telemetry/log.ts";
import { Metrics } from "../telemetry/metrics.ts";
import { LineSink } from "../telemetry/sink.ts";
import { ByteBudget } from "../transport/byte-budget.ts";
import { Calls } from "../transport/call.ts";
import { HttpClient, systemRoots } from "../transport/http.ts";
import { OutsideAgents } from "../transport/outside.ts";
import { type StatePaths, stateFolderProblem } from "./state-paths.ts";
import { TrustSources } from "./trust-sources.ts";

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
  readonly watchlist = new Watchlist();
  readonly slots = { a2a: new Slots(), native: new Slots() };
  readonly lobby = new Lobby();
  readonly forwards = new PendingForwards();
  readonly trustSources: TrustSources;
  readonly outside: OutsideAgents;
  readonly sink: LineSink | undefined;
  readonly audit: Audit;
  readonly calls: Calls;
  readonly valkey: Valkey | undefined;
  readonly replay: ReplayGuard;
  readonly rateCounts: RateCounts;
  readonly records: OwnerRecords;
  readonly events: EventLog | undefined;
  readonly hosted: { tasks: HostedTasks; runs: HandlerRuns } | undefined;
  readonly sending: { outcomes: Outcomes; continuations: Continuations; follower: Follower | undefined } | undefined;
  readonly #working: Store;
  readonly #outcomeStore: Store | undefined;
  readonly #localRecords: SqliteOwnerRecords;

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
    this.outside = new OutsideAgents(this.http, clock);

    prepareFolder(paths, sidecar.state_dir);
    this.#outcomeStore = paths.outcomes ? Store.open(paths.outcomes) : undefined;
    this.#working = paths.working ? Store.open(paths.working) : Store.inMemory(MEMORY_STATE_BYTES);
    this.sink = sidecar.telemetry.sink === "none" ? undefined : new LineSink(sidecar.telemetry.sink, log);
    this.audit = new Audit(this.sink, clock);
    const budget = new ByteBudget(() =>
      Math.max(current.config().a2a?.max_request_body_bytes ?? 0, NATIVE_LIMITS.maxBytes),
    );
    this.calls = new Calls({ audit: this.audit, metrics: this.metrics, log, clock, budget });

    this.valkey = openValkey(current.config, log);
    this.replay = this.#openReplay(config);
    this.rateCounts = this.valkey ? new ValkeyRateCounts(this.valkey) : new MemoryRateCounts(clock);
    const retention = (): Retention => this.#retention();
    this.#localRecords = new SqliteOwnerRecords(this.#working, retention, time);
    const shared = this.valkey && new ValkeyOwnerRecords(this.valkey, retention);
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
        outcomes: new Outcomes(this.#outcomeStore, () => this.#outcomeLimits(), time),
        continuations: new Continuations(join(paths.folder, "continuations.tmp"), clock),
        follower: this.events && new Follower(this.#working, this.events, current.reach, { clock, log }),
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
    this.sending?.follower?.stop();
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
