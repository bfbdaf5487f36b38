// Probes learn the truth on both listeners, and strangers' connections hold up neither a stop nor an honest caller.
import { afterAll, expect, test } from "bun:test";
import { copyFileSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { connect as connectTcp, type Socket } from "node:net";
import { connect as connectTls } from "node:tls";
import { connectionsToClose } from "../../../src/limits/idle-connections.ts";
import { age } from "../../support/aging.ts";
import { cleanUp, eventually, onCleanUp, run } from "../../support/binary.ts";
import { Requester } from "../../support/hosted.ts";
import { answered, sendMessage, verdict } from "../../support/messages.ts";
import { outputOf } from "../../support/release.ts";
import { holdAnswers, Site } from "../../support/site.ts";

afterAll(cleanUp);

async function readiness(site: Site): Promise<unknown[]> {
  const [inside, outside] = await Promise.all([
    answered(fetch(`${site.made.loopback_url}/readyz`)),
    answered(site.fetch("/readyz")),
  ]);
  return [inside.status, inside.json.reason, outside.status, outside.json];
}

/** A connection to the external listener that sends `text` and no more. Without one, it does not even start TLS. */
function stranger(site: Site, text?: string): Promise<Socket> {
  const address = { host: "127.0.0.1", port: Number(new URL(site.made.url).port) };
  const socket = text === undefined ? connectTcp(address) : connectTls({ ...address, ca: site.ca });
  onCleanUp(() => socket.destroy());
  socket.on("error", () => {}).resume();
  if (text) socket.write(text);
  return new Promise((resolve) => {
    for (const event of [text === undefined ? "connect" : "secureConnect", "close"])
      socket.once(event, () => resolve(socket));
  });
}

function halfRequest(path: string): string {
  return `POST ${path} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: 100\r\n\r\n{`;
}

test("/readyz fails on both listeners while a certificate has expired, and tells a stranger no more", async () => {
  const site = await Site.init("orders");
  await age(site, "svid", 400);
  await site.start();
  expect(await readiness(site)).toEqual([503, "certificate", 503, { status: "not_ready" }]);
  expect((await site.cli("ready")).code).toBe(1);
  await site.must("renew");
  await eventually(async () => (await readiness(site))[0] === 200);
  expect(await readiness(site)).toEqual([200, undefined, 200, { status: "ready" }]);
});

test("a stopping sidecar is not ready, finishes an honest call, and does not wait for half of a request", async () => {
  const site = await Site.init("orders");
  const [caller, agent] = [await Requester.withKey(site, "ci"), site.agent()];
  await site.start();
  const release = holdAnswers(agent);
  const held = caller.call(sendMessage());
  const texts = [undefined, "", "POST /a2a/v1 HT", ...["/v1/agent/mint-root", "/a2a/v1"].map(halfRequest)];
  const [half] = (await Promise.all(texts.map((text) => stranger(site, text)))).slice(3);
  let toldStranger = "";
  half?.on("data", (bytes) => {
    toldStranger += bytes;
  });
  await eventually(() => agent.calls.length);
  const exit = site.stop();
  await eventually(() => site.log.includes("stopping"));
  expect(await answered(fetch(`${site.made.loopback_url}/readyz`))).toMatchObject({
    status: 503,
    json: { status: "not_ready", reason: "stopping" },
  });
  release();
  expect([verdict(await held), await exit]).toEqual(["200", 0]);
  // Had the stop waited for it, the request would have ended at its own deadline, with a 408.
  await eventually(() => toldStranger.includes("ERR_SHUTTING_DOWN"));
});

test.skipIf(process.platform !== "linux")("silent connections leave descriptors for old and new calls", async () => {
  const site = await Site.init("orders");
  const [caller, agent] = [await Requester.withKey(site, "ci"), site.agent()];
  await site.start({ under: ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh"] });
  const release = holdAnswers(agent);
  const held = caller.call(sendMessage());
  await eventually(() => agent.calls.length);
  const texts = [undefined, "", "POST /a2a/v1 HT", halfRequest("/v1/agent/mint-root")];
  const sockets = await Promise.all(Array.from({ length: 300 }, (_, at) => stranger(site, texts[at % texts.length])));
  await eventually(() => sockets.filter(({ destroyed }) => !destroyed).length <= 32);
  expect(site.log).toContain("idle connections are being closed");
  const fresh = caller.call(sendMessage("again"));
  await eventually(() => agent.calls.length === 2);
  release();
  expect([verdict(await held), verdict(await fresh)]).toEqual(["200", "200"]);
});

test.skipIf(!Bun.which("prlimit"))(
  "a moment without descriptors loses no trust, and hides no change of it",
  async () => {
    const [site, peer] = await Promise.all([Site.init("orders"), Site.init("peer")]);
    for (const name of readdirSync(peer.path("trust")))
      copyFileSync(peer.path(`trust/${name}`), site.path(`trust/${name}`));
    await site.must("peer", "allow", peer.id);
    site.agent();
    await site.start();
    const allow = (descriptors: number): Promise<string> =>
      outputOf(run(["prlimit", `--pid=${site.process?.pid}`, `--nofile=${descriptors}:`]));
    expect(verdict(await peer.call(site))).toBe("200");
    await allow(3);
    const rootKeyIn = (one: Site): string => `trust/${one.made.tenant_id}.root-v1.pub.pem`;
    writeFileSync(site.path(rootKeyIn(peer)), readFileSync(site.path(rootKeyIn(site))));
    await eventually(() => site.log.includes("EMFILE"));
    await allow(256);
    await eventually(async () => (await peer.call(site)).status === 403);
    expect(site.log).not.toContain("cannot be listed");
  },
);

test("the address with the most idle connections loses its most silent ones first", () => {
  const socket = (address: string, silentMs: number) => ({ fd: silentMs, address, port: 1, silentMs });
  const idle = [socket("honest", 9000), ...[1, 3, 2, 4].map((ms) => socket("flood", ms))];
  expect(connectionsToClose(idle, 3).map(({ fd }) => fd)).toEqual([4, 3, 2]);
});
