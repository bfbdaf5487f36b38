import { eventually } from "./binary.ts";
import { type Answered, agentMessage, answered, type Json, resultFor, sendMessage } from "./messages.ts";
import { MockPeer, type PeerRequest } from "./mock-peer.ts";
import type { Site } from "./site.ts";

/** An agent without a sidecar. It serves `documents` by path, and answers every POST with a message. */
export class ExternalAgentServer extends MockPeer {
  readonly documents = new Map<string, (request: PeerRequest) => Json>();
  /** Whether it takes a call's credentials. */
  accepts: (headers: Headers) => boolean = () => true;
  #added = 0;

  constructor() {
    super();
    this.behaviour = (request) => {
      const document = this.documents.get(new URL(request.url).pathname);
      if (document || !request.text) return document?.(request) ?? new Response(null, { status: 404 });
      if (!this.accepts(request.headers)) return new Response(null, { status: 401 });
      return resultFor(JSON.parse(request.text), { message: agentMessage("ok") });
    };
  }

  get lastCall(): PeerRequest {
    return this.requests.findLast(({ text }) => text) as PeerRequest;
  }

  card(more: Json = {}): Json {
    const supportedInterfaces = [{ url: `${this.url}/rpc`, protocolBinding: "JSONRPC", protocolVersion: "1.0" }];
    return { name: "External", description: "Helps.", version: "1", supportedInterfaces, capabilities: {}, ...more };
  }

  /** Serves a card under a new path, and runs `peer add` for it on `site`. */
  async addTo(site: Site, serve: (request: PeerRequest) => Json, ...flags: string[]) {
    const name = `agent-${this.#added++}`;
    this.documents.set(`/${name}/.well-known/agent-card.json`, serve);
    return { name, ...(await site.cli("peer", "add", `${this.url}/${name}/`, "--name", name, ...flags)) };
  }
}

/** Sends a message through the mirror, once the running sidecar knows the destination. */
export function sendTo(site: Site, name: string): Promise<Answered> {
  return eventually(async () => {
    const answer = await answered(site.mirror(name, sendMessage()));
    return answer.text.includes("ERR_DESTINATION_NOT_FOUND") ? undefined : answer;
  });
}
