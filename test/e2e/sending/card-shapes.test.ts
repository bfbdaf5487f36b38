import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { generateKeyPairSync } from "node:crypto";
import { writeFileSync } from "node:fs";
import { AgentCard, generateAgentCardSignature, verifyAgentCardSignature } from "@a2a-js/sdk";
import canonicalize from "canonicalize";
import { FlattenedSign, flattenedVerify } from "jose";
import { cleanUp, freePort, run, tempFolder } from "../../support/binary.ts";
import { ExternalAgentServer, sendTo } from "../../support/external-agent.ts";
import { answered, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import type { PeerRequest } from "../../support/mock-peer.ts";
import { sdkAgent } from "../../support/sdk.ts";
import { connect, Site } from "../../support/site.ts";
import { streaming } from "../../support/task-agent.ts";

const KEY = "their-key-0123456789";
const signer = generateKeyPairSync("ec", { namedCurve: "P-256" });
const HEADER_SCHEME = { apiKeySecurityScheme: { location: "header", name: "X-Key" } };
let buyer: Site;
let agent: ExternalAgentServer;
let withKey: string[];

beforeAll(async () => {
  agent = new ExternalAgentServer();
  const keys = (): Json => ({ keys: [{ ...signer.publicKey.export({ format: "jwk" }), kid: "k" }] });
  for (const base of ["", "/neighbour"]) agent.documents.set(`${base}/.well-known/jwks.json`, keys);
  buyer = await (await Site.init("buyer")).start();
  writeFileSync(buyer.path("their.key"), KEY, { mode: 0o600 });
  withKey = ["--api-key-file", buyer.path("their.key")];
});
afterAll(cleanUp);

const signedBySdk = generateAgentCardSignature(signer.privateKey, { alg: "ES256", typ: "JOSE", kid: "k" });

async function signedOver(payload: Json, served: Json, jku?: string): Promise<Json> {
  const jws = new FlattenedSign(Buffer.from(canonicalize(payload) ?? "")).setProtectedHeader({
    alg: "ES256",
    kid: "k",
    jku,
  });
  const { protected: header, signature } = await jws.sign(signer.privateKey);
  return { ...served, signatures: [{ protected: header, signature }] };
}

const behind =
  (header: string) =>
  ({ headers }: PeerRequest): Json =>
    headers.get(header) === KEY ? agent.card() : new Response(null, { status: 401 });
const keyed = (more: Json = {}): Json => agent.card({ securitySchemes: { k: HEADER_SCHEME }, ...more });

describe("peer add", () => {
  test.each<[string, (request: PeerRequest) => Json, string, ...string[]]>([
    [
      "has null for whatever is unset",
      () =>
        agent.card({
          provider: null,
          securitySchemes: null,
          signatures: null,
          skills: [{ id: "a", name: "A", description: null, tags: null }],
        }),
      "authorization",
    ],
    [
      "has 0.3's schemes and Go's requirements",
      () =>
        agent.card({
          securitySchemes: { k: { type: "apiKey", in: "header", name: "X-Key" } },
          securityRequirements: [{ schemes: { k: [] } }],
        }),
      "x-key",
    ],
    [
      "offers only OAuth",
      () => agent.card({ securitySchemes: { o: { oauth2SecurityScheme: { flows: {} } } } }),
      "authorization",
    ],
    ["is itself behind X-Api-Key", behind("x-api-key"), "x-api-key"],
    ["is behind a header that the operator names", behind("x-odd"), "x-odd", "--api-key-header", "X-Odd"],
    [
      "was signed and then served in the JavaScript SDK's form",
      async () => AgentCard.fromJSON(await signedBySdk(keyed())),
      "x-key",
    ],
    [
      "gained 0.3's members after it was signed, as in Python",
      async () => ({
        ...(await signedBySdk(keyed())),
        url: `${agent.url}/old`,
        protocolVersion: "0.3",
        preferredTransport: "JSONRPC",
      }),
      "x-key",
    ],
    [
      "was signed with its empty required members, and served with other defaults",
      () =>
        signedOver(
          keyed({ description: "", skills: [] }),
          keyed({ description: "", skills: [], capabilities: { extensions: [] } }),
        ),
      "x-key",
    ],
    ["has schemes that its signature does not cover", () => signedBySdk(AgentCard.fromJSON(keyed())), "authorization"],
  ])("sends the key to an agent whose card %s", async (_, serve, header, ...flags) => {
    const { name, stderr } = await agent.addTo(buyer, serve, ...withKey, ...flags);
    expect(stderr.toLowerCase()).toContain(`is sent in the header ${header}`);
    expect(verdict(await sendTo(buyer, name))).toBe("200");
    const carriers = [...agent.lastCall.headers].filter(([, value]) => value.includes(KEY));
    expect([agent.lastCall.url, carriers.map(([name]) => name)]).toEqual([`${agent.url}/rpc`, [header]]);
  });

  test.each<[string, () => Json, string]>([
    [
      "takes a key only in a cookie",
      () => agent.card({ securitySchemes: { k: { type: "apiKey", in: "cookie", name: "k" } } }),
      "no key can be sent",
    ],
    [
      "a neighbour on its origin signed",
      () => signedOver(agent.card(), agent.card(), `${agent.url}/neighbour/.well-known/jwks.json`),
      "does not verify",
    ],
    [
      "has an address only among its unsigned members",
      () => signedOver({ name: "A" }, { name: "A", url: agent.url }),
      "lists no interface",
    ],
  ])("refuses a card that %s", async (_, serve, words) => {
    expect(await agent.addTo(buyer, serve, ...withKey)).toMatchObject({
      code: 1,
      stderr: expect.stringContaining(words),
    });
  });

  test("names both addresses of a card that gives the wrong one, and --url corrects it", async () => {
    const wrong = agent.url.replace("127.0.0.1", "localhost");
    const serve = (): Json => JSON.parse(JSON.stringify(agent.card()).replace(agent.url, wrong));
    const { stderr } = await agent.addTo(buyer, serve);
    for (const words of [wrong, agent.url, "--url"]) expect(stderr).toContain(words);
    const { name } = await agent.addTo(buyer, serve, "--url", `${agent.url}/right`);
    expect([verdict(await sendTo(buyer, name)), agent.lastCall.url]).toEqual(["200", `${agent.url}/right`]);
  });

  test("finds a card at the older path, and keeps the accented letters of its name", async () => {
    agent.documents.set("/old/.well-known/agent.json", () => agent.card({ name: "Écurie Großmünz–Łódź" }));
    expect(await buyer.must("peer", "add", `${agent.url}/old/`)).toContain("Added ecurie-grossmunz-lodz:");
  });
});

describe("our card, in front of an agent with a card of its own", () => {
  const extensions = [{ uri: "urn:example:ui", required: true, params: { catalog: "basic", depth: 2 } }];
  const kept = { defaultInputModes: ["application/pdf"], defaultOutputModes: ["image/png", "text/plain"] };
  const skill = { id: "scan", name: "Scan", description: "Scans.", tags: ["a"], inputModes: ["image/tiff"] };
  let handler: string;
  let shop: Site;
  let reached: unknown[];
  const cardOf = async (response: Promise<Response>): Promise<Json> => (await answered(response)).json;

  beforeAll(async () => {
    handler = `http://127.0.0.1:${freePort()}/`;
    const capabilities = { streaming: false, pushNotifications: true, extensions };
    const skills = [skill, { ...skill, id: "wordy", description: "x".repeat(5000) }];
    reached = (await sdkAgent(handler, { ...kept, capabilities, skills, iconUrl: "http://icons.example/a" })).requests;
    shop = await Site.init("shop", "--handler", handler, "--profile", "full");
    await connect(buyer, shop);
    await shop.start();
  });

  test("keeps the media types, extensions and streaming flag, and so does the mirror's, which is signed", async () => {
    const expected = {
      ...kept,
      skills: [skill],
      capabilities: { streaming: false, pushNotifications: false, extensions },
    };
    for (const path of ["agent-card", "agent"])
      expect(await cardOf(shop.fetch(`/.well-known/${path}.json`))).toMatchObject(expected);
    const mirrored = await cardOf(fetch(`${buyer.made.loopback_url}/peers/shop/.well-known/agent-card.json`));
    expect(mirrored).toMatchObject(expected);
    await verifyAgentCardSignature(async (_, jku) => (await cardOf(fetch(jku ?? ""))).keys[0])(mirrored);
  });

  test("refuses the streams that it does not declare", async () => {
    for (const request of [streaming(sendMessage()), rpc("SubscribeToTask", { id: "t" })])
      expect(verdict(await buyer.call(shop, request))).toBe("200 -32004");
    expect(reached).toEqual([]);
  });

  test.each([
    ["full", ["icon_url", "wordy in skills", "push notifications"]],
    ["unary", ["application/pdf", "image/tiff", "extensions"]],
  ])("init says what it could not copy in %s", async (profile, lost) => {
    const flags = [
      "--handler",
      `${handler}${profile === "unary" ? "a2a/v1" : ""}`,
      "--profile",
      profile,
      "--name",
      "copy",
    ];
    const { code, stderr } = await run([shop.binary, "init", `${tempFolder()}/site`, ...flags]);
    const told = stderr
      .split("\n")
      .filter((line) => line.startsWith("Not copied"))
      .join();
    expect([code, lost.filter((what) => !told.includes(what))]).toEqual([0, []]);
  });

  test("has bare scopes for Go's client, under a signature and an ETag of their own", async () => {
    const get = (agentName: string) =>
      answered(shop.fetch("/.well-known/agent-card.json", { headers: { "user-agent": agentName } }));
    const [go, other] = [await get("Go-http-client/2.0"), await get("curl/8")];
    expect([go.json, other.json].map((card) => card.securityRequirements[0].schemes.aacDpop)).toEqual([
      ["a2a"],
      { list: ["a2a"] },
    ]);
    expect([go.headers.get("vary"), go.headers.get("etag") === other.headers.get("etag")]).toEqual([
      expect.stringContaining("User-Agent"),
      false,
    ]);
    const { signatures, ...card } = go.json;
    const payload = Buffer.from(canonicalize(card) ?? "").toString("base64url");
    await flattenedVerify({ ...signatures[0], payload }, (await cardOf(shop.fetch("/.well-known/jwks.json"))).keys[0]);
  });
});
