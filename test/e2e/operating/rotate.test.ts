// `rotate` replaces each kind of key while calls go on, and release 0.1.0 still reads the peer files.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { createPublicKey } from "node:crypto";
import {
  existsSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { createLocalJWKSet } from "jose";
import { verifyCard } from "../../../src/a2a/card-signature.ts";
import { verifyCall } from "../../../src/client/context.ts";
import { pairingSecret } from "../../../src/client/pairing.ts";
import { Sidecar } from "../../../src/client/sidecar.ts";
import { cleanUp, cli, eventually, tempFolder } from "../../support/binary.ts";
import { answered, envelope, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { releasedBinary } from "../../support/released.ts";
import { answerOk, connect, type MockAgent, Site } from "../../support/site.ts";
import { failuresDuring, logged } from "../../support/traffic.ts";

const RELEASED = releasedBinary("0.1.0");
const TAKEN_UP = "changed certificates and keys were taken up";

let us: Site;
let partner: Site;
let ourAgent: MockAgent;

beforeAll(async () => {
  [us, partner] = await Promise.all([Site.init("orders"), Site.initWith({ binary: RELEASED }, "billing")]);
  await connect(us, partner);
  ourAgent = us.agent();
  partner.agent();
  await Promise.all([us.start(), partner.start()]);
});
afterAll(cleanUp);

const read = (file: string): string => readFileSync(us.path(file), "utf8");
const bothWays = [() => us.dispatch(envelope("billing")), () => partner.dispatch(envelope("orders"))];
const rotate = (...args: string[]): Promise<string> => logged(us, TAKEN_UP, () => us.must("rotate", ...args));

async function sharePeerFile(): Promise<Json> {
  const file = await us.must("peer", "export");
  writeFileSync(partner.path("orders.json"), file);
  await partner.must("peer", "add", partner.path("orders.json"), "--name", "orders", "--replace");
  return JSON.parse(file);
}

test.each([
  ["workload", ["sidecar/workload.key", "sidecar/receipt.key"]],
  ["tls", ["sidecar/server.key"]],
])("rotate %s needs nothing from the partner", async (kind, keys) => {
  const before = keys.map(read);
  expect(await failuresDuring(bothWays, () => rotate(kind))).toEqual([]);
  for (const key of keys)
    expect([before.includes(read(key)), statSync(us.path(key)).mode & 0o777]).toEqual([false, 0o600]);
  expect((await sharePeerFile()).version).toBe(1);
});

test("rotate root goes through its three steps, and the old key works until the last", async () => {
  const underOldKey = async (): Promise<string> => verdict(await us.call(partner));
  expect(await underOldKey()).toBe("200");
  const failures = await failuresDuring(bothWays, async () => {
    await us.must("rotate", "root");
    await us.must("rotate", "root");
    expect((await sharePeerFile()).root_keys).toHaveLength(2);
    await rotate("root", "--activate");
    expect(await us.cli("rotate", "root", "--retire")).toMatchObject({
      code: 1,
      stderr: expect.stringContaining("in use until"),
    });
    expect(await underOldKey()).toBe("200");

    writeFileSync(us.path("retired-keys.json"), read("retired-keys.json").replace(/"at": "\d{4}/g, '"at": "2020'));
    await us.must("rotate", "root", "--retire");
    expect((await sharePeerFile()).root_keys).toEqual([
      expect.objectContaining({ key_id: /Key-Id: (.*)/.exec(read("sidecar/root.key"))?.[1] }),
    ]);
    await eventually(async () => (await underOldKey()) === "403 ERR_UNKNOWN_TENANT_KEY");
  });
  expect(failures).toEqual([]);
});

test("during rotate card, a client verifies the card with the old key or the new", async () => {
  const get = async (name: string): Promise<Json> => (await us.fetch(`/.well-known/${name}.json`)).json();
  const [oldCard, oldKey] = [await get("agent-card"), createPublicKey(read("sidecar/card.key"))];
  await rotate("card");
  const newKey = createPublicKey(read("sidecar/card.key"));
  const verifiesWith = async (): Promise<boolean[]> => {
    const card = await get("agent-card");
    return Promise.all([oldKey, newKey].map((key) => verifyCard(card, () => key).then(Boolean)));
  };
  expect([newKey.equals(oldKey), ...(await verifiesWith())]).toEqual([false, true, true]);
  expect(await verifyCard(oldCard, createLocalJWKSet(await get("jwks")))).toBeDefined();
  expect((await us.cli("rotate", "card")).stderr).toContain("--retire");
  await rotate("card", "--retire");
  expect(await verifiesWith()).toEqual([false, true]);
});

test("during rotate pairing, the agent may have either secret, and acts on each call once", async () => {
  await ourAgent.stop();
  let secret = us.secret;
  const acted: string[] = [];
  const server = Bun.serve({
    hostname: "127.0.0.1",
    port: Number(new URL(us.made.handler_url ?? "").port),
    async fetch(request) {
      const { method, url, headers } = request;
      const body = await request.bytes();
      try {
        verifyCall(secret, { method, url, headers, body });
      } catch {
        return new Response(null, { status: 401 });
      }
      const json = JSON.parse(Buffer.from(body).toString());
      acted.push(json.params.message.messageId);
      return Response.json(answerOk({ json } as never));
    },
  });
  const mirror = async (token: string): Promise<string> =>
    verdict(await answered(us.mirror("billing", sendMessage(), { authorization: `Bearer ${token.trim()}` })));
  try {
    const failures = await failuresDuring(bothWays, async () => {
      await rotate("pairing");
      await eventually(async () => (await mirror(read("agent/local-token"))) === "200");
      secret = pairingSecret(read("agent/pairing.secret"));
    });
    expect([failures, secret.equals(us.secret), await mirror(us.localToken)]).toEqual([[], false, "200"]);
    expect(new Set(acted).size).toBe(acted.length);

    await us.must("rotate", "pairing", "--retire");
    await eventually(async () => (await mirror(us.localToken)) === "401 ERR_PAIRING_AUTH_FAILED");
    expect((await us.dispatch(envelope("billing"))).status).toBe(401);
    expect(await new Sidecar({ url: us.made.loopback_url, secret }).peers()).toHaveLength(1);

    const leaked = read("agent/local-token");
    await us.must("rotate", "pairing", "--leaked");
    await eventually(async () => (await mirror(leaked)) === "401 ERR_PAIRING_AUTH_FAILED");
    expect(existsSync(us.path("agent/pairing.secret.overlap"))).toBe(false);
  } finally {
    await server.stop(true);
  }
});

test("a step that cannot be taken says why, and changes nothing", async () => {
  const before = read("sidecar/workload.key") + read("sidecar/root.key");
  const foreignKey = ["--ca-key", partner.path("keep/ca.key")];
  renameSync(us.path("keep/ca.key"), us.path("elsewhere.key"));
  for (const [args, code, words] of [
    [["api"], 2, "key rotate"],
    [["tls", "--retire"], 2, "has no step"],
    [["root", "--activate"], 1, "No new root key"],
    [["workload"], 1, "--ca-key"],
    [["workload", ...foreignKey], 1, "did not issue"],
    [["root", "--leaked", ...foreignKey], 1, "Only a CA of"],
  ] as const) {
    expect(await us.cli("rotate", ...args)).toMatchObject({ code, stderr: expect.stringContaining(words) });
  }
  expect(read("sidecar/workload.key") + read("sidecar/root.key")).toBe(before);
});

test("rotate pairing neither reads nor overwrites a key to which the agent has planted a link", async () => {
  const site = await Site.init("linked");
  const rootKey = readFileSync(site.path("sidecar/root.key"), "utf8");
  for (const file of ["agent/pairing.secret", "agent/local-token"]) {
    rmSync(site.path(file));
    symlinkSync("../sidecar/root.key", site.path(file));
  }
  expect(await site.cli("rotate", "pairing")).toMatchObject({ code: 1, stderr: expect.stringContaining("is a link") });
  await site.must("rotate", "pairing", "--leaked");
  expect(readFileSync(site.path("sidecar/root.key"), "utf8")).toBe(rootKey);
  expect(
    readdirSync(site.path("agent")).filter((name) =>
      readFileSync(site.path(`agent/${name}`), "utf8").includes("PRIVATE"),
    ),
  ).toEqual([]);
});

test("a backup keeps the record of replaced keys, without which they could not be withdrawn", async () => {
  const [archive, restored] = ["site.tar.gz", "restored"].map((name) => join(tempFolder(), name)) as [string, string];
  await us.must("backup", archive);
  expect(await cli(["restore", archive, restored])).toMatchObject({ code: 0 });
  expect(readFileSync(join(restored, "retired-keys.json"), "utf8")).toBe(read("retired-keys.json"));
});

test("release 0.1.0 refuses a file with a withdrawal, which it could not enforce", async () => {
  await us.must("rotate", "workload", "--leaked", "--ca-key", us.path("elsewhere.key"));
  await expect(sharePeerFile()).rejects.toThrow("Upgrade aac-sidecar");
});
