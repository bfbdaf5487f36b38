import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { createHash, generateKeyPairSync, type KeyObject } from "node:crypto";
import { writeFileSync } from "node:fs";
import { AgentCard, generateAgentCardSignature } from "@a2a-js/sdk";
import { cleanUp, eventually } from "../../support/binary.ts";
import { example, runShell } from "../../support/docs.ts";
import {
  type Answered,
  agentMessage,
  answered,
  envelope,
  type Json,
  resultFor,
  rpc,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { MockPeer, type PeerRequest } from "../../support/mock-peer.ts";
import { mirrorClient, sdkAgent, sdkEvents, sdkMessage } from "../../support/sdk.ts";
import { Site } from "../../support/site.ts";
import { streaming, taskIn } from "../../support/task-agent.ts";

const API_KEY = "their-key-0123456789";
const [signer, stranger] = [0, 1].map(() => generateKeyPairSync("ec", { namedCurve: "P-256" })) as [Keys, Keys];
type Keys = { publicKey: KeyObject; privateKey: KeyObject };
const WITH_KEY = ["--api-key-file", "their.key"];
const PINNED = ["--card-key-file", "their.pem"];

let buyer: Site;
/** Serves `documents` by path, and answers every call with `result`. */
let external: MockPeer;
/** Another origin, which must hear nothing. */
let elsewhere: MockPeer;
const documents = new Map<string, (request: PeerRequest) => Json>();
let result: Json;
let count = 0;

function card(more: Json = {}, url = `${external.url}/rpc`, tenant?: string): Json {
  const supportedInterfaces = [{ url, protocolBinding: "JSONRPC", protocolVersion: "1.0", tenant }];
  return {
    name: "External",
    description: "Ça va",
    version: "1",
    supportedInterfaces,
    capabilities: { streaming: true },
    ...more,
  };
}

function requiring(scheme: Json): Json {
  return card({ securitySchemes: { way: scheme }, securityRequirements: [{ schemes: { way: { list: [] } } }] });
}

const BEARER = { httpAuthSecurityScheme: { scheme: "Bearer" } };

/** Signed by the official SDK. */
function signed(document: Json, { privateKey } = signer, jku = `${external.url}/keys`): Promise<Json> {
  return generateAgentCardSignature(privateKey, { alg: "ES256", typ: "JOSE", kid: "k", jku })(document);
}

async function add(serve: (request: PeerRequest) => Json, flags: string[] = []) {
  const name = `outside-${count++}`;
  documents.set(`/${name}/.well-known/agent-card.json`, serve);
  const given = flags.map((flag) => (flag.startsWith("-") ? flag : buyer.path(flag)));
  return { name, ...(await buyer.cli("peer", "add", `${external.url}/${name}/`, "--name", name, ...given)) };
}

/** Waits for the running sidecar to know the destination. */
function callTo(name: string, request: Json = sendMessage()): Promise<Answered> {
  return eventually(async () => {
    const answer = await answered(buyer.mirror(name, request));
    return answer.code !== "ERR_DESTINATION_NOT_FOUND" ? answer : undefined;
  });
}

const lastCall = (): PeerRequest => external.requests.findLast(({ text }) => text) as PeerRequest;

beforeAll(async () => {
  const keySet = { keys: [{ ...signer.publicKey.export({ format: "jwk" }), kid: "k" }] };
  documents.set("/keys", () => keySet);
  elsewhere = new MockPeer(() => keySet);
  external = new MockPeer((request) =>
    request.text
      ? resultFor(JSON.parse(request.text), result)
      : (documents.get(new URL(request.url).pathname)?.(request) ?? new Response(null, { status: 404 })),
  );
  result = { message: agentMessage("ok") };
  buyer = await (await Site.init("buyer")).start();
  writeFileSync(buyer.path("their.key"), `\ufeff${API_KEY}\r\n\r\n`, { mode: 0o600 });
  writeFileSync(buyer.path("their.pem"), signer.publicKey.export({ format: "pem", type: "spki" }));
});
afterAll(cleanUp);

test("the manual's commands add the official server, and the official client streams two turns from it", async () => {
  const { securitySchemes, securityRequirements } = requiring(BEARER);
  const agent = await sdkAgent(undefined, { securitySchemes, securityRequirements });
  const script = example("docs/guides/external-agents.md", "add").replace("https://travel.example", agent.url);
  expect((await runShell(script, buyer.folder, { TRAVEL_KEY: API_KEY })).stdout).toContain("Added travel-agent");
  await callTo("travel-agent");
  expect(await buyer.must("send", "travel-agent", "hello")).toContain("echo: hello");

  const client = await mirrorClient(buyer, "travel-agent");
  const [{ task }] = await sdkEvents(client.sendMessageStream(sdkMessage("ask")));
  const events = await sdkEvents(client.sendMessageStream(sdkMessage("Paris", { taskId: task.id })));
  expect(events.at(-1).statusUpdate.status.state).toBe("TASK_STATE_COMPLETED");
  expect(new Set(agent.requests.map(({ authorization }) => authorization))).toEqual(new Set([`Bearer ${API_KEY}`]));
  const { peers } = (await buyer.paired("/v1/agent/peers", {})).json;
  expect(peers).toMatchObject([{ name: "travel-agent", kind: "outside", skills: [{ id: "book" }] }]);
});

test.each<[string, () => Json, string[], Json]>([
  ["an unsigned card without a scheme", () => card(), WITH_KEY, { authorization: `Bearer ${API_KEY}` }],
  [
    "a signed card with a Bearer scheme",
    () => signed(requiring(BEARER)),
    WITH_KEY,
    { authorization: `Bearer ${API_KEY}` },
  ],
  [
    "a header scheme",
    () => requiring({ apiKeySecurityScheme: { location: "header", name: "X-Key" } }),
    WITH_KEY,
    { "x-key": API_KEY },
  ],
  ["a pinned key, whatever jku says", () => signed(card(), signer, elsewhere.url), PINNED, {}],
  ["a card as the SDK's server signs and serves it", () => signed(AgentCard.fromJSON(card())), PINNED, {}],
])(
  "with %s, a call carries the credential that the card asks for and no other",
  async (_, make, flags, credentials) => {
    const document = await make();
    const { name, code, stderr } = await add(() => document, flags);
    expect([code, stderr]).toEqual([0, expect.stringContaining("Try it")]);
    expect(verdict(await callTo(name))).toBe("200");
    const plain = /^(host|connection|accept|user-agent|content-type|content-length|a2a-version)$/;
    expect(Object.fromEntries([...lastCall().headers].filter(([header]) => !plain.test(header)))).toEqual(credentials);
    expect(elsewhere.requests).toEqual([]);
  },
);

test.each<[string, () => Json, string[], string]>([
  ["changed after it was signed", async () => ({ ...(await signed(card())), name: "Other" }), [], "does not verify"],
  ["signed by another key", () => signed(card(), stranger), [], "does not verify"],
  ["whose keys are on another origin", () => signed(card(), signer, elsewhere.url), [], "does not verify"],
  ["that is unsigned though a key is pinned", () => card(), PINNED, "card_key_file"],
  ["whose interface is on another origin", () => card({}, `${elsewhere.url}/rpc`), WITH_KEY, "own origin"],
  [
    "whose interface only starts like its origin",
    () => card({}, `${external.url}@${elsewhere.url.slice(7)}/`),
    WITH_KEY,
    "own origin",
  ],
  ["that redirects", () => Response.redirect(elsewhere.url), WITH_KEY, "name the final URL"],
  ["that needs a key when none is given", () => requiring(BEARER), [], "--api-key-file"],
  [
    "that wants the key in a query",
    () => requiring({ apiKeySecurityScheme: { location: "query", name: "k" } }),
    WITH_KEY,
    "neither",
  ],
  ["of gRPC alone", () => ({ name: "Old", url: external.url, preferredTransport: "GRPC" }), [], "lists no interface"],
  ["that is a web page", () => new Response("<html>"), [], "not a JSON object"],
])("a card %s is not added", async (_, make, flags, words) => {
  const { name, code, stderr } = await add(make, flags);
  expect([code, stderr]).toEqual([1, expect.stringContaining(words)]);
  expect(await buyer.must("peer", "list")).not.toContain(name);
  expect(elsewhere.requests).toEqual([]);
});

test("a card that goes bad after it was added stops the call", async () => {
  let served = 0;
  const { name } = await add(() => (served++ === 0 ? card() : card({}, `${elsewhere.url}/rpc`)), WITH_KEY);
  expect([verdict(await callTo(name)), elsewhere.requests]).toEqual(["502 ERR_A2A_DISPATCH_FAILED", []]);
});

test("a card behind the key is read with it, and its tenant goes into every request", async () => {
  const { name } = await add(
    ({ headers }) =>
      headers.get("authorization") === `Bearer ${API_KEY}`
        ? card({}, undefined, "acme")
        : new Response(null, { status: 401 }),
    WITH_KEY,
  );
  for (const request of [sendMessage(), rpc("ListTasks", undefined)]) {
    await callTo(name, request);
    expect(JSON.parse(lastCall().text)).toEqual({ ...request, params: { ...request.params, tenant: "acme" } });
  }
});

test("a configured card_url may be another sidecar's, over TLS from a CA of its own", async () => {
  const [caller, shop] = [await Site.init("caller"), await Site.init("shop")];
  writeFileSync(caller.path("shop.key"), await shop.must("key", "create", "app"), { mode: 0o600 });
  const common = { card_url: `${shop.made.url}/.well-known/agent-card.json`, api_key_file: "shop.key" };
  const destinations = { shop: { ...common, ca_file: shop.path("agent/ca.crt") }, untrusted: common };
  caller.edit((config) => Object.assign(config, { destinations }));
  for (const name in destinations) await caller.must("peer", "allow", name);
  const agent = shop.agent();
  await Promise.all([caller.start(), shop.start()]);
  expect(verdict(await caller.dispatch(envelope("shop")))).toBe("200");
  expect(verdict(await caller.dispatch(envelope("untrusted")))).toBe("502 ERR_A2A_DISPATCH_FAILED");
  expect(agent.calls.map(({ context }) => context.caller)).toEqual(["key:app"]);
});

describe("once added", () => {
  let name: string;
  beforeAll(async () => {
    ({ name } = await add(() => card()));
  });

  const hash = `sha256:${createHash("sha256").update('[{"text":"paid"}]').digest("hex")}`;
  const delivering = (text: string, key: string): Json => ({
    task: taskIn("COMPLETED", { artifacts: [{ artifactId: "a", parts: [{ text }], metadata: { [key]: hash } }] }),
  });

  test.each([
    ["an artifact that matches its hash", delivering("paid", "ai.oz0/sha256"), "200"],
    ["one that does not", delivering("unpaid", "ai.oz0/sha256"), "200 -32006"],
    ["one that does not match our own kind", delivering("unpaid", "aac/sha256"), "200 -32006"],
  ])("%s", async (_, given, expected) => {
    result = given;
    for (const request of [sendMessage(), streaming(sendMessage())])
      expect(verdict(await callTo(name, request))).toBe(expected);
  });

  test("neither an AAC token in a message nor a limit that it could not enforce is sent", async () => {
    await callTo(name);
    const reached = external.requests.length;
    const token = buyer.credentials(buyer).authorization?.split(" ")[1];
    expect(verdict(await callTo(name, sendMessage(`my token is ${token}`)))).toBe("200 -32602");
    expect(verdict(await buyer.dispatch(envelope(name, { additional_predicates: { amount_max: "5" } })))).toBe(
      "400 ERR_INVALID_REQUEST",
    );
    expect(external.requests.length).toBe(reached);
    expect(buyer.log + JSON.stringify(buyer.audit())).not.toContain(API_KEY);
  });

  test("a 429 is waited out", async () => {
    const { behaviour } = external;
    result = { message: agentMessage("ok") };
    external.behaviour = () => {
      external.behaviour = behaviour;
      return new Response(null, { status: 429, headers: { "retry-after": new Date().toUTCString() } });
    };
    const reached = external.requests.length;
    expect([verdict(await callTo(name)), external.requests.length]).toEqual(["200", reached + 2]);
  });
});
