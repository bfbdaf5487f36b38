/** A limit that fills up with use. Limits on the size of one request are not of this kind. */
export interface Limit {
  /** What is counted. The name of a holder, such as a caller, may follow it. */
  counts: string;
  /** The setting that sets the limit. Absent where it is fixed. */
  setting?: string;
  /** What happens at the limit, and what the operator can do before then. */
  advice: string;
  /** One organization gets only three quarters of such a limit (`lib/fair-share.ts`), so it is near sooner. */
  isShared?: boolean;
}

/** Every limit that the operator is warned of. The names are public: they are in the log, the metrics and `--json`. */
export const LIMITS = {
  concurrency: {
    counts: "Calls in progress",
    setting: "a2a.max_concurrent_requests",
    advice: "Further calls will be refused. Raise the setting, or make the agent answer sooner.",
    isShared: true,
  },
  native_deliveries: {
    counts: "Native deliveries in progress",
    advice: "Further deliveries will be refused. Make the agent answer sooner, or add a replica.",
    isShared: true,
  },
  memory: {
    counts: "Bytes of messages in memory",
    setting: "follows from a2a.max_request_body_bytes",
    advice: "Further large messages will be refused. Raise the setting, or add a replica.",
    isShared: true,
  },
  site_memory: {
    counts: "Bytes of all agents' messages in memory",
    setting: "follows from a2a.max_request_body_bytes",
    advice: "Further large messages will be refused. Raise the setting, or add a replica.",
    isShared: true,
  },
  unauthenticated_bodies: {
    counts: "Large bodies arriving from senders that are not known yet",
    advice: "The slowest will be cut off. Find out who sends them in the audit.",
  },
  idle_connections: {
    counts: "Idle connections",
    setting: "follows from the limit on open files",
    advice: "The most silent will be closed. Raise the limit on open files if they are honest callers'.",
  },
  audit_backlog: {
    counts: "Bytes of audit events that wait for the sink",
    advice: "Further events will be dropped, and their calls refused. Repair sidecar.telemetry.sink.",
  },
  replay: {
    counts: "Remembered proofs",
    setting: "replay_protection.memory_max_entries",
    advice: "Peers' calls will be refused. Raise the setting, or use PostgreSQL or Valkey.",
    isShared: true,
  },
  rate: {
    counts: "Messages in this period",
    advice: "Further messages will be refused until the period ends. Raise the rate if they are wanted.",
  },
  outcomes: {
    counts: "Retained outcomes of sends",
    advice:
      "All sending will stop. Raise max_entries_per_pair and max_reserved_cached_bytes_per_pair, or lower retention_seconds.",
  },
  budget: {
    counts: "Spent or reserved in this period",
    advice: "Larger amounts will be refused until the period ends. Raise the budget if they are wanted.",
  },
  forwards: {
    counts: "Native forwards that have not ended",
    advice: "Native deliveries will be refused. See `aac-sidecar doctor` for the destination that is down.",
  },
  forward_bytes: {
    counts: "Bytes of native forwards that have not ended",
    advice: "Native deliveries will be refused. See `aac-sidecar doctor` for the destination that is down.",
  },
  disk: {
    counts: "Bytes used of the last room for new work",
    advice: "New work will be refused. Enlarge the disk, move old audit files away, or lower a2a.tasks.retention.",
  },
  storage: {
    counts: "Stored bytes",
    setting: "a2a.tasks.max_bytes_per_organization",
    advice: "That organization's new messages will be refused. Raise the setting, or lower a2a.tasks.retention.",
  },
  open_tasks: {
    counts: "Open tasks",
    setting: "a2a.tasks.max_open_per_caller",
    advice: "That caller's new tasks will be refused. Finish or cancel some, or raise the setting.",
  },
  tasks: {
    counts: "Remembered tasks",
    setting: "a2a.tasks.max_per_caller",
    advice: "That caller's oldest tasks will be forgotten. Raise the setting, or lower a2a.tasks.retention.",
  },
  contexts: {
    counts: "Remembered contexts",
    setting: "a2a.tasks.max_per_caller",
    advice: "That caller's oldest contexts will be forgotten. Raise the setting, or lower a2a.tasks.retention.",
  },
  task_messages: {
    counts: "Messages",
    advice: "The task will take no more. Have its caller start a new one.",
  },
  task_questions: {
    counts: "Waiting questions and approvals",
    advice: "The agent will not be able to ask more. Have some answered first.",
  },
  repeat_replies: {
    counts: "Bytes of replies kept for the repeats",
    advice: "That organization's repeats will get an error instead of the first reply. Lower a2a.repeat_window.",
  },
  followed_tasks: {
    counts: "Sent tasks that are followed",
    advice: "The agent will get no events for further ones. Cancel those that it no longer needs.",
  },
  kept_authority: {
    counts: "Bytes of authority kept for the agent to continue",
    advice: "That organization's oldest will be forgotten. Lower a2a.continuation_authority.retention_seconds.",
  },
  webhooks: {
    counts: "Webhooks in use",
    advice: "That caller's new webhooks will be refused. Have it delete some.",
  },
  push_bytes: {
    counts: "Bytes of undelivered notifications",
    advice: "That caller's new webhooks will be refused. Have it repair or delete those that fail.",
  },
  push_queue: {
    counts: "Notifications that wait for one webhook",
    advice: "One notification with the whole task will replace them. Have the caller repair its webhook.",
  },
  push_queue_bytes: {
    counts: "Bytes of notifications that wait for one webhook",
    advice: "One notification with the whole task will replace them. Have the caller repair its webhook.",
  },
} as const satisfies Record<string, Limit>;

export type LimitName = keyof typeof LIMITS;
