import type { Grant } from "../authority/grant.ts";
import { sha256 } from "../identity/keys.ts";
import { Refusal } from "../lib/errors.ts";
import type { ChainOrigin } from "../store/hosted-tasks.ts";
import type { Principal } from "./principal.ts";

/** A `task_ref` that a relay added is left out, because a relay could add the same one to any chain. */
export function originOf({ rootTokenId, token, limits }: Grant): ChainOrigin {
  const taskRef = limits.relayed.has("task_ref") ? undefined : limits.predicates.get("task_ref");
  return { root: rootTokenId, tenant: token.root.tenantId, taskRef };
}

/**
 * A relay speaks for a chain's originator only about the work that the chain was made for. So its verdict must come under
 * the chain that opened the task, or under one to which the same tenant gave the same `task_ref`.
 */
export function assertVerdictIsAbout(opening: ChainOrigin | undefined, { grant }: Principal): void {
  if (!grant) return;
  const isOwnChain = grant.provenance === "direct" && grant.token.root.workloadHash === sha256(grant.presenter);
  if (isOwnChain) return;
  const { root, tenant, taskRef } = originOf(grant);
  if (root === opening?.root || (taskRef && taskRef === opening?.taskRef && tenant === opening.tenant)) return;
  throw new Refusal(
    "ERR_NOT_A_DECIDER",
    "a relayed verdict needs the chain that opened the task, or one to which its originator gave the same task_ref",
  );
}
