import type { Answer } from "../a2a/answer.ts";
import type { A2aOperation, Operation } from "../a2a/operation.ts";
import type { Webhook } from "../a2a/push-config.ts";
import type { Principal } from "../authz/principal.ts";
import type { Call } from "../http/call.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { MemoryReservation } from "../limits/memory.ts";
import type { KeptCaller } from "../store/callers.ts";
import type { EvidenceEntry } from "../store/evidence.ts";
import type { TaskRecord } from "../store/ownership.ts";
import type { Handled } from "./native/backend.ts";
import type { FirstCopy } from "./proxy/repeats.ts";

/** An operation that has passed authentication, authorization and ownership. */
export interface BackendCall<Op extends Operation> {
  call: Call;
  principal: Principal;
  operation: Op;
  memory: MemoryReservation;
  /** What the agent may do for the caller is kept under this record. */
  caller: KeptCaller;
  /** What the agent is told: the verified context and the trace context. It is filled in before `run`. */
  headers: Record<string, string>;
  /** The webhook that the message brought. It is no longer in `operation`. */
  webhook?: Webhook;
  /** The record of a new message, for a backend that stores it together with its task. */
  evidence?: EvidenceEntry;
  /** Set for a new message to a proxied agent, if its repeats are recognized. */
  firstCopy?: FirstCopy;
  /** Set for a new message to a hosted agent, which stores it with the task. */
  idempotencyKey?: Buffer;
  /** Lets copies of the message go on. Call it as soon as `findDuplicate` would find this one. */
  releaseCopies?(): void;
  /** Lets the next message to the same task go on before this call has ended. */
  releaseTask?(): void;
}

/** An operation whose ownership has not been checked. */
export type DeciderCall<Op extends Operation> = Pick<BackendCall<Op>, "call" | "principal" | "operation" | "memory">;

/** Native delivery adds what the agent decided, for the audit. */
export type BackendAnswer = Answer & { handled?: Handled };

/** What does the work behind the inbound pipeline, which calls these methods in this order. */
export interface Backend<Op extends Operation> {
  /** Answers a caller that may decide an approval of the task that it names, although it does not own that task. */
  answerDecider?(call: DeciderCall<Op>): Promise<Answer | undefined>;
  /**
   * Waits while another copy of a message is in progress within `scope`. If one was delivered, gives the function that answers without
   * delivering the message again.
   */
  findDuplicate?(call: BackendCall<Op>, scope: unknown): Promise<(() => Promise<Answer>) | undefined>;
  /** Throws if a new message would be refused, so that it uses up no quota. */
  check?(call: BackendCall<Op>): Promise<void>;
  run(call: BackendCall<Op>): Promise<BackendAnswer>;
}

export interface A2aBackend extends Backend<A2aOperation> {
  /** Cancels a task whose owner lost access. Resolves to whether it is now closed. */
  revoke(task: TaskRecord): Promise<boolean>;
  /** Reads a task on behalf of its owner's webhooks. Absent where the backend queues each change itself. */
  readForWebhooks?(method: "GetTask" | "SubscribeToTask", task: TaskRecord, lifetime: Lifetime): Promise<Answer>;
}
