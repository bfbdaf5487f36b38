// A page of tasks is put together from stored text in a few statements, and must say what GetTask says of each task.
import { afterAll, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { Requester, reply, workerSite } from "../../support/hosted.ts";
import { type Json, rpc } from "../../support/messages.ts";

afterAll(cleanUp);

test.each(["SQLite", "PostgreSQL"])("on %s, a listed task is the task that GetTask gives", async (engine) => {
  const site = await workerSite("desk");
  if (engine === "PostgreSQL") await site.usePostgres();
  const ada = await Requester.withKey(site, "ada");
  await site.start();
  // The third text is one that PostgreSQL stores in another form.
  const texts = ['quotes " and \u0000', "x".repeat(5000), "語".repeat(780), "plain"];
  for (const text of texts) {
    await reply(site, (await ada.open(text, { contextId: 'a"b' })).id, "complete", text);
    await reply(site, (await ada.open()).id, "progress", text);
  }
  // Its messages are more than are read with a page, so it and the task after it are read alone.
  const { id } = await ada.open();
  await Promise.all(Array.from({ length: 510 }, (_, step) => reply(site, id, "progress", `step ${step}`)));
  await ada.open("last");

  for (const params of [{}, { historyLength: 0 }, { historyLength: 1, includeArtifacts: true }] as Json[]) {
    const { tasks, totalSize } = (await ada.call(rpc("ListTasks", params))).json.result;
    expect([tasks.length, totalSize]).toEqual([10, 10]);
    for (const listed of tasks) {
      const task = await ada.task(listed.id, { historyLength: params.historyLength });
      expect(listed).toEqual(params.includeArtifacts ? task : { ...task, artifacts: undefined });
    }
  }
  expect((await ada.task(id)).history).toHaveLength(511);
});
