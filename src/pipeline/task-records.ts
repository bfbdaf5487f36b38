import { partsHash, type VerdictClaims } from "../authority/evidence.ts";
import { humanClaimIn } from "../authority/person.ts";
import { decodeToken, tokenId } from "../authority/token.ts";
import type { TaskRecords } from "../backends/hosted/tasks.ts";
import { verdictWord } from "../backends/hosted/waiting.ts";
import { unixSeconds } from "../lib/clock.ts";
import { type EvidenceStore, inTask } from "../store/evidence.ts";
import type { AgentContext } from "./context.ts";

/** Keeps the evidence and the audit of hosted tasks, as the agent is configured at that moment. */
export function taskRecords(current: () => AgentContext): TaskRecords {
  // An agent that hosts tasks always keeps evidence.
  const store = (): EvidenceStore => current().evidence as EvidenceStore;
  return {
    keepMessage: (tx, taskId, entry) => store().putWithin(tx, inTask(entry, taskId)),

    charge: (owner, bytes) => current().storage.charge(owner, bytes),

    async keepVerdict(tx, { taskId, requester, approval, settled, decider }) {
      const { verdictSigner, clock } = current();
      const opening = await store().openingOf(tx, taskId);
      const claims: VerdictClaims = {
        v: 1,
        iat: unixSeconds(clock),
        task_id: taskId,
        approval_id: approval.id,
        verdict: verdictWord(settled),
        decider: settled.by,
        decider_iss: decider?.kind === "token" ? decider.subject.iss : undefined,
        requester,
        token_id: opening?.token && tokenId(decodeToken(opening.token).token),
        request_sha256: opening?.request_sha256,
        prompt_sha256: partsHash([{ text: approval.prompt }]),
      };
      const record = { kind: "verdict", verdict: verdictSigner.sign(claims) } as const;
      await store().putWithin(tx, { id: `${taskId} ${approval.id}`, taskId, record });
    },

    async isPersonBehind(tx, taskId, caller) {
      if (caller.kind !== "token") return false;
      const answers = (await store().messagesOf(tx, taskId)).map(({ token, seals = "" }) => {
        const claim = humanClaimIn(seals);
        if (!token || claim?.iss !== caller.subject.iss) return false;
        return current().issuer.isPersonBehind(decodeToken(token).token, claim, caller.subject);
      });
      return answers.includes(true) || (answers.includes(undefined) ? undefined : false);
    },

    audit(verdicts) {
      const { audit, auditEvents } = current();
      return audit.record(...verdicts.map((verdict) => auditEvents.approval(verdict)));
    },
  };
}
