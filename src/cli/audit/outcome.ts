import { catalogued } from "../wording.ts";
import type { RecordedEvent } from "./event.ts";

/** The outcome of one call, according to one sidecar's audit file. */
export interface Outcome {
  state: "started" | "delivered" | "settled" | "declined" | "refused" | "failed" | "canceled" | "waiting" | "uncertain";
  /** Which end of the hop decided it. Absent where neither is known to have. */
  at?: "sender" | "receiver";
  code?: string;
  detail?: string;
}

export function isTrouble({ state }: Outcome): boolean {
  return state !== "started" && state !== "delivered" && state !== "settled";
}

function failureOf(event: RecordedEvent): Outcome {
  const { peerCode, isInbound, type } = event;
  const given = event.text("failure_detail");
  const code = peerCode ?? event.code;
  const detail = peerCode ? /^[^(:]*\(([^)]*)\)/.exec(given ?? "")?.[1] : given;
  const isInTransit = type === "dispatch" && event.text("token_id") !== undefined;
  const isSent = isInTransit || /^ERR_(A2A_(DISPATCH|REMOTE)|DOWNSTREAM)_/.test(code ?? "");
  const at = isInbound || peerCode ? "receiver" : isSent ? undefined : "sender";
  if (event.text("result") === "canceled") return { state: "canceled" };
  if (type === "forward") return { state: "waiting", code, detail };
  if (event.text("delivery") === "uncertain" && !peerCode) return { state: "uncertain", code, detail };
  const isRefusal = at !== undefined && (catalogued(code)?.[0] ?? 0) < 500;
  return { state: isRefusal ? "refused" : "failed", at, code, detail };
}

export function outcomeOf(event: RecordedEvent): Outcome {
  if (event.isFailure) return failureOf(event);
  if (event.isA2aError) return { state: "failed", at: "receiver", detail: "The answer was an A2A error" };
  if (event.type === "mint") return { state: "started" };
  const action = event.isInbound ? event.text("agent_decision_action") : undefined;
  if (action === "refuse") return { state: "declined", at: "receiver" };
  const isSettled = action === "settle" || event.text("terminal_attestation_verification") === "verified";
  return { state: isSettled ? "settled" : "delivered" };
}
