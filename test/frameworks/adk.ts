import {
  BaseLlm,
  InMemoryRunner,
  LlmAgent,
  type LlmRequest,
  type LlmResponse,
  RemoteA2AAgent,
  toA2a,
} from "@google/adk";
import { answerTo, listen } from "./framework.ts";
import { clientFactory } from "./sdk-0.3.ts";

class FakeModel extends BaseLlm {
  async *generateContentAsync({ contents }: LlmRequest): AsyncGenerator<LlmResponse> {
    yield { content: { role: "model", parts: [{ text: answerTo(contents.at(-1).parts.at(-1).text) }] } };
  }

  connect(): never {
    throw new Error("The fake model has no live mode");
  }
}

export async function serve(port: number): Promise<void> {
  const agent = new LlmAgent({ name: "repeater", description: "Repeats.", model: new FakeModel({ model: "fake" }) });
  return listen(await toA2a(agent, { host: "127.0.0.1", port, allowUnauthenticated: true }), port);
}

/** The second turn sends back the context id that the first one was given. */
export async function ask(baseUrl: string, token: string, text: string): Promise<string[]> {
  const agent = new RemoteA2AAgent({ name: "remote", agentCard: baseUrl, clientFactory: clientFactory(token) });
  const runner = new InMemoryRunner({ agent, appName: "caller" });
  const { id: sessionId } = await runner.sessionService.createSession({ appName: "caller", userId: "ada" });
  const turn = async (): Promise<string> => {
    const newMessage = { role: "user", parts: [{ text }] };
    const events = await Array.fromAsync(runner.runAsync({ userId: "ada", sessionId, newMessage }));
    return events.map((event) => event.errorMessage ?? event.content?.parts?.[0]?.text).findLast(Boolean);
  };
  return [await turn(), await turn()];
}
