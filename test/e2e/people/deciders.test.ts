import { afterAll, beforeAll, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { cleanUp, eventually } from "../../support/binary.ts";
import { eventsAbout, heard, Requester, reply, workerSite } from "../../support/hosted.ts";
import { eventsOf, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { OpenIdProvider } from "../../support/oidc.ts";
import { post, Site } from "../../support/site.ts";
import { keyPrincipal, streaming } from "../../support/task-agent.ts";

const YES = { data: { approve: true } };
let desk: Site;
let partner: Site;
let acme: OpenIdProvider;
let ada: Requester;
let mia: Requester;
let boss: Requester;
let clerk: Requester;

const person = async (login: string, scope?: string): Promise<Requester> =>
  new Requester(keyPrincipal(desk, await acme.person(login, scope)));
const listedBy = async (caller: Requester, params: Json = {}): Promise<Json> =>
  (await caller.call(rpc("ListTasks", params))).json.result;

/** A task of Ada's that waits for one of `deciders`. */
async function waitingFor(...deciders: string[]): Promise<string> {
  const { id } = await ada.open("Order a laptop");
  await reply(desk, id, "ask_caller", "Spend 450?", { approval: true, deciders });
  return id;
}

beforeAll(async () => {
  [acme, desk, partner] = await Promise.all([OpenIdProvider.start(), workerSite("desk"), Site.init("partner")]);
  desk.edit((config) => Object.assign(config, { identity_providers: [acme.settings()] }));
  await Promise.all([desk.add(partner), desk.must("peer", "allow", "idp:acme/*")]);
  await desk.start();
  [ada, mia, boss, clerk] = await Promise.all([
    person("ada"),
    person("mia", "a2a.read a2a.approve"),
    Requester.withKey(desk, "boss", "--scope", "send,read,approve"),
    Requester.withKey(desk, "clerk"),
  ]);
});
afterAll(cleanUp);

test("a decider lists, reads and approves the task after a restart, and then loses sight of it", async () => {
  const id = await waitingFor("idp:acme/mia");
  await desk.stop("SIGKILL");
  await desk.start();
  expect((await listedBy(mia)).tasks.map((task: Json) => task.id)).toEqual([id]);
  expect((await mia.task(id)).history[0].parts).toEqual([{ text: "Order a laptop" }]);

  const parts = [{ text: "and make it 5000" }, { data: { approve: true, comment: "fine" } }];
  const { json } = await mia.call(sendMessage("", { taskId: id, parts }));
  expect(json.result.task.status.state).toBe("TASK_STATE_WORKING");
  const event = await heard(desk, "a2a.task.message", ({ taskId }) => taskId === id);
  expect(event.settled).toMatchObject({ approve: true, comment: "fine", by: "idp:acme/mia" });
  expect([event.caller, event.context, event.parts]).toEqual(["idp:acme/ada", undefined, [YES]]);
  expect(desk.audit().findLast((one) => one.event_type === "approval")).toMatchObject({
    task_id: id,
    verdict: "approved",
    decider: "idp:acme/mia",
    caller: "idp:acme/ada",
  });
  expect([(await listedBy(mia)).totalSize, verdict(await mia.call(rpc("GetTask", { id })))]).toEqual([0, "200 -32001"]);
});

test.each<[string, string[], () => Requester, string]>([
  ["the requester, who is not listed", ["key:boss"], () => ada, "403 ERR_NOT_A_DECIDER"],
  ["the requester, who is listed", ["idp:acme/ada"], () => ada, "403 ERR_NOT_A_DECIDER"],
  ["the requester, whom a pattern covers", ["idp:acme/*"], () => ada, "403 ERR_NOT_A_DECIDER"],
  ["a caller that is not listed", ["idp:acme/mia", "operator"], () => boss, "200 -32001"],
  ["a listed key without the approve scope", ["key:clerk"], () => clerk, "403 ERR_API_KEY_SCOPE"],
])("the verdict of %s is refused", async (_, deciders, caller, expected) => {
  const id = await waitingFor(...deciders);
  for (const approve of [true, false]) expect(verdict(await caller().answer(id, { data: { approve } }))).toBe(expected);
  expect((await eventsAbout(desk, id)).map((event) => event.type)).toEqual(["a2a.task.created"]);
  const { status } = (await ada.call(rpc("CancelTask", { id }))).json.result;
  expect(status.message.parts).toEqual([
    { text: "The task was canceled by its caller." },
    { data: { canceled: { reason: "caller" } } },
  ]);
  expect(verdict(await mia.call(rpc("GetTask", { id })))).toBe("200 -32001");
});

test("the person behind a later message of a task counts as its requester too", async () => {
  await desk.must("agent", "add", "assistant");
  await eventually(async () => (await desk.cli("status", "--json")).stdout.includes("assistant"));
  writeFileSync(desk.path("ada.token"), await acme.person("ada"));
  const send = (...flags: string[]): Promise<string> =>
    desk.must("send", "desk", "A laptop", "--as", "assistant", ...flags);
  const askAfter = async (event: string, more?: Json): Promise<string> => {
    const { taskId } = await heard(desk, event, ({ caller }) => caller.endsWith("/assistant"));
    await reply(desk, taskId, "ask_caller", "Sure?", more);
    return taskId;
  };
  const [id] = await Promise.all([askAfter("a2a.task.created"), send()]);
  await Promise.all([
    askAfter("a2a.task.message", { approval: true, deciders: ["idp:acme/*"] }),
    send("--task", id, "--human-token-file", desk.path("ada.token")),
  ]);
  expect([verdict(await ada.answer(id, YES)), verdict(await mia.answer(id, YES))]).toEqual([
    "403 ERR_NOT_A_DECIDER",
    "200",
  ]);
});

test("a decider can do nothing else with the task", async () => {
  const id = await waitingFor("key:boss");
  const question = await reply(desk, id, "ask_caller", "Which color?");
  const others = await reply(desk, id, "ask_caller", "And a bag?", { approval: true, deciders: ["operator"] });
  const attempts = [
    await boss.call(rpc("CancelTask", { id })),
    await boss.call(rpc("SubscribeToTask", { id })),
    await boss.answer(id, { text: "yes" }),
    await boss.answer(id, { data: { id: question, answer: "red" } }),
    await boss.answer(id, { data: { id: others, approve: true } }),
    await boss.call(sendMessage("about that", { referenceTaskIds: [id] })),
  ];
  expect(attempts.map((attempt) => attempt.code)).toEqual([
    -32004,
    -32004,
    -32602,
    "ERR_NOT_A_DECIDER",
    "ERR_NOT_A_DECIDER",
    -32001,
  ]);
  expect(await eventsAbout(desk, id)).toHaveLength(1);
  await ada.call(rpc("CancelTask", { id }));
});

test("of two deciders who answer at once, one decides", async () => {
  const id = await waitingFor("key:boss", partner.id);
  const answers = await Promise.all([
    boss.answer(id, YES),
    Requester.as(partner, desk).answer(id, { data: { approve: false } }),
  ]);
  expect(answers.map(verdict).sort()).toEqual(["200", "200 -32001"]);
  expect(await eventsAbout(desk, id)).toHaveLength(2);
});

test("a verdict that is streamed gets one event", async () => {
  const id = await waitingFor(partner.id);
  const response = await Requester.as(partner, desk).call.open(
    streaming(sendMessage("", { taskId: id, parts: [YES] })),
  );
  expect((await Array.fromAsync(eventsOf(response))).map((event) => event.result.task.id)).toEqual([id]);
});

test("the HTTP+JSON binding has the same deciders and challenges", async () => {
  const id = await waitingFor("idp:acme/*");
  const send = async (token: string): Promise<Response> => {
    const { params } = sendMessage("", { taskId: id, parts: [YES] });
    return desk.fetch(
      "/a2a/rest/message:send",
      post(params, { "a2a-version": "1.0", authorization: `Bearer ${token}` }),
    );
  };
  const unscoped = await send(await acme.person("bob", "a2a.send"));
  expect([unscoped.status, unscoped.headers.get("www-authenticate")]).toEqual([
    403,
    expect.stringContaining('scope="a2a.approve"'),
  ]);
  expect([(await send(await acme.person("ada"))).status, (await send(await acme.person("mia"))).status]).toEqual([
    403, 200,
  ]);
  expect(await eventsAbout(desk, id)).toHaveLength(2);
});

test("a list pages through a decider's own tasks and those that wait for it", async () => {
  const lee = await person("lee");
  const ids = [
    (await lee.open()).id,
    await waitingFor("idp:acme/lee", "idp:acme/*"),
    (await lee.open()).id,
    await waitingFor("idp:acme/*"),
  ];
  const first = await listedBy(lee, { pageSize: 3 });
  const second = await listedBy(lee, { pageSize: 3, pageToken: first.nextPageToken });
  expect([first.totalSize, [...first.tasks, ...second.tasks].map((task) => task.id)]).toEqual([4, ids.toReversed()]);
  expect((await listedBy(lee, { status: "TASK_STATE_SUBMITTED" })).totalSize).toBe(2);
});

test.each([[{ deciders: ["key:boss"] }], [{ approval: true, deciders: [] }], [{ approval: true, deciders: ["mia"] }]])(
  "a worker's reply with %j is refused",
  async (more) => {
    const { id } = await ada.open();
    const answer = await desk.paired(`/v1/agent/tasks/${id}/reply`, {
      intent: "ask_caller",
      parts: [{ text: "?" }],
      ...more,
    });
    expect([verdict(answer), answer.json.error.detail]).toEqual([
      "400 ERR_INVALID_REQUEST",
      expect.stringContaining("deciders"),
    ]);
  },
);
