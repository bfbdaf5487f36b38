// Nothing that belongs to one agent of a site works at another.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { CHAIN_START_PATHS } from "../../../src/api/native/chain-start.ts";
import { signPairing } from "../../../src/client/pairing.ts";
import { AddedAgent, bearer, pairedPost } from "../../support/added-agent.ts";
import { cleanUp } from "../../support/binary.ts";
import { eventsAt, Requester } from "../../support/hosted.ts";
import {
  type Answered,
  answered,
  asBytes,
  continuing,
  envelope,
  type Json,
  rpc,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { OpenIdProvider } from "../../support/oidc.ts";
import { type AgentCall, type MockAgent, post, Site } from "../../support/site.ts";
import { keepsTasks, keyPrincipal, sendsTo } from "../../support/task-agent.ts";

let first: Site;
let partner: Site;
/** Two agents with their own A2A servers, and two whose tasks the sidecar keeps. */
let a: AddedAgent;
let b: AddedAgent;
let hostedA: AddedAgent;
let hostedB: AddedAgent;
let provider: OpenIdProvider;
let [keyOfA, keyOfAll] = ["", ""];
const mocks = new Map<Site, MockAgent>();
const callsTo = (site: Site): AgentCall[] => mocks.get(site)?.calls ?? [];

beforeAll(async () => {
  [first, partner, provider] = await Promise.all([Site.init("first"), Site.init("partner"), OpenIdProvider.start()]);
  first.edit((config) => {
    config.identity_providers = [provider.settings()];
    config.a2a.push = { allowed_origins: ["https://hooks.example"] };
  });
  [a, b, hostedA, hostedB] = await Promise.all([
    AddedAgent.to(first, "a"),
    AddedAgent.to(first, "b"),
    AddedAgent.worker(first, "hosted-a"),
    AddedAgent.worker(first, "hosted-b"),
  ]);
  for (const site of [first, a, b]) mocks.set(site, site.agent(keepsTasks()));
  await Bun.write(first.path("partner.json"), await partner.must("peer", "export"));
  await first.must("peer", "add", first.path("partner.json"), "--direction", "both", "--for", "a,b");
  await first.must("peer", "allow", "idp:acme/*", "--for", "a");
  keyOfA = await first.must("key", "create", "of-a", "--for", "a");
  keyOfAll = await first.must("key", "create", "of-all", "--for", "all");
  await first.start();
});
afterAll(cleanUp);

/** Runs `attempt`, and checks that no message reached the agent meanwhile. */
async function withoutCalling<T>(site: Site, attempt: () => Promise<T>): Promise<T> {
  const before = callsTo(site).length;
  const result = await attempt();
  expect(callsTo(site).length).toBe(before);
  return result;
}

/** Every JSON-RPC request that names a task. */
function requestsAbout(id: string): Json[] {
  const config = { taskId: id, id: "hook" };
  return [
    sendMessage("WORKING", { taskId: id }),
    { ...sendMessage("WORKING", { taskId: id }), method: "SendStreamingMessage" },
    sendMessage("WORKING", { referenceTaskIds: [id] }),
    rpc("GetTask", { id }),
    rpc("CancelTask", { id }),
    rpc("SubscribeToTask", { id }),
    rpc("CreateTaskPushNotificationConfig", { ...config, url: "https://hooks.example/a" }),
    rpc("GetTaskPushNotificationConfig", config),
    rpc("ListTaskPushNotificationConfigs", { taskId: id }),
    rpc("DeleteTaskPushNotificationConfig", config),
  ];
}

/** Each route of the external listener, as a method, a path and a body. */
function callerRoutes(id = "t1"): [string, string, Json?][] {
  const message = sendMessage().params;
  return [
    ...[sendMessage(), rpc("ListTasks", {}), ...requestsAbout(id)].map((body): [string, string, Json] => [
      "POST",
      "/a2a/v1",
      body,
    ]),
    ["POST", "/a2a/rest/message:send", message],
    ["POST", "/a2a/rest/message:stream", message],
    ["GET", "/a2a/rest/tasks"],
    ["GET", `/a2a/rest/tasks/${id}`],
    ["POST", `/a2a/rest/tasks/${id}:cancel`, {}],
    ["POST", "/v1/agent/receive", {}],
    ["GET", "/.well-known/agent-card.json"],
    ["GET", "/.well-known/jwks.json"],
    ["GET", "/healthz"],
    ["PUT", "/a2a/v1", {}],
    ["GET", "/nothing"],
  ];
}

function request(
  prefix: string,
  [method, path, body]: [string, string, Json?],
  headers: Record<string, string>,
): Promise<Answered> {
  const all = { "a2a-version": "1.0", ...headers };
  return answered(first.fetch(prefix + path, body ? { ...post(body, all), method } : { method, headers: all }));
}

/** All that a caller can see of an answer, apart from what differs in every answer. */
function seen({ status, headers, json }: Answered): Json {
  const names = [...headers].filter(([name]) => !["date", "x-request-id"].includes(name));
  return { status, headers: names, error: { ...json?.error, request_id: undefined } };
}

describe("a's secrets", () => {
  const pairs = (): [Site, Site][] => [
    [a, b],
    [a, first],
    [first, a],
    [hostedA, hostedB],
  ];
  const paired = [
    "/v1/agent/a2a/dispatch",
    "/v1/agent/peers",
    "/v1/agent/events",
    "/v1/agent/spend",
    ...CHAIN_START_PATHS,
  ];

  test("its pairing secret signs for no route of another agent", async () => {
    const covered = { "x-aac-envelope-schema": "aac.a2a.egress.v1" };
    for (const [from, to] of pairs()) {
      for (const route of [...paired, ...(to === hostedB ? ["/v1/agent/tasks/t1/reply"] : [])]) {
        const refused = await withoutCalling(b, () => pairedPost(to, from.secret, route, envelope("b"), covered));
        expect([route, refused.status]).toEqual([route, 401]);
        expect([route, (await pairedPost(to, to.secret, route, {}, covered)).status]).not.toEqual([route, 401]);
      }
    }
  });

  test("a signature for one agent's path does not hold at another path, even under the right secret", async () => {
    const body = asBytes({});
    const headers = signPairing(b.secret, { path: "/agents/a/v1/agent/peers", headers: {}, body }, Date.now());
    const answer = await answered(fetch(`${b.made.loopback_url}/v1/agent/peers`, post(body, headers)));
    expect(verdict(answer)).toBe("401 ERR_PAIRING_AUTH_FAILED");
  });

  test("its local token opens no other agent's mirror", async () => {
    for (const [from, to] of pairs()) {
      for (const [method, path, body] of callerRoutes().filter(
        ([method, path]) => method !== "PUT" && path.startsWith("/a2a/"),
      )) {
        const headers = { "a2a-version": "1.0", ...bearer(from.localToken) };
        const url = `${to.made.loopback_url}/peers/hosted-a${path}`;
        expect([path, (await fetch(url, body ? post(body, headers) : { method, headers })).status]).toEqual([
          path,
          401,
        ]);
      }
    }
    expect((await a.mirror("hosted-a", rpc("ListTasks", {}))).status).toBe(200);
  });
});

describe("a caller of a", () => {
  test("with a key or a token, gets the same answer from b as from an agent that does not exist", async () => {
    const token = await provider.program();
    for (const headers of [bearer(keyOfA), { "x-api-key": keyOfA }, bearer(token), bearer("aac_unknown")]) {
      for (const route of callerRoutes()) {
        const refused = await withoutCalling(b, () => request("/agents/b", route, headers));
        expect(seen(refused)).toEqual(seen(await request("/agents/nobody", route, headers)));
        expect(verdict(refused)).toBe(
          headers.authorization?.endsWith("unknown") ? "401 ERR_API_KEY_INVALID" : "404 ERR_ROUTE_NOT_FOUND",
        );
      }
    }
    for (const secret of [keyOfA, token]) {
      expect(verdict(await answered(a.a2a(sendMessage("COMPLETED"), bearer(secret))))).toBe("200");
    }
    const atFirst = (secret: string): Promise<Answered> => answered(first.a2a(sendMessage(), bearer(secret)));
    expect(verdict(await withoutCalling(first, () => atFirst(keyOfA)))).toBe("404 ERR_ROUTE_NOT_FOUND");
    expect(verdict(await withoutCalling(first, () => atFirst(token)))).toBe("403 ERR_ACCESS_DENIED");
  });

  test("cannot reach b through a path that only looks like a's", async () => {
    for (const path of [
      "/agents/a/../b",
      "/agents/a/%2e%2e/b",
      "/agents/a%2f..%2fb",
      "/agents/a/agents/b",
      "/agents//b",
      "/agents/%62",
      "/agents/B",
      "//agents/b",
    ]) {
      const answer = await withoutCalling(b, () => request(path, ["POST", "/a2a/v1", sendMessage()], bearer(keyOfA)));
      expect([path, verdict(answer)]).toEqual([path, "404 ERR_ROUTE_NOT_FOUND"]);
    }
  });

  test("with a chain, can use neither its proof nor its token at b, which admits the same caller", async () => {
    const send = (headers: Record<string, string>, path = "/a2a/v1"): Promise<Answered> =>
      withoutCalling(b, () => request("/agents/b", ["POST", path, sendMessage("COMPLETED")], headers));
    for (const path of ["/a2a/v1", "/a2a/rest/message:send", "/v1/agent/receive"]) {
      expect(verdict(await send(partner.credentials(a, { path }), path))).toMatch(/^40\d/);
    }
    expect((await send(partner.credentials(a))).code).toBe("ERR_DPOP_HTU");
    const tokenForA = { id: a.id, made: b.made } as Site;
    expect((await send(partner.credentials(tokenForA))).code).toBe("ERR_RECIPIENT_NOT_AUTHORIZED");
    expect(verdict(await partner.call(b, sendMessage("COMPLETED")))).toBe("200");
    expect(verdict(await withoutCalling(first, () => partner.call(first)))).toBe("403 ERR_ACCESS_DENIED");
  });
});

describe("what a holds for a caller that may also reach b", () => {
  test.each(["full", "hosted"])("in the %s profile, its task is unknown at b", async (profile) => {
    const [here, there] = profile === "full" ? [a, b] : [hostedA, hostedB];
    const [atA, atB] = [here, there].map((agent) => new Requester(keyPrincipal(agent, keyOfAll))) as [
      Requester,
      Requester,
    ];
    const { id, contextId } = await atA.open("WORKING");
    for (const body of requestsAbout(id)) {
      const answer = await withoutCalling(there, () => atB.call(body));
      expect([body.method, answer.code]).toEqual([body.method, -32001]);
    }
    const rest = await request(`/agents/${there.name}`, ["GET", `/a2a/rest/tasks/${id}`], bearer(keyOfAll));
    expect(rest.status).toBe(404);
    expect((await atB.call(rpc("ListTasks", { contextId }))).json.result.tasks).toEqual([]);
    expect((await atA.task(id)).id).toBe(id);
  });

  test("its context id brings no history to b, and its task takes no reply from b's worker", async () => {
    const [atA, atB] = [hostedA, hostedB].map((agent) => new Requester(keyPrincipal(agent, keyOfAll))) as [
      Requester,
      Requester,
    ];
    const { id, contextId } = await atA.open("for a alone");
    const reply = { intent: "complete", parts: [{ text: "done" }] };
    expect((await hostedB.paired(`/v1/agent/tasks/${id}/reply`, reply)).status).toBe(404);
    expect((await hostedA.paired(`/v1/agent/tasks/${id}/reply`, reply)).status).toBe(200);
    await atB.open("for b", { contextId });
    const events = JSON.stringify(await eventsAt(hostedB));
    expect([events.includes("for b"), events.includes("for a alone"), events.includes(id)]).toEqual([
      true,
      false,
      false,
    ]);
  });

  test("its event cursor reads none of a's events at b", async () => {
    const { id } = await new Requester(keyPrincipal(hostedA, keyOfAll)).open();
    const { cursor } = (await hostedA.paired("/v1/agent/events", {})).json;
    await new Requester(keyPrincipal(hostedA, keyOfAll)).open();
    const own = new Set((await eventsAt(hostedA)).map((event) => event.payload.taskId));
    const { json } = await hostedB.paired("/v1/agent/events", { after: cursor });
    expect(own.has(id)).toBe(true);
    expect((json.events ?? []).filter((event: Json) => own.has(event.payload.taskId))).toEqual([]);
  });

  test("the same message id and the same dispatch id are new at b", async () => {
    const message = sendMessage("twice", {}, { configuration: { returnImmediately: true } });
    const [one, other] = await Promise.all(
      [hostedA, hostedB].map((agent) => answered(agent.a2a(message, bearer(keyOfAll)))),
    );
    expect(one?.json.result.task.id).not.toBe(other?.json.result.task.id);
    const dispatched = envelope("first", { a2a_request: sendMessage("COMPLETED") });
    const before = callsTo(first).length;
    for (const agent of [a, b]) expect(verdict(await agent.dispatch(dispatched))).toBe("200");
    expect(
      callsTo(first)
        .slice(before)
        .map(({ context }) => context.caller),
    ).toEqual([a.id, b.id]);
  });

  test("b can neither continue a's authority nor spend from it", async () => {
    const limited = partner.credentials(a, { predicates: { amount_max: "500" } });
    await answered(a.a2a(sendMessage("WORKING"), limited));
    const call = sendsTo(mocks.get(a) as MockAgent).at(-1) as AgentCall;
    const onward = (): Json =>
      continuing(call, "first", { a2a_request: sendMessage("COMPLETED"), additional_predicates: { amount_max: "1" } });
    const { presenterTokenId = "", taskRef = "" } = call.context.chain ?? {};
    await withoutCalling(first, async () => {
      expect(verdict(await b.dispatch(onward()))).toBe("409 ERR_CONTINUATION_AUTHORITY_UNAVAILABLE");
      const pair = { "x-aac-presenter-token-id": presenterTokenId, "x-aac-task-ref": taskRef };
      expect(verdict(await answered(b.mirror("first", sendMessage(), pair)))).toBe(
        "409 ERR_CONTINUATION_AUTHORITY_UNAVAILABLE",
      );
    });
    const spend = { presenter_token_id: presenterTokenId, id: "s1", amount: "10" };
    expect((await b.paired("/v1/agent/spend", spend)).status).toBe(409);
    expect((await a.paired("/v1/agent/spend", spend)).json).toEqual({ left: "490" });

    const handle = {
      traceparent: call.headers.get("traceparent") ?? "",
      tracestate: call.headers.get("tracestate") ?? "",
    };
    const before = callsTo(first).length;
    await b.mirror("first", sendMessage("COMPLETED"), handle);
    expect(
      callsTo(first)
        .slice(before)
        .filter(({ context }) => context.chain?.taskRef === taskRef),
    ).toEqual([]);
    expect(verdict(await a.dispatch(onward()))).toBe("200");
  });
});
