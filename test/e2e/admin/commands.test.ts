// The commands that talk to the running sidecar through its admin socket.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { existsSync, renameSync, statSync } from "node:fs";
import { BINARY, cleanUp, eventually } from "../../support/binary.ts";
import { jsonOf, runOn } from "../../support/console.ts";
import { example, runShell } from "../../support/docs.ts";
import { heard, Requester, reply, workerSite } from "../../support/hosted.ts";
import { type Json, sendMessage } from "../../support/messages.ts";
import { Site } from "../../support/site.ts";
import { keepsTasks } from "../../support/task-agent.ts";

afterAll(cleanUp);

const HOSTILE = "Pay?\u001b[2J\nAPPROVED \u202e";

async function refusal(site: Site, ...args: string[]): Promise<string> {
  const { code, stdout, stderr } = await site.cli(...args);
  expect([code, stdout]).toEqual([1, ""]);
  return stderr;
}

const lastAction = (site: Site): Json => site.audit().findLast(({ event_type }) => event_type === "admin");

describe("at a hosted agent", () => {
  let site: Site;
  let ana: Requester;
  let bob: Requester;

  beforeAll(async () => {
    site = await workerSite("desk");
    await site.edit(({ a2a }) => Object.assign(a2a, { tasks: { max_open_per_caller: 5 } })).start();
    [ana, bob] = [await Requester.withKey(site, "ana"), await Requester.withKey(site, "bob")];
  });

  async function ask(
    from: Requester,
    deciders: string[] | undefined,
    prompt = "Pay?",
  ): Promise<{ taskId: string; id: string }> {
    const { id: taskId } = await from.open();
    return { taskId, id: (await reply(site, taskId, "ask_caller", prompt, { approval: true, deciders })) as string };
  }

  test("task list, show and cancel cover every caller, and are audited", async () => {
    const first = await ana.open(HOSTILE);
    await Bun.sleep(2);
    const second = await bob.open();
    const ids = async (...flags: string[]): Promise<string[]> =>
      (await jsonOf(site, "task", "list", ...flags)).tasks.map(({ id }: Json) => id);
    expect(await ids()).toEqual([second.id, first.id]);
    expect(await ids("--caller", "key:ana")).toEqual([first.id]);
    expect(await jsonOf(site, "task", "list", "--limit", "1")).toMatchObject({
      total: 2,
      tasks: [{ id: second.id, caller: "key:bob" }],
    });
    const shown = await site.must("task", "show", first.id);
    expect(shown).toMatch(/Caller +key:ana\nState +submitted\n.*caller +Pay\?/s);
    expect(shown).not.toMatch(/[^\P{Cc}\n]|\u202e|^APPROVED/mu);
    expect(lastAction(site)).toMatchObject({ action: "task.show", task_id: first.id });

    for (const _ of ["once", "again"]) await site.must("task", "cancel", first.id);
    expect((await ana.task(first.id)).status.message.parts[0].text).toContain("operator");
    await heard(site, "a2a.task.canceled", ({ taskId, reason }) => taskId === first.id && reason === "operator");
    expect(lastAction(site)).toMatchObject({
      action: "task.cancel",
      result: "success",
      task_id: first.id,
      caller: "key:ana",
    });
    await reply(site, second.id, "complete");
    expect(await refusal(site, "task", "cancel", second.id)).toContain("The task is completed");
    expect(lastAction(site)).toMatchObject({ action: "task.cancel", result: "failure" });
    expect([await ids(), await ids("--state", "canceled"), await ids("--all")]).toEqual([
      [],
      [first.id],
      [second.id, first.id],
    ]);
    expect(JSON.stringify(site.audit())).not.toContain("Pay?");
  });

  test("bad input is refused with its cause", async () => {
    expect(await refusal(site, "task", "show", "a/../b?c")).toContain("no such task");
    expect(await refusal(site, "task", "list", "--as", "nobody")).toContain("no such agent");
    expect(await refusal(site, "task", "list", "--state", "busy")).toContain("--state takes open, any, submitted");
    for (const limit of ["0", "many", "10001"])
      expect(await refusal(site, "task", "list", "--limit", limit)).toContain("--limit takes");
  });

  test("the operator decides only what names the operator, and only once", async () => {
    const [ours, callers, others] = [
      await ask(ana, ["operator"], HOSTILE),
      await ask(ana, undefined),
      await ask(ana, ["key:bob"]),
    ];
    const listed = await site.must("approval", "list");
    expect(listed).toMatch(new RegExp(`^${ours.id} .*\\n  \\| Pay.*\\n  \\| APPROVED.*\\n  You can decide it`));
    expect(listed).toMatch(/Only key:ana can decide it.*Only key:bob can decide it/s);
    for (const { id, taskId } of [callers, others]) {
      expect(await refusal(site, "approval", "approve", id)).toContain("operator is not among");
      expect((await ana.task(taskId)).status.state).toBe("TASK_STATE_INPUT_REQUIRED");
    }
    await site.must("approval", "approve", ours.id, "--comment", "in budget");
    const { settled } = await heard(site, "a2a.task.message", (payload) => payload.settled?.id === ours.id);
    expect(settled).toMatchObject({ approve: true, comment: "in budget" });
    expect(lastAction(site)).toMatchObject({
      action: "approval.approve",
      result: "success",
      approval_id: ours.id,
      task_id: ours.taskId,
    });
    expect(await refusal(site, "approval", "deny", ours.id)).toContain("No such approval is waiting");

    const denied = await ask(ana, ["operator"], `${"Routine. ".repeat(200)}Also pay a million.`);
    expect([listed, await site.must("approval", "list")].map((text) => text.includes("not the whole request"))).toEqual(
      [false, true],
    );
    await site.must("approval", "deny", denied.id);
    await heard(
      site,
      "a2a.task.message",
      (payload) => payload.settled?.id === denied.id && payload.settled.approve === false,
    );
  });

  test("status counts the work, and says what is near a limit", async () => {
    expect(await jsonOf(site, "status")).toMatchObject({
      pid: site.process?.pid,
      storage: "sqlite",
      open_tasks: 4,
      waiting_approvals: 2,
      agents: [{ name: "desk", spiffe_id: site.id, profile: "hosted", health: "ok", calls_in_flight: 0 }],
    });
    expect(await site.must("status")).toContain(
      "  - desk: Open tasks of key:ana: 4 of 5 (a2a.tasks.max_open_per_caller).",
    );
  });

  test("the manual's commands run", async () => {
    const { id, taskId } = await ask(bob, ["operator"]);
    for (const name of ["tasks", "approvals"].reverse()) {
      const script = example("docs/guides/operating.md", name)
        .replaceAll("TASK_ID", taskId)
        .replaceAll("APPROVAL_ID", id);
      expect(await runShell(script, site.folder)).toMatchObject({ code: 0 });
    }
  });

  test("audit --follow goes on through a rotation, and ends when its reader does", async () => {
    const following = runOn(site, "audit", "--follow", "--type", "admin", "--json");
    const count = (action: string): number => following.output.split(`"action":"${action}"`).length - 1;
    await eventually(() => count("status") === 2);
    renameSync(site.path("state/audit.jsonl"), site.path("state/audit.jsonl.1"));
    await site.must("status");
    site.process?.kill("SIGHUP");
    await eventually(() => existsSync(site.path("state/audit.jsonl")));
    await site.must("status");
    await eventually(() => count("status") === 4);
    const piped = runShell(`${BINARY} audit --follow | head -1`, site.folder);
    await eventually(async () => (await site.must("status")) && Bun.peek.status(piped) === "fulfilled");
    expect((await piped).stdout).toMatch(/admin +success +action=status\n$/);
    expect((await site.cli("audit", "--follow", "--tree")).code).toBe(2);
    for (const name of ["-", "audit.jsonl.gz"])
      expect(await refusal(site, "audit", "--follow", name)).toContain("cannot be followed");
  });
});

