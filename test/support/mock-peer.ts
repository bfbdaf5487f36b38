import { onCleanUp } from "./binary.ts";
import type { Json } from "./messages.ts";

export interface PeerRequest {
  url: string;
  headers: Headers;
  text: string;
}

/** A plain HTTP server that records what it is sent and answers as a test tells it to. It verifies nothing. */
export class MockPeer {
  requests: PeerRequest[] = [];
  readonly #server = Bun.serve({
    hostname: "127.0.0.1",
    port: 0,
    idleTimeout: 0,
    fetch: async (request): Promise<Response> => {
      const seen = { url: request.url, headers: request.headers, text: await request.text() };
      this.requests.push(seen);
      const answer = await this.behaviour(seen);
      return answer instanceof Response ? answer : Response.json(answer);
    },
  });

  /** `behaviour` gives a `Response`, or a value to answer as JSON. */
  constructor(public behaviour: (request: PeerRequest) => Json = () => new Response(null, { status: 500 })) {
    onCleanUp(() => this.stop());
  }

  get url(): string {
    return this.#server.url.origin;
  }

  /** Cuts every connection. */
  stop(): void {
    void this.#server.stop(true);
  }
}
