// docs/guides/budgets.md as it is printed: three companies, and an instrumented agent on the official SDK.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { loopbackUrlOf } from "../../src/config/derive.ts";
import { readConfig } from "../../src/config/load.ts";
import { background, cleanUp, tempFolder, untilListening } from "../support/binary.ts";
import { example, installLibrary, runShell } from "../support/docs.ts";

const PAGE = "docs/guides/budgets.md";
const cwd = tempFolder();
afterAll(cleanUp);

/** Starts one company's agent, and returns the function that stops it. */
async function startAgent(
  name: string,
  command: string[],
  more: Record<string, string> = {},
): Promise<() => Promise<number>> {
  const config = readConfig(join(cwd, name, "sidecar-config.yaml"));
  const handler = config.a2a?.local_handler_url ?? "";
  const env = {
    AAC_INVOKE_AUTH_SECRET_FILE: join(cwd, name, "agent/pairing.secret"),
    AAC_SIDECAR_URL: loopbackUrlOf(config),
    PORT: new URL(handler).port,
    ...more,
  };
  const child = background(command, { cwd, env });
  await untilListening(handler);
  return () => {
    child.kill();
    return child.exited;
  };
}

const loopbackOf = (name: string): string => loopbackUrlOf(readConfig(join(cwd, name, "sidecar-config.yaml")));

beforeAll(async () => {
  await installLibrary(cwd);
  for (const name of ["@a2a-js", "@opentelemetry", "express"])
    symlinkSync(join(import.meta.dir, "../../node_modules", name), join(cwd, "node_modules", name));
  for (const name of ["procurement.ts", "tracing.mjs", "agent.mjs"])
    writeFileSync(join(cwd, name), example(PAGE, name));
  for (const name of ["handler.ts", "pairing.py", "relay.py"])
    writeFileSync(join(cwd, name), example("docs/guides/agents.md", name));
  expect(await runShell(example(PAGE, "sites"), cwd)).toMatchObject({ code: 0 });
  for (const name of ["buyer", "procurement", "supplier"]) await untilListening(loopbackOf(name));
  await startAgent("supplier", [process.execPath, "handler.ts"]);
});

test.each([
  ["TypeScript", [process.execPath, "procurement.ts"]],
  ["Python", ["python3", "relay.py"]],
])("with a firm written in %s, the second order gets only what the first left", async (_, command) => {
  const stop = await startAgent("procurement", command);
  const { stdout, stderr } = await runShell(example(PAGE, "order"), cwd).finally(stop);
  expect(stdout).toMatch(/^Booked for \S+procurement\nIt costs 420$/m);
  expect(stderr).toContain("Spent: 420");
  expect(stdout).toContain("granted 500, passed on 420, spent 0, returned 80");
  expect(stdout).toContain("granted 500, passed on 0, spent 420, returned 80");
  expect(stdout).toContain("granted 80, passed on 0, spent 0, returned 80");
});

test("an instrumented agent on the official SDK continues its caller's chain", async () => {
  await startAgent("procurement", ["node", "--import", "./tracing.mjs", "agent.mjs"], {
    SUPPLIER_URL: `${loopbackOf("procurement")}/peers/supplier/`,
    SUPPLIER_TOKEN: readFileSync(join(cwd, "procurement/agent/local-token"), "utf8").trim(),
  });
  const order = (limit: number) =>
    runShell(`aac-sidecar send procurement hello --predicate amount_max=${limit} -config buyer`, cwd);
  expect((await order(420)).stdout).toStartWith("Booked for");
  expect((await order(419)).stdout).toBe("It costs 420\n");
});
