import { expect, test } from "bun:test";
import { capabilitiesOf } from "../../src/a2a/capabilities.ts";
import { buildCard } from "../../src/a2a/card.ts";
import { cardJwk, signCard } from "../../src/a2a/card-signature.ts";
import { checkedCard } from "../../src/egress/external-cards.ts";
import { HttpClient } from "../../src/http/client.ts";
import { generateKey } from "../../src/identity/issue.ts";

const ORIGIN = "https://site.example";
const key = generateKey("ES256");

test.each([
  ["/agents/a", "/agents/a/.well-known/jwks.json", true],
  ["/ai/agents/a", "/ai/agents/a/.well-known/jwks.json", true],
  ["/a2a/tenant/a", "/a2a/tenant/jwks.json", true],
  ["/agents/a", "/agents/b/.well-known/jwks.json", false],
  ["/agents/a", "/.well-known/jwks.json", false],
  ["/ai/agents/a", "/ai/.well-known/jwks.json", false],
  ["", "/agents/a/.well-known/jwks.json", false],
])("for the card of the agent at '%s', the keys at %s count: %p", async (base, keysPath, counts) => {
  const card = buildCard(
    { name: "a" },
    { url: `${ORIGIN}${base}/a2a/v1`, capabilities: capabilitiesOf("full"), security: [] },
  );
  const connect = { local: async () => Response.json({ keys: [await cardJwk(key)] }) };
  const cardUrl = `${ORIGIN}${base}/.well-known/agent-card.json`;
  const destination = { kind: "outside", name: "a", public: false, cardUrl, connect } as const;
  const checked = checkedCard(new HttpClient(), destination, await signCard(card, [key], ORIGIN + keysPath));
  const outcome = await checked.then(({ agent }) => agent.name, String);
  expect(outcome).toMatch(counts ? /^a$/ : /signature does not verify/);
});
