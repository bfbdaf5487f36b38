import * as z from "zod";
import type { BodyRules } from "../../a2a/answer.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import { checkRequest, isStreaming } from "../../a2a/request.ts";
import { RpcError } from "../../a2a/rpc.ts";
import { humanSchema } from "../../authority/human.ts";
import { isTaskRef, predicatesFromJson, TASK_REF_RULE } from "../../authority/predicates.ts";
import { Refusal } from "../../lib/errors.ts";
import { admitJson, isObject, type JsonObject } from "../../lib/json/admit.ts";
import { JsonFault, measureJson } from "../../lib/json/counter.ts";
import { memberBytes } from "../../lib/json/member.ts";
import { firstIssue } from "../../lib/json/text.ts";
import type { OutboundRequest } from "../../pipeline/outbound.ts";
import { DESTINATION_NAME, DESTINATION_NAME_RULE } from "../../store/policy-schema.ts";

export const ENVELOPE_SCHEMA = "aac.a2a.egress.v1";
export const DISPATCH_ID = /^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$/;
export const TOKEN_ID = /^[0-9a-f]{64}$/;
const MAX_PREDICATES = 64;
/** More values than any valid envelope has around its request. */
const ENVELOPE_NODES = 128;
const ENVELOPE_DEPTH = 4;

const envelopeSchema = z.strictObject({
  schema_version: z.literal(ENVELOPE_SCHEMA),
  dispatch_id: z.string().regex(DISPATCH_ID, "must be a lower-case UUID version 4"),
  destination_profile: z.string().regex(DESTINATION_NAME, `must be ${DESTINATION_NAME_RULE}`),
  task_ref: z.string().refine(isTaskRef, `must be ${TASK_REF_RULE}`),
  authority: z.discriminatedUnion("mode", [
    z.strictObject({
      mode: z.literal("originate"),
      class_of_action: z.string().min(1).max(256),
      human_originator: humanSchema,
    }),
    z.strictObject({
      mode: z.literal("continue"),
      presenter_token_id: z.string().regex(TOKEN_ID, "must be 64 hex digits"),
    }),
  ]),
  additional_predicates: z
    .custom<JsonObject>(
      (value) => isObject(value) && Object.keys(value).length <= MAX_PREDICATES,
      `must be an object with at most ${MAX_PREDICATES} members`,
    )
    .optional(),
  a2a_request: z.custom<JsonObject>(isObject, "must be a JSON-RPC request"),
});

export interface Envelope extends OutboundRequest<A2aOperation> {
  dispatchId: string;
}

function invalid(detail: string): Refusal {
  return new Refusal("ERR_INVALID_REQUEST", detail);
}

function parse(body: Uint8Array, { capabilities, limits }: BodyRules): Envelope {
  const { value, shape } = admitJson(body, {
    ...limits,
    maxDepth: Math.max(limits.maxDepth + 1, ENVELOPE_DEPTH),
    maxNodes: limits.maxNodes + ENVELOPE_NODES,
  });
  const parsed = envelopeSchema.safeParse(value);
  if (!parsed.success) throw invalid(firstIssue(parsed.error));
  const {
    dispatch_id,
    destination_profile,
    task_ref,
    authority,
    additional_predicates = {},
    a2a_request,
  } = parsed.data;

  const predicates = predicatesFromJson(Object.entries(additional_predicates), (reason) =>
    invalid(`additional_predicates: ${reason}`),
  );
  if ((predicates.get("task_ref") ?? task_ref) !== task_ref)
    throw invalid("additional_predicates: task_ref must equal the envelope's");

  const bytes = memberBytes(body, "a2a_request");
  // The request is a part of the envelope, so it needs its own measurement only if the whole is past the request's limits.
  if (shape.nodes > limits.maxNodes || shape.deepest - 1 > limits.maxDepth) measureJson(bytes, limits);
  const request = checkRequest(a2a_request, capabilities, { version: "1.0", extensions: null });
  if (isStreaming(request)) throw invalid("a2a_request: a dispatch has one answer; stream through the peer mirror");
  return {
    dispatchId: dispatch_id,
    destination: destination_profile,
    taskRef: task_ref,
    authority:
      authority.mode === "continue"
        ? { mode: "continue", presenterTokenId: authority.presenter_token_id }
        : { mode: "originate", classOfAction: authority.class_of_action, human: authority.human_originator },
    predicates,
    operation: { kind: "a2a", request, bytes },
  };
}

/** Reads the agent's envelope. Every fault is a 400, before any claim. */
export function readEnvelope(body: Uint8Array, rules: BodyRules): Envelope {
  try {
    return parse(body, rules);
  } catch (error) {
    if (error instanceof RpcError) throw invalid(`a2a_request: ${error.message}`);
    throw error instanceof JsonFault ? invalid(error.message) : error;
  }
}
