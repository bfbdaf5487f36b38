import { afterAll, beforeAll, expect, test } from "bun:test";
import { readFileSync, renameSync, statSync, writeFileSync } from "node:fs";
import { cleanUp, eventually, freePort } from "../../support/binary.ts";
import { envelope, type Json } from "../../support/messages.ts";
import { connect, Site } from "../../support/site.ts";
import { failuresDuring, logged } from "../../support/traffic.ts";

let a: Site;
let b: Site;

beforeAll(async () => {
  [a, b] = await Promise.all([Site.init("a"), Site.init("b")]);
  await connect(a, b);
  b.agent();
  await Promise.all([a.start(), b.start()]);
});
afterAll(cleanUp);

const send = (class_of_action = "default") =>
  a.dispatch(envelope("b", { authority: { ...envelope("b").authority, class_of_action } }));
const hangUp = (site: Site): Promise<string> =>
  logged(site, "the configuration was", () => site.process?.kill("SIGHUP"));

test("SIGHUP brings in an edited configuration, and no call fails", async () => {
  a.edit((config) => {
    config.classes_of_action.added = { valid_for: "5m" };
  });
  expect((await send("added")).code).toBe("ERR_CLASS_OF_ACTION_NOT_FOUND");
  expect(await failuresDuring([send], () => Promise.all([hangUp(a), hangUp(b)]))).toEqual([]);
  expect((await send("added")).status).toBe(200);
});

test.each<[string, (config: Json) => unknown]>([
  ["sidecar.log_level", (config) => Object.assign(config.sidecar, { log_level: "loud" })],
  ["needs a restart", (config) => Object.assign(config.sidecar, { external_port: freePort() })],
  ["cannot be listed", (config) => Object.assign(config.trust_anchors, { directory: "absent" })],
])("a configuration that cannot take over (%s) changes nothing", async (cause, change) => {
  const saved = readFileSync(b.made.config);
  b.edit(change).edit((config) => {
    config.access.rules = [{ peer: a.id, action: "block" }];
  });
  expect(await hangUp(b)).toMatch(new RegExp(`not reloaded.*${cause}`));
  expect((await send()).status).toBe(200);
  writeFileSync(b.made.config, saved);
});

test("SIGHUP reopens a rotated audit file, and no event is lost", async () => {
  const [current, rotated] = [b.path("state/audit.jsonl"), b.path("state/audit.jsonl.1")];
  const failures = await failuresDuring([send], async () => {
    renameSync(current, rotated);
    await hangUp(b);
    await eventually(() => b.audit().length);
  });
  const earlier = readFileSync(rotated, "utf8")
    .trimEnd()
    .split("\n")
    .map((line) => JSON.parse(line));
  const tokens = (events: Json[], type: string): string[] =>
    events.flatMap((event) => (event.event_type === type ? event.token_id : []));
  expect(failures).toEqual([]);
  expect(tokens([...earlier, ...b.audit()], "receive")).toEqual(tokens(a.audit(), "dispatch"));
  expect(statSync(current).mode & 0o777).toBe(0o600);
});

test("a second sidecar cannot share the port", async () => {
  const second = await Site.init("second", "--url", a.made.url);
  await expect(second.start()).rejects.toThrow(/sidecar.external_port: cannot listen.*in use/);
});
