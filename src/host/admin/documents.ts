import type { Task } from "../../a2a/objects.ts";

// What the admin API answers. Commands print these with `--json`, so they are a public format. Times are ISO 8601.

export interface AgentStatus {
  name: string;
  spiffe_id?: string;
  /** `native` for an agent without an `a2a` block. */
  profile?: string;
  /**
   * `unreachable`: its handler takes no connection, or its worker asks for no events. `failing`: its settings or its
   * state cannot be used.
   */
  health: "ok" | "unreachable" | "suspended" | "failing";
  /** The evidence for `health`, in a few words. */
  detail: string;
  calls_in_flight: number;
  open_tasks: number;
  waiting_approvals: number;
}

/** Something that is at or near a limit, or that makes calls fail. */
export interface Warning {
  /** A stable name for the kind of warning. */
  check: string;
  /** Absent where it concerns the whole site. */
  agent?: string;
  message: string;
  /** For a limit: what happens when it is reached, and what to do. */
  advice?: string;
}

export interface Status {
  version: string;
  pid: number;
  started_at: string;
  uptime_seconds: number;
  url?: string;
  storage: "sqlite" | "postgresql";
  suspended?: { at: string; reason?: string };
  calls_in_flight: number;
  open_tasks: number;
  waiting_approvals: number;
  agents: AgentStatus[];
  warnings: Warning[];
}

export interface TaskSummary {
  id: string;
  agent: string;
  caller: string;
  /** The A2A state in lower case and without its prefix, such as `input_required`. */
  state: string;
  context_id?: string;
  updated_at: string;
}

export interface TaskList {
  /** The most recently updated first. */
  tasks: TaskSummary[];
  /** How many match, of which `tasks` may hold only the first. */
  total: number;
  /** Why each agent that is missing from the list could not be read. */
  skipped: string[];
}

export interface Approval {
  id: string;
  agent: string;
  task_id: string;
  caller: string;
  /** The text of what the agent asks, which may quote the caller. Data parts are only in the task. */
  prompt: string;
  /** Whether `prompt` is empty or may have been cut short, so that a decider has to read the task. */
  prompt_is_partial: boolean;
  deadline: string;
  /** Absent where the task's own caller decides. */
  deciders?: string[];
  /** Whether `operator` is among the deciders. */
  operator_decides: boolean;
}

export interface TaskDetail extends TaskSummary {
  /** The A2A task with its history, if the sidecar hosts it. Otherwise only the agent has that. */
  task?: Task;
  approvals: Approval[];
}

/** One line of `/v1/watch`. */
export interface Overview {
  status: Status;
  tasks: TaskSummary[];
  approvals: Approval[];
}

export interface ApprovalList {
  /** Those that the operator can decide first, and then the most urgent. */
  approvals: Approval[];
  total: number;
  /** As in `TaskList`. */
  skipped: string[];
}
