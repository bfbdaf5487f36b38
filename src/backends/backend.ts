import type { Answer } from "../a2a/answer.ts";
import type { A2aRequest } from "../a2a/request.ts";
import type { Principal } from "../authz/principal.ts";
import type { Call } from "../http/call.ts";
import type { MemoryReservation } from "../limits/memory.ts";
import type { TaskRecord } from "../store/ownership.ts";

/** A request that has passed authentication, access, the profile and ownership. */
export interface AgentCall {
  call: Call;
  hold: MemoryReservation;
  caller: Principal;
  request: A2aRequest;
  bytes: Uint8Array;
  /** What the handler is told. */
  headers: Record<string, string>;
  /** Must be awaited before a message causes any work: it applies rate limits and keeps the authority. */
  admitMessage(): Promise<void>;
}

/** Whatever answers A2A behind the checks: the agent's own server, or the tasks that the sidecar hosts. */
export interface Agent {
  answer(call: AgentCall): Promise<Answer>;
  /** Cancels a task whose owner lost access. Resolves to whether it is now closed. */
  revoke(task: TaskRecord): Promise<boolean>;
}
