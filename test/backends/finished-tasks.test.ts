import { expect, test } from "bun:test";
import { CAPACITY_BYTES, FinishedTasks, REUSE_MS } from "../../src/backends/proxy/finished-tasks.ts";
import { MeasuredJson } from "../../src/lib/json/counter.ts";
import type { TaskRecord } from "../../src/store/ownership.ts";
import { TestClock } from "../support/clock.ts";

const RECORD: TaskRecord = { id: "t", owner: "ada", contextId: "c", state: "TASK_STATE_COMPLETED", updatedAt: 1 };

test("a task is reused only for a while, and only while its record is the same", () => {
  const clock = new TestClock();
  const [finished, task] = [new FinishedTasks(clock), new MeasuredJson("{}")];
  finished.keep(RECORD, "view", task);
  for (const change of [{ owner: "bob" }, { state: "TASK_STATE_FAILED" }, { updatedAt: 2 }] as const)
    expect(finished.get({ ...RECORD, ...change }, "view")).toBeUndefined();
  expect(finished.get(RECORD, "another view")).toBeUndefined();
  clock.advance(REUSE_MS - 1);
  expect(finished.get(RECORD, "view")).toBe(task);
  clock.advance(1);
  expect(finished.get(RECORD, "view")).toBeUndefined();
});

test("the oldest tasks make room for new ones, and a large one is not kept", () => {
  const finished = new FinishedTasks(new TestClock());
  const task = new MeasuredJson(JSON.stringify("x".repeat(60_000)));
  const records = Array.from({ length: 300 }, (_, id) => ({ ...RECORD, id: String(id) }));
  for (const record of records) finished.keep(record, "view", task);
  const kept = records.filter((record) => finished.get(record, "view"));
  expect(kept).toEqual(records.slice(-kept.length));
  expect(kept.length * task.bytes.length).toBeWithin(CAPACITY_BYTES * 0.9, CAPACITY_BYTES);
  finished.keep(RECORD, "view", new MeasuredJson(JSON.stringify("x".repeat(70_000))));
  expect(finished.get(RECORD, "view")).toBeUndefined();
});
