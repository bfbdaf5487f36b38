import type { BodyRules } from "../a2a/answer.ts";
import type { Audit } from "../audit/audit.ts";
import type { Authenticator } from "../authn/authenticator.ts";
import type { IdentityProviders } from "../authn/identity-providers.ts";
import type { ActionClass, Issuer } from "../authority/issuer.ts";
import type { Verifier } from "../authority/verifier.ts";
import type { Authorizer } from "../authz/authorizer.ts";
import type { Callers } from "../authz/callers.ts";
import type { Revocation } from "../authz/revocation.ts";
import type { NativeClient } from "../egress/native-client.ts";
import type { PeerClient } from "../egress/peer-client.ts";
import type { PushSettings } from "../egress/push-sender.ts";
import type { RemoteTaskPoller } from "../egress/task-poller.ts";
import type { JwsSigner, JwsVerifier } from "../identity/jws.ts";
import type { SpiffeId } from "../identity/spiffe.ts";
import type { Clock } from "../lib/clock.ts";
import type { MemoryLimit } from "../limits/memory.ts";
import type { MemoryQueue } from "../limits/memory-queue.ts";
import type { RateLimits } from "../limits/rates.ts";
import type { UsageMonitor } from "../limits/usage.ts";
import type { Destinations } from "../peers/destination.ts";
import type { EvidenceStore } from "../store/evidence.ts";
import type { IdempotencyStore } from "../store/idempotency.ts";
import type { Leases } from "../store/leases.ts";
import type { Ledger } from "../store/ledger.ts";
import type { OwnershipStore } from "../store/ownership.ts";
import type { PushStore } from "../store/push.ts";
import type { RateCounts } from "../store/rate-counts.ts";
import type { SendStore } from "../store/sends.ts";
import type { Log } from "../telemetry/log.ts";
import type { AuditEvents } from "./audit-events.ts";
import type { StorageLimits } from "./storage.ts";

/** All that the pipelines need to know of one agent, under one configuration and one policy. `agent/` builds it. */
export interface AgentContext {
  self: SpiffeId;
  clock: Clock;
  log: Log;
  audit: Audit;
  auditEvents: AuditEvents;

  authenticator: Authenticator;
  providers: IdentityProviders;
  authorizer: Authorizer;
  revocation: Revocation;
  ownership: OwnershipStore;
  /** Makes copies of one message, which arrive together, take turns. */
  copies: Leases;
  memory: MemoryLimit;
  /** The large requests of our own agent, which wait for room instead of being refused. */
  ownRequests: MemoryQueue;
  usage: UsageMonitor;
  storage: StorageLimits;
  rateCounts: RateCounts;
  /** Present with an `access` block, which also keeps one caller from taking every slot. */
  rateLimits: RateLimits | undefined;
  rules: BodyRules;
  /** `a2a.allowed_url_origins`, and `a2a.forward_headers` in lower case. */
  allowedUrlOrigins: ReadonlySet<string>;
  forwardHeaders: readonly string[];
  maxDelegationDepth: number;
  /** False if the agent's card says that it does not stream. */
  declaresStreaming: boolean;
  /** The store is absent where no task stays open, and the settings while push is off. */
  push: PushStore | undefined;
  pushSettings: PushSettings | undefined;
  /** `a2a.deadline_seconds`, `a2a.max_wait_seconds` and `timeouts.cross_org_dispatch_timeout_seconds`. */
  timeouts: { deadlineMs: number; maxWaitMs: number; dispatchMs: number };

  classes: ReadonlyMap<string, ActionClass>;
  destinations: Destinations;
  issuer: Issuer;
  verifier: Verifier;
  peers: PeerClient;
  nativePeers: NativeClient;
  /** Absent where no task stays open. */
  evidence: EvidenceStore | undefined;
  verdictSigner: JwsSigner;
  ledger: Ledger;
  sends: SendStore;
  callers: Callers;
  receipts: { signer: JwsSigner; verifier: JwsVerifier };
  /** Where the sidecar reads a message's amount in its data parts, if it does. */
  amountPointer: readonly string[] | undefined;
  /** Absent on an agent that sends no A2A. */
  sending: SendingState | undefined;
  /** How long the agent may continue the authority of a call. */
  continuationMs: number;
}

export interface SendingState {
  idempotency: IdempotencyStore;

  /** Absent where no task stays open. */
  poller: RemoteTaskPoller | undefined;
}
