// docs/guides/people.md as it is printed: a purchase by a signed-in person, its approval, and the supplier's check.
import { afterAll, expect, test } from "bun:test";
import { copyFileSync, existsSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { loopbackUrlOf } from "../../src/config/derive.ts";
import { readConfig } from "../../src/config/load.ts";
import { background, cleanUp, eventually, freePort, tempFolder, untilListening } from "../support/binary.ts";
import { example, installLibrary, runShell } from "../support/docs.ts";

const PAGE = "docs/guides/people.md";
const REPOSITORY = join(import.meta.dir, "../..");
const cwd = tempFolder();
const env: Record<string, string> = { ISSUER: `http://127.0.0.1:${freePort()}` };
afterAll(cleanUp);

async function output(script: string, folder = cwd): Promise<string> {
  const { code, stdout, stderr } = await runShell(script, folder, env);
  expect(code, stdout + stderr).toBe(0);
  return stdout + stderr;
}

const configOf = (site: string) => readConfig(join(cwd, site, "sidecar-config.yaml"));

test("an employee orders, a manager approves after a restart, and the supplier verifies it offline", async () => {
  await installLibrary(cwd);
  symlinkSync(join(REPOSITORY, "node_modules/oidc-provider"), join(cwd, "node_modules/oidc-provider"));
  copyFileSync(join(REPOSITORY, "docs/guides/provider.mjs"), join(cwd, "provider.mjs"));
  for (const name of ["sign-in.mjs", "worker.mjs"]) writeFileSync(join(cwd, name), example(PAGE, name));
  background([process.execPath, "sign-in.mjs"], { cwd, env });
  await output(example(PAGE, "sites"));
  for (const [role, site, path] of [
    ["procurement", "buyer", "/agents/procurement"],
    ["supplier", "supplier", ""],
    ["shipper", "shipper", ""],
  ] as const) {
    const url = loopbackUrlOf(configOf(site));
    await untilListening(url);
    const secret = join(cwd, site, path, "agent/pairing.secret");
    background([process.execPath, "worker.mjs", role], {
      cwd,
      env: { AAC_SIDECAR_URL: url + path, AAC_INVOKE_AUTH_SECRET_FILE: secret },
    });
  }
  await eventually(() => existsSync(join(cwd, "mia.token")));

  env.TASK = /Task (\S+) is TASK_STATE_INPUT_REQUIRED/.exec(await output(example(PAGE, "order")))?.[1] ?? "";
  env.BUYER = configOf("buyer").a2a?.public_base_url ?? "";
  expect(await output(example(PAGE, "approve"))).toMatch(/ERR_NOT_A_DECIDER[\s\S]*TASK_STATE_WORKING/);
  // The assistant gets procurement's receipt when it next reads the task.
  await eventually(async () => {
    await output(example(PAGE, "evidence"));
    return (await Bun.file(join(cwd, "assistant.json")).text()).includes('"receipt"');
  }, 30_000);

  const offline = tempFolder();
  for (const name of ["assistant.json", "procurement.json", "buyer.peer.json"])
    copyFileSync(join(cwd, name), join(offline, name));
  const report = await output(example(PAGE, "inspect"), offline);
  const pieces = example(PAGE, "report").trim().split("…").map(RegExp.escape);
  expect(report).toMatch(new RegExp(pieces.join("[^]*")));

  const [order] = JSON.parse(await output("aac-sidecar task list --state any --json -config supplier")).tasks;
  await output(`aac-sidecar evidence --task ${order.id} -config supplier > supplier.json`);
  const whole = await output("aac-sidecar inspect assistant.json procurement.json supplier.json -config supplier");
  expect([whole.match(/Spent \d+/g), whole.includes("LEFT OUT")]).toEqual([
    ["Spent 450", "Spent 450", "Spent 30"],
    false,
  ]);
});
