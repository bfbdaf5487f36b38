import { afterAll, beforeAll, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { signIn } from "../../../docs/guides/provider.mjs";
import { RECEIVE_PATH } from "../../../src/a2a/native.ts";
import { encodeSegment } from "../../../src/identity/jws.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { AT_ONCE, eventsAt, heard, Requester, workerSite } from "../../support/hosted.ts";
import { type Answered, answered, eventsOf, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { OpenIdProvider } from "../../support/oidc.ts";
import { freePort } from "../../support/ports.ts";
import type { Site } from "../../support/site.ts";
import { keyPrincipal } from "../../support/task-agent.ts";

let acme: OpenIdProvider;
let desk: Site;
let ada: string;
const [FILED, DOWN] = ["https://filed.example", `http://127.0.0.1:${freePort()}`];

const now = (): number => Math.floor(Date.now() / 1000);
const caller = (token: string): Requester => new Requester(keyPrincipal(desk, token));
const send = (token: string): Promise<Answered> => caller(token).call(sendMessage("hello", {}, AT_ONCE));
const createdBy = async (token: string): Promise<Json> => {
  const { id } = await caller(token).open();
  return heard(desk, "a2a.task.created", ({ taskId }) => taskId === id);
};

beforeAll(async () => {
  [acme, desk] = await Promise.all([OpenIdProvider.start(), workerSite("desk")]);
  // As an editor on Windows would save it.
  writeFileSync(desk.path("keys.json"), `\uFEFF${await (await fetch(`${acme.issuer}/jwks`)).text()}\r\n\r\n`);
  desk.edit((config) => {
    config.classes_of_action.small = { valid_for: "1h", predicates: { amount_max: 50 } };
    config.access = { filter_mode: "blacklist", discoverable: true, rules: [{ peer: "idp:filed/*", action: "allow" }] };
    config.identity_providers = [
      acme.settings(),
      { name: "filed", issuer: FILED, audience: "agents", jwks_file: "keys.json", token_type: "JWT" },
      { name: "down", issuer: DOWN, audience: "agents" },
    ];
  });
  [ada] = await Promise.all([acme.person("ada"), desk.start()]);
});
afterAll(cleanUp);

test("a token needs an allow rule, however open the agent is, and the card then declares its provider", async () => {
  const schemes = async (): Promise<Json> =>
    (await answered(desk.fetch("/.well-known/agent-card.json"))).json.securitySchemes;
  expect([verdict(await send(ada)), (await schemes())["idp.acme"]]).toEqual(["403 ERR_ACCESS_DENIED", undefined]);
  await desk.must("peer", "allow", "idp:acme/*", "--class", "small");
  expect(verdict(await send(ada))).toBe("200");
  const { openIdConnectUrl } = (await schemes())["idp.acme"].openIdConnectSecurityScheme;
  expect((await answered(fetch(openIdConnectUrl))).json.issuer).toBe(acme.issuer);
});

test("a person and a program reach the agent by name, with the rule's limits and without their tokens", async () => {
  const [person, program] = [await createdBy(ada), await createdBy(await acme.program())];
  expect(person.context).toMatchObject({
    caller: "idp:acme/ada",
    predicates: { amount_max: "50" },
    humanIssuer: acme.issuer,
  });
  expect([program.caller, program.context.humanIssuer]).toEqual(["idp:acme/nightly", undefined]);
  expect(desk.audit().map((event) => event.caller)).toContain("idp:acme/ada");
  const kept = JSON.stringify(await eventsAt(desk)) + desk.log + readFileSync(desk.path("state/audit.jsonl"));
  expect(kept).not.toContain(ada.split(".")[2] as string);
});

test("a task belongs to its person across tokens, and to nobody else", async () => {
  const { id } = await caller(ada).open();
  expect((await caller(await acme.person("ada")).task(id)).id).toBe(id);
  expect(verdict(await caller(await acme.person("bob")).call(rpc("GetTask", { id })))).toBe("200 -32001");
});

test("a sub cannot pose as a pattern or break a header", async () => {
  expect((await createdBy(await acme.altered(ada, { sub: "* Zoë\r\n" }))).caller).toBe("idp:acme/%2A%20Zo%C3%AB%0D%0A");
});

test.each<[string, () => Promise<string>]>([
  ["an ID token", async () => (await signIn(acme.issuer, "ada")).id_token],
  ["another audience", () => acme.altered(ada, { aud: "payroll" })],
  ["another issuer", () => acme.altered(ada, { iss: "https://other.example" })],
  ["another type", () => acme.altered(ada, {}, { typ: "JWT" })],
  ["a past expiry", () => acme.altered(ada, { exp: now() - 1 })],
  ["no expiry", () => acme.altered(ada, { exp: undefined })],
  ["a start in the future", () => acme.altered(ada, { nbf: now() + 600 })],
  ["an issue time in the future", () => acme.altered(ada, { iat: now() + 600 })],
  ["no subject", () => acme.altered(ada, { sub: "" })],
  ["a binding to a key", () => acme.altered(ada, { cnf: { jkt: "x" } })],
  ["no signature", async () => `${encodeSegment({ alg: "none", typ: "at+jwt" })}.${ada.split(".")[1]}.`],
  ["a shared-secret algorithm", async () => ada.replace(/^[^.]+/, encodeSegment({ alg: "HS256", typ: "at+jwt" }))],
  ["another token's signature", async () => (await acme.person("bob")).replace(/[^.]+$/, ada.split(".")[2] as string)],
])("a token with %s is refused, with a challenge", async (_, make) => {
  const before = (await eventsAt(desk)).length;
  const answer = await send(await make());
  expect([verdict(answer), answer.headers.get("www-authenticate"), (await eventsAt(desk)).length]).toEqual([
    "401 ERR_ACCESS_TOKEN_INVALID",
    'Bearer realm="a2a", error="invalid_token"',
    before,
  ]);
});

test("a token has only the scopes that it names, in scope or scp", async () => {
  const refused = await send(await acme.person("ada", "a2a.read"));
  expect([verdict(refused), refused.headers.get("www-authenticate")]).toEqual([
    "403 ERR_ACCESS_TOKEN_SCOPE",
    'Bearer realm="a2a", error="insufficient_scope", scope="a2a.send"',
  ]);
  expect((await send(await acme.altered(ada, { scope: undefined }))).status).toBe(403);
  expect((await send(await acme.altered(ada, { scope: undefined, scp: ["a2a.send"] }))).status).toBe(200);
});

test("a challenge offers Bearer only on a route where that would work", async () => {
  const challenge = async (path: string): Promise<unknown> =>
    (await desk.fetch(path, { method: "POST" })).headers.get("www-authenticate");
  expect([await challenge("/a2a/v1"), await challenge(RECEIVE_PATH)]).toEqual([
    'AAC-Macaroon, Bearer realm="a2a"',
    "AAC-Macaroon",
  ]);
});

test("keys from a file need no provider, and a plain JWT is a person's only if it says when they signed in", async () => {
  const filed = (claims: Json): Promise<string> => acme.altered(ada, { iss: FILED, ...claims }, { typ: "JWT" });
  expect((await createdBy(await filed({}))).context.humanIssuer).toBeUndefined();
  expect((await createdBy(await filed({ auth_time: now() }))).context).toMatchObject({
    caller: "idp:filed/ada",
    humanIssuer: FILED,
  });
});

test("a provider that cannot be reached admits nobody", async () => {
  expect(verdict(await send(await acme.altered(ada, { iss: DOWN })))).toBe("503 ERR_IDENTITY_PROVIDER_UNAVAILABLE");
  await eventually(() => desk.log.includes(`the keys of ${DOWN} are not available`));
});

test("a new key works at once, and unknown keys cause no flood of fetches", async () => {
  acme.rotate();
  expect(verdict(await send(await acme.person("ada")))).toBe("200");
  const fetches = (): number => acme.requests.filter((path) => path === "/jwks").length;
  const before = fetches();
  for (let count = 0; count < 20; count++)
    expect((await send(await acme.altered(ada, {}, { kid: `k${count}` }))).status).toBe(401);
  expect(fetches() - before).toBeLessThanOrEqual(1);
});

async function lastEvent(secret: string, id: string, meanwhile?: () => Promise<unknown>): Promise<Json> {
  const events = eventsOf(await caller(secret).call.open(rpc("SubscribeToTask", { id })));
  expect((await events.next()).value.result.task.id).toBe(id);
  await meanwhile?.();
  return (await Array.fromAsync(events)).at(-1).error.data[0].metadata;
}

test("an expired token ends its stream with an error that names the task", async () => {
  const { id } = await caller(ada).open();
  expect(await lastEvent(await acme.altered(ada, { exp: now() + 3 }), id)).toMatchObject({
    code: "ERR_ACCESS_TOKEN_INVALID",
    taskId: id,
  });
});

test("a block ends the person's wait, names the task, and cancels it; the class outlasts a block", async () => {
  const eve = await acme.person("eve");
  const waiting = caller(eve).call(sendMessage());
  const { taskId } = await heard(desk, "a2a.task.created", (payload) => payload.caller === "idp:acme/eve");
  await desk.must("peer", "block", "idp:acme/*");
  expect((await waiting).json.error).toMatchObject({ code: "ERR_ACCESS_DENIED", task_id: taskId });
  await heard(desk, "a2a.task.canceled", (payload) => payload.taskId === taskId);
  await desk.must("peer", "allow", "idp:acme/*");
  expect((await caller(eve).task(taskId)).status.message.parts[1].data).toEqual({
    canceled: { reason: "access_withdrawn" },
  });
  expect((await createdBy(eve)).context.predicates).toEqual({ amount_max: "50" });
});

test("a key's own rate limits that key alone", async () => {
  const [slow, other] = [
    await desk.must("key", "create", "slow", "--rate", "2/h"),
    await desk.must("key", "create", "other"),
  ];
  const statuses: number[] = [];
  for (const key of [slow, slow, slow, other]) statuses.push((await send(key)).status);
  expect(statuses).toEqual([200, 200, 429, 200]);
  expect((await desk.cli("key", "create", "bad", "--rate", "60")).stderr).toContain("60/m");
});

test("both secrets work during a rotation's overlap, and the old one's stream ends with it", async () => {
  const first = await desk.must("key", "create", "app");
  const { id } = await caller(first).open();
  const second = await desk.must("key", "rotate", "app", "--overlap", "1h");
  expect([(await caller(first).task(id)).id, (await caller(second).task(id)).id]).toEqual([id, id]);
  const ended = await lastEvent(second, id, () => desk.must("key", "rotate", "app", "--overlap", "1s"));
  expect([ended.code, (await send(first)).status, (await send(second)).status]).toEqual([
    "ERR_API_KEY_INVALID",
    401,
    401,
  ]);
});

test.each<[string, (config: Json) => unknown]>([
  [
    "identity_providers.0.issuer",
    (config) => Object.assign(config.identity_providers[0], { issuer: "http://login.example" }),
  ],
  ["identity_providers.1.name", (config) => Object.assign(config.identity_providers[1], { name: "acme" })],
  [
    "identity_providers.1.jwks_file",
    (config) => Object.assign(config.identity_providers[1], { jwks_file: "agent/ca.crt" }),
  ],
  ["access.rules.0.peer", (config) => Object.assign(config.access.rules[0], { peer: "idp:typo/*" })],
  ["access.rules.0.class", (config) => Object.assign(config.access.rules[0], { class: "typo" })],
])("a wrong %s is refused by name", async (key, change) => {
  const good = readFileSync(desk.made.config);
  const { code, stdout, stderr } = await desk.edit(change).cli("check");
  writeFileSync(desk.made.config, good);
  expect([code, stdout + stderr]).toEqual([1, expect.stringContaining(key)]);
});
