import { expect, test } from "bun:test";
import { generateKeyPairSync } from "node:crypto";
import { Key } from "../../src/identity/keys.ts";

test("a remembered signature counts for no other key, data or division of its bytes", async () => {
  const [key, other] = [0, 1].map(() => new Key(generateKeyPairSync("ed25519").privateKey)) as [Key, Key];
  const data = Buffer.from("a root");
  const signature = key.sign(data);
  const verdicts = [
    await key.verifyRepeated(data, signature),
    await key.verifyRepeated(data, signature),
    await other.verifyRepeated(data, signature),
    await key.verifyRepeated(Buffer.from("a boot"), signature),
    await key.verifyRepeated(data.subarray(1), Buffer.concat([signature, data.subarray(0, 1)])),
  ];
  expect(verdicts).toEqual([true, true, false, false, false]);
});
