// The commands of docs/guides/many-agents.md, as printed.
import { afterAll, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parse, stringify } from "yaml";
import { readAgentConfig } from "../../src/config/agent-config.ts";
import { loopbackUrlOf } from "../../src/config/derive.ts";
import { readConfig } from "../../src/config/load.ts";
import { cleanUp, tempFolder, untilListening } from "../support/binary.ts";
import { example, runShell } from "../support/docs.ts";

afterAll(cleanUp);

const PAGE = "docs/guides/many-agents.md";

test("twelve agents, two partners and their customers", async () => {
  const folder = tempFolder();
  const step = async (name: string, script = example(PAGE, name)): Promise<string> => {
    const { code, stdout, stderr } = await runShell(script, folder);
    if (code !== 0) throw new Error(`${name}: ${stderr}`);
    return stdout;
  };
  expect((await step("agents")).match(/ served /g)).toHaveLength(12);
  await step("echo");
  const site = readConfig(join(folder, "acme/sidecar-config.yaml"));
  const handlers = ["orders", "billing"].map((name) => readAgentConfig(site, name).a2a?.local_handler_url ?? "");
  for (const url of [loopbackUrlOf(site), ...handlers]) await untilListening(url);

  expect(await step("siblings")).toMatch(/^Echo for spiffe:\S+\/agents\/orders: Invoice order 7$/m);
  expect(await step("invitation")).toMatch(/^Echo for spiffe:\S+\/agents\/northwind: Forty pallets of oak$/m);
  expect(await step("files")).toMatch(/^Echo for spiffe:\S+\/agents\/contoso: What do we owe\?$/m);
  const [key] = (await step("keys")).split("\n");
  const directory = await fetch(`${site.a2a?.public_base_url}/agents`, {
    headers: { authorization: `Bearer ${key}` },
    tls: { ca: readFileSync(join(folder, "acme/agent/ca.crt"), "utf8") },
    proxy: false,
  } as BunFetchRequestInit);
  expect(await directory.json()).toMatchObject({ agents: [{ name: "orders" }, { name: "support" }] });

  const file = join(folder, "acme/agents/returns/agent.yaml");
  const settings = parse(readFileSync(file, "utf8"));
  for (const [section, keys] of Object.entries<object>(parse(example(PAGE, "settings"))))
    settings[section] = { ...settings[section], ...keys };
  writeFileSync(file, stringify(settings));
  const { a2a, classes_of_action: classes } = readAgentConfig(site, "returns");
  expect([a2a?.max_concurrent_requests, a2a?.deadline_seconds, Object.keys(classes)]).toEqual([
    64,
    60,
    ["default", "refund"],
  ]);

  expect(await step("remove")).toContain("Removed search.");
  expect(await step("check", "aac-sidecar check -config acme")).toContain("is valid");
});
