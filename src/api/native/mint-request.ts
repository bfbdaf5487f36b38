import * as z from "zod";
import { invalidNative, NATIVE_LIMITS, NATIVE_TASK_REF, NATIVE_TASK_REF_RULE, nativeFault } from "../../a2a/native.ts";
import { humanSchema, isOidcIssuer } from "../../authority/human.ts";
import type { Human } from "../../authority/issuer.ts";
import { encodePredicates, isEnforced, type Predicates, predicatesFromJson } from "../../authority/predicates.ts";
import { Refusal } from "../../lib/errors.ts";
import { admitJson, isObject, type JsonObject } from "../../lib/json/admit.ts";
import { memberBytes } from "../../lib/json/member.ts";
import { firstIssue } from "../../lib/json/text.ts";

const MAX_PREDICATE_BYTES = 7900;

const requestSchema = z.strictObject({
  human_originator: humanSchema,
  class_of_action: z.string().min(1),
  task_ref: z.string().nullish(),
  payload: z.custom<JsonObject>(isObject, "must be an object").nullish(),
  obligations: z.array(z.strictObject({ predicate: z.string(), value: z.unknown() })).nullish(),
  valid_until: z.unknown().optional(),
});

export interface MintRequest {
  human: Human;
  classOfAction: string;
  taskRef: string | undefined;
  /** Absent for a pure mint. */
  payload: Uint8Array | undefined;
  obligations: Predicates;
}

function badInput(detail: string): Refusal {
  return new Refusal("ERR_INVALID_MINT_INPUT", detail);
}

/** Equal repeats merge. Nothing overrides, and no minimum is taken. */
export function mergePredicates(...sources: Predicates[]): Predicates {
  const merged = new Map<string, string>();
  for (const [name, value] of sources.flatMap((source) => [...source])) {
    if ((merged.get(name) ?? value) !== value) throw badInput(`${name} is given with two different values`);
    merged.set(name, value);
  }
  if (Buffer.byteLength(encodePredicates(merged)) > MAX_PREDICATE_BYTES) {
    throw badInput(`the predicates are over ${MAX_PREDICATE_BYTES} bytes`);
  }
  return merged;
}

function readObligation({ predicate, value }: { predicate: string; value: unknown }): Predicates {
  if (predicate === "valid_until") throw badInput("valid_until is set by the class's valid_for; leave it out");
  const read = predicatesFromJson([[predicate, value]], (reason) => badInput(`obligations: ${reason}`));
  if (typeof value !== "string" && !isEnforced(predicate)) throw badInput(`obligations: ${predicate} must be a string`);
  return read;
}

function parse(body: Uint8Array): unknown {
  try {
    return admitJson(body, NATIVE_LIMITS).value;
  } catch (error) {
    throw nativeFault(error);
  }
}

/** Reads the body of a chain start, as far as that can be done without the configuration. */
export function readMintRequest(body: Uint8Array): MintRequest {
  const parsed = requestSchema.safeParse(parse(body));
  if (!parsed.success) throw invalidNative(firstIssue(parsed.error));
  const { human_originator: human, class_of_action, task_ref, payload, obligations } = parsed.data;
  if ("valid_until" in parsed.data) throw badInput("valid_until is set by the class's valid_for; leave it out");
  if (!isOidcIssuer(human.iss)) throw new Refusal("ERR_INVALID_OIDC_ISSUER");
  return {
    human,
    classOfAction: class_of_action,
    taskRef: checkedTaskRef(task_ref ?? undefined),
    payload: payload ? memberBytes(body, "payload") : undefined,
    obligations: mergePredicates(...(obligations ?? []).map(readObligation)),
  };
}

function checkedTaskRef(taskRef: string | undefined): string | undefined {
  if (taskRef === undefined || NATIVE_TASK_REF.test(taskRef)) return taskRef;
  throw badInput(NATIVE_TASK_REF_RULE);
}

/** A reference among the predicates is signed, and the request may only repeat it. Any other stays unsigned. */
export function workflowReference(requested: string | undefined, predicates: Predicates): string {
  const signed = checkedTaskRef(predicates.get("task_ref"));
  if (signed !== undefined && (requested ?? signed) !== signed)
    throw badInput("task_ref differs from the task_ref predicate");
  return signed ?? requested ?? `task-${crypto.randomUUID()}`;
}
