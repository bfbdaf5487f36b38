// What others wrote is shown as text, and as no more than their claim.
import { afterAll, expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { systemClock } from "../../../src/lib/clock.ts";
import { Log } from "../../../src/telemetry/log.ts";
import { cleanUp } from "../../support/binary.ts";
import { agentMessage, envelope, resultFor, verdict } from "../../support/messages.ts";
import { connect, Site } from "../../support/site.ts";

afterAll(cleanUp);

const UNPRINTABLE = /[^\P{Cc}\n\t]|[\p{Cf}\p{Zl}\p{Zp}]/u;

test("control and invisible characters are escaped in the audit stream, the log, the terminal and the page", async () => {
  const [us, peer] = await Promise.all([Site.init("us", "--profile", "full"), Site.init("peer", "--profile", "full")]);
  await connect(us, peer);
  const texts = ["a\u009b2J\u202e\u200f\u2028\u{e0041}é", "b\x7f"];
  us.agent(({ json }) => resultFor(json, { message: agentMessage(`${texts[0]}\x1b[2J`) }));
  await Promise.all([us.edit(({ sidecar }) => Object.assign(sidecar, { log_level: "debug" })).start(), peer.start()]);
  for (const id of texts) await peer.call(us, { jsonrpc: "2.0", id: 1, method: "GetTask", params: { id } });
  for (const text of texts) await peer.call(us, undefined, peer.credentials(us, { predicates: { action: text } }));

  expect(us.audit().flatMap((event) => event.limits?.action ?? [])).toEqual(texts);
  const outputs = {
    stream: readFileSync(us.path("state/audit.jsonl"), "utf8"),
    list: await us.must("audit", "--json"),
    tree: await us.must("audit", "--tree"),
    page: await us.must("audit", "--html"),
    reply: await peer.must("send", "us", "hello"),
  };
  for (const output of Object.values(outputs)) {
    expect(output).not.toMatch(UNPRINTABLE);
    expect(output).toContain("a\\u009b2J\\u202e\\u200f\\u2028\\udb40\\udc41é");
  }
  expect(us.log).not.toMatch(UNPRINTABLE);
});

test("a log line is escaped in its message and in its fields", () => {
  const lines: string[] = [];
  new Log("info", systemClock, (line) => lines.push(line)).warn("one\ntwo", { cause: "\u202e\u0085" });
  expect(lines).toEqual([expect.stringMatching(/ WARN one\\u000atwo cause="\\u202e\\u0085"\n$/)]);
});

test("a person whom the agent merely names is shown as claimed", async () => {
  const [us, peer] = await Promise.all([Site.init("us"), Site.init("peer")]);
  await connect(us, peer);
  peer.agent();
  await Promise.all([us.start(), peer.start()]);
  expect(verdict(await us.dispatch(envelope("peer")))).toBe("200");
  for (const view of ["--tree", "--html"]) {
    const shown = await us.must("audit", view);
    expect(shown).toContain("for ada of https://login.example (claimed)");
    expect(shown).not.toMatch(/signed in|\(verified\)/);
  }
});
