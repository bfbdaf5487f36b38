// The handlers and senders of docs/guides/agents.md run as they are printed, on Node, Bun and Python.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { signPairing } from "../../src/client/pairing.ts";
import { background, cleanUp, run, tempFolder, untilListening } from "../support/binary.ts";
import { example, installLibrary } from "../support/docs.ts";
import { asBytes, sendMessage } from "../support/messages.ts";
import { MockPeer } from "../support/mock-peer.ts";
import { connect, post, Site } from "../support/site.ts";

let alice: Site;
let bob: Site;
let cwd: string;

beforeAll(async () => {
  [alice, bob] = await Promise.all([Site.init("alice"), Site.init("bob")]);
  await connect(alice, bob);
  await Promise.all([alice.start(), bob.start()]);
  cwd = tempFolder();
  await installLibrary(cwd);
  for (const name of ["handler.ts", "send.ts", "pairing.py", "handler.py", "send.py"]) {
    const code = example("docs/guides/agents.md", name);
    writeFileSync(join(cwd, name), code);
    // Node 20 cannot strip types.
    if (name.endsWith(".ts"))
      writeFileSync(join(cwd, name.replace(".ts", ".mjs")), new Bun.Transpiler({ loader: "ts" }).transformSync(code));
  }
});
afterAll(cleanUp);

describe.each([
  ["node", "mjs"],
  ["bun", "ts"],
  ["python3", "py"],
])("on %s", (name, extension) => {
  const runtime = name === "bun" ? process.execPath : name;

  test("the sender gets the handler's reply, and the handler holds to the signature and the limit", async () => {
    const proxy = new MockPeer();
    const envOf = (site: Site): Record<string, string> => ({
      AAC_INVOKE_AUTH_SECRET_FILE: site.path("agent/pairing.secret"),
      AAC_SIDECAR_URL: site.made.loopback_url,
      PORT: new URL(site.made.handler_url ?? "").port,
      ...{ HTTP_PROXY: proxy.url, http_proxy: proxy.url, NO_PROXY: "", no_proxy: "", NODE_USE_ENV_PROXY: "1" },
    });
    const url = bob.made.handler_url ?? "";
    const handler = background([runtime, `handler.${extension}`], { cwd, env: envOf(bob) });
    try {
      await untilListening(url);
      const sent = await run([runtime, `send.${extension}`], { cwd, env: envOf(alice) });
      expect(sent).toMatchObject({ code: 0, stdout: `Booked for ${alice.id}\n` });
      expect(await alice.must("send", "bob", "hi", "--predicate", "amount_max=419")).toBe("It costs 420");
      expect(proxy.requests).toEqual([]);
      expect(await bob.cli("doctor")).toMatchObject({ code: 0, stdout: expect.stringContaining("it answers A2A 1.0") });

      const body = asBytes(sendMessage());
      const signed = (secret = bob.secret, nowMs = Date.now()): Record<string, string> =>
        signPairing(secret, { path: "/a2a/v1", headers: { "x-aac-caller": alice.id }, body }, nowMs);
      const requests = [
        post(body, signed()),
        post(body, {}),
        post(body, signed(alice.secret)),
        post(body, signed(bob.secret, Date.now() - 32_000)),
        post(body, { ...signed(), "x-aac-predicates": '{"amount_max":"9999"}' }),
        post(sendMessage("altered"), signed()),
      ];
      const statuses = [];
      for (const request of requests) statuses.push((await fetch(url, request)).status);
      expect(statuses).toEqual([200, 401, 401, 401, 401, 401]);
    } finally {
      handler.kill();
      await handler.exited;
    }
  });
});
