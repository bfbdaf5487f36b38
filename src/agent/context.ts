import { agentSecretFinder } from "../a2a/agent-secrets.ts";
import { capabilitiesOf } from "../a2a/capabilities.ts";
import { NATIVE_LIMITS } from "../a2a/native.ts";
import { Authenticator } from "../authn/authenticator.ts";
import { IdentityProviders } from "../authn/identity-providers.ts";
import { VERDICT_TYPE } from "../authority/evidence.ts";
import { Issuer } from "../authority/issuer.ts";
import { SPEND_RECEIPT_TYPE } from "../authority/spend-receipt.ts";
import { ReceiptVerifier } from "../authority/terminal-attestation.ts";
import { Verifier } from "../authority/verifier.ts";
import { Authorizer } from "../authz/authorizer.ts";
import { agentIdOf, siteConfigOf } from "../config/agent-config.ts";
import { accessOf, bodyRulesOf, classesOf, identityOf, providersOf, tenantResolver } from "../config/derive.ts";
import { AgentDestinations } from "../config/destinations.ts";
import type { Config } from "../config/load.ts";
import { NativeClient } from "../egress/native-client.ts";
import { PeerClient } from "../egress/peer-client.ts";
import { basePathOf } from "../http/agent-path.ts";
import { acceptedSecrets } from "../http/pairing-secret.ts";
import { JwsSigner, JwsVerifier } from "../identity/jws.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { messageOf } from "../lib/errors.ts";
import { AuditEvents } from "../pipeline/audit-events.ts";
import type { AgentContext } from "../pipeline/context.ts";
import { StorageLimits } from "../pipeline/storage.ts";
import type { Policy } from "../store/policy-schema.ts";
import { SendStore } from "../store/sends.ts";
import type { Agent } from "./agent.ts";
import { pushSettingsOf } from "./push.ts";

/** Wires the parts that the pipelines use. */
export function buildContext(
  { host, state, revocation, ownRequests }: Agent,
  config: Config,
  policy: Policy | undefined,
): AgentContext {
  const { http, trust, log, clock } = host;
  const { sidecar, tenant, a2a } = config;
  const identity = identityOf(config);
  const self = identity.id;
  const classes = classesOf(config);
  const rules = a2a ? bodyRulesOf(a2a) : { capabilities: capabilitiesOf(), limits: NATIVE_LIMITS };
  const pushSettings = pushSettingsOf(config);
  if (pushSettings) rules.capabilities = { ...rules.capabilities, push: true };
  const secret = sidecar.agent_invoke_auth?.secret_file.content;
  if (secret)
    rules.capabilities = { ...rules.capabilities, findAgentSecret: agentSecretFinder(acceptedSecrets(secret)) };
  const dispatchMs = Math.trunc(config.timeouts.cross_org_dispatch_timeout_seconds * 1000);

  const authorizer = new Authorizer(self, accessOf(config), policy, trust, agentIdOf(config));
  const trustedRelays = [...config.authority.trusted_relays, ...host.trustedRelays];
  const isRefused = (id: string): boolean => !authorizer.verdict("inbound", authorizer.workloadParty(id)).allowed;
  const readsHuman = !rules.capabilities.vendorContract || config.access?.require_verified_human;
  const verifier = new Verifier({ readsHuman, self, trust, replay: state.replay, trustedRelays, isRefused, clock });
  const address = {
    publicBaseUrl: a2a?.public_base_url,
    basePath: basePathOf(siteConfigOf(config).a2a?.public_base_url),
    tlsCertificate: sidecar.tls_cert_file?.content[0].x509,
    listenerPort: sidecar.external_port,
  };
  const providers = new IdentityProviders(providersOf(config, host.providerKeys), clock);
  const issuer = new Issuer({
    tenantId: tenant.id,
    keyId: tenant.key_id ?? "",
    rootKey: tenant.signing_key_file?.content,
    identity,
    bindsBody: rules.capabilities.budgets,
    clock,
  });
  return {
    self,
    clock,
    log,
    audit: host.audit,
    auditEvents: new AuditEvents({ tenant_id: tenant.id, actor_spiffe_id: self }, clock),
    authenticator: new Authenticator({
      verifier,
      address,
      authorizer,
      providers,
      classes,
      trustDomain: trustDomainOf(self),
      clock,
    }),
    providers,
    authorizer,
    revocation,
    ownership: state.ownership,
    copies: state.leases,
    memory: host.memory,
    ownRequests,
    usage: host.usage,
    storage: new StorageLimits(host.disk, state.quota, policy),
    rateCounts: state.rateCounts,
    rateLimits: config.access?.rate_limits,
    rules,
    declaresStreaming: a2a?.agent_card.streaming !== false,
    push: state.push,
    pushSettings,
    allowedUrlOrigins: new Set(a2a?.allowed_url_origins),
    forwardHeaders: a2a?.forward_headers ?? [],
    maxDelegationDepth: a2a?.max_delegation_depth ?? 0,
    timeouts: {
      deadlineMs: (a2a?.deadline_seconds ?? 0) * 1000,
      maxWaitMs: (a2a?.max_wait_seconds ?? 0) * 1000,
      dispatchMs,
    },
    classes,
    destinations: new AgentDestinations(
      config,
      policy,
      (error) => log.error("a peer cannot be called", { cause: messageOf(error) }),
      host.siblings,
    ),
    issuer,
    verifier,
    peers: new PeerClient(http, issuer, host.external, rules),
    nativePeers: new NativeClient(
      http,
      issuer,
      new ReceiptVerifier(trust, tenantResolver(config, trust)),
      dispatchMs,
      clock,
    ),
    evidence: state.evidence,
    verdictSigner: new JwsSigner(identity, VERDICT_TYPE),
    ledger: state.ledger,
    sends: new SendStore(state.database, state.ledger),
    callers: state.callers,
    receipts: {
      signer: new JwsSigner(identity, SPEND_RECEIPT_TYPE),
      verifier: new JwsVerifier(trust, SPEND_RECEIPT_TYPE),
    },
    amountPointer: a2a?.amount_pointer,
    sending: state.sending,
    continuationMs: (a2a?.continuation_authority?.retention_seconds ?? 0) * 1000,
  };
}
