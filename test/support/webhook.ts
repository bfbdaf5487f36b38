import { eventually } from "./binary.ts";
import type { Json } from "./messages.ts";
import { MockPeer, type PeerRequest } from "./mock-peer.ts";

/** A caller's webhook server. Each test uses a path of its own, and may choose what that path answers. */
export class WebhookServer extends MockPeer {
  readonly answers = new Map<string, () => Response | Promise<Response>>();
  #paths = 0;

  constructor() {
    super();
    this.behaviour = ({ url }) => this.answers.get(url)?.() ?? new Response(null, { status: 204 });
  }

  newUrl(): string {
    return `${this.url}/secret-hook-${this.#paths++}`;
  }

  sentTo(url: string): PeerRequest[] {
    return this.requests.filter((request) => request.url === url);
  }

  /** For each notification to `url`, the state that it reports without `TASK_STATE_`, or else `artifact`. */
  states(url: string): string[] {
    return this.sentTo(url).map(({ text }) => {
      const body: Json = JSON.parse(text);
      return (body.task ?? body.statusUpdate ?? body).status?.state.replace("TASK_STATE_", "") ?? "artifact";
    });
  }

  /** Resolves to `states` once the last of them is `state`. */
  hears(url: string, state: string): Promise<string[]> {
    return eventually(() => (this.states(url).at(-1) === state ? this.states(url) : undefined));
  }
}

/** The params that make a send return at once and register a webhook. */
export function notifying(url: string, more: Json = {}): Json {
  return { configuration: { returnImmediately: true, taskPushNotificationConfig: { url, ...more } } };
}
