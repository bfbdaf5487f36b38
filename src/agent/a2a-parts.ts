import { A2A_PATH, buildCard, inboundSecurity } from "../a2a/card.ts";
import { PublishedCard } from "../api/card/published-card.ts";
import { AgentRoutes } from "../api/local/agent-routes.ts";
import { Directory } from "../api/local/directory.ts";
import { Dispatch } from "../api/local/dispatch.ts";
import { Mirror } from "../api/local/mirror.ts";
import type { LoopbackParts } from "../api/local/routes.ts";
import type { Agent } from "../backends/backend.ts";
import { HostedBackend } from "../backends/hosted/backend.ts";
import { ProxyBackend } from "../backends/proxy/backend.ts";
import { withFreeRepeats } from "../backends/proxy/recent-replies.ts";
import { localToken } from "../client/pairing.ts";
import { bodyRulesOf, loopbackUrlOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import type { A2aSettings } from "../config/schema.ts";
import { PeerClient } from "../egress/peer-client.ts";
import { OperatorError } from "../lib/errors.ts";
import { Ingress } from "../pipeline/inbound.ts";
import { Sender } from "../pipeline/outbound.ts";
import type { SharedParts } from "./shared-parts.ts";
import type { Resources } from "./state.ts";

export interface A2aParts extends Pick<LoopbackParts, "desk" | "sending"> {
  agent: Agent;
  ingress: Ingress;
  card: PublishedCard;
  peers: PeerClient;
}

export function a2aParts(config: Config, a2a: A2aSettings, resources: Resources, shared: SharedParts): A2aParts {
  const { records, hosted, sending, outside, slots } = resources;
  const { secret, authorizer, clock } = shared;
  const { profile } = a2a;
  const handler = shared.handlerAt(a2a.local_handler_url);
  const timeouts = {
    defaultMs: shared.defaultTimeoutMs,
    deadlineMs: a2a.deadline_seconds * 1000,
    maxWaitMs: a2a.max_wait_seconds * 1000,
  };
  const common = { ...shared, ...timeouts, profile, rules: bodyRulesOf(a2a), records, outside };
  const agent = hosted
    ? new HostedBackend({ ...common, ...hosted, handler })
    : handler && withFreeRepeats(new ProxyBackend({ ...common, handler }), config.access?.rate_limits, common);
  if (!secret || !agent) throw new OperatorError("An a2a block needs a pairing secret and a handler.");

  const retentionMs = (a2a.continuation_authority?.retention_seconds ?? 0) * 1000;
  const ingress = new Ingress({
    ...common,
    agent,
    admission: shared.admissionTo(slots.a2a, a2a.max_concurrent_requests),
    continuation: sending && { store: sending.continuations, retentionMs },
    maxDelegationDepth: a2a.max_delegation_depth,
  });
  const offersKeys = profile !== "unary" && [...authorizer.keysById.values()].some((key) => !key.revoked_at);
  const baseUrl = a2a.public_base_url;
  const document = buildCard(a2a.agent_card, {
    url: baseUrl + A2A_PATH,
    profile,
    security: inboundSecurity(offersKeys),
  });
  const card = new PublishedCard(
    { card: document, baseUrl, signingKey: a2a.card_signing_key_file?.content.object },
    clock,
  );

  const peers = new PeerClient(common);
  const directory = new Directory({ ...common, loopbackUrl: loopbackUrlOf(config) });
  const desk = new AgentRoutes({ ...common, secret, directory });
  if (!sending) return { agent, ingress, card, peers, desk, sending };
  const options = { ...common, ...sending, secret, sender: new Sender({ ...common, ...sending, peers, timeouts }) };
  const mirror = new Mirror({ ...options, localToken: localToken(secret) });
  return { agent, ingress, card, peers, desk, sending: { dispatch: new Dispatch(options), mirror, directory } };
}
