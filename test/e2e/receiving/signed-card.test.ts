import { afterAll, beforeAll, expect, mock, spyOn, test } from "bun:test";
import { verifyAgentCardSignature } from "@a2a-js/sdk";
import { decodeProtectedHeader } from "jose";
import { cleanUp, eventually } from "../../support/binary.ts";
import { answered, type Json } from "../../support/messages.ts";
import { sdkAgent } from "../../support/sdk.ts";
import { Site } from "../../support/site.ts";

const CARD = "/.well-known/agent-card.json";
const NAME = "Reisebüro 旅行 🧳";
let shop: Site;
let verify: (card: Json) => Promise<void>;

beforeAll(async () => {
  const { url } = await sdkAgent(undefined, { name: NAME });
  shop = await (await Site.init("shop", "--handler", `${url}/a2a/v1`)).start();
  const { keys } = (await answered(shop.fetch("/.well-known/jwks.json"))).json;
  verify = verifyAgentCardSignature(async (kid) => keys.find((key: Json) => key.kid === kid));
  // The SDK prints each signature that it could not verify.
  spyOn(console, "debug").mockImplementation(() => {});
});
afterAll(() => {
  mock.restore();
  return cleanUp();
});

const fetchCard = (headers?: Record<string, string>) =>
  answered(shop.fetch(CARD, { headers: { "a2a-version": "1.0", ...headers } }));

/** The value once for each member or item at any depth, without that one. */
function* withOneDeleted(value: Json): Generator<Json> {
  if (typeof value !== "object") return;
  for (const name of Object.keys(value)) {
    const { [name]: _, ...rest } = value;
    yield Array.isArray(value) ? Object.values(rest) : rest;
    for (const inner of withOneDeleted(value[name])) yield Object.assign(structuredClone(value), { [name]: inner });
  }
}

test("init takes the name and skills from the agent's own card, and the SDK verifies the result", async () => {
  const { json } = await fetchCard();
  expect(json).toMatchObject({
    name: NAME,
    skills: [{ id: "book", tags: ["travel"] }],
    supportedInterfaces: [
      { url: `${shop.made.url}/a2a/v1`, protocolBinding: "JSONRPC", protocolVersion: "1.0" },
      {},
      {},
    ],
    capabilities: { streaming: true, pushNotifications: false },
  });
  expect(decodeProtectedHeader(json.signatures[0])).toMatchObject({
    alg: "ES256",
    jku: `${shop.made.url}/.well-known/jwks.json`,
  });
  await expect(verify(json)).resolves.toBeUndefined();
});

test("the key set holds no private part", async () => {
  const { keys } = (await answered(shop.fetch("/.well-known/jwks.json"))).json;
  expect(keys.map((key: Json) => Object.keys(key).sort().join())).toEqual(["alg,crv,kid,kty,use,x,y"]);
});

test("nothing in the request changes it", async () => {
  const host = "elsewhere.example";
  const headers = {
    host: "localhost:1",
    "x-forwarded-host": host,
    "x-forwarded-proto": "http",
    forwarded: `host=${host}`,
  };
  expect((await fetchCard(headers)).text).toBe((await fetchCard()).text);
});

test("it declares API keys once one exists, under new validators", async () => {
  const before = await fetchCard();
  const [etag, date] = [before.headers.get("etag") ?? "", before.headers.get("last-modified") ?? ""];
  const conditions: Record<string, string>[] = [
    { "if-none-match": etag },
    { "if-none-match": `"x", W/${etag}` },
    { "if-modified-since": date },
  ];
  const statuses = (): Promise<number[]> => Promise.all(conditions.map(async (one) => (await fetchCard(one)).status));
  expect(await statuses()).toEqual([304, 304, 304]);
  expect((await fetchCard({ "if-none-match": '"x"', "if-modified-since": date })).status).toBe(200);
  expect(before.json.securitySchemes.bearer).toBeUndefined();

  await shop.must("key", "create", "app");
  const schemes = await eventually(async () => (await fetchCard()).json.securitySchemes.bearer);
  expect(schemes.httpAuthSecurityScheme.scheme).toBe("Bearer");
  expect(await statuses()).toEqual([200, 200, 200]);
});

test("deleting any member breaks the signature", async () => {
  const { signatures, ...card } = (await fetchCard()).json;
  await verify({ ...card, signatures });
  const altered = [...withOneDeleted(card)];
  expect(altered.length).toBeGreaterThan(50);
  for (const one of altered) await expect(verify({ ...one, signatures })).rejects.toThrow("No valid signatures");
});
