import type { RuleAction } from "../store/policy-schema.ts";

export type FilterMode = "whitelist" | "blacklist";

/** What this sidecar knows about its own half of a call. */
export interface Situation {
  suspended: boolean;
  /** The rule for the other side in this direction. Where both kinds match, it is the block. */
  rule: RuleAction | undefined;
  sameOrganization: boolean;
  /** It is a peer that was added without this direction, and no rule mentions it. */
  isClosed?: boolean;
  /** Inbound: we are discoverable. Outbound: we allow public egress, and the destination is public. */
  isPublic: boolean;
  filterMode: FilterMode;
}

export interface Verdict {
  allowed: boolean;
  step: 1 | 2 | 3 | 4 | 5;
  /** For the operator. A caller is never told. */
  reason: string;
}

/** The five steps. The first that applies decides, and a call goes through only if both ends allow it. */
export function decide({ suspended, rule, sameOrganization, isClosed, isPublic, filterMode }: Situation): Verdict {
  if (suspended) return { allowed: false, step: 1, reason: "suspended" };
  if (rule === "block") return { allowed: false, step: 2, reason: "blocked" };
  if (sameOrganization) return { allowed: true, step: 3, reason: "same organization" };
  if (isClosed) return { allowed: false, step: 5, reason: "not added for this" };
  if (isPublic) return { allowed: true, step: 4, reason: "public" };
  if (rule === "allow") return { allowed: true, step: 5, reason: "allow rule" };
  return { allowed: filterMode === "blacklist", step: 5, reason: `no rule, ${filterMode}` };
}
