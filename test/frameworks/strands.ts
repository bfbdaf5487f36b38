import { Agent, type Message, Model, type ModelStreamEvent } from "@strands-agents/sdk";
import { A2AAgent } from "@strands-agents/sdk/a2a";
import { A2AExpressServer } from "@strands-agents/sdk/a2a/express";
import { answerTo } from "./framework.ts";
import { clientFactory } from "./sdk-0.3.ts";

class FakeModel extends Model {
  updateConfig(): void {}

  getConfig(): { modelId: string } {
    return { modelId: "fake" };
  }

  async *stream(messages: Message[]): AsyncIterable<ModelStreamEvent> {
    yield { type: "modelMessageStartEvent", role: "assistant" };
    yield { type: "modelContentBlockStartEvent" };
    for (const text of answerTo(messages.at(-1).content[0].text).split(/(?= )/))
      yield { type: "modelContentBlockDeltaEvent", delta: { type: "textDelta", text } };
    yield { type: "modelContentBlockStopEvent" };
    yield { type: "modelMessageStopEvent", stopReason: "endTurn" };
  }
}

export function serve(port: number): Promise<void> {
  const agentFactory = (): Agent => new Agent({ model: new FakeModel(), printer: false });
  return new A2AExpressServer({ agentFactory, name: "Repeater", description: "Repeats.", port }).serve();
}

export async function ask(url: string, token: string, text: string): Promise<string[]> {
  const { lastMessage } = await new A2AAgent({ url, clientFactory: clientFactory(token) }).invoke(text);
  return [lastMessage.content[0].text];
}
