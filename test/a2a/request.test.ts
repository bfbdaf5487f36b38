import { describe, expect, test } from "bun:test";
import { capabilitiesOf, type Profile } from "../../src/a2a/capabilities.ts";
import { checkRequest, type Negotiation, negotiationOf, taskIdOf } from "../../src/a2a/request.ts";
import { RpcError } from "../../src/a2a/rpc.ts";
import { directChain, presentedBy, sealBy } from "../support/chains.ts";
import { type Json, rpc, sendMessage } from "../support/messages.ts";
import { newAgent } from "../support/pki.ts";

const PROFILES: Profile[] = ["unary", "full", "hosted"];
const PLAIN: Negotiation = { version: "1.0", extensions: null };
const OK = 0;

/** The JSON-RPC code in each profile. */
function codes(request: Json, negotiation: Partial<Negotiation> = {}): number[] {
  return PROFILES.map((profile) => {
    try {
      checkRequest(JSON.parse(JSON.stringify(request)), capabilitiesOf(profile), { ...PLAIN, ...negotiation });
      return OK;
    } catch (error) {
      if (!(error instanceof RpcError)) throw error;
      expect(error.message).not.toContain("SECRET");
      return JSON.parse(error.body(1)).error.code;
    }
  });
}

const message = (members: Json): Json => sendMessage("SECRET", members);
const part = (value: Json): Json => message({ parts: [value] });
const configured = (configuration: Json): Json => sendMessage("SECRET", {}, { configuration });

test.each<[number, string, Json]>([
  [OK, "a data part without a media type", part({ data: null })],
  [OK, "a role by number", message({ role: 1 })],
  [OK, "unknown members, and null for unset", message({ future: 1, taskId: null })],
  [OK, "look-alike names inside data", part({ data: { taskId: "a", task_id: "b" } })],
  [-32600, "a batch", [message({})]],
  [-32600, "no id", { ...message({}), id: undefined }],
  [-32600, "a fractional id", { ...message({}), id: 1.5 }],
  [-32600, "an id past 2^53", { ...message({}), id: 2 ** 53 }],
  [-32600, "JSON-RPC 1.0", { ...message({}), jsonrpc: "1.0" }],
  [-32600, "a second method in another case", { ...message({}), Method: "CancelTask" }],
  [-32601, "an unknown method", rpc("SECRET", {})],
  [-32601, "a 0.3 method", rpc("message/send", {})],
  [-32602, "no parts", message({ parts: [] })],
  [-32602, "an empty message id", message({ messageId: "" })],
  [-32602, "a role as other text", message({ role: "SECRET" })],
  [-32602, "a part of two kinds", part({ text: "SECRET", data: 1 })],
  [-32602, "raw that is not base64", part({ raw: "SECRET!" })],
  [-32602, "both spellings of a name", message({ taskId: null, task_id: "SECRET" })],
  [-32602, "a name in another case", message({ TASKID: "SECRET" })],
  [-32602, "a name that folds to a known one", message({ "ta\u017f\u212aId": "SECRET" })],
  [-32602, "an id in a list", message({ taskId: ["SECRET"] })],
  [-32602, "an id that an agent might trim", message({ contextId: "SECRET " })],
  [-32602, "an id that an agent might cut", message({ referenceTaskIds: ["SECRET\0x"] })],
  [-32602, "an id with a lone surrogate", message({ taskId: "\ud800" })],
  [-32602, "a tenant", sendMessage("hi", {}, { tenant: "SECRET" })],
  [-32003, "a push method", rpc("CreateTaskPushNotificationConfig", {})],
  [-32003, "a push configuration", configured({ task_push_notification_config: {} })],

  [-32004, "the extended card", rpc("GetExtendedAgentCard", {})],
])("every profile answers %d to %s", (code, _, request) => expect(codes(request)).toEqual([code, code, code]));

test.each<[number, number, string, Json]>([
  [-32004, OK, "a stream", { ...message({}), method: "SendStreamingMessage" }],
  [-32004, OK, "GetTask", rpc("GetTask", { id: "t", history_length: "5" })],
  [-32004, OK, "CancelTask", rpc("CancelTask", { id: "t" })],
  [-32004, OK, "SubscribeToTask", rpc("SubscribeToTask", { id: "t" })],
  [-32004, OK, "ListTasks", rpc("ListTasks", undefined)],
  [-32004, OK, "a raw part", part({ raw: "aGk=" })],
  [-32004, OK, "data of another type", part({ data: 1, mediaType: "text/csv" })],
  [-32004, OK, "extensions", message({ extensions: ["urn:x"] })],
  [-32004, OK, "returnImmediately", configured({ returnImmediately: true })],
  [-32004, OK, "another output mode", configured({ acceptedOutputModes: ["image/png"] })],
  [-32602, OK, "the agent's role", message({ role: "ROLE_AGENT" })],
  [-32004, -32602, "a task without an id", rpc("GetTask", {})],
  [-32004, -32602, "a page of 101", rpc("ListTasks", { pageSize: 101 })],
  [-32004, -32602, "a negative history", rpc("GetTask", { id: "t", historyLength: -1 })],
])("unary answers %d and the others %d to %s", (unary, others, _, request) => {
  expect(codes(request)).toEqual([unary, others, others]);
});

test("ids are read in either spelling, and an empty one is absent", () => {
  const read = (members: Json): string | undefined =>
    taskIdOf(checkRequest(message(members), capabilitiesOf("full"), PLAIN));
  expect([{ taskId: "a" }, { task_id: "b" }, { taskId: "" }].map(read)).toEqual(["a", "b", undefined]);
});

test("the version must be 1.0, from the header or, outside unary, the query", () => {
  expect(codes(message({}), { version: "1.0.3" })).toEqual([OK, OK, OK]);
  for (const version of [null, "", "0.3", "1.1", "1.0, 1.0"]) expect(codes(message({}), { version })[1]).toBe(-32009);
  const request = new Request("https://a.example/a2a/v1?A2A-Version=1.0");
  expect(PROFILES.map((profile) => negotiationOf(request, capabilitiesOf(profile)).version)).toEqual([
    null,
    "1.0",
    "1.0",
  ]);
  expect(codes(message({}), { extensions: "urn:x" })).toEqual([-32004, OK, OK]);
});

describe("the credential scan", async () => {
  const agent = await newAgent();
  const token = directChain(agent, agent);
  const { tokenText, proof } = presentedBy(agent, token);

  test.each<[string, unknown]>([
    ["a token", tokenText],
    ["a token in a sentence", `Use "${tokenText}", please`],
    ["a proof", proof],
    ["the scheme", "aac-MACAROON x"],
    ["a bearer credential", "Bearer 0123456789abcdef=="],
    ["a context header's name", { "X_AAC-Caller": 1 }],
    ["the scheme as a name", { "a.a.c macaroon": 1 }],
  ])("finds %s at any depth", (_, value) => expect(codes(part({ data: [{ in: value }] }))[0]).toBe(-32602));

  test.each<[string, unknown]>([
    ["prose", "Bearer bonds are due on Monday"],
    ["base64 that starts as a token does", "AQAA".repeat(200)],
    ["another kind of JWS", sealBy(agent, token, 2)],
    ["plain names", { authorization: "granted", dpop: true }],
  ])("lets %s pass", (_, value) => expect(codes(part({ data: value }))[0]).toBe(OK));
});
