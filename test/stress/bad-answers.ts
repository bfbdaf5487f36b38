import { expect } from "bun:test";
import type { RequestListener, ServerResponse } from "node:http";
import { Readable } from "node:stream";
import { gzipSync } from "node:zlib";
import { eventually } from "../support/binary.ts";
import { memory } from "../support/load.ts";
import { agentMessage, envelope, resultFor, verdict } from "../support/messages.ts";
import { standIn } from "../support/stand-in.ts";
import { Deliveries } from "./deliveries.ts";
import { expectRecovery, pidOf, type Scenario, siteAndPeer } from "./scenario.ts";

const JSON_TYPE = { "content-type": "application/json" };
const REPLY = JSON.stringify(resultFor({ id: 1 }, { message: agentMessage("ok") }));

function drip(response: ServerResponse): void {
  response.writeHead(200, JSON_TYPE);
  const timer = setInterval(() => response.write(" "), 100);
  response.on("close", () => clearInterval(timer));
}

function* endlessString(): Generator<string> {
  yield '{"result":"';
  for (;;) yield "x".repeat(65_536);
}

/** What the other end does, then the answer where that is the agent, and where it is the peer. */
const FAULTS: Record<string, [(response: ServerResponse) => unknown, agent: string, peer: string]> = {
  hangs: [() => {}, "504 ERR_AGENT_TIMEOUT", "504 ERR_A2A_DISPATCH_TIMEOUT"],
  resets: [(response) => response.destroy(), "502 ERR_AGENT_UNREACHABLE", "502 ERR_A2A_DISPATCH_UNCERTAIN"],
  drips: [drip, "504 ERR_AGENT_TIMEOUT", "504 ERR_A2A_DISPATCH_TIMEOUT"],
  redirects: [
    (response) => response.writeHead(307, { location: "/elsewhere" }).end(),
    "502 ERR_INVALID_AGENT_RESPONSE",
    "502 ERR_A2A_REMOTE_REJECTED",
  ],
  compresses: [
    (response) => response.writeHead(200, { ...JSON_TYPE, "content-encoding": "gzip" }).end(gzipSync(REPLY)),
    "502 ERR_INVALID_AGENT_RESPONSE",
    "502 ERR_INVALID_AGENT_RESPONSE",
  ],
  "answers without end": [
    (response) => Readable.from(endlessString()).pipe(response.writeHead(200, JSON_TYPE)),
    "502 ERR_INVALID_AGENT_RESPONSE",
    "502 ERR_INVALID_AGENT_RESPONSE",
  ],
};

function scenario([misbehave, asAgent, asPeer]: (typeof FAULTS)[string]): Scenario {
  return async () => {
    const { site, peer } = await siteAndPeer("--profile", "unary");
    const seen = { requests: 0, open: 0 };
    let isFaulty = true;
    const healthy = new Deliveries().listener;
    const listener: RequestListener = (request, response) => {
      if (!isFaulty) return healthy(request, response);
      seen.requests++;
      seen.open++;
      response.on("close", () => seen.open--);
      request.resume().on("end", () => misbehave(response));
    };
    await Promise.all([standIn(site, "agent", listener), standIn(peer, "sidecar", listener)]);
    await site.edit(({ a2a }) => Object.assign(a2a, { deadline_seconds: 2 })).start();

    const sent = envelope(peer.name);
    const [inbound, outbound] = await Promise.all([peer.call(site), site.dispatch(sent)]);
    expect([verdict(inbound), verdict(outbound)]).toEqual([asAgent, asPeer]);
    expect([(await site.dispatch(sent)).text, seen.requests]).toEqual([outbound.text, 2]);
    await eventually(() => seen.open === 0);
    expect(memory(pidOf(site), "VmHWM")).toBeLessThan(256);
    isFaulty = false;
    await expectRecovery(site, peer);
    return `Agent: ${asAgent}. Peer: ${asPeer}, retained`;
  };
}

export const BAD_ANSWERS: Record<string, Scenario> = Object.fromEntries(
  Object.entries(FAULTS).map(([name, fault]) => [`the agent or the peer ${name}`, scenario(fault)]),
);
