import { expect, test } from "bun:test";
import { createLocalJWKSet, exportJWK, generateKeyPair, SignJWT } from "jose";
import { IdentityProviders } from "../../src/authn/identity-providers.ts";
import { TestClock } from "../support/clock.ts";

const ISSUER = "https://login.example";

async function keySetOf(key: CryptoKey): Promise<ReturnType<typeof createLocalJWKSet>> {
  return createLocalJWKSet({ keys: [{ ...(await exportJWK(key)), kid: "one" }] });
}

test("a token that was accepted is refused once its key is replaced, and once it expires", async () => {
  const [pair, other, clock] = [await generateKeyPair("ES256"), await generateKeyPair("ES256"), new TestClock()];
  const [right, wrong] = [await keySetOf(pair.publicKey), await keySetOf(other.publicKey)];
  let keySet = right;
  const providers = new IdentityProviders(
    [{ name: "acme", issuer: ISSUER, audience: "agents", tokenType: "JWT", keys: (...given) => keySet(...given) }],
    clock,
  );
  const now = Math.floor(clock.now() / 1000);
  const token = await new SignJWT({ iss: ISSUER, aud: "agents", sub: "ada", iat: now, exp: now + 60 })
    .setProtectedHeader({ alg: "ES256", kid: "one" })
    .sign(pair.privateKey);
  const verdict = (): Promise<string> =>
    providers.verify(token, "ERR_ACCESS_TOKEN_INVALID").then(
      ({ sub }) => sub,
      ({ detail }) => detail,
    );
  expect([await verdict(), await verdict()]).toEqual(["ada", "ada"]);
  keySet = wrong;
  expect(await verdict()).toBe("its signature is wrong");
  keySet = right;
  clock.advance(61_000);
  expect(await verdict()).toBe("it has expired");
});
