import type { CallContext } from "./context.ts";

/** Exactly one of `text`, `data`, `raw` (base64) and `url`. */
export interface Part {
  text?: string;
  data?: unknown;
  raw?: string;
  url?: string;
  mediaType?: string;
  filename?: string;
  metadata?: Record<string, unknown>;
}

export interface Message {
  messageId: string;
  role: string;
  parts: Part[];
  taskId?: string;
  contextId?: string;
  metadata?: Record<string, unknown>;
}

export interface Task {
  id: string;
  contextId?: string;
  status: { state: string; message?: Message; timestamp?: string };
  artifacts?: { artifactId: string; name?: string; parts: Part[]; metadata?: Record<string, unknown> }[];
  history?: Message[];
  metadata?: Record<string, unknown>;
}

export interface SendResult {
  /** What the work cost by the peer's verified receipt, as a decimal string. Absent without one. */
  spent?: string;
  message?: Message;
  task?: Task;
}

export interface RpcResponse<Result = SendResult> {
  jsonrpc: "2.0";
  id: string | number | null;
  result?: Result;
  /** As in `SendResult`. The sidecar adds it; it is not part of the peer's response. */
  spent?: string;
  error?: { code: number; message: string; data?: unknown[] };
}

export interface DirectoryEntry {
  name: string;
  kind: "aac" | "outside";
  spiffe_id?: string;
  /** The base URL to give a stock A2A client. */
  mirror_url: string;
  /** The class that the mirror originates under. */
  class_of_action?: string;
  /** Whether it is known to take `returnImmediately`, and to let a task be read while it is open. */
  open_tasks: boolean;
  description?: string;
  skills?: { id: string; name: string; description: string; tags: string[] }[];
}

export interface WorkerReply {
  intent: "progress" | "ask_caller" | "complete" | "fail";
  parts: Part[];
  /** With `ask_caller`: asks for a verdict instead of an answer. */
  approval?: boolean;
  /** Who may give that verdict: `key:NAME`, `idp:NAME/SUB`, `idp:NAME/*`, a SPIFFE ID or `operator`. Never the requester. */
  deciders?: string[];
  deadline_seconds?: number;
  /** With `complete` or `fail`: what the agent itself spent on the task. The rest of its budget is released. */
  spent?: string | number;
}

interface TaskFacts {
  taskId: string;
  contextId: string;
  state: string;
}

/** The W3C trace context of the call that brought a message. Pass both headers on with what you send for it. */
export interface TraceContext {
  traceId?: string;
  traceparent?: string;
  tracestate?: string;
}

interface Heard extends TaskFacts {
  caller: string;
  parts: Part[];
  /** Absent when a deadline passed, or a decider gave the verdict. */
  messageId?: string;
  metadata?: Record<string, unknown>;
  context?: CallContext & TraceContext;
}

/** How a question or an approval ended. The sidecar writes it; a caller cannot. */
export interface Settlement {
  id: string;
  kind: "question" | "approval";
  approve?: boolean;
  comment?: string;
  expired?: true;
  /** Who gave the verdict on an approval: a caller's name, or `operator`. */
  by?: string;
}

interface EventOf<Type extends string, Payload> {
  /** Also the cursor from which to read what follows it. */
  id: string;
  type: Type;
  createdAt: string;
  payload: Payload;
}

export type SidecarEvent =
  | EventOf<"a2a.task.created", Heard & { context: CallContext; history: Message[] }>
  | EventOf<"a2a.task.message", Heard & { settled?: Settlement }>
  | EventOf<"a2a.task.canceled", TaskFacts & { caller: string; reason: string }>
  | EventOf<"a2a.sent_task.updated", TaskFacts & { destination: string; task?: Task; reason?: string; spent?: string }>;
