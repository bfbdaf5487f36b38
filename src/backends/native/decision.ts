import * as z from "zod";
import { NATIVE_TASK_REF, NATIVE_TASK_REF_RULE } from "../../a2a/native.ts";
import type { NativeOperation } from "../../a2a/operation.ts";
import { parseAmount } from "../../authority/amounts.ts";
import { type Predicates, predicatesFromJson } from "../../authority/predicates.ts";
import type { NativeSettlement } from "../../authority/terminal-attestation.ts";
import { Refusal } from "../../lib/errors.ts";
import { isObject, type JsonObject } from "../../lib/json/admit.ts";
import { firstIssue } from "../../lib/json/text.ts";
import type { AacDestination, Destinations } from "../../peers/destination.ts";

const MAX_ADDITIONAL_FORWARDS = 64;
/** Leaves room for the certificate within a receipt's 65,536 bytes. */
const MAX_SUMMARY_BYTES = 32_768;

/** Agents send members that we do not know, which are ignored. One that was meant to narrow authority must not be. */
const MEANT_AS_LIMIT = /predicate|obligation|caveat|^valid_|^amount_m/i;

const object = z.custom<JsonObject>(isObject, "must be an object");
const branch = { destination: z.string(), payload: object, additional_predicates: object.nullish() };

/** What the agent spent. Anything that is not an amount counts as no report. */
const spent = z.unknown().optional().transform(parseAmount);

const decisionSchema = z.discriminatedUnion("action", [
  z.looseObject({
    action: z.literal("forward"),
    ...branch,
    additional_forwards: z.array(z.looseObject(branch)).max(MAX_ADDITIONAL_FORWARDS).nullish(),
  }),
  z.object({
    action: z.literal("settle"),
    spent,
    settlement_id: z.string().min(1).max(1024),
    action_summary: z
      .string()
      .refine((text) => Buffer.byteLength(JSON.stringify(text)) <= MAX_SUMMARY_BYTES, "must be at most 32 KiB")
      .nullish(),
  }),
  z.object({ action: z.literal("refuse"), reason: z.string(), spent }),
]);

/** One onward delivery that a `forward` asks for. */
export interface Branch {
  destination: AacDestination;
  predicates: Predicates;
  operation: NativeOperation;
}

export type Decision =
  | { action: "forward"; branches: Branch[] }
  | ({ action: "settle"; spent?: bigint } & NativeSettlement)
  | { action: "refuse"; reason: string; spent?: bigint };

/** The reason names the agent's own destinations and predicates, so it goes to our log and not to the peer. */
export function invalidDecision(cause: string): Refusal {
  return new Refusal("ERR_INVALID_AGENT_DECISION", null, { cause });
}

function readBranch(
  given: z.output<z.ZodObject<typeof branch>>,
  taskRef: string | undefined,
  destinations: Destinations,
): Branch {
  const destination = destinations.get(given.destination);
  if (!destination) {
    throw new Refusal("ERR_DESTINATION_NOT_FOUND", null, {
      status: 502,
      cause: "the agent's decision names an unknown destination",
    });
  }
  if (destination.kind !== "aac")
    throw invalidDecision(`${destination.name} has no AAC, so it takes no native delivery`);
  const isMisplaced = ([name, value]: [string, unknown]): boolean =>
    value !== null && name !== "additional_predicates" && MEANT_AS_LIMIT.test(name);
  if (Object.entries(given).some(isMisplaced)) throw invalidDecision("limits go in additional_predicates; move them");
  const predicates = predicatesFromJson(Object.entries(given.additional_predicates ?? {}), invalidDecision);
  if (predicates.has("valid_until")) throw invalidDecision("valid_until is set by the sidecar; leave it out");
  const references = new Set([taskRef, destination.terms.predicates.get("task_ref"), predicates.get("task_ref")]);
  references.delete(undefined);
  if (references.size > 1) throw invalidDecision("a task_ref differs from the workflow's");
  const [reference] = references;
  if (reference !== undefined && !NATIVE_TASK_REF.test(reference)) throw invalidDecision(NATIVE_TASK_REF_RULE);
  const bytes = Buffer.from(JSON.stringify(given.payload));
  return { destination, predicates, operation: { kind: "native", bytes, taskRef: reference } };
}

/** Checks a whole decision, every branch included, before any of it is carried out. */
export function readDecision(value: unknown, taskRef: string | undefined, destinations: Destinations): Decision {
  if (isObject(value) && (value.action === "forward_composite" || value.action === "await")) {
    const detail = "composite authority and holds are not supported; decide forward, settle or refuse";
    throw new Refusal("ERR_INVALID_AGENT_DECISION", detail, { cause: detail });
  }
  const parsed = decisionSchema.safeParse(value);
  if (!parsed.success) throw invalidDecision(firstIssue(parsed.error));
  const decision = parsed.data;
  if (decision.action === "refuse") return decision;
  if (decision.action === "settle") {
    return {
      action: "settle",
      spent: decision.spent,
      settlementId: decision.settlement_id,
      summary: decision.action_summary ?? undefined,
    };
  }
  const branches = [decision, ...(decision.additional_forwards ?? [])];
  return { action: "forward", branches: branches.map((one) => readBranch(one, taskRef, destinations)) };
}
