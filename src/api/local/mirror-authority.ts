import { randomUUID } from "node:crypto";
import type { Message } from "../../a2a/objects.ts";
import { agentAsHuman, humanSchema } from "../../authority/human.ts";
import { NO_LIMITS } from "../../authority/limits.ts";
import { type Predicates, predicatesFromJson } from "../../authority/predicates.ts";
import { handleIn, isTransient, partyOf } from "../../authz/callers.ts";
import { unixSeconds } from "../../lib/clock.ts";
import { Refusal } from "../../lib/errors.ts";
import { admitJson, isObject } from "../../lib/json/admit.ts";
import type { Destination } from "../../peers/destination.ts";
import {
  type AuthorityRequest,
  callerNamed,
  humanTokenMisplaced,
  liveGrantOf,
  type Origination,
} from "../../pipeline/authority.ts";
import type { AgentContext } from "../../pipeline/context.ts";
import { TOKEN_ID } from "./envelope.ts";

/** The authority of a mirror request. `scope` keeps one caller's messages from counting as repeats of another's. */
export interface MirrorAuthority {
  authority: AuthorityRequest;
  taskRef: string;
  scope: unknown;
  /** The party behind the call that the `tracestate` handle names. */
  party?: string;
  /** Nothing in the request says for whom it is made. */
  isUnstated?: boolean;
}

/** Applies the first rule that fits: a named chain, the agent's own authority, the `tracestate` handle, or a new chain. */
export async function mirrorAuthority(
  agent: AgentContext,
  headers: Headers,
  destination: Destination,
): Promise<MirrorAuthority> {
  const [presenterTokenId, taskRef] = [headers.get("x-aac-presenter-token-id"), headers.get("x-aac-task-ref")];
  if (presenterTokenId !== null || taskRef !== null) {
    if (presenterTokenId === null || taskRef === null || !TOKEN_ID.test(presenterTokenId)) {
      const detail = "give X-AAC-Presenter-Token-Id and X-AAC-Task-Ref together, as the handler received them";
      throw new Refusal("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE", detail);
    }
    if (headers.has("x-aac-human-token")) throw humanTokenMisplaced();
    await liveGrantOf(agent, await callerNamed(agent, presenterTokenId, taskRef));
    return { authority: { mode: "continue", presenterTokenId }, taskRef, scope: presenterTokenId };
  }

  const authority = await originationOf(agent, headers);
  const fresh = { authority, taskRef: `a2a-${randomUUID()}`, scope: [authority.human.iss, authority.human.sub] };
  if (!agent.rules.capabilities.budgets) return fresh;
  const stated = headers.get("x-aac-authority");
  if (stated !== null && stated !== "own")
    throw new Refusal("ERR_INVALID_REQUEST", "X-AAC-Authority takes only the value own");
  const isOwn = stated !== null || destination.ownAuthority;
  const handle = handleIn(headers.get("tracestate"));
  const caller = handle === undefined ? undefined : await agent.callers.byHandle(handle);
  if (caller) {
    if (isOwn) return { ...fresh, party: partyOf(caller) };
    if (caller.chain && authority.human.verified) throw humanTokenMisplaced();
    await liveGrantOf(agent, caller);
    return { ...fresh, authority: { mode: "caller", caller, otherwise: authority }, party: partyOf(caller) };
  }
  if (!isOwn && handle !== undefined && !isTransient(handle)) {
    throw new Refusal(
      "ERR_CONTINUATION_AUTHORITY_UNAVAILABLE",
      "the tracestate header names a caller whose authority has ended",
    );
  }
  return { ...fresh, isUnstated: !isOwn };
}

/** Refuses a message that might be made for a caller with limits. Gives the party that it is made for. */
export async function callerBehind(
  { callers }: AgentContext,
  { authority, party, isUnstated }: MirrorAuthority,
  { messageId }: Message,
): Promise<string | undefined> {
  if (isUnstated && (await callers.hasOpenLimits())) throw new Refusal("ERR_AUTHORITY_AMBIGUOUS");
  return party ?? (authority.mode === "originate" ? callers.senderOf(messageId) : undefined);
}

/** The limits that `X-AAC-Predicates` adds or narrows. */
export function mirrorPredicates(headers: Headers): Predicates {
  const text = headers.get("x-aac-predicates");
  if (text === null) return NO_LIMITS.predicates;
  const refuse = (reason: string): Refusal => new Refusal("ERR_INVALID_REQUEST", `X-AAC-Predicates: ${reason}`);
  let value: unknown;
  try {
    value = admitJson(Buffer.from(text, "latin1"), { maxBytes: 8192, maxDepth: 2, maxNodes: 65 }).value;
  } catch {
    // The refusal below names the form that it must have.
  }
  if (!isObject(value)) throw refuse('must be one JSON object, such as {"amount_max": "400"}');
  return predicatesFromJson(Object.entries(value), refuse);
}

async function originationOf({ self, clock, providers }: AgentContext, headers: Headers): Promise<Origination> {
  const token = headers.get("x-aac-human-token");
  if (token !== null) return { mode: "originate", human: await providers.person(token) };
  const [iss, sub] = [headers.get("x-aac-human-iss"), headers.get("x-aac-human-sub")];
  const human =
    iss === null && sub === null
      ? agentAsHuman(self)
      : humanSchema.safeParse({ iss, sub, auth_time_unix_seconds: unixSeconds(clock) }).data;
  if (!human) throw new Refusal("ERR_INVALID_REQUEST", "give X-AAC-Human-Iss and X-AAC-Human-Sub together");
  return { mode: "originate", human };
}
