import { expect, test } from "bun:test";
import { exportJWK, generateKeyPair } from "jose";
import { ProviderKeys } from "../../src/authn/provider-keys.ts";
import type { JsonObject } from "../../src/lib/json/admit.ts";
import { TestClock } from "../support/clock.ts";

const ISSUER = "https://login.example";
const jwk = await exportJWK((await generateKeyPair("ES256")).publicKey);

function provider(metadata: JsonObject = {}) {
  const state = { clock: new TestClock(), kids: ["one"], isDown: false, discoveries: 0 };
  const find = new ProviderKeys(async (url) => {
    if (url.endsWith("/keys")) return { keys: state.kids.map((kid) => ({ ...jwk, kid })) };
    state.discoveries++;
    if (state.isDown) throw new Error("it is down");
    return { issuer: ISSUER, jwks_uri: `${ISSUER}/keys`, ...metadata };
  }, state.clock).of(ISSUER, {});
  const lookUp = (kid: string): Promise<string> =>
    Promise.resolve(find({ alg: "ES256", kid }, { payload: "", signature: "" })).then(
      () => "found",
      (error) => error.code,
    );
  return { state, lookUp };
}

test("a withdrawn key stops working within five minutes", async () => {
  const { state, lookUp } = provider();
  expect(await lookUp("one")).toBe("found");
  state.kids = ["two"];
  state.clock.advance(300_000);
  expect([await lookUp("one"), await lookUp("two")]).toEqual(["ERR_JWKS_NO_MATCHING_KEY", "found"]);
});

test("while the provider is down, its last keys work for an hour, and it is asked once in ten seconds", async () => {
  const { state, lookUp } = provider();
  await lookUp("one");
  state.isDown = true;
  state.clock.advance(3_599_000);
  for (let count = 0; count < 20; count++) expect(await lookUp("one")).toBe("found");
  state.clock.advance(1000);
  expect([await lookUp("one"), state.discoveries]).toEqual(["ERR_IDENTITY_PROVIDER_UNAVAILABLE", 2]);
  state.isDown = false;
  state.clock.advance(9000);
  expect([await lookUp("one"), state.discoveries]).toEqual(["found", 3]);
});

test.each([[{ issuer: "https://other.example" }], [{ jwks_uri: "http://login.example/keys" }]])(
  "a discovery document with %j gives no keys",
  async (metadata) => expect(await provider(metadata).lookUp("one")).toBe("ERR_IDENTITY_PROVIDER_UNAVAILABLE"),
);
