import { afterAll, beforeAll, beforeEach, expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { createServer, type Server } from "node:http";
import { createServer as createTlsServer } from "node:https";
import { type AddressInfo, connect as connectTcp } from "node:net";
import { parse } from "yaml";
import { cleanUp, freePort, onCleanUp } from "../../support/binary.ts";
import { example } from "../../support/docs.ts";
import { envelope, type Json } from "../../support/messages.ts";
import { dispatchOf, forward, obey, startChain, withNative } from "../../support/native.ts";
import { connect, type MockAgent, Site } from "../../support/site.ts";
import { tlsFilesOf } from "../../support/stand-in.ts";

const PASSWORD = "s3cret@:/";
let sender: Site;
let peer: Site;
let agent: MockAgent;
let tunnels: string[] = [];
let carried = "";

/** Tunnels to the peer and nowhere else, for a client that has the password. */
async function startProxy(server: Server): Promise<number> {
  const { host, port } = new URL(peer.made.url);
  server.on("connect", ({ url = "", headers }, client) => {
    tunnels.push(url);
    onCleanUp(() => client.destroy());
    if (headers["proxy-authorization"] !== `Basic ${btoa(`aac:${PASSWORD}`)}`)
      return client.end("HTTP/1.1 407 No\r\n\r\n");
    if (url !== host) return client.end("HTTP/1.1 502 No\r\n\r\n");
    const upstream = connectTcp(Number(port), "127.0.0.1", () => {
      client.write("HTTP/1.1 200 OK\r\n\r\n");
      client.on("data", (chunk) => {
        carried += chunk.toString("latin1");
      });
      client.pipe(upstream).pipe(client);
    });
    for (const socket of [client, upstream]) socket.on("error", () => {});
  });
  onCleanUp(() => server.close());
  await new Promise<void>((resolve) => server.listen(0, "127.0.0.1", resolve));
  return (server.address() as AddressInfo).port;
}

beforeAll(async () => {
  [sender, peer] = await Promise.all([Site.init("sender"), Site.init("billing")]);
  await connect(sender, peer);
  const address = `127.0.0.1:${await startProxy(createServer())}`;
  const [cert, key] = tlsFilesOf(peer).map((file) => readFileSync(file));
  const tlsPort = await startProxy(createTlsServer({ cert, key }));
  const billing: Json = {
    ...parse(example("docs/guides/networks.md", "proxy")).destinations.billing,
    url: `${peer.made.url}/a2a/v1`,
    audience_pattern: peer.id,
    proxy: `http://aac:${encodeURIComponent(PASSWORD)}@${address}`,
    ca_file: peer.path("agent/ca.crt"),
  };
  withNative(sender).edit((config) => {
    config.destinations = {
      billing,
      native: { ...billing, url: `${peer.made.url}/v1/agent/receive` },
      "over-tls": { ...billing, proxy: `https://aac:${encodeURIComponent(PASSWORD)}@127.0.0.1:${tlsPort}` },
      direct: { ...billing, proxy: undefined },
      "wrong-password": { ...billing, proxy: `http://aac:s3cret-old@${address}` },
      "proxy-down": { ...billing, proxy: `http://aac:s3cret@127.0.0.1:${freePort()}`, timeout_ms: 400 },
      unreachable: { ...billing, url: `https://127.0.0.1:${freePort()}/a2a/v1` },
      "wrong-ca": { ...billing, ca_file: sender.path("agent/ca.crt") },
    };
  });
  sender.agent(obey);
  agent = withNative(peer).agent();
  const env = { HTTPS_PROXY: billing.proxy, HTTP_PROXY: billing.proxy, NO_PROXY: "127.0.0.1" };
  await Promise.all([sender.start({ env }), peer.start()]);
});
beforeEach(() => {
  tunnels = [];
  agent.calls = [];
});
afterAll(cleanUp);

test("a destination with no proxy is called directly, whatever the environment says", async () => {
  expect([(await sender.dispatch(envelope("direct"))).status, tunnels]).toEqual([200, []]);
});

test("a message goes through a tunnel that shows the proxy nothing, and the peer not its password", async () => {
  expect([(await sender.dispatch(envelope("billing"))).status, tunnels]).toEqual([200, [new URL(peer.made.url).host]]);
  expect(carried).not.toBe("");
  expect(carried).not.toMatch(/AAC-Macaroon|hello/);
});

test("the proxy itself may speak TLS", async () => {
  expect([(await sender.dispatch(envelope("over-tls"))).status, tunnels.length]).toEqual([200, 1]);
});

test("a native forward goes through the tunnel too", async () => {
  agent.behaviour = obey;
  carried = "";
  const event = await dispatchOf(sender, await startChain(sender, forward("native")));
  expect([event.terminal_attestation_verification, carried.length > 0]).toEqual(["verified", true]);
});

test.each(["wrong-password", "proxy-down", "unreachable", "wrong-ca"])(
  "%s is known to have sent nothing",
  async (name) => {
    const { code, text } = await sender.dispatch(envelope(name));
    expect([code, agent.calls]).toEqual(["ERR_A2A_DISPATCH_FAILED", []]);
    expect(text + sender.log + JSON.stringify(sender.audit())).not.toContain("s3cret");
  },
);
