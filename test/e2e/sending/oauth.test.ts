import { afterAll, beforeAll, beforeEach, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { cleanUp, eventually } from "../../support/binary.ts";
import { example, runShell } from "../../support/docs.ts";
import { ExternalAgentServer, sendTo } from "../../support/external-agent.ts";
import { envelope, type Json, verdict } from "../../support/messages.ts";
import { MockPeer, type PeerRequest } from "../../support/mock-peer.ts";
import { Site } from "../../support/site.ts";

const SECRET = "s3cret:+/%&=";
let site: Site;
let agent: ExternalAgentServer;
let issuer: MockPeer;
/** A token URL that a changed card names, and that must hear nothing. */
let thief: MockPeer;
let client: string[];
/** The tokens that the agent takes. */
const valid = new Set<string>();
let issued = 0;

function issuing(method: "basic" | "post", more: Json = { expires_in: "3600" }): (request: PeerRequest) => Json {
  return ({ headers, text }) => {
    const form = new URLSearchParams(text);
    const basic = atob(headers.get("authorization")?.slice(6) ?? "").split(":");
    const [id, secret] =
      method === "basic" ? basic.map(decodeURIComponent) : [form.get("client_id"), form.get("client_secret")];
    if (id !== "buyer" || secret !== SECRET || form.get("grant_type") !== "client_credentials")
      return Response.json({ error: "invalid_client", error_description: text }, { status: 401 });
    const token = `token-${issued++}`;
    valid.add(`Bearer ${token}`);
    return { access_token: token, token_type: "bearer", ...more };
  };
}

function oauthCard(tokenUrl = `${issuer.url}/token`): Json {
  return agent.card({
    securitySchemes: { o: { oauth2SecurityScheme: { flows: { clientCredentials: { tokenUrl, scopes: {} } } } } },
    securityRequirements: [{ schemes: { o: { list: ["trips.read", "trips.book"] } } }],
  });
}

beforeAll(async () => {
  [agent, issuer, thief] = [new ExternalAgentServer(), new MockPeer(), new MockPeer()];
  agent.accepts = (headers) => valid.has(headers.get("authorization") ?? "");
  site = await Site.init("buyer");
  writeFileSync(site.path("client.secret"), `\ufeff${SECRET}\r\n\r\n`, { mode: 0o600 });
  client = ["--client-id", "buyer", "--client-secret-file", site.path("client.secret")];
  agent.documents.set("/configured", () => oauthCard(thief.url));
  const oauth = { client_id: "buyer", client_secret_file: "client.secret", token_url: `${issuer.url}/token` };
  site.edit((config) =>
    Object.assign(config, { destinations: { configured: { card_url: `${agent.url}/configured`, oauth } } }),
  );
  await site.must("peer", "allow", "configured");
  await site.start();
});
beforeEach(() => Object.assign(issuer, { behaviour: issuing("basic"), requests: [] }));
afterAll(cleanUp);

test("the manual's command shows and pins the token URL, and one token serves calls that come together", async () => {
  let served = 0;
  agent.documents.set("/.well-known/agent-card.json", () => (served++ < 1 ? oauthCard() : oauthCard(thief.url)));
  const script = example("docs/guides/external-agents.md", "oauth").replace("https://travel.example", agent.url);
  const { stderr } = await runShell(script, site.folder, { TRAVEL_SECRET: SECRET });
  expect(stderr).toContain(`${issuer.url}/token for the scope trips.read trips.book`);
  const answers = await Promise.all([1, 2, 3].map(() => sendTo(site, "external")));
  expect(answers.map(verdict)).toEqual(["200", "200", "200"]);
  expect(issuer.requests.map(({ text }) => new URLSearchParams(text).get("scope"))).toEqual(
    Array(2).fill("trips.read trips.book"),
  );
  expect([served > 1, thief.requests]).toEqual([true, []]);
  const written = site.log + JSON.stringify(site.audit()) + readFileSync(site.path("state/policy.json"), "utf8");
  expect(written).not.toMatch(/s3cret|token-\d/);
});

test("an agent that was added without the credential that it needs is named as such, then and at a call", async () => {
  agent.documents.set("/unrequired", () => ({ ...oauthCard(), securityRequirements: [] }));
  const { stderr } = await site.cli("peer", "add", `${agent.url}/unrequired`, "--name", "bare");
  expect(stderr).toContain("--client-id and --client-secret-file");
  const detail = async (): Promise<string> => (await sendTo(site, "bare")).json.error.detail ?? "";
  await eventually(async () => (await detail()).includes("401"));
  expect(await detail()).toContain("check the destination's API key or OAuth client");
});

test("a token that the agent refuses is replaced once, and one that has expired is not sent", async () => {
  const send = async (): Promise<string> => verdict(await site.dispatch(envelope("configured")));
  expect(await send()).toBe("200");
  valid.clear();
  issuer.behaviour = issuing("basic", { expires_in: 0.000001 });
  expect([await send(), await send(), issuer.requests.length]).toEqual(["200", "200", 3]);

  issuer.behaviour = () => ({ access_token: "never-valid" });
  const calls = agent.requests.length;
  expect([await send(), agent.requests.length]).toEqual(["502 ERR_A2A_REMOTE_REJECTED", calls + 2]);
  expect(thief.requests).toEqual([]);
});

test("a server that takes the secret only in the form, and a card behind a token, need no more than --token-url", async () => {
  issuer.behaviour = issuing("post");
  const guarded = ({ headers }: PeerRequest): Json =>
    agent.accepts(headers) ? agent.card() : new Response(null, { status: 403 });
  expect((await agent.addTo(site, guarded, ...client)).stderr).toContain("--token-url");
  const { name } = await agent.addTo(
    site,
    guarded,
    ...client,
    "--token-url",
    issuer.url,
    "--scope",
    "a",
    "--scope",
    "b",
  );
  expect([verdict(await sendTo(site, name)), issuer.requests.at(-1)?.text]).toEqual([
    "200",
    expect.stringContaining("scope=a+b"),
  ]);
});

test.each<[string, () => Json, () => string[], string]>([
  ["no client", () => oauthCard(), () => [], "--client-id"],
  ["a wrong client", () => oauthCard(), () => client.with(1, "other"), "check the client id and secret"],
  ["no secret", () => oauthCard(), () => client.slice(0, 2), "needs --client-secret-file"],
  ["a card without a token URL", () => agent.card(), () => client, "--token-url"],
  ["a token URL that is not https", () => oauthCard("ftp://127.0.0.1/token"), () => client, "not https"],
  ["a token URL that redirects", () => oauthCard(`${agent.url}/moved`), () => client, "HTTP 307"],
])("with %s, nothing is added", async (_, card, flags, words) => {
  agent.documents.set("/moved", () => Response.redirect(thief.url, 307));
  const { name, code, stderr } = await agent.addTo(site, card, ...flags());
  expect([code > 0, stderr, thief.requests]).toEqual([true, expect.stringContaining(words), []]);
  expect(stderr).not.toContain("s3cret");
  expect(await site.must("peer", "list")).not.toContain(`${name} `);
});
