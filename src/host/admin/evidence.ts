import { writeEvidence } from "../../authority/evidence.ts";
import { agentNameOf } from "../../config/agent-config.ts";
import { identityOf } from "../../config/derive.ts";
import { unixSeconds } from "../../lib/clock.ts";
import { OperatorError } from "../../lib/errors.ts";
import { type AdminSite, agentsNamed, readAgent } from "./site.ts";

/** The evidence file of one task, signed by the agent that `name` names, or else by the site's first agent. */
export async function evidenceOf(site: AdminSite, name: string | undefined, taskId: string): Promise<string> {
  const [entry] = agentsNamed(site, name ?? agentNameOf(site.config()));
  const text = await (entry &&
    readAgent(entry, async ({ state, snapshot }) => {
      if (!state.evidence) throw new OperatorError("Evidence is kept only with a2a.profile: full or hosted.");
      const records = await state.evidence.about(taskId);
      const now = unixSeconds(site.services.clock);
      return records.length > 0 ? writeEvidence(taskId, records, identityOf(snapshot.config), now) : undefined;
    }));
  if (text) return text;
  throw new OperatorError(
    "This agent has no evidence of that task. Check the id, or name another agent with --as. Evidence is deleted with its task.",
  );
}
