// The examples of docs/guides/hosted.md and docs/guides/access.md run as they are printed.
import { afterAll, expect, test } from "bun:test";
import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parse } from "yaml";
import { cleanUp, eventually, freePort, tempFolder } from "../../support/binary.ts";
import { example, runShell } from "../../support/docs.ts";
import { Site } from "../../support/site.ts";

afterAll(cleanUp);

async function output(script: string, folder: string, env?: Record<string, string>): Promise<string> {
  const { code, stdout, stderr } = await runShell(script, folder, env);
  expect(code, stderr).toBe(0);
  return stdout + stderr;
}

/** Waits, as a reader would, until the sidecars of these sites and any handlers named in `agents` listen. */
async function started(folder: string, names: string[], agents = false): Promise<void> {
  for (const name of names) {
    const { sidecar, a2a } = parse(readFileSync(join(folder, name, "sidecar-config.yaml"), "utf8"));
    for (const url of [`http://127.0.0.1:${sidecar.loopback_port}/readyz`, ...(agents ? [a2a.local_handler_url] : [])])
      await eventually(() => fetch(url).catch(() => undefined));
  }
}

test("the worker of 15 lines asks for an approval and completes its task", async () => {
  const [page, folder] = ["docs/guides/hosted.md", tempFolder()];
  const worker = example(page, "worker");
  expect(worker.trimEnd().split("\n").length).toBeLessThanOrEqual(15);
  writeFileSync(join(folder, "worker.mjs"), worker);
  mkdirSync(join(folder, "node_modules/aac-sidecar"), { recursive: true });
  symlinkSync(join(import.meta.dir, "../../../src/client"), join(folder, "node_modules/aac-sidecar/agent"));
  const start = example(page, "start")
    .replaceAll("8080", String(freePort()))
    .replace(" node ", ` "${process.execPath}" `);
  await output(start, folder);
  await started(folder, ["desk", "shop"]);

  const asked = await output(example(page, "open"), folder);
  expect(asked).toContain("Refund this order?");
  const TASK = /Task (\S+) is TASK_STATE_INPUT_REQUIRED/.exec(asked)?.[1] ?? "";
  expect(await output(example(page, "approve"), folder, { TASK })).toBe("Refunded.\n");
});

test("an invitation connects two sidecars, a block shows in the list, and a bundle covers a second agent", async () => {
  const [page, folder] = ["docs/guides/access.md", tempFolder()];
  await output(example(page, "start"), folder);
  await started(folder, ["alice", "bob"], true);
  expect(await output(example(page, "invite"), folder)).toMatch(/hello from bob[\s\S]*hello from alice/);
  expect(await output(example(page, "block"), folder)).toContain(example(page, "list").replace("…", "").trimEnd());
  expect(await output(example(page, "bundle"), folder)).toMatch(/pending .* ada@partner\.example/);
});

test("the access settings pass the check", async () => {
  const site = (await Site.init("alice")).edit((config) =>
    Object.assign(config, parse(example("docs/guides/access.md", "settings"))),
  );
  expect((await site.cli("check")).code).toBe(0);
});
