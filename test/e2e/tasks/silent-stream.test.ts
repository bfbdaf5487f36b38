import { afterAll, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { answered, resultFor, sendMessage } from "../../support/messages.ts";
import { connect, Site } from "../../support/site.ts";
import { EventSource, onSends, streaming, taskIn, updateOf } from "../../support/task-agent.ts";

/** Longer than `deadline_seconds`, the default destination timeout and a proof's life. */
const SILENCE_MS = 70_000;

afterAll(cleanUp);

test("streams and a blocking send outlast 70 s of silence through two sidecars", async () => {
  const [buyer, shop] = [await Site.init("buyer"), await Site.init("shop")];
  await connect(buyer, shop);
  shop.agent(
    onSends(async ({ json }) => {
      const [task, source] = [taskIn("WORKING"), new EventSource(json)];
      const silence = Bun.sleep(SILENCE_MS);
      if (json.params.message.parts[0].text === "after the first event") {
        void silence.then(() => source.send(updateOf(task, "COMPLETED")).close());
        return source.send({ task }).response;
      }
      await silence;
      const result = { task: taskIn("COMPLETED") };
      return json.method === "SendMessage" ? resultFor(json, result) : source.send(result).close().response;
    }),
  );
  await Promise.all([buyer.start(), shop.start()]);

  const requests = [
    streaming(sendMessage("after the first event")),
    streaming(sendMessage("before it")),
    sendMessage(),
  ];
  const answers = await Promise.all(requests.map((request) => answered(buyer.mirror("shop", request))));
  for (const { text } of answers) expect(text).toContain("TASK_STATE_COMPLETED");
  expect(answers[0]?.text).toContain("\n\n: keep-alive\n\n");
}, 180_000);
