// Connections that carry nothing for a long time. The runtime's own idle timers decide these, so only real time shows them.
import { expect } from "bun:test";
import { connect as connectTcp } from "node:net";
import { eventually, freePort, onCleanUp } from "../support/binary.ts";
import { answered, resultFor, sendMessage } from "../support/messages.ts";
import { connect, Site } from "../support/site.ts";
import { EventSource, onSends, streaming, taskIn, updateOf } from "../support/task-agent.ts";
import type { Run, Scenario } from "./scenario.ts";

/** Longer than the default deadlines, a proof's life, and the 75 s after which a listener closes an idle connection. */
const LONG_SILENCE_MS = 85_000;
/** Longer than the deadlines that the short version sets, and than the 3 s between keep-alive comments. */
const SHORT_SILENCE_MS = 4000;
const SHORT_DEADLINE_SECONDS = 2;

async function silentAgent({ isShort }: Run): Promise<string> {
  const silenceMs = isShort ? SHORT_SILENCE_MS : LONG_SILENCE_MS;
  const [buyer, shop] = await Promise.all([Site.init("buyer"), Site.init("shop")]);
  await connect(buyer, shop);
  for (const site of isShort ? [buyer, shop] : []) {
    site.edit((config) => {
      config.a2a.deadline_seconds = SHORT_DEADLINE_SECONDS;
      config.timeouts = { ...config.timeouts, cross_org_dispatch_timeout_seconds: SHORT_DEADLINE_SECONDS };
    });
  }
  shop.agent(
    onSends(async ({ json }) => {
      const [task, source] = [taskIn("WORKING"), new EventSource(json)];
      const silence = Bun.sleep(silenceMs);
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
  return `two streams and a blocking send were answered through two sidecars after ${silenceMs / 1000} s of silence`;
}

async function idleConnection(): Promise<string> {
  const port = freePort();
  const site = await Site.init("orders", "--url", "https://localhost", "--behind-proxy", "--listen", `${port}`);
  await site.start();
  const socket = connectTcp(port, "127.0.0.1");
  onCleanUp(() => socket.destroy());
  let received = "";
  socket.on("data", (chunk) => {
    received += chunk;
  });
  const ask = (): Promise<unknown> => {
    received = "";
    socket.write("POST /a2a/v1 HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n");
    return eventually(() => received.startsWith("HTTP/1.1 401"));
  };
  await ask();
  await Bun.sleep(62_000);
  await ask();
  expect(socket.readyState).toBe("open");
  return "the same connection took a second request after 62 s";
}

export const SILENCE: Record<string, Scenario> = { "an agent's silence outlasts the deadlines": silentAgent };

/** It has no short version, since no setting shortens the listener's idle timeout. */
export const IDLE_CONNECTION: Record<string, Scenario> = {
  "a connection's silence outlasts a load balancer's 60 s": idleConnection,
};
