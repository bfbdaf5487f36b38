import { join } from "node:path";
import { capabilitiesOf } from "../a2a/capabilities.ts";
import type { ReplayGuard } from "../authority/replay.ts";
import { Callers } from "../authz/callers.ts";
import { readReferences } from "../backends/hosted/earlier-turns.ts";
import { HandlerRuns } from "../backends/hosted/handler-runs.ts";
import type { HostedSettings } from "../backends/hosted/task-change.ts";
import { HostedTasks } from "../backends/hosted/tasks.ts";
import { bodyRulesOf, classesOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import { type A2aSettings, MAX_TASKS_PER_CALLER } from "../config/schema.ts";
import type { StatePaths } from "../config/state-paths.ts";
import { RemoteTaskPoller } from "../egress/task-poller.ts";
import { StorageQuota } from "../limits/storage-quota.ts";
import type { UsageMonitor } from "../limits/usage.ts";
import type { AgentContext, SendingState } from "../pipeline/context.ts";
import { pollerContext } from "../pipeline/polling.ts";
import { taskRecords } from "../pipeline/task-records.ts";
import { CALLERS_SCHEMA } from "../store/callers.ts";
import { lastUseOf } from "../store/clock-record.ts";
import type { Database } from "../store/database.ts";
import { DECIDERS_SCHEMA } from "../store/deciders.ts";
import { EVENTS_SCHEMA, EventLog, type TaskReader } from "../store/events.ts";
import { EVIDENCE_SCHEMA, EvidenceStore } from "../store/evidence.ts";
import { FORWARDS_SCHEMA, ForwardStore } from "../store/forwards.ts";
import { HOSTED_TASKS_SCHEMA, HostedTaskRows } from "../store/hosted-tasks.ts";
import { IdempotencyStore, type OutcomeLimits } from "../store/idempotency.ts";
import type { Leases } from "../store/leases.ts";
import { Ledger } from "../store/ledger.ts";
import { LEDGER_SCHEMA } from "../store/ledger-rows.ts";
import type { OwnershipStore, Retention } from "../store/ownership.ts";
import { OWNERSHIP_SCHEMA } from "../store/ownership-schema.ts";
import { SqlOwnershipStore } from "../store/ownership-sql.ts";
import { PushStore } from "../store/push.ts";
import { PUSH_SCHEMA } from "../store/push-schema.ts";
import type { RateCounts } from "../store/rate-counts.ts";
import {
  DEFAULT_REPEAT_WINDOW_MS,
  MAX_REPLY_BYTES,
  RECEIVED_MESSAGES_SCHEMA,
  REPLY_SHARE_OF_QUOTA,
  ReceivedMessages,
} from "../store/received-messages.ts";
import { SENT_TASKS_SCHEMA, SentTaskStore } from "../store/sent-tasks.ts";
import { SqliteDatabase } from "../store/sqlite/database.ts";
import { STORED_BYTES_SCHEMA, StoredBytes } from "../store/stored-bytes.ts";
import type { Valkey } from "../store/valkey/client.ts";
import { ValkeyContexts } from "../store/valkey/contexts.ts";
import { withSharedContexts } from "../store/valkey/shared-contexts.ts";
import type { HostServices } from "./agent.ts";
import { closeAfter, openPostgres, openSqlite } from "./engines.ts";
import { defaultQuotaOf } from "./storage.ts";

/** An agent's stores. They last as long as the agent does, and read their limits from the newest configuration. */
export interface AgentState {
  /** Whether it is on disk, as opposed to in memory. */
  isDurable: boolean;
  /** Whether other replicas have the same stores. */
  isShared: boolean;
  /** For the operator's queries across owners. Everything else goes through a store. */
  database: Database;
  /** The databases that are files of this process, which a backup must take at one moment. */
  sqliteFiles: SqliteDatabase[];
  valkey: Valkey | undefined;
  leases: Leases;
  replay: ReplayGuard;
  rateCounts: RateCounts;
  ownership: OwnershipStore;
  ledger: Ledger;
  callers: Callers;
  forwards: ForwardStore;
  /** Absent where the sidecar keeps the tasks, which remember their own messages. */
  received: ReceivedMessages | undefined;
  events: EventLog | undefined;
  hosted: { tasks: HostedTasks; runs: HandlerRuns } | undefined;
  push: PushStore | undefined;
  evidence: EvidenceStore | undefined;
  quota: StorageQuota | undefined;
  sending: SendingState | undefined;
  /** How long tasks and contexts are remembered, and how many for each caller. */
  retention(): Retention;
  /** Whether anything must happen without a request. An added agent gets background work only while this is so. */
  hasPendingWork(): Promise<boolean>;
  /** Forgets whatever has passed its retention. */
  sweep(): Promise<void>;
  close(): Promise<void>;
}

/** The newest configuration of an agent, and what follows from it. */
export interface Current {
  config(): Config;
  context(): AgentContext;
  /** Since when, in Unix seconds, this process alone has served the site. */
  servedSince?: number;
}

export async function openState(
  current: Current,
  paths: StatePaths,
  host: Pick<HostServices, "log" | "clock" | "clockRecord" | "memoryState" | "usage" | "database" | "disk">,
): Promise<AgentState> {
  const { log, clock, clockRecord } = host;
  const { a2a, added } = current.config();
  const { openTasks, hostsTasks, vendorContract } = capabilitiesOf(a2a?.profile);
  const { time } = clockRecord;
  const surroundings = {
    config: current.config,
    servedSince: current.servedSince,
    localRateCounts: host.memoryState.rateCounts,
    clockRecord,
    log,
    clock,
  };
  const engines = await (host.database
    ? openPostgres(host.database.agent(current.config().added?.name), surroundings)
    : openSqlite(paths, surroundings));
  // An added agent is opened again after a failure, so its databases must not stay locked.
  const failed = (error: unknown): Promise<never> => closeAfter(error, [engines.outcomes, engines.database]);
  const { database, outcomes, leases, feed, valkey, replay, rateCounts } = engines;
  const { isShared } = database;
  const schemas = [
    OWNERSHIP_SCHEMA,
    LEDGER_SCHEMA,
    CALLERS_SCHEMA,
    FORWARDS_SCHEMA,
    a2a && !hostsTasks && RECEIVED_MESSAGES_SCHEMA,
    openTasks && EVENTS_SCHEMA,
    openTasks && PUSH_SCHEMA,
    openTasks && EVIDENCE_SCHEMA,
    openTasks && STORED_BYTES_SCHEMA,
    hostsTasks && HOSTED_TASKS_SCHEMA,
    hostsTasks && DECIDERS_SCHEMA,
    openTasks && outcomes && SENT_TASKS_SCHEMA,
  ];
  for (const schema of schemas) if (schema) await database.migrate(schema).catch(failed);

  // A reload never adds or removes the a2a block, so every store that asks for it has it.
  const settings = (): A2aSettings => current.config().a2a as A2aSettings;
  const medium = paths.working || isShared ? "onDisk" : "inMemory";
  const retention = (): Retention => ({
    retentionMs: settings().tasks.retention,
    maxPerOwner: settings().tasks.max_per_caller ?? MAX_TASKS_PER_CALLER[valkey ? "onDisk" : medium],
    // Memory is bounded and is lost at each stop, so only a disk can keep an owner for good.
    keepsContexts: vendorContract && medium === "onDisk",
  });
  const local = new SqlOwnershipStore(database, retention, time, leases);
  const shared = valkey && !isShared ? new ValkeyContexts(valkey) : undefined;
  const defaultQuota = defaultQuotaOf(current.config());
  const quotaBytes = (): number => settings().tasks.max_bytes_per_organization ?? defaultQuota;
  const maxReplyBytes = (): number => Math.min(MAX_REPLY_BYTES[medium], Math.ceil(quotaBytes() * REPLY_SHARE_OF_QUOTA));
  const received =
    a2a && !hostsTasks ? new ReceivedMessages(database, leases, time, maxReplyBytes, host.disk) : undefined;
  const reader: TaskReader = {
    references: (tx, references) => readReferences(new HostedTaskRows(tx), references, bodyRulesOf(settings()).limits),
    admits(owner, senders) {
      const { authorizer } = current.context();
      return authorizer.admitsOwner(owner) && authorizer.admitsSenders(owner, senders);
    },
  };
  const events = openTasks ? new EventLog(database, time, reader) : undefined;
  const push = openTasks ? new PushStore(database, hostsTasks, clock, time) : undefined;
  const evidence = openTasks ? new EvidenceStore(database, time) : undefined;
  const storedBytes = openTasks ? new StoredBytes(database, time, () => retention().retentionMs) : undefined;
  const quota = storedBytes && new StorageQuota(storedBytes, quotaBytes, host.usage, clock);
  const isPushOn = (): boolean => settings().push.allowed_origins.length > 0;
  const ledger = new Ledger(
    database,
    time,
    clock,
    () => current.config().a2a?.tasks.retention ?? 0,
    (settlements) => {
      if (settlements.length === 0) return;
      const { audit, auditEvents } = current.context();
      void audit.record(...settlements.map((settlement) => auditEvents.budget(settlement)));
    },
  );
  const forwards = new ForwardStore(database, ledger, clock);
  // Replicas keep every chain in the ledger, so that the agent can continue it through any of them.
  const scratch =
    outcomes && !isShared
      ? host.memoryState.continuations(join(paths.folder as string, "continuations.tmp"))
      : undefined;
  const tasks =
    events && hostsTasks
      ? new HostedTasks(
          { database, feed, leases, time },
          local,
          events,
          ledger,
          () => hostedSettings(settings(), retention(), host.usage),
          clock,
          taskRecords(current.context),
          () => (isPushOn() ? push : undefined),
        )
      : undefined;

  const sending = outcomes && {
    idempotency: await IdempotencyStore.open(outcomes, () => outcomeLimits(settings()), time).catch(failed),

    poller:
      events &&
      new RemoteTaskPoller(
        new SentTaskStore(database, events),
        leases,
        () => pollerContext(current.context()),
        clock,
        time,
        log,
      ),
  };

  // The first agent is open for as long as the site is, so it keeps the record for all.
  if (!added) await clockRecord.open(database, () => lastUseOf(database, outcomes)).catch(failed);

  const ownership = shared ? withSharedContexts(local, shared) : local;
  return {
    isDurable: paths.folder !== undefined,
    isShared,
    database,
    sqliteFiles: [database, outcomes].filter((one) => one instanceof SqliteDatabase).filter(({ path }) => path),
    valkey,
    leases,
    replay,
    rateCounts,
    ownership,
    ledger,
    callers: new Callers(ledger, scratch),
    forwards,
    received,
    events,
    hosted: tasks && { tasks, runs: new HandlerRuns(tasks, log, clock) },
    push,
    evidence,
    quota,
    sending,
    retention,
    async hasPendingWork() {
      if (openTasks && (await ownership.ownersWithOpenTasks()).length > 0) return true;
      if ((await forwards.totals()).count > 0) return true;
      return (await push?.hasWork()) || (await sending?.poller?.hasTasks()) || false;
    },
    async sweep() {
      await push?.webhooks.sweep(isPushOn());
      await sending?.idempotency.sweep();
      if (a2a) await local.sweep();
      await ledger.sweep(longestPeriodMs(current.config()));
      await received?.sweep(settings().repeat_window || DEFAULT_REPEAT_WINDOW_MS);
      await evidence?.sweep(retention().retentionMs);
      await storedBytes?.sweep();
      await engines.sweep();
      await events?.sweep(retention().retentionMs);
    },
    async close() {
      sending?.poller?.stop();
      valkey?.close();
      received?.releaseIfIdle();
      scratch?.closeIfExpired();
      if (!added) await clockRecord.close();
      // A store that is away must not keep the others from closing.
      await quota?.save().catch(() => {});
      await Promise.all([outcomes?.close(), database.close()]);
    },
  };
}

function longestPeriodMs(config: Config): number {
  return Math.max(0, ...[...classesOf(config).values()].map(({ budget }) => budget?.periodMs ?? 0));
}

function hostedSettings(a2a: A2aSettings, { maxPerOwner }: Retention, usage: UsageMonitor): HostedSettings {
  const maxOpenPerCaller = Math.min(a2a.tasks.max_open_per_caller, maxPerOwner);
  return { label: a2a.ai_label || undefined, limits: bodyRulesOf(a2a).limits, usage, maxOpenPerCaller };
}

function outcomeLimits(a2a: A2aSettings): OutcomeLimits {
  const egress = a2a.egress_idempotency as NonNullable<A2aSettings["egress_idempotency"]>;
  return {
    retentionMs: egress.retention_seconds * 1000,
    maxEntries: egress.max_entries_per_pair,
    maxBodyBytes: egress.max_cached_response_body_bytes,
    maxReservedBytes: egress.max_reserved_cached_bytes_per_pair,
  };
}