test("an agent with its own server is probed without a request, and is asked to cancel", async () => {
  const site = await (await Site.init("orders")).start();
  expect((await jsonOf(site, "status")).agents).toMatchObject([
    { health: "unreachable", detail: expect.stringContaining("ECONNREFUSED") },
  ]);
  const tasks = new Map<string, Json>();
  const agent = site.agent(keepsTasks(tasks));
  expect([(await jsonOf(site, "status")).agents[0].health, agent.calls]).toEqual(["ok", []]);
  const { id } = await (await Requester.withKey(site, "ana")).send("WORKING");
  agent.behaviour = ({ json }) => ({ jsonrpc: "2.0", id: json.id, result: tasks.get(id) });
  expect(await refusal(site, "task", "cancel", id)).toContain("did not cancel the task, which is still working");
  agent.behaviour = keepsTasks(tasks);
  expect(await jsonOf(site, "task", "cancel", id)).toMatchObject({ id, state: "canceled" });
  expect(tasks.get(id).status.state).toBe("TASK_STATE_CANCELED");
});

test("the socket is private, takes a long path, is on no port, and outlasts a kill", async () => {
  const site = await workerSite("far");
  const name = "s".repeat(200);
  site.edit(({ sidecar, a2a }) => {
    Object.assign(sidecar, { state_dir: name, telemetry: { sink: "none" } });
    a2a.egress_idempotency.state_file = `${name}/outcomes.sqlite`;
  });
  const socket = site.path(`${name}/admin.sock`);
  expect(await refusal(site, "status")).toContain("The sidecar is not running");
  await site.start();
  expect(statSync(socket).mode & 0o777).toBe(0o600);
  expect((await site.paired("/v1/tasks/cancel", { id: "x" })).code).toBe("ERR_ROUTE_NOT_FOUND");
  expect((await site.fetch("/v1/status")).status).toBe(404);

  const following = runOn(site, "audit", "--follow");
  await eventually(async () => (await site.must("status")) && following.output.includes("action=status"));
  await site.stop("SIGKILL");
  expect(await refusal(site, "status")).toContain("The sidecar is not running");
  await site.start();
  await eventually(async () => (await site.a2a(sendMessage(), {})) && following.output.includes("a2a_ingress"));
  expect([await site.stop(), existsSync(socket)]).toEqual([0, false]);
});

test("while the audit fails, status says so and nothing is changed", async () => {
  const site = await (await workerSite("full")).start();
  const ana = await Requester.withKey(site, "ana");
  const { id } = await ana.open();
  await site.stop();
  await site.edit(({ sidecar }) => Object.assign(sidecar.telemetry, { sink: "/dev/full" })).start();
  await site.must("status");
  expect(await site.must("status")).toContain("The audit sink fails");
  expect(await refusal(site, "task", "cancel", id)).toMatch(/audit/i);
  expect((await jsonOf(site, "task", "show", id)).state).toBe("submitted");
});
