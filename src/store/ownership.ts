import type { TaskState } from "../a2a/objects.ts";

/** What the sidecar knows about a task that it guards. */
export interface TaskRecord {
  id: string;
  owner: string;
  /** Empty if the agent gave none. */
  contextId: string;
  /** Unspecified for an id that only a message has named. Such a task is owned, but never listed. */
  state: TaskState;
  /** The time of its status, in Unix milliseconds. */
  updatedAt: number;
}

/** Who is behind the messages of a task, apart from its owner. */
export interface TaskSenders {
  /** The fingerprints of the keys that authenticated them. */
  signingKeys: readonly string[];
  /** Who started or relayed their chains; see `authz/task-senders.ts`. */
  parties: readonly string[];
}

/** A task with more parties is canceled, because a block on one that is not kept would miss it. */
export const MAX_PARTIES = 256;

export interface ContextRecord {
  /** The agent's id of the context, as `contextKey` writes it. */
  id: string;
  owner: string;
  /** The id that its owner uses, if `id` is a private one. */
  chosenId: string | null;
}

export type Position = Pick<TaskRecord, "updatedAt" | "id">;

export interface TaskQuery {
  contextId?: string;
  state?: TaskState;
  /** Inclusive. */
  updatedSince?: number;
  /** Only the tasks that come after this one, going by `updatedAt` and then `id`, both descending. */
  after?: Position;
  limit: number;
}

export interface TaskPage {
  records: TaskRecord[];
  /** How many tasks match, before `after` and `limit` apply. */
  total: number;
}

export interface Retention {
  /** How long a task or a context is remembered after its last use. */
  retentionMs: number;
  /** For tasks and for contexts, each. Beyond it, that owner's least recently used one is forgotten. */
  maxPerOwner: number;
  /** Exempts contexts from both limits, where a forgotten one could not be told from a new one. */
  keepsContexts?: boolean;
}

export type SharedContexts = Pick<OwnershipStore, "claimContext">;

/**
 * Who owns which task and context. A write resolves once it would survive `kill -9`, and a store that fails throws
 * `ERR_STATE_STORE_UNAVAILABLE`.
 */
export interface OwnershipStore {
  /** Gives an unseen context to `owner`, atomically. Resolves to the owner that the context then has. */
  claimContext(owner: string, contextId: string, chosenId?: string): Promise<string>;
  /** The records that exist of these contexts. */
  contexts(ids: readonly string[]): Promise<ContextRecord[]>;
  task(id: string): Promise<TaskRecord | undefined>;
  /**
   * Adds or updates a task. False if it is another's. An unspecified state never replaces a known one. `senders` are
   * those of a message to it, and are added to those of earlier messages.
   */
  recordTask(record: TaskRecord, senders?: TaskSenders): Promise<boolean>;
  forgetTask(id: string): Promise<void>;

  page(owner: string, query: TaskQuery): Promise<TaskPage>;
  ownersWithOpenTasks(): Promise<string[]>;
  /** Up to `limit` of an owner's open tasks whose senders `matches` accepts. */
  openTasksSentBy(owner: string, matches: (senders: TaskSenders) => boolean, limit: number): Promise<TaskRecord[]>;
  /** Returns the function that releases the lock, or undefined if another message holds it. */
  lockTask(id: string): Promise<(() => void) | undefined>;
}
