import { createHash, randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { type CallContext, type ChainContext, type IncomingCall, verifyCall } from "./context.ts";
import { type Post, post, retrying, SidecarError } from "./loopback.ts";
import { pairingSecret } from "./pairing.ts";
import { resending } from "./resend.ts";
import type { DirectoryEntry, Part, RpcResponse, SendResult, SidecarEvent, Task, WorkerReply } from "./types.ts";

const ENVELOPE_SCHEMA = "aac.a2a.egress.v1";
const POLL_SECONDS = 25;
/** The rest of an older page of events is read again, because its tasks may have been canceled meanwhile. */
const FRESH_PAGE_MS = 1000;

/** Answers after which the same dispatch id and bytes may be sent again. */
const RETRYABLE =
  /^ERR_(EGRESS_DISPATCH_IN_PROGRESS|EGRESS_IDEMPOTENCY_SATURATED|STATE_STORE_UNAVAILABLE|AUDIT_UNAVAILABLE|OUTCOME_WITHHELD)$/;

export interface SidecarOptions {
  /** The loopback listener. Defaults to `AAC_SIDECAR_URL`, else `http://127.0.0.1:8080`. */
  url?: string;
  /** The pairing secret's file. Defaults to `AAC_INVOKE_AUTH_SECRET_FILE`. */
  secretFile?: string;
  secret?: Uint8Array | string;
  /** How long a call is retried while that is safe. Defaults to a minute. */
  retryForMs?: number;
}

export interface SendOptions {
  /**
   * Sends onward for the caller of a call that was received, within that caller's limits. Give the call's context, or its
   * `chain`. Without it, a new chain starts. Undefined throws, because a message must not drop its limits unasked.
   */
  continue?: Pick<CallContext, "chain" | "callId"> | Pick<ChainContext, "presenterTokenId" | "taskRef">;
  /** For a new chain. Defaults to the destination's class. */
  classOfAction?: string;
  /** For a new chain: the person who asked. Defaults to the agent itself. */
  human?: { iss: string; sub: string; authTime?: number };
  /** For a new chain: that person's access token. The sidecar verifies it, and never passes it on. */
  humanToken?: string;
  taskRef?: string;
  /** May add a name or narrow a number. */
  predicates?: Record<string, string | number>;
  /** A lower-case UUID v4. Store it first, and the same call is safe to make again after a crash. */
  dispatchId?: string;
  traceparent?: string;
  signal?: AbortSignal;
}

export interface MessageOptions extends SendOptions {
  taskId?: string;
  contextId?: string;
}

/** The metadata with which a final message or task reports what the agent itself spent, in minor units. */
export function spent(amount: bigint | number | string): { "aac/spent": string } {
  return { "aac/spent": String(amount) };
}

/** The id under which the sidecar keeps a caller, and its chain's task reference. */
function callerOf(given: SendOptions["continue"]): { id?: string; taskRef?: string } {
  if (given && "presenterTokenId" in given) return { id: given.presenterTokenId, taskRef: given.taskRef };
  return given?.chain ? callerOf(given.chain) : { id: given?.callId };
}

/** The peer's agent answered with a JSON-RPC error. */
export class A2aError extends Error {
  override readonly name = "A2aError";

  constructor(
    readonly code: number,
    message: string,
    readonly data?: unknown[],
  ) {
    super(message);
  }
}

function resultOf<Result>({ result, error }: RpcResponse<Result>): Result {
  if (result === undefined)
    throw new A2aError(error?.code ?? -32603, error?.message ?? "The reply has no result.", error?.data);
  return result;
}

/** Whatever the library fills in follows from the dispatch id, so that a repeated call has the same bytes. */
function derivedId(dispatchId: string, purpose: string): string {
  return createHash("sha256").update(`${purpose} ${dispatchId}`).digest("hex").slice(0, 32);
}

/** An agent's view of the sidecar beside it. */
export class Sidecar {
  readonly #url: string;
  readonly #secret: Uint8Array;
  readonly #retryForMs: number;
  readonly #classes = new Map<string, string>();

  constructor({
    url,
    secret,
    secretFile = process.env.AAC_INVOKE_AUTH_SECRET_FILE,
    retryForMs = 60_000,
  }: SidecarOptions = {}) {
    const content = secret ?? (secretFile ? readFileSync(secretFile) : undefined);
    if (content === undefined)
      throw new Error("Give the pairing secret as `secretFile`, or set AAC_INVOKE_AUTH_SECRET_FILE.");
    this.#secret = pairingSecret(content);
    this.#url = url ?? process.env.AAC_SIDECAR_URL ?? "http://127.0.0.1:8080";
    if (!/^http:\/\//.test(this.#url) || !URL.canParse(this.#url)) {
      throw new Error("Give `url` as the http:// address of the sidecar's loopback listener.");
    }
    this.#retryForMs = retryForMs;
  }

  /** Checks that a call to the agent's handler is from the sidecar, and returns its context. Throws `PairingError`. */
  verify(call: IncomingCall): CallContext {
    return verifyCall(this.#secret, call);
  }

  /** Sends one A2A request and returns the peer's response. It arrives at most once, however often it is retried. */
  async dispatch<Result = SendResult>(
    destination: string,
    request: { method: string; params: unknown; id?: string | number },
    options: SendOptions = {},
  ): Promise<RpcResponse<Result>> {
    const { dispatchId = randomUUID(), traceparent, signal } = options;
    const body = {
      schema_version: ENVELOPE_SCHEMA,
      dispatch_id: dispatchId,
      destination_profile: destination,
      task_ref: callerOf(options.continue).taskRef ?? options.taskRef ?? `a2a-${derivedId(dispatchId, "task")}`,
      authority: await this.#authority(destination, options),
      additional_predicates: options.predicates ?? {},
      a2a_request: { jsonrpc: "2.0", id: request.id ?? 1, method: request.method, params: request.params },
    };
    const headers = {
      "x-aac-envelope-schema": ENVELOPE_SCHEMA,
      ...(traceparent && { traceparent }),
      ...(options.humanToken !== undefined && { "x-aac-human-token": options.humanToken }),
    };
    try {
      const send = (id: string): Promise<unknown> =>
        this.#safely({ path: "/v1/agent/a2a/dispatch", body: { ...body, dispatch_id: id }, headers, signal });
      const answer = await resending(dispatchId, send, this.#retryForMs, signal);
      const { a2a_response: response, spent } = answer as { a2a_response: RpcResponse<Result>; spent?: string };
      return { ...response, spent } as RpcResponse<Result>;
    } catch (error) {
      if (error instanceof SidecarError) error.dispatchId = dispatchId;
      throw error;
    }
  }

  /** Sends a message and waits for the answer. Throws `SidecarError` or `A2aError`. */
  send(destination: string, content: string | Part[], options: MessageOptions = {}): Promise<SendResult> {
    return this.#sendMessage(destination, content, options, undefined);
  }

  /** Sends a message without waiting. While its task is open, `a2a.sent_task.updated` events follow it. */
  async sendTask(destination: string, content: string | Part[], options: MessageOptions = {}): Promise<Task> {
    const { task, message } = await this.#sendMessage(destination, content, options, { returnImmediately: true });
    // An agent may answer at once with a message, which reads here as a task that is already complete.
    return (
      task ?? {
        id: message?.taskId ?? "",
        contextId: message?.contextId,
        status: { state: "TASK_STATE_COMPLETED", message },
      }
    );
  }

  async getTask(destination: string, id: string, options: SendOptions = {}): Promise<Task> {
    return resultOf(await this.dispatch<Task>(destination, { method: "GetTask", params: { id } }, options));
  }

  /**
   * Records a payment against the budget of a call, before the agent makes it. Resolves to what is left, or throws
   * `ERR_BUDGET_EXCEEDED`. Calls with the same `id` count once, so give one that survives a crash, such as an order number.
   */
  async spend(
    context: Pick<CallContext, "chain" | "callId">,
    amount: bigint | number | string,
    id: string = randomUUID(),
  ): Promise<bigint> {
    const callerId = callerOf(context).id;
    if (!callerId) throw new SidecarError("ERR_BUDGET_EXCEEDED", "The caller granted no amount.", 409);
    const answer = await this.#safely({
      path: "/v1/agent/spend",
      body: { presenter_token_id: callerId, id, amount: String(amount) },
    });
    return BigInt((answer as { left: string }).left);
  }

  /** Answers a hosted task. It is repeated only if the sidecar cannot have received it. */
  async replyToTask(taskId: string, reply: WorkerReply): Promise<{ task: Task; waiting_id?: string }> {
    const call = { path: `/v1/agent/tasks/${encodeURIComponent(taskId)}/reply`, body: reply };
    const answer = await retrying(
      () => post(this.#url, this.#secret, call),
      (error) => error.code === "ECONNREFUSED",
      this.#retryForMs,
    );
    return answer as { task: Task; waiting_id?: string };
  }

  /** Every event after the cursor, or from the oldest, in order. It outlasts restarts of the sidecar. */
  async *events({ after, signal }: { after?: string; signal?: AbortSignal } = {}): AsyncGenerator<SidecarEvent> {
    for (let cursor = after; !signal?.aborted; ) {
      const call = { path: "/v1/agent/events", body: { after: cursor, wait_seconds: POLL_SECONDS }, signal };
      const page = await this.#safely(call, Number.POSITIVE_INFINITY).catch((error: unknown) => {
        if (!signal?.aborted) throw error;
        return { events: [], cursor };
      });
      const { events, cursor: next } = page as { events: SidecarEvent[]; cursor: string };
      const readAt = performance.now();
      cursor = next;
      for (const event of events) {
        yield event;
        if (event === events.at(-1) || performance.now() - readAt < FRESH_PAGE_MS) continue;
        cursor = event.id;
        break;
      }
    }
  }

  /** Whom this agent may call. */
  async peers({ signal }: { signal?: AbortSignal } = {}): Promise<DirectoryEntry[]> {
    return ((await this.#safely({ path: "/v1/agent/peers", body: {}, signal })) as { peers: DirectoryEntry[] }).peers;
  }

  /** The destination of this name, unless there is none or this agent may not call it. */
  async peer(name: string, { signal }: { signal?: AbortSignal } = {}): Promise<DirectoryEntry | undefined> {
    const answer = await this.#safely({ path: "/v1/agent/peers", body: { name }, signal });
    return (answer as { peers: DirectoryEntry[] }).peers[0];
  }

  #safely(call: Post, forMs: number = this.#retryForMs): Promise<unknown> {
    const isRetryable = ({ status, code }: SidecarError): boolean => status === 0 || RETRYABLE.test(code);
    return retrying(() => post(this.#url, this.#secret, call), isRetryable, forMs, call.signal);
  }

  async #sendMessage(
    destination: string,
    content: string | Part[],
    options: MessageOptions,
    configuration: unknown,
  ): Promise<SendResult> {
    const { dispatchId = randomUUID(), taskId, contextId } = options;
    const parts = typeof content === "string" ? [{ text: content }] : content;
    const message = { messageId: derivedId(dispatchId, "message"), role: "ROLE_USER", taskId, contextId, parts };
    const request = { method: "SendMessage", params: { message, configuration } };
    const response = await this.dispatch(destination, request, { ...options, dispatchId });
    return { ...resultOf(response), spent: response.spent };
  }

  async #authority(destination: string, options: SendOptions): Promise<unknown> {
    if ("continue" in options) {
      const { id } = callerOf(options.continue);
      if (id) return { mode: "continue", presenter_token_id: id };
      throw new TypeError(
        "There is no chain to continue, as with an API key's call. Leave `continue` out to start one.",
      );
    }
    if (!options.classOfAction && !this.#classes.has(destination)) {
      for (const { name, class_of_action } of await this.peers(options))
        if (class_of_action) this.#classes.set(name, class_of_action);
    }
    const { iss, sub, authTime = 0 } = options.human ?? { iss: "https://agent.invalid", sub: "agent" };
    return {
      mode: "originate",
      // With no class to name, the sidecar's refusal says whether the destination or the class is the trouble.
      class_of_action: options.classOfAction ?? this.#classes.get(destination) ?? "default",
      human_originator: { iss, sub, auth_time_unix_seconds: authTime },
    };
  }
}
