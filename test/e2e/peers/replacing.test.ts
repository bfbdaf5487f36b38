// `peer add --replace` keeps what the operator set for the same agent, and gives none of it to another.
import { afterAll, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { cleanUp, onCleanUp } from "../../support/binary.ts";
import type { Json } from "../../support/messages.ts";
import { Site } from "../../support/site.ts";

afterAll(cleanUp);

const policyOf = (site: Site): Json => JSON.parse(readFileSync(site.path("state/policy.json"), "utf8"));

test("a newer peer file keeps --own-authority, and another agent's file does not get it", async () => {
  const [us, partner, other] = await Promise.all([Site.init("us"), Site.init("partner"), Site.init("other")]);
  const add = async (peer: Site, ...flags: string[]): Promise<unknown> => {
    writeFileSync(us.path("given.json"), await peer.must("peer", "export"));
    await us.must("peer", "add", us.path("given.json"), "--name", "partner", ...flags);
    return policyOf(us).peers[0].own_authority;
  };
  expect(await add(partner, "--own-authority")).toBe(true);
  expect(await add(partner, "--replace")).toBe(true);
  expect(await add(other, "--replace")).toBeUndefined();
});

test("the same card keeps an external agent's settings, and another card gets none", async () => {
  const us = await Site.init("us");
  const server = Bun.serve({
    hostname: "127.0.0.1",
    port: 0,
    fetch: ({ url }) =>
      Response.json({
        name: "travel",
        supportedInterfaces: [{ url: new URL("/rpc", url).href, protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
      }),
  });
  onCleanUp(() => server.stop(true));
  const add = async (path: string, ...flags: string[]): Promise<Json> => {
    await us.must("peer", "add", new URL(path, server.url).href, "--name", "travel", ...flags);
    const { added_at, card_url, name, ...settings } = policyOf(us).outside_agents[0];
    return settings;
  };
  writeFileSync(us.path("their.key"), "a-key-of-theirs", { mode: 0o600 });
  const flags = ["--api-key-file", us.path("their.key"), "--ca-file", us.path("agent/ca.crt"), "--own-authority"];
  const settings = await add("/", ...flags, "--url", `${server.url}other-rpc`);
  expect(Object.keys(settings).sort()).toEqual(["api_key_file", "interface_url", "own_authority", "tls_cas"]);
  expect(await add("/", "--replace")).toEqual(settings);
  expect(await add("/another/", "--replace")).toEqual({});
});
