// The operator's commands cover every agent of a site, on either engine.
import { afterAll, describe, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Sidecar } from "../../../src/client/sidecar.ts";
import { restoredSite } from "../../support/backups.ts";
import { cleanUp, tempFolder } from "../../support/binary.ts";
import { jsonOf } from "../../support/console.ts";
import { Requester, workerSite } from "../../support/hosted.ts";
import type { Json } from "../../support/messages.ts";
import { PostgresServer } from "../../support/postgres.ts";
import { post, type Site } from "../../support/site.ts";
import { callerBy } from "../../support/task-agent.ts";

afterAll(cleanUp);

describe.each(["sqlite", "postgresql"])("on %s", (storage) => {
  let site: Site;
  let tasks: Json[];

  test("tasks, approvals and status cover every agent", async () => {
    site = await workerSite("front");
    if (storage === "postgresql") {
      const database_url = await (await PostgresServer.start()).createDatabase();
      site.edit(({ sidecar }) => Object.assign(sidecar, { database_url }));
    }
    site.edit((config) =>
      Object.assign(config.classes_of_action.default, { budget: "100/d", predicates: { amount_max: 90 } }),
    );
    for (const name of ["back", "idle"]) await site.must("agent", "add", name, "--handler", "none");
    await site.start();
    const key = await site.must("key", "create", "ana", "--for", "all", "--class", "default");
    const headers = { "a2a-version": "1.0", authorization: `Bearer ${key}` };
    const at = (prefix: string): Requester =>
      new Requester(callerBy((body) => site.fetch(`${prefix}/a2a/v1`, post(body, headers))));
    tasks = [await at("").open(), await at("/agents/back").open()];
    const worker = new Sidecar({
      url: `${site.made.loopback_url}/agents/back`,
      secretFile: site.path("agents/back/agent/pairing.secret"),
    });
    const question = {
      intent: "ask_caller" as const,
      parts: [{ text: "Pay?" }],
      approval: true,
      deciders: ["operator"],
    };
    const { waiting_id: id = "" } = await worker.replyToTask(tasks[1].id, question);

    expect(await jsonOf(site, "status")).toMatchObject({
      storage,
      agents: [
        { name: "front", health: storage === "sqlite" ? "unreachable" : "ok", open_tasks: 1, waiting_approvals: 0 },
        { name: "back", open_tasks: 1, waiting_approvals: 1 },
        { name: "idle", health: "ok", open_tasks: 0 },
      ],
      warnings: expect.arrayContaining([
        expect.objectContaining({
          check: "budget",
          agent: "back",
          message: expect.stringContaining("key:ana: 90 of 100"),
        }),
      ]),
    });
    expect((await jsonOf(site, "task", "list")).tasks.map(({ agent }: Json) => agent)).toEqual(["back", "front"]);
    expect((await jsonOf(site, "task", "list", "--as", "front")).tasks).toMatchObject([{ id: tasks[0].id }]);
    expect((await site.cli("approval", "approve", id, "--as", "front")).stderr).toContain("No such approval");
    expect(await jsonOf(site, "approval", "approve", id)).toMatchObject({ agent: "back", approved: true });
    expect(await jsonOf(site, "task", "show", tasks[1].id)).toMatchObject({ agent: "back", state: "working" });
    expect(await jsonOf(site, "task", "cancel", tasks[0].id)).toMatchObject({ agent: "front", state: "canceled" });
    await site.must("suspend", "--as", "idle", "--reason", "repairs");
    expect(await site.must("status")).toMatch(/idle +hosted +suspended .* repairs/);
  });

  test("a backup holds every agent, and a restore leaves PostgreSQL alone", async () => {
    await site.must("rotate", "workload");
    const file = join(tempFolder(), "site.tar.gz");
    const { stdout, stderr } = await site.cli("backup", file, "--json");
    const { files } = JSON.parse(stdout);
    // Whatever file a command makes must be in a backup.
    const made = new Bun.Glob("**").scanSync(site.folder);
    expect(
      [...made].filter((name) => !files.includes(name) && !/\.(lock|tmp|sock)$|-(wal|journal)$/.test(name)),
    ).toEqual([]);
    expect([files.includes("state/agents/back/working.sqlite"), stderr.includes("pg_dump")]).toEqual([
      storage === "sqlite",
      storage !== "sqlite",
    ]);
    await site.stop();
    site = await (await restoredSite(site, file)).start();
    expect((await jsonOf(site, "status")).suspended !== undefined).toBe(storage === "sqlite");
    expect((await jsonOf(site, "task", "list")).tasks).toMatchObject([{ id: tasks[1].id, agent: "back" }]);
  });

  test("an agent whose settings are broken is named, and hides no other", async () => {
    await site.stop();
    const file = site.path("agents/idle/agent.yaml");
    writeFileSync(file, `${readFileSync(file)}\nsurprise: 1\n`);
    await site.start();
    expect((await jsonOf(site, "status")).agents[2]).toMatchObject({
      health: "failing",
      detail: expect.stringContaining("surprise"),
    });
    const listed = await site.cli("task", "list");
    expect([listed.stdout, listed.stderr]).toEqual([
      expect.stringContaining(tasks[1].id),
      expect.stringContaining("idle cannot be read"),
    ]);
    expect((await site.cli("task", "cancel", tasks[1].id)).stderr).toContain("--as");
    await site.must("task", "cancel", tasks[1].id, "--as", "back");
  });
});
