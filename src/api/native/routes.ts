import {
  BODY_DEADLINE_MS,
  invalidNative,
  NATIVE_BODY,
  NATIVE_LIMITS,
  NATIVE_TASK_REF,
  NATIVE_TASK_REF_RULE,
  nativeFault,
  RECEIVE_PATH,
} from "../../a2a/native.ts";
import type { NativeOperation } from "../../a2a/operation.ts";
import type { Grant } from "../../authority/grant.ts";
import { readBody } from "../../http/body.ts";
import { Refusal } from "../../lib/errors.ts";
import { isObject, readJson } from "../../lib/json/admit.ts";
import { type InboundRoute, receive } from "../../pipeline/inbound.ts";
import { newRouter, type Router } from "../router.ts";
import type { Api } from "../routes.ts";
import { CHAIN_START_PATHS, startChain } from "./chain-start.ts";

export const MAX_CONCURRENT_DELIVERIES = 1024;

/** No signature covers the header, so it may only repeat a reference that the chain has. */
function taskRefOf({ headers }: Request, grant: Grant | undefined): string | undefined {
  const signed = grant?.limits.predicates.get("task_ref");
  const taskRef = headers.get("x-aac-task-ref") || signed;
  if (signed !== undefined && taskRef !== signed) {
    throw new Refusal("ERR_INVALID_REQUEST", "X-AAC-Task-Ref differs from the chain's task_ref");
  }
  if (taskRef !== undefined && !NATIVE_TASK_REF.test(taskRef)) {
    throw new Refusal("ERR_INVALID_REQUEST", NATIVE_TASK_REF_RULE);
  }
  return taskRef;
}

/** Native delivery, and the start of a native chain. Once the agent is called, either goes on if its caller hangs up. */
export function nativeRoutes(api: Api): Router {
  const {
    agent,
    calls,
    native: { backend, slots },
  } = api;
  const route: InboundRoute<NativeOperation> = {
    kind: "native",
    slots,
    maxConcurrent: MAX_CONCURRENT_DELIVERIES,
    deadlineMs: BODY_DEADLINE_MS,
    backend,
    async decode(call, { grant }) {
      const taskRef = taskRefOf(call.request, grant);
      backend.ready();
      const read = readBody(call, NATIVE_BODY, (request) => readJson(request, NATIVE_LIMITS, call.reserveMemory));
      const { bytes, value } = await read.catch((error: unknown) => Promise.reject(nativeFault(error)));
      if (!isObject(value)) throw invalidNative("the payload must be a JSON object");
      return { kind: "native", bytes, taskRef };
    },
  };
  return newRouter()
    .post(
      RECEIVE_PATH,
      calls.handler("receive", (call) => receive(agent, route, call)),
    )
    .on(
      "POST",
      CHAIN_START_PATHS,
      calls.handler("chain_start", (call) => startChain(api, call)),
    );
}
