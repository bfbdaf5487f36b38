import { A2A_PATH, buildCard, inboundSecurity } from "../a2a/card.ts";
import { PublishedCard } from "../api/card/published-card.ts";
import type { Inviter } from "../api/invitations/route.ts";
import { Directory } from "../api/local/directory.ts";
import { mountAgent, type Router } from "../api/router.ts";
import { type A2aApi, type Api, externalRoutes, loopbackRoutes } from "../api/routes.ts";
import { discoveryUrl } from "../authn/provider-keys.ts";
import { ReceiptSigner } from "../authority/terminal-attestation.ts";
import { type AgentConnection, Handler } from "../backends/handler.ts";
import { HostedBackend } from "../backends/hosted/backend.ts";
import { NativeBackend } from "../backends/native/backend.ts";
import { ProxyBackend } from "../backends/proxy/backend.ts";
import { siteConfigOf } from "../config/agent-config.ts";
import { receiptCredentialOf } from "../config/credentials.ts";
import { configuredOf, identityOf, loopbackUrlOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import { ownPeer } from "../config/own-peer.ts";
import type { A2aSettings } from "../config/schema.ts";
import { basePathOf } from "../http/agent-path.ts";
import { OperatorError } from "../lib/errors.ts";
import type { JsonObject } from "../lib/json/admit.ts";
import { writePeerFile } from "../peers/peer-file.ts";
import type { Configured } from "../peers/peers.ts";
import type { AgentContext } from "../pipeline/context.ts";
import { agentIds } from "../store/policy-agents.ts";
import type { Policy } from "../store/policy-schema.ts";
import { DEFAULT_REPEAT_WINDOW_MS } from "../store/received-messages.ts";
import type { Agent, HostServices } from "./agent.ts";
import { buildContext } from "./context.ts";

/** An agent under one configuration and one policy. A change builds a new one, and calls in progress keep theirs. */
export interface AgentSnapshot {
  config: Config;
  policy: Policy | undefined;
  api: Api;
  /** The routers are built at their first use, so that a change of policy costs little for each agent. */
  readonly external: Router;
  readonly loopback: Router;
}

export function buildSnapshot(
  agent: Agent,
  config: Config,
  policy: Policy | undefined,
  earlier: AgentSnapshot | undefined,
): AgentSnapshot {
  const { calls, preAuthBodies, http, clock } = agent.host;
  const { sidecar, a2a } = config;
  const context = buildContext(agent, config, policy);
  const secret = sidecar.agent_invoke_auth?.secret_file.content;
  const connection = { secret, connect: { ca: sidecar.tls_ca_file?.content }, http, clock };
  const api: Api = {
    agent: context,
    calls,
    secret,
    preAuthBodies,
    native: { backend: nativeBackend(agent, context, config, connection), slots: agent.slots.native },
    a2a: a2a && a2aApi(agent, context, config, a2a, connection),
    inviter: inviter(agent.host, config, policy),
  };
  if (api.a2a) api.a2a.card = api.a2a.card.orUnchanged(earlier?.api.a2a?.card);
  let external: Router | undefined;
  let loopback: Router | undefined;
  return {
    config,
    policy,
    api,
    get external() {
      external ??= mountAgent(externalRoutes(api), basePathOf(siteConfigOf(config).a2a?.public_base_url));
      return external;
    },
    get loopback() {
      loopback ??= mountAgent(loopbackRoutes(api), "");
      return loopback;
    },
  };
}

function nativeBackend(
  { host: { clock }, forwards }: Agent,
  context: AgentContext,
  config: Config,
  connection: AgentConnection,
): NativeBackend {
  const [url, credential] = [config.sidecar.agent_invoke_url, receiptCredentialOf(config)];
  return new NativeBackend({
    handler: url ? new Handler(url, connection) : undefined,
    attestations: credential && new ReceiptSigner(credential, config.tenant.id),
    forwards,
    destinations: context.destinations,
    keepsVendorContract: context.rules.capabilities.vendorContract,
    findAgentSecret: context.rules.capabilities.findAgentSecret,
    timeoutMs: config.timeouts.agent_invoke_timeout_seconds * 1000,
    clock,
  });
}

function a2aApi(
  agent: Agent,
  context: AgentContext,
  config: Config,
  a2a: A2aSettings,
  connection: AgentConnection,
): A2aApi {
  const { hosted, events, ownership, received, leases } = agent.state;
  const { rules, audit, log, clock, authorizer, rateLimits = {}, timeouts } = context;
  const { capabilities } = rules;
  const handler = a2a.local_handler_url
    ? new Handler(a2a.local_handler_url, connection, a2a.agent_protocol)
    : undefined;
  const hasRates = Object.values(rateLimits).some(Boolean) || authorizer.keysById.values().some((key) => key.rate);
  // The vendor's contract delivers every copy, so `unary` recognizes repeats only where they would use up a quota.
  const windowMs = a2a.repeat_window ?? ((hasRates || !capabilities.vendorContract) && DEFAULT_REPEAT_WINDOW_MS);
  const repeats = received && windowMs ? { messages: received, windowMs } : undefined;
  const sharesContexts = a2a.shared_contexts || agent.host.sharedContexts;
  const { ledger } = context;
  const backend = hosted
    ? new HostedBackend({
        tasks: hosted.tasks,
        runs: hosted.runs,
        copies: leases,
        handler,
        rules,
        maxWaitMs: timeouts.maxWaitMs,
      })
    : handler &&
      new ProxyBackend({
        handler,
        ownership,
        finishedTasks: agent.host.finishedTasks,
        ledger,
        repeats,
        sharesContexts,
        rules,
        audit,
        log,
        clock,
      });
  if (!connection.secret || !backend) throw new OperatorError("An a2a block needs a pairing secret and a handler.");

  const offersKeys = capabilities.bearerCallers && context.authenticator.offersKeys;
  const providers = authorizer.callerProviders.map(({ name, issuer }) => ({
    name,
    discoveryUrl: discoveryUrl(issuer),
  }));
  const baseUrl = a2a.public_base_url;
  const signingKeys = a2a.card_signing_key_file?.content.map((key) => key.object) ?? [];
  const card = buildCard(a2a.agent_card, {
    url: baseUrl + A2A_PATH,
    capabilities,
    security: inboundSecurity(offersKeys, providers),
  });
  return {
    secret: connection.secret,
    backend,
    slots: agent.slots.a2a,
    maxConcurrent: a2a.max_concurrent_requests,
    card: new PublishedCard({ card, baseUrl, signingKeys }, clock),
    cardAccess: a2a.card_access,
    directory: new Directory(context, agent.host.external, loopbackUrlOf(config), signingKeys),
    events,
    hostedTasks: hosted?.tasks,
  };
}

function inviter(
  { trust, clock, siblings, policyStore: store }: HostServices,
  config: Config,
  policy: Policy | undefined,
): Inviter | undefined {
  const baseUrl = config.a2a?.public_base_url;
  if (!store || !baseUrl) return undefined;
  const ownPeerFile = (): JsonObject => writePeerFile(ownPeer(config, trust, clock.now()), identityOf(config));
  const configured = (): Configured =>
    configuredOf(siteConfigOf(config), trust, policy ? agentIds(policy).map(siblings.configOf) : []);
  return { store, baseUrl, policy, configured, ownPeerFile };
}
