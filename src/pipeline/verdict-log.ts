import type { VerdictLog } from "../backends/hosted/tasks.ts";
import type { AgentContext } from "./context.ts";

/** Records verdicts as the agent is configured at that moment. */
export function verdictLog(current: () => AgentContext): VerdictLog {
  return {
    audit(verdicts) {
      const { audit, auditEvents } = current();
      return audit.record(...verdicts.map((verdict) => auditEvents.approval(verdict)));
    },
  };
}
