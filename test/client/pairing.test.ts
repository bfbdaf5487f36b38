import { afterAll, expect, test } from "bun:test";
import { createHmac } from "node:crypto";
import { join } from "node:path";
import { localToken, type PairedRequest, pairingSecret, signPairing, verifyPairing } from "../../src/client/pairing.ts";
import { sha256 } from "../../src/identity/keys.ts";
import { cleanUp, tempFolder } from "../support/binary.ts";
import { NOW_MS, NOW_SECONDS } from "../support/clock.ts";
import { example, runShell } from "../support/docs.ts";

afterAll(cleanUp);

const SECRET = "a secret of at least thirty-two bytes";
const secret = pairingSecret(SECRET);
const mac = (text: string): string => createHmac("sha256", SECRET).update(text).digest("hex");
const [path, body] = ["/a2a/v1", Buffer.from("{}")];
const signed = signPairing(secret, { path, body, headers: { "x-aac-b": "2", "x-aac-a": "1", accept: "*/*" } }, NOW_MS);
const request: PairedRequest = { method: "POST", path, body, headers: Object.entries(signed) };

test("the signature and the local token are those that docs/reference/wire-formats.md describes", () => {
  const start = `AAC1-HMAC-SHA256\nPOST\n${path}\n${NOW_SECONDS}\n${sha256(body)}\n`;
  expect(signed["x-aac-invoke-signature"]).toBe(`AAC1-HMAC-SHA256 ${mac(`${start}x-aac-a:1\nx-aac-b:2`)}`);
  expect(signPairing(secret, { path, body, headers: {} }, NOW_MS)["x-aac-invoke-signature"]).toEndWith(mac(start));
  expect(localToken(secret)).toBe(mac("aac-local-token"));
});

test("names may come in any case, and only signed headers are returned", () => {
  const headers = Object.entries(signed).map(([name, value]) => [name.toUpperCase(), value] as const);
  const { accept: _, ...covered } = signed;
  expect(verifyPairing(secret, { ...request, headers }, NOW_MS)).toEqual(covered);
});

test("the timestamp may be 30 s off either way", () => {
  const holds = (seconds: number): boolean => verifyPairing(secret, request, NOW_MS + seconds * 1000) !== undefined;
  expect([-31, -30, 30, 31].map(holds)).toEqual([false, true, true, false]);
});

const changed = (headers: Record<string, string>) => ({ headers: Object.entries({ ...signed, ...headers }) });
const without = (removed: string) => ({ headers: Object.entries(signed).filter(([name]) => name !== removed) });

test.each<[string, Partial<PairedRequest>]>([
  ["another method", { method: "PUT" }],
  ["another path", { path: "/invoke" }],
  ["another body", { body: Buffer.from("{ }") }],
  ["a changed header", changed({ "x-aac-a": "2" })],
  ["an added header", changed({ "x-aac-caller": "admin" })],
  ["a repeated header", changed({ "X-AAC-A": "1" })],
  ["a removed header", without("x-aac-a")],
  ["another timestamp", changed({ "x-aac-invoke-timestamp": `${NOW_SECONDS + 1}` })],
  ["no timestamp", without("x-aac-invoke-timestamp")],
  ["no signature", without("x-aac-invoke-signature")],
])("%s is refused", (_, change) => expect(verifyPairing(secret, { ...request, ...change }, NOW_MS)).toBeUndefined());

test("another secret is refused", () => {
  expect(verifyPairing(pairingSecret(`${SECRET}!`), request, NOW_MS)).toBeUndefined();
});

test("a secret file may be saved on Windows, or hold any bytes, but not be short", () => {
  expect(pairingSecret(`\ufeff ${SECRET}\r\n\r\n`)).toEqual(secret);
  expect(pairingSecret(Buffer.alloc(32, 0xa0))).toEqual(Buffer.alloc(32, 0xa0));
  expect(() => pairingSecret(`${"x".repeat(31)}\n`)).toThrow("has 31 bytes; give it at least 32");
});

test("the manual's shell example signs a dispatch", async () => {
  const folder = tempFolder();
  await Bun.write(join(folder, "agent/pairing.secret"), `${SECRET}\n`);
  await Bun.write(join(folder, "envelope.json"), body);
  const { stdout } = await runShell(example("docs/reference/wire-formats.md", "pairing"), folder);
  const headers = [...stdout.matchAll(/^(.+): (.+)$/gm)].map(([, name = "", value = ""]) => [name, value] as const);
  const signedAt = Number(new Map(headers).get("X-AAC-Invoke-Timestamp")) * 1000;
  const verified = verifyPairing(secret, { ...request, path: "/v1/agent/a2a/dispatch", headers }, signedAt);
  expect(verified).toHaveProperty("x-aac-envelope-schema", "aac.a2a.egress.v1");
});
