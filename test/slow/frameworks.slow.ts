// Each framework runs unchanged: behind a sidecar, as an external agent, and as a caller with a key and on the mirror.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { parse } from "yaml";
import { background, cleanUp, freePort, run, untilListening } from "../support/binary.ts";
import { page } from "../support/docs.ts";
import { answered, eventsOf, rpc, sendMessage } from "../support/messages.ts";
import { connect, Site } from "../support/site.ts";
import { keyPrincipal, streaming } from "../support/task-agent.ts";

const FOLDER = join(import.meta.dir, "../frameworks");
const NO_TELEMETRY = { MASTRA_TELEMETRY_DISABLED: "1", OTEL_SDK_DISABLED: "true", DO_NOT_TRACK: "1" };
const TEXT = "Grüße aus Oslo";
const ANSWER = `heard: ${TEXT}`;

beforeAll(async () => {
  const install = [process.execPath, "install", "--frozen-lockfile", "--ignore-scripts", "--silent"];
  expect(await run(install, { cwd: FOLDER })).toMatchObject({ code: 0 });
}, 600_000);

test("the manual names the versions that are run", async () => {
  const { dependencies } = await Bun.file(join(FOLDER, "package.json")).json();
  const table = page("docs/guides/dialects.md");
  for (const name of ["@a2a-js/sdk", "@google/adk", "@strands-agents/sdk", "@mastra/core"])
    expect(table).toContain(`\`${name}\` ${dependencies[name]}`);
  expect(table).toContain(dependencies["a2a-sdk-1"].replace(/^npm:(.+)@/, "`$1` "));
});

interface Case {
  framework: string;
  handlerPath: string;
  /** What `init` must choose, unless the operator is to set it afterwards. */
  protocol: string;
  isSetByOperator?: boolean;
  cardPath?: string;
  /** The code that it gives in place of A2A's own for an unknown task and for one that has finished. */
  onlyError?: number;
}

const MASTRA = {
  framework: "mastra",
  handlerPath: "/api/a2a/repeater",
  cardPath: "/api/.well-known/repeater/agent-card.json",
};

describe.each<Case>([
  { framework: "sdk-1-jsonrpc", handlerPath: "/a2a", protocol: "1.0" },
  { framework: "sdk-1-rest", handlerPath: "/a2a", protocol: "1.0-rest" },
  { framework: "sdk-0.3", handlerPath: "/a2a", protocol: "0.3" },
  { framework: "adk", handlerPath: "/jsonrpc", protocol: "0.3", onlyError: -32603 },
  { framework: "strands", handlerPath: "/", protocol: "0.3" },
  { ...MASTRA, protocol: "1.0" },
  { ...MASTRA, protocol: "0.3", isSetByOperator: true },
])("$framework in $protocol", ({ framework, handlerPath, protocol, isSetByOperator, cardPath = "/", onlyError }) => {
  const program = [process.execPath, join(FOLDER, "main.ts"), framework];
  let buyer: Site;
  let shop: Site;
  let key: string;

  beforeAll(async () => {
    const port = freePort();
    const origin = `http://127.0.0.1:${port}`;
    background([...program, "serve", String(port)], { cwd: FOLDER, env: NO_TELEMETRY });
    buyer = await Site.init("buyer");
    await untilListening(origin + cardPath);
    shop = await Site.init("shop", "--handler", origin + handlerPath);
    if (isSetByOperator) shop.edit(({ a2a }) => Object.assign(a2a, { agent_protocol: protocol }));
    await connect(buyer, shop);
    await buyer.must("peer", "add", origin + cardPath, "--name", "external");
    key = await shop.must("key", "create", "app");
    await Promise.all([buyer.start(), shop.start()]);
  }, 120_000);
  afterAll(cleanUp);

  test("its protocol is set, and doctor passes it", async () => {
    expect(parse(readFileSync(shop.made.config, "utf8")).a2a.agent_protocol).toBe(protocol);
    const { code, stdout } = await shop.cli("doctor");
    expect([code, stdout]).toEqual([0, expect.stringContaining(`it answers A2A ${protocol}`)]);
  });

  test("its client gets its agent's answer directly, through the mirror, and from it as an external agent", async () => {
    const mirror = `${buyer.made.loopback_url}/peers`;
    const targets = [
      `${shop.made.url}/`,
      key,
      `${mirror}/shop/`,
      buyer.localToken,
      `${mirror}/external/`,
      buyer.localToken,
    ];
    const env = { ...NO_TELEMETRY, NODE_EXTRA_CA_CERTS: shop.path("agent/ca.crt") };
    const { code, stdout, stderr } = await run([...program, "ask", TEXT, ...targets], { cwd: FOLDER, env });
    expect(code, stderr).toBe(0);
    const answers: string[][] = JSON.parse(stdout.trim().split("\n").at(-1) ?? "");
    expect(answers.map((texts) => [...new Set(texts)])).toEqual([[ANSWER], [ANSWER], [ANSWER]]);
  });

  test("a 1.0 caller sends, streams, reads and lists, and gets the agent's own errors", async () => {
    const caller = keyPrincipal(shop, key);
    const { task } = (await caller(sendMessage("one"))).json.result;
    const events = await Array.fromAsync(eventsOf(await caller.open(streaming(sendMessage("two")))));
    const last = events.at(-1).result;
    const read = (await caller(rpc("GetTask", { id: task.id }))).json.result;
    const states = [task, last.statusUpdate ?? last.task, read].map(({ status }) => status.state);
    expect(states).toEqual(Array(3).fill("TASK_STATE_COMPLETED"));
    const { tasks } = (await caller(rpc("ListTasks", {}))).json.result;
    expect(tasks).toContainEqual(expect.objectContaining({ id: task.id }));
    expect((await caller(rpc("CancelTask", { id: task.id }))).code).toBe(onlyError ?? -32002);
    expect((await answered(buyer.mirror("external", rpc("GetTask", { id: "none" })))).code).toBe(onlyError ?? -32001);
    expect(shop.log).not.toContain("WARN");
  });
});
