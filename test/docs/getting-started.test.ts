// The commands of the README and docs/start/getting-started.md, as printed, take two people from nothing to a verified reply.
import { afterAll, expect, test } from "bun:test";
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { loopbackUrlOf } from "../../src/config/derive.ts";
import { readConfig } from "../../src/config/load.ts";
import { cleanUp, freePort, tempFolder, untilListening } from "../support/binary.ts";
import { example, runShell } from "../support/docs.ts";

afterAll(cleanUp);

const REPLY = /^Echo for spiffe:\/\/\w+\.aac\.internal\/agents\/alice: Two seats to Lisbon$/m;

/** Runs one block, with this host standing in for any other. */
async function step(name: string, folder: string, page = "docs/start/getting-started.md"): Promise<string> {
  const script = example(page, name).replace(/\w+\.example\.com:9443/, `127.0.0.1:${freePort()}`);
  const { code, stdout, stderr } = await runShell(script, folder);
  if (code !== 0) throw new Error(`${name}: ${stderr}`);
  return stdout;
}

/** Waits as a reader would for the lines that say ready. */
async function untilReady(alice: string, bob: string): Promise<void> {
  const [sender, receiver] = [alice, bob].map((folder) => readConfig(join(folder, "sidecar-config.yaml")));
  const urls = [sender && loopbackUrlOf(sender), receiver && loopbackUrlOf(receiver), receiver?.a2a?.local_handler_url];
  for (const url of urls) await untilListening(url ?? "");
}

test("from the README", async () => {
  const folder = tempFolder();
  await step("connect", folder, "README.md");
  await untilReady(join(folder, "alice"), join(folder, "bob"));
  expect(await step("send", folder, "README.md")).toMatch(REPLY);
});

test("on one host", async () => {
  const folder = tempFolder();
  for (const name of ["init", "start", "exchange"]) await step(name, folder);
  await untilReady(join(folder, "alice"), join(folder, "bob"));
  expect(await step("send", folder)).toMatch(REPLY);
});

test("on two hosts", async () => {
  const [alice, bob] = [tempFolder(), tempFolder()];
  await Promise.all([step("alice", alice), step("bob", bob)]);
  copyFileSync(join(alice, "alice.peer.json"), join(bob, "alice.peer.json"));
  copyFileSync(join(bob, "bob.peer.json"), join(alice, "bob.peer.json"));
  await untilReady(alice, bob);
  await step("bob-adds", bob);
  expect(await step("alice-sends", alice)).toMatch(REPLY);
});
