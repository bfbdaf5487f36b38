import { describe, expect, test } from "bun:test";
import { type Answer, inspectAnswer } from "../../src/a2a/answer.ts";
import { checkArtifactHashes, hashParts } from "../../src/a2a/artifact-hash.ts";
import { capabilitiesOf, type Profile } from "../../src/a2a/capabilities.ts";
import { readAnswer } from "../../src/a2a/read-answer.ts";
import { InvalidReply, ownReply, type Reply } from "../../src/a2a/reply.ts";
import { checkRequest } from "../../src/a2a/request.ts";
import { RULES, readEvents, statusEvent } from "../support/answers.ts";
import { failure } from "../support/failures.ts";
import { everyChunking } from "../support/json-reference.ts";
import { agentMessage, asBytes, type Json, resultFor, rpc, sendMessage } from "../support/messages.ts";

const send = sendMessage();

async function read(body: Json, profile: Profile, asked = send, type = "application/json"): Promise<Reply | undefined> {
  const request = checkRequest(asked, capabilitiesOf(profile), { version: "1.0", extensions: null });
  const response = new Response(asBytes(body), { headers: { "content-type": type } });
  return (await readAnswer(response, { request, protocol: "1.0" }, { ...RULES, capabilities: capabilitiesOf(profile) }))
    .reply;
}

async function reason(work: () => unknown): Promise<string> {
  const { message } = await failure(InvalidReply, work);
  expect(message).not.toContain("SECRET");
  return message;
}

const said = (members: Json = {}): Json => resultFor(send, { message: agentMessage("SECRET", members) });
const task = (members: Json = {}): Json => ({ id: "t1", contextId: "c1", status: { state: 3 }, ...members });
const tasked = (members?: Json): Json => resultFor(send, { task: task(members) });
const error = (members: Json = {}, id: unknown = 1): Json => ({
  jsonrpc: "2.0",
  id,
  error: { code: -32001, message: "SECRET", ...members },
});

describe.each(["unary", "full"] as const)("in %s", (profile) => {
  test.each([
    ["a message without a context", said()],
    ["a finished task", tasked({ artifacts: [{ artifact_id: "a", parts: [{ data: {} }] }] })],
    ["an error", error({ data: [{ "@type": "x" }] })],
  ])("%s passes as the same bytes", async (_, body) => {
    const text = JSON.stringify(body, null, 3);
    expect(Buffer.from((await read(text, profile))?.bytes ?? []).toString()).toBe(text);
  });

  test.each([
    ["not JSON", "SECRET"],
    ["the same member twice", `{"id":2,${JSON.stringify(said()).slice(1)}`],
    ["max_request_body_bytes", said({ metadata: { pad: "x".repeat(4096) } })],
    ["its id is not the request's", { ...said(), id: 2 }],
    ["exactly one of result and error", { ...said(), ...error() }],

    ["exactly one task, message or update", resultFor(send, { ...said().result, task: task() })],
    ["needs a task or a message", statusEvent("SECRET")],

    ["result.task.status.state", tasked({ status: { state: "completed" } })],
    ["spelled once", said({ contextId: "a", context_id: "SECRET" })],

    ["A2A 0.3", resultFor(send, { kind: "message" })],
  ])("a reply is refused: %s", async (expected, body) => {
    expect(await reason(() => read(body, profile))).toContain(expected);
  });

  test("an event stream does not answer SendMessage", async () => {
    expect(await reason(() => read(said(), profile, send, "text/event-stream"))).toContain("Content-Type");
  });
});

test.each([
  ["its id is not the request's", { ...said(), id: "1" }],
  ["error.message", error({ message: "" })],
  ["error.data", error({ data: { why: "SECRET" } })],
  ["not ROLE_AGENT", said({ role: "ROLE_USER" })],
  ["needs at least one part", said({ parts: [] })],
  ["shaped like a credential", error({ message: "AAC-Macaroon SECRET" })],
])("only the unary profile refuses a reply for this: %s", async (expected, body) => {
  expect(await reason(() => read(body, "unary"))).toContain(expected);
  expect(JSON.parse(Buffer.from((await read(body, "full"))?.bytes ?? []).toString()).id).toBe(1);
});

