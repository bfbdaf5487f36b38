import { describe, expect, test } from "bun:test";
import { createPublicKey } from "node:crypto";
import { generateAgentCardSignature, verifyAgentCardSignature } from "@a2a-js/sdk";
import { capabilitiesOf } from "../../src/a2a/capabilities.ts";
import { buildCard, inboundSecurity } from "../../src/a2a/card.ts";
import { cardJwk, signCard, verifyCard } from "../../src/a2a/card-signature.ts";
import { readExternalCard } from "../../src/a2a/external-card.ts";
import { generateKey } from "../../src/identity/issue.ts";
import { encodeSegment } from "../../src/identity/jws.ts";
import type { Json } from "../support/messages.ts";

const url = "https://a.example/a2a/v1";
const key = generateKey("ES256");
const card: Json = buildCard(
  { name: "Zoë", description: "" },
  { url, capabilities: capabilitiesOf("full"), security: inboundSecurity(true) },
);
const signed: Json = await signCard(card, [key], "https://a.example/.well-known/jwks.json");
const verifies = (given: Json, signer = key): Promise<boolean> =>
  verifyCard(given, () => createPublicKey(signer)).then(Boolean);

describe("a card's signature", () => {
  test("holds for the official SDK, and the SDK's for us", async () => {
    await verifyAgentCardSignature(() => cardJwk(key))(signed);
    const sign = generateAgentCardSignature(key, { alg: "ES256", typ: "JOSE", kid: "k" });
    expect(await verifies(await sign(structuredClone(card)))).toBe(true);
  });

  test("comes twice only where escaping changes the signed bytes, and either holds alone", async () => {
    expect(signed.signatures).toHaveLength(2);
    for (const one of signed.signatures) expect(await verifies({ ...card, signatures: [one] })).toBe(true);
    expect((await signCard({ ...card, name: "Zoe" }, [key], url)).signatures).toHaveLength(1);
  });

  test("survives reordering and empty members", async () => {
    expect(await verifies({ iconUrl: "", ...Object.fromEntries(Object.entries(signed).reverse()) })).toBe(true);
  });

  test.each<[string, Json]>([
    ["another address", { supportedInterfaces: [{ ...card.supportedInterfaces[0], url: "https://b.example" }] }],
    ["an added member", { iconUrl: "https://b.example/icon" }],
    ["a removed member", { securityRequirements: undefined }],
    ["no signatures", { signatures: undefined }],
    ["alg none", { signatures: [{ protected: encodeSegment({ alg: "none" }), signature: "" }] }],
    ["signatures that are not text", { signatures: [null, { protected: { toString: 1 }, signature: 1 }] }],
    ["text that has no canonical form", { name: "\ud800" }],
  ])("fails with %s", async (_, change) => expect(await verifies({ ...signed, ...change })).toBe(false));

  test("covers no member that was added later, which is then left out", async () => {
    const served = { ...signed, future: true, url: "https://b.example" };
    expect(await verifyCard(served, () => createPublicKey(key))).toEqual(card);
  });

  test("fails under another key", async () => expect(await verifies(signed, generateKey("ES256"))).toBe(false));

  test("has a published key without the private part", async () => {
    expect(Object.keys(await cardJwk(key)).sort()).toEqual(["alg", "crv", "kid", "kty", "use", "x", "y"]);
  });
});

describe("another agent's card", () => {
  const header = (name: string, location = "header"): Json => ({ apiKeySecurityScheme: { location, name } });

  test("may be one of ours", () => {
    expect(readExternalCard(signed)).toMatchObject({
      streaming: true,
      interfaces: [{ url, protocol: "1.0" }, { protocol: "1.0-rest" }, { url, protocol: "0.3" }],
      keyHeader: { name: "authorization", prefix: "Bearer " },
      needsCredential: true,
    });
  });

  const listing = (protocolBinding: string, protocolVersion: string): Json => ({
    url,
    protocolBinding,
    protocolVersion,
  });
  test.each<[string[], Json]>([
    [["0.3"], { url, protocolVersion: "0.3.0", preferredTransport: "JSONRPC" }],
    [["0.3"], { url, supportedInterfaces: null }],
    [["0.3"], { url, preferredTransport: "GRPC", additionalInterfaces: [{ url, transport: "JSONRPC" }] }],
    [["1.0"], { supported_interfaces: [{ url, protocol_binding: "JSONRPC", protocol_version: "1.0.1" }] }],
    [
      ["1.0", "1.0-rest", "0.3"],
      {
        supportedInterfaces: [
          listing("JSONRPC", "0.3"),
          listing("HTTP+JSON", "0.3"),
          listing("HTTP+JSON", "1.0"),
          listing("JSONRPC", "1.0"),
        ],
      },
    ],
  ])("speaks %j when it has %j", (protocols, members) => {
    const { interfaces } = readExternalCard({ name: "a", ...members });
    expect<string[]>(interfaces.map(({ protocol }) => protocol)).toEqual(protocols);
  });

  test.each<[string | undefined, Json]>([
    ["x-key", { type: "apiKey", in: "header", name: "X-Key" }],
    ["authorization", { oauth2SecurityScheme: { flows: null } }],
    ["x-key", header("X-Key")],
    ["authorization", { scheme: { $case: "httpAuthSecurityScheme", value: { scheme: "bearer" } } }],
    [undefined, header("key", "query")],
    [undefined, header("Host")],
    [undefined, header("x\r\ny")],
  ])("puts a key in %p for %j", (name, only) => {
    const { keyHeader } = readExternalCard({ ...card, securitySchemes: { only }, securityRequirements: null });
    expect(keyHeader?.name).toBe(name);
  });

  test.each<[string, Json]>([
    [
      "lists no interface",
      { ...card, supportedInterfaces: [{ url, protocolBinding: "GRPC", protocolVersion: "1.0" }] },
    ],
    ["not an Agent Card", { hello: "world" }],
  ])("is refused: %s", (reason, given) => expect(() => readExternalCard(given)).toThrow(reason));
});
