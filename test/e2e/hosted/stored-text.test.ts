// Stored messages go into replies as text, so these tests check that what comes out is what went in, within the limits.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { Requester, reply, textsOf, workerSite } from "../../support/hosted.ts";
import { rpc } from "../../support/messages.ts";
import type { Site } from "../../support/site.ts";

const MAX_BYTES = 65_536;

afterAll(cleanUp);

describe.each(["SQLite", "PostgreSQL"])("in %s", (engine) => {
  let site: Site;
  let caller: Requester;
  beforeAll(async () => {
    site = (await workerSite("desk")).edit(({ a2a }) => (a2a.max_request_body_bytes = MAX_BYTES));
    if (engine === "PostgreSQL") await site.usePostgres();
    caller = await Requester.withKey(site, "caller");
    await site.start();
  });

  test("text that looks like the joins between messages stays text", async () => {
    const texts = ['"}]},\n1\n{"', "\u0000\u0001\u0003\\", "界".repeat(760), `\n2\n${"x".repeat(5000)}`, "\u2028"];
    const { id, contextId } = await caller.open("first", { contextId: '"},\\n1' });
    for (const text of texts) await reply(site, id, "progress", text);
    const [listed] = (await caller.call(rpc("ListTasks", { contextId }))).json.result.tasks;
    for (const task of [await caller.task(id), listed])
      expect([task.contextId, textsOf(task.history)]).toEqual(['"},\\n1', ["first", ...texts]]);
  });

  test("a long context id takes the place of the oldest messages, and no reply passes the limit", async () => {
    const contextId = "界".repeat(1000);
    const { id } = await caller.open("first", { contextId });
    for (let step = 1; step <= 30; step++) await reply(site, id, "progress", String(step));
    for (const request of [rpc("GetTask", { id }), rpc("ListTasks", { contextId })]) {
      const { text, json } = await caller.call(request);
      const task = json.result.tasks?.[0] ?? json.result;
      expect(Buffer.byteLength(text)).toBeWithin(MAX_BYTES - 4000, MAX_BYTES + 1);
      expect(task.history.at(-1)).toMatchObject({ contextId, parts: [{ text: "30" }] });
    }
  });
});