test.each([
  ["an open task", tasked({ status: { state: "TASK_STATE_INPUT_REQUIRED" } })],
  ["a task without a context", tasked({ contextId: undefined })],
  ["a url part", said({ parts: [{ url: "https://files.example/1" }] })],
  ["a raw part in the history", tasked({ history: [agentMessage("", { parts: [{ raw: "" }] })] })],
  ["referenceTaskIds", said({ referenceTaskIds: [] })],
])("%s needs the full profile", async (_, body) => {
  expect(await reason(() => read(body, "unary"))).toEndWith("needs a2a.profile: full");
  expect(await read(body, "full")).toHaveProperty("written", body.result);
});

test("an error under a null id is an answer outside unary", async () => {
  expect(await read(error({}, null), "full")).toHaveProperty("errorCode", -32001);
  expect(await reason(() => read(error({}, null), "unary"))).toContain("its id");
});

test("a reply must be about the task that was asked for", async () => {
  const get = (id: string): Promise<unknown> => read(resultFor(send, task()), "full", rpc("GetTask", { id }));
  expect(await get("t1")).toHaveProperty("result.task.status.state", "TASK_STATE_COMPLETED");
  expect(await reason(() => get("t2"))).toBe("it is about another task");
  expect(await reason(() => read(tasked(), "full", sendMessage("", { taskId: "t2" })))).toBe(
    "it is about another task",
  );
});

describe("a stream", () => {
  const first = `data: ${statusEvent("é😀")}\n\n`;

  test.each(["\n", "\r\n", "\r"])("with %j line ends reads alike wherever its chunks end", async (end) => {
    const stream = `\ufeff: hello\n\n${first}event: x\ndata:${statusEvent("two")}`.replaceAll("\n", end);
    for (const chunks of everyChunking(Buffer.from(stream))) {
      const texts = (await readEvents(chunks)).map(({ bytes }) => Buffer.from(bytes).toString());
      expect(texts).toEqual([statusEvent("é😀"), statusEvent("two")]);
    }
  });

  test.each([
    ["another task", `data: ${statusEvent("SECRET", "t2")}\n\n`],
    ["not JSON", `data: ${statusEvent("SECRET").slice(0, -1)}`],
    ["not valid UTF-8", Buffer.of(0xff)],
    ["not valid UTF-8", Buffer.from("é").subarray(0, 1)],
    ["max_request_body_bytes", `data: ${statusEvent("x".repeat(4096))}\n\n`],
    ["max_request_body_bytes", `data: ${"x".repeat(9000)}`],
  ])("gives the events before a bad one, then fails: %s", async (expected, bad) => {
    const seen: Reply[] = [];
    expect(await reason(() => readEvents([first, bad], seen))).toContain(expected);
    expect(seen).toHaveLength(1);
  });

  test("ends at an error, and may not be empty", async () => {
    const events = await readEvents([first, `data: ${JSON.stringify(error())}\n\n`, first]);
    expect(events.map(({ errorCode }) => errorCode)).toEqual([undefined, -32001]);
    expect(await reason(() => readEvents([": nothing\n\n"]))).toBe("the stream ended without an event");
  });
});

test.each(["aac/sha256", "ai.oz0/sha256"])("an artifact must match its %s, wherever it stands", (key) => {
  const metadata = { [key]: hashParts([{ text: "a", future: 1 }]) };
  const places = (artifact: Json): Json[] => [
    { artifacts: [artifact] },
    { task: { artifacts: [artifact] } },
    { tasks: [{ artifacts: [artifact] }] },
    { artifact_update: { artifact } },
  ];
  const check = (written: Json) => () => checkArtifactHashes(ownReply(1, {}, written));
  for (const written of places({ metadata, parts: [{ future: 1, text: "a" }] })) expect(check(written)).not.toThrow();
  for (const written of places({ metadata, parts: [{ future: 2, text: "a" }] })) expect(check(written)).toThrow("hash");
});

test.each([
  ["source", "source, explained by first, explained by second"],
  ["first", "first, explained by first, explained by second"],
  ["second", "second, explained by second"],
])("an error of a stream's %s is explained only by the inspections from there on", async (place, expected) => {
  const failIn = (name: string, { result }: Reply): void => {
    if (name === place && result.tasks) throw name;
  };
  function* source(): Generator<Reply> {
    for (const reply of [ownReply(1, {}), ownReply(1, { tasks: [] })]) {
      failIn("source", reply);
      yield reply;
    }
  }
  let answer: Answer = { events: source() };
  for (const name of ["first", "second"]) {
    answer = await inspectAnswer(
      answer,
      async (reply) => failIn(name, reply),
      (error) => `${error}, explained by ${name}`,
    );
  }
  expect(await Array.fromAsync(answer.events ?? []).catch(String)).toBe(expected);
});
