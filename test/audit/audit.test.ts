import { afterAll, expect, test } from "bun:test";
import {
  closeSync,
  constants,
  mkdirSync,
  openSync,
  readFileSync,
  readSync,
  renameSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { Audit } from "../../src/audit/audit.ts";
import type { AuditEvent } from "../../src/audit/events.ts";
import { LineSink } from "../../src/audit/sink.ts";
import { codeOf } from "../../src/lib/errors.ts";
import { Log } from "../../src/telemetry/log.ts";
import { cleanUp, eventually, run, tempFolder } from "../support/binary.ts";
import { NOW_SECONDS, TestClock } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";

afterAll(cleanUp);

function auditTo(path = join(tempFolder(), "audit.jsonl")) {
  const [clock, logged] = [new TestClock(), [] as string[]];
  const sink = new LineSink(path, new Log("info", clock, (line) => logged.push(line)));
  return { path, sink, logged, audit: new Audit(sink, clock) };
}

const event = (task_ref: string): AuditEvent => ({ event_type: "invitation", result: "success", task_ref });

function tasksIn(text: string): string[] {
  const lines = text.split("\n").slice(0, -1);
  return lines.map((line) => JSON.parse(line).task_ref);
}

async function namedPipe(): Promise<{ path: string; openReader(): number }> {
  const path = join(tempFolder(), "pipe");
  expect((await run(["mkfifo", path])).code).toBe(0);
  return { path, openReader: () => openSync(path, constants.O_RDONLY | constants.O_NONBLOCK) };
}

/** Reads a pipe until the audit is writable again and nothing is left. */
async function drain(reader: number, audit: Audit): Promise<string> {
  const buffer = Buffer.alloc(65_536);
  let text = "";
  await eventually(() => {
    try {
      text += buffer.toString("utf8", 0, readSync(reader, buffer));
      return false;
    } catch (error) {
      return codeOf(error) === "EAGAIN" && audit.writable;
    }
  });
  return text;
}

test("events are whole lines, in order, in a private file, by the time that they are acknowledged", async () => {
  const { audit, path } = auditTo();
  const tasks = Array.from({ length: 200 }, (_, index) => `${index}\n"é`);
  expect(await Promise.all(tasks.map((task) => audit.record(event(task))))).not.toContain(false);
  const text = readFileSync(path, "utf8");
  expect(tasksIn(text)).toEqual(tasks);
  expect(text).toStartWith(`{"timestamp_unix_seconds":${NOW_SECONDS},"event_type":"invitation"`);
  expect(statSync(path).mode & 0o777).toBe(0o600);
});

test("a file that cannot be opened stops the start, naming the setting", () => {
  expect(() => auditTo(join(tempFolder(), "missing/audit.jsonl"))).toThrow("sidecar.telemetry.sink");
});

test("rotation loses nothing, even while the new file cannot be made", async () => {
  const { audit, sink, path, logged } = auditTo();
  renameSync(path, `${path}.1`);
  mkdirSync(path);
  sink.reopen();
  await audit.record(event("old"));
  expect(logged).toEqual([expect.stringContaining("could not be reopened")]);
  renameSync(path, `${path}.gone`);
  sink.reopen();
  void audit.record(event("new"));
  await sink.close();
  expect([`${path}.1`, path].map((file) => tasksIn(readFileSync(file, "utf8")))).toEqual([["old"], ["new"]]);
});

test.each(["blocks", "breaks"])("while a pipe %s calls are refused, and afterwards nothing is lost", async (fault) => {
  const { path, openReader } = await namedPipe();
  let reader = openReader();
  const { audit, logged } = auditTo(path);
  if (fault === "breaks") closeSync(reader);
  const large = "x".repeat(1_100_000);
  expect(await audit.record(event(large))).toBe(false);
  expect(await audit.record(event("queued"))).toBe(false);
  expect(await refusal(() => audit.assertWritable())).toBe("ERR_AUDIT_UNAVAILABLE");

  if (fault === "breaks") reader = openReader();
  expect(tasksIn(await drain(reader, audit))).toEqual([large, "queued"]);
  expect(await audit.record(event("after"))).toBe(true);
  expect(logged).toEqual([expect.stringContaining("sink fails"), expect.stringContaining("works again")]);
  closeSync(reader);
});

test("outside text cannot forge a log line, and levels below the set one are left out", () => {
  const lines: string[] = [];
  const log = new Log("warn", new TestClock(0), (line) => lines.push(line));
  log.info("quiet");
  log.warn("refused", { peer: "a\nERROR \x1b[2J", absent: undefined });
  expect(lines).toEqual(['1970-01-01T00:00:00.000Z WARN refused peer="a\\nERROR \\u001b[2J"\n']);
});

test("half a line that an earlier run left does not swallow the next event, and a whole one gets no blank line", async () => {
  const path = join(tempFolder(), "audit.jsonl");
  writeFileSync(path, '{"torn');
  const { sink } = auditTo(path);
  await sink.append("first\n");
  sink.reopen();
  await sink.append("second\n");
  await auditTo(path).sink.append("third\n");
  expect(readFileSync(path, "utf8")).toBe('{"torn\nfirst\nsecond\nthird\n');
  renameSync(path, `${path}.1`);
  writeFileSync(path, "{");
  sink.reopen();
  await sink.append("fourth\n");
  expect(readFileSync(path, "utf8")).toBe("{\nfourth\n");
});
