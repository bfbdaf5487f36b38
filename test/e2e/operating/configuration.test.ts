// A configuration's mistakes are all reported before a port is bound, and files saved on Windows work as they are.
import { afterAll, expect, test } from "bun:test";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { cleanUp } from "../../support/binary.ts";
import { envelope, verdict } from "../../support/messages.ts";
import { Site } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

const asOnWindows = (text: string): string => `\ufeff${text.replaceAll("\n", "\r\n")}\r\n`;

test("a start and check both name every mistake, with its file, line and key", async () => {
  const site = (await VendorSite.create("orders")).edit((config) => {
    Object.assign(config.sidecar, { dev_mode: "true", log_levle: "info" });
    config.agent.svid_key_file = "pki/absent.key";
    config.trust_anchors.directory = "absent";
    Object.assign(config.a2a, { deadline_seconds: 90, local_handler_url: "http://127.0.0.1:8000/" });
    config.a2a.egress_idempotency.max_cached_response_body_bytes = 4096;
  });
  const lines = readFileSync(site.made.config, "utf8").split("\n");
  const expected = [
    "sidecar.dev_mode",
    "sidecar.log_levle",
    "agent.svid_key_file",
    "trust_anchors.directory",
    "a2a.local_handler_url",
    "a2a.deadline_seconds",
    "a2a.egress_idempotency.max_cached_response_body_bytes",
  ].map((key) => {
    const line = 1 + lines.findIndex((text) => text.trim().startsWith(`${key.split(".").at(-1)}:`));
    return `${site.made.config}:${line}: ${key}`;
  });
  for (const { code, stdout, stderr } of await Promise.all([site.cli(), site.cli("check")])) {
    expect<unknown>([code, stdout, stderr.match(/^.*?:\d+: [\w.]+/gm)]).toEqual([1, "", expected]);
  }
  expect(readdirSync(site.path("state"))).toEqual([]);
});

test("a configuration, secret, keys, certificates and trust files with CRLF and a byte order mark all work", async () => {
  const site = await VendorSite.create("orders", "ES256");
  site.destination("self", site);
  for (const entry of readdirSync(site.folder, { recursive: true, withFileTypes: true })) {
    const path = join(entry.parentPath, entry.name);
    if (entry.isFile()) writeFileSync(path, asOnWindows(readFileSync(path, "utf8")));
  }
  (await site.start()).agent();
  expect(verdict(await site.dispatch(envelope("self")))).toBe("200");
});

test("a peer file saved by Notepad is added, and one saved as UTF-16 is refused with its cause", async () => {
  const [ours, theirs] = await Promise.all([Site.init("ours"), Site.init("theirs")]);
  const [file, text] = [ours.path("theirs.json"), await theirs.must("peer", "export")];
  writeFileSync(file, `\ufeff${text}`, "utf16le");
  expect(await ours.cli("peer", "add", file)).toMatchObject({ code: 1, stderr: expect.stringContaining("UTF-8") });
  writeFileSync(file, asOnWindows(text));
  await ours.must("peer", "add", file);
  expect(await ours.must("peer", "list")).toContain(theirs.id);
});
