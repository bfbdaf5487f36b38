import { Mastra } from "@mastra/core";
import { A2AAgent } from "@mastra/core/a2a";
import { Agent } from "@mastra/core/agent";
import { MastraServer } from "@mastra/express";
import { InMemoryTaskStore } from "@mastra/server/a2a/store";
import express from "express";
import { answerTo, listen } from "./framework.ts";

type Prompt = { prompt: { content: { text: string }[] }[] };

const usage = { inputTokens: 1, outputTokens: 1, totalTokens: 2 };

/** Mastra's client puts the role before the text that it sends. */
function answer({ prompt }: Prompt): string {
  return answerTo(prompt.at(-1).content[0].text.replace(/^user: /, ""));
}

const fakeModel = {
  specificationVersion: "v2",
  provider: "fake",
  modelId: "fake",
  supportedUrls: {},
  doGenerate: async (call: Prompt) => ({
    content: [{ type: "text", text: answer(call) }],
    finishReason: "stop",
    usage,
    warnings: [],
  }),
  doStream: async (call: Prompt) => ({
    stream: new ReadableStream({
      start(output) {
        output.enqueue({ type: "text-start", id: "1" });
        output.enqueue({ type: "text-delta", id: "1", delta: answer(call) });
        output.enqueue({ type: "text-end", id: "1" });
        output.enqueue({ type: "finish", finishReason: "stop", usage });
        output.close();
      },
    }),
  }),
};

export async function serve(port: number): Promise<void> {
  const repeater = new Agent({ id: "repeater", name: "Repeater", instructions: "Repeats.", model: fakeModel });
  const app = express().use(express.json());
  const mastra = new Mastra({ agents: { repeater } });
  await new MastraServer({ app, mastra, taskStore: new InMemoryTaskStore() }).init();
  return listen(app, port);
}

export async function ask(url: string, token: string, text: string): Promise<string[]> {
  const agent = new A2AAgent({ url, headers: { authorization: `Bearer ${token}` } });
  return [(await agent.generate(text)).text, await (await agent.stream(text)).text];
}
