import type { BodyRules } from "../../src/a2a/answer.ts";
import { capabilitiesOf } from "../../src/a2a/capabilities.ts";
import { taskOperation } from "../../src/a2a/operation.ts";
import { readAnswer } from "../../src/a2a/read-answer.ts";
import type { Reply } from "../../src/a2a/reply.ts";

export const RULES: BodyRules = {
  capabilities: capabilitiesOf("full"),
  limits: { maxBytes: 4096, maxDepth: 16, maxNodes: 200 },
};

export function statusEvent(text: string, taskId = "t1"): string {
  const message = { messageId: "m1", role: "ROLE_AGENT", parts: [{ text }] };
  const statusUpdate = { taskId, status: { state: "TASK_STATE_WORKING", message } };
  return JSON.stringify({ jsonrpc: "2.0", id: 1, result: { statusUpdate } });
}

function streamOf(chunks: readonly (Uint8Array | string)[]): ReadableStream<Uint8Array> {
  return new ReadableStream({
    start(output) {
      for (const chunk of chunks) if (chunk.length > 0) output.enqueue(Buffer.from(chunk));
      output.close();
    },
  });
}

/** Reads an event stream as the answer to a subscription to task `t1`. Events go into `seen` as they are released. */
export async function readEvents(chunks: readonly (Uint8Array | string)[], seen: Reply[] = []): Promise<Reply[]> {
  const response = new Response(streamOf(chunks), { headers: { "content-type": "text/event-stream" } });
  const { events = [] } = await readAnswer(
    response,
    { ...taskOperation("SubscribeToTask", { id: "t1" }, 1), protocol: "1.0" },
    RULES,
  );
  for await (const event of events) seen.push(event);
  return seen;
}
