// Fuzzes the validation of A2A requests. The agent gets the caller's original bytes, so the property that matters is
// that no parser can find anything in an accepted request other than what the sidecar checked.
import { deepStrictEqual, equal, ok } from "node:assert/strict";
import { capabilitiesOf, type Profile } from "../../src/a2a/capabilities.ts";
import { type A2aRequest, checkRequest, isSend } from "../../src/a2a/request.ts";
import { RpcError } from "../../src/a2a/rpc.ts";
import { checkLinks } from "../../src/authz/links.ts";
import { type Json, rpc } from "../support/messages.ts";
import type { Target } from "./fuzz-targets.ts";
import type { Mutator } from "./mutator.ts";

const PROFILES: readonly Profile[] = ["unary", "full", "hosted"];

const MESSAGE = { messageId: "m1", role: "ROLE_USER", parts: [{ text: "é😀" }, { data: { a: [1] } }] };
const FOLLOW_UP = { message_id: "m2", task_id: "t1", context_id: "c1", role: 1, parts: [{ raw: "aGk=" }] };

const UNARY_SAMPLES = [
  rpc("SendMessage", { message: MESSAGE }),
  rpc("SendMessage", { message: MESSAGE, configuration: { acceptedOutputModes: ["text/plain"] } }, "one"),
];
const SAMPLES = [
  ...UNARY_SAMPLES,
  rpc("SendMessage", { message: FOLLOW_UP, configuration: { return_immediately: true } }),
  rpc("SendStreamingMessage", { message: { ...MESSAGE, taskId: "t1", contextId: "c1", referenceTaskIds: ["t0"] } }),
  rpc("GetTask", { id: "t1", historyLength: 2 }),
  rpc("CancelTask", { id: "t1" }),
  rpc("SubscribeToTask", { id: "t1" }),
  rpc("ListTasks", { contextId: "c1", pageSize: 10 }),
];

/** The unary profile refuses whatever looks like a credential, and the others refuse only a real one. */
const BEARER = "Bearer 0123456789abcdef0123";
const API_KEY = `aac_${"0".repeat(16)}_${"1".repeat(64)}`;

/** Members that random damage would hardly ever produce. Each is forbidden in some place, and harmless in others. */
const RISKY_MEMBERS: [name: string, value: unknown][] = [
  ["taskId", "other"],
  ["contextId", " other"],
  ["referenceTaskIds", ["other"]],
  ["id", "other\0"],
  ["method", "CancelTask"],
  ["tenant", "other"],
  ["url", "https://files.example/a"],
  ["parts", [{ url: "https://files.example/a" }]],
  ["taskPushNotificationConfig", { url: "https://hooks.example" }],
  ["file", { uri: "https://files.example/a" }],
  ["note", BEARER],
  ["note", `Bearer ${API_KEY}`],
];
const SPELLINGS: ((name: string) => string)[] = [
  (name) => name,
  (name) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`),
  (name) => name.toUpperCase(),
];

function objectsIn(value: Json): Json[] {
  if (typeof value !== "object" || value === null) return [];
  return [...(Array.isArray(value) ? [] : [value]), ...Object.values(value).flatMap(objectsIn)];
}

function damage(mutator: Mutator, sample: Json): Json {
  if (!mutator.isDamaging) return sample;
  if (mutator.below(3) === 0) return mutator.value(sample);
  const request = structuredClone(sample);
  const [name, value] = mutator.pick(RISKY_MEMBERS);
  mutator.pick(objectsIn(request))[mutator.pick(SPELLINGS)(name)] = value;
  return request;
}

/** Every value that a parser which ignores case, `_` and `-` could take for the member `name`. Null means unset. */
function readings(object: Json, name: string): Json[] {
  const fold = (text: string): string => text.toLowerCase().replace(/[_-]/g, "");
  return Object.entries(object ?? {}).flatMap(([given, value]) =>
    fold(given) === fold(name) && value !== null ? [value] : [],
  );
}

function assertReadAlike(given: Json, checked: Json, names: readonly string[]): void {
  for (const name of names) {
    const values = readings(given, name);
    deepStrictEqual(values, name in checked ? [checked[name]] : [], `an agent could read another ${name}`);
    const isPlain = (id: unknown): boolean => typeof id === "string" && id === id.trim() && !id.includes("\0");
    ok(values.flat().every(isPlain), `an agent could trim or cut the ${name}`);
  }
}

function assertSafeSend(params: Json, checked: Json, profile: Profile): void {
  const [message, ...others] = readings(params, "message");
  ok(others.length === 0 && checked.message.messageId, "a send has no single message with an id");
  assertReadAlike(message, checked.message, ["messageId", "taskId", "contextId", "referenceTaskIds"]);
  const parts = readings(message, "parts").flat();
  ok(parts.length > 0, "a message has no parts");
  for (const kind of profile === "unary" ? ["url", "file", "raw"] : ["url", "file"]) {
    equal(parts.flatMap((part) => readings(part, kind)).length, 0, `a ${kind} part was accepted`);
  }
  for (const configuration of readings(params, "configuration")) {
    equal(readings(configuration, "taskPushNotificationConfig").length, 0, "a push notification was accepted");
  }
}

function assertSafe(given: Json, checked: A2aRequest, profile: Profile): void {
  deepStrictEqual([given.jsonrpc, readings(given, "id")], ["2.0", [checked.id]], "the envelope is not JSON-RPC 2.0");
  assertReadAlike(given, checked, ["method"]);
  ok(profile !== "unary" || checked.method === "SendMessage", "a method outside the unary profile was accepted");
  const forbidden = profile === "unary" ? JSON.stringify(BEARER) : API_KEY;
  ok(!JSON.stringify(given).includes(forbidden), "a credential was accepted");
  const [params] = readings(given, "params");
  deepStrictEqual(readings(params, "tenant").filter(Boolean), [], "the caller chose a tenant");
  if (checked.method.startsWith("Send")) assertSafeSend(params, checked.params, profile);
  else assertReadAlike(params, checked.params, [checked.method === "ListTasks" ? "contextId" : "id"]);
}

export const requests: Target = {
  parser: "request",
  refusesWith: RpcError,
  next(mutator) {
    const profile = mutator.pick(PROFILES);
    const samples = profile === "unary" && !mutator.isDamaging ? UNARY_SAMPLES : SAMPLES;
    const request = JSON.stringify(damage(mutator, mutator.pick(samples)));
    const version = mutator.below(16) ? "1.0" : mutator.text("1.0");
    const parse = (): void => {
      const checked = checkRequest(JSON.parse(request), capabilitiesOf(profile), { version, extensions: null });
      if (isSend(checked)) checkLinks(checked.params.message, new Set());
      equal(version.split(".", 2).join("."), "1.0", "another version of A2A was accepted");
      assertSafe(JSON.parse(request), checked, profile);
    };
    return [`${profile} ${version} ${request}`, parse];
  },
};
