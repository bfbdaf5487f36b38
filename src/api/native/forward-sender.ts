import type { Grant } from "../../authority/grant.ts";
import { expiryOf } from "../../authority/limits.ts";
import { KeyWithdrawn } from "../../authz/principal.ts";
import type { JobKind } from "../../egress/leased-jobs.ts";
import type { NativeAnswer } from "../../egress/native-client.ts";
import { provesNotServed } from "../../egress/peer-client.ts";
import { Call } from "../../http/call.ts";
import { connectionFault } from "../../http/connectable.ts";
import { type ErrorCode, messageOf, Refusal } from "../../lib/errors.ts";
import type { Lifetime } from "../../lib/lifetime.ts";
import { type AacDestination, type Destination, findDestination } from "../../peers/destination.ts";
import type { AgentContext } from "../../pipeline/context.ts";
import { deliverNative } from "../../pipeline/deliver.ts";
import { Outbound } from "../../pipeline/outbound.ts";
import { grantOf } from "../../store/callers.ts";
import type { ForwardStore, StoredChain, StoredForward } from "../../store/forwards.ts";
import type { RetentionClock } from "../../store/retention-clock.ts";
import { retryWhileAway } from "../../store/retry.ts";
import { LONGEST_ROW_WAIT_MS, type RowLease, type RowLeases } from "../../store/row-leases.ts";
import type { Calls } from "../calls.ts";

const FIRST_RETRY_MS = 250;
const LONGEST_RETRY_MS = 30_000;
/** The longest pause while a chain has expired only by a clock that may be wrong. */
const DOUBT_RETRY_MS = 5000;
const CONNECT_MS = 5000;
/** A destination that took a connection is not tried again ahead of a forward for this long. */
const CONNECTABLE_MS = 1000;

function grantFrom({ tokenId, text, seals, holders }: StoredChain): Grant {
  return grantOf({ id: tokenId, chain: { text, seals, holders } }) as Grant;
}

/** Nothing was delivered, and a later attempt may fare better. */
function notYet(code: ErrorCode, detail: string | null): Refusal {
  return new Refusal(code, detail, { undelivered: true, isTransient: true });
}

/** Delivers stored forwards. Each is tried until its token expires, but never again once it may have arrived. */
export class ForwardSender implements JobKind {
  readonly name = "sending a native forward";
  readonly atOnce = 2048;
  readonly atOncePerOwner = 512;
  readonly leases: RowLeases;
  readonly #probes = new WeakMap<AacDestination, { fault: Promise<string | undefined>; until: number }>();

  constructor(
    private readonly store: ForwardStore,
    private readonly context: () => AgentContext,
    private readonly calls: Calls,
    private readonly time: RetentionClock,
    /** Told of each forward that has ended. */
    private readonly onEnded: () => void,
  ) {
    this.leases = store.leases;
  }

  /** Makes one attempt. With `giveUp`, it makes none and ends the forward with that refusal. */
  async run(lease: RowLease, job: Lifetime, giveUp?: Refusal): Promise<void> {
    const { store } = this;
    const forward = await store.read(lease);
    if (!forward) return;
    const agent = this.context();
    const { destination, taskRef, failures } = forward;
    const grant = grantFrom(forward.chain);
    const call = new Call("forward", agent.clock, forward.trace);
    job.onEnd((reason) => call.lifetime.end(reason));
    const outbound = new Outbound(agent, call);
    let answer: NativeAnswer | undefined;
    let failure: Refusal | undefined;
    call.report = () => {
      const isWaiting = failure?.isTransient;
      const fields = { destination, task_ref: taskRef };
      if (!isWaiting) return [agent.auditEvents.forwarded(call, grant, fields, answer, failure)];
      return failures === 0 ? [agent.auditEvents.chain("forward", call, grant, fields, failure)] : [];
    };

    // The event is written first. After a crash before the row is gone, the audit has a second one, and never none.
    await this.calls.background(call, async () => {
      try {
        if (giveUp && !forward.wasSending) throw giveUp;
        answer = await this.#attempt(agent, call, outbound, lease, forward, grant);
      } catch (error) {
        failure = Refusal.from(error);
        if (!failure.isTransient) throw failure;
        call.code = failure.code;
        const dueAt = retryTime(agent.clock.now(), forward, grant, failure);
        await retryWhileAway(job, () => store.postpone(lease, dueAt, failure?.detail ?? String(call.code)));
      }
    });
    if (failure && (!failure.isTransient || failures === 0)) {
      const message = failure.isTransient ? "a forward was not delivered, and will be tried again" : "a forward failed";
      agent.log.warn(message, {
        destination,
        root_token_id: grant.rootTokenId,
        code: failure.code,
        cause: failure.detail,
      });
    }
    if (failure?.isTransient) return;
    const isUnspent = forward.isFunded && failure && (!call.acted || provesNotServed(failure));
    await retryWhileAway(job, () => store.remove(lease, isUnspent ? grant.tokenId : undefined));
    this.onEnded();
  }

  async #attempt(
    agent: AgentContext,
    call: Call,
    outbound: Outbound,
    lease: RowLease,
    forward: StoredForward,
    grant: Grant,
  ): Promise<NativeAnswer> {
    const { taskRef, payload: bytes, wasSending, cause } = forward;
    if (wasSending) {
      call.acted = true;
      const detail = "the sidecar stopped while it was sending, or its state was restored, so the outcome is unknown";
      throw new Refusal("ERR_DOWNSTREAM_TIMEOUT", detail);
    }
    const expiresAt = expiryOf(grant.limits) * 1000;
    if (agent.clock.now() >= expiresAt) {
      if (!this.time.hasPassed(expiresAt, grant.token.root.issuedAt * 1000))
        throw notYet("ERR_DOWNSTREAM_TIMEOUT", cause || "its chain has expired, unless our clock is ahead");
      throw new Refusal(
        "ERR_DOWNSTREAM_TIMEOUT",
        `its chain expired before it could be sent${cause ? `: ${cause}` : ""}`,
      );
    }
    const destination = await permittedDestination(agent, outbound, forward, grant);
    const fault = await call.lifetime.race(this.#connectionFault(agent, destination)).catch(messageOf);
    if (fault) throw notYet("ERR_DOWNSTREAM_TIMEOUT", `could not connect: ${fault}`);
    if (!(await this.store.beginSending(lease).catch(() => false))) throw notYet("ERR_STATE_STORE_UNAVAILABLE", null);
    call.acted = true;
    return deliverNative(agent, call, { kind: "native", bytes, taskRef }, destination, grant);
  }

  /**
   * Once a request is under way, a timeout or a crash leaves open whether it arrived. Connecting first keeps that doubt
   * from every forward to a host that is down, including one that drops packets instead of refusing them.
   */
  async #connectionFault({ clock }: AgentContext, destination: AacDestination): Promise<string | undefined> {
    const { connect, receiveUrl } = destination;
    if (connect.local || connect.proxy) return undefined;
    let probe = this.#probes.get(destination);
    if (!probe || clock.elapsed() >= probe.until) {
      probe = { fault: connectionFault(new URL(receiveUrl), CONNECT_MS), until: Number.POSITIVE_INFINITY };
      this.#probes.set(destination, probe);
      probe.until = (await probe.fault) ? 0 : clock.elapsed() + CONNECTABLE_MS;
    }
    return probe.fault;
  }
}

function retryTime(
  nowMs: number,
  { failures }: StoredForward,
  grant: Grant,
  { retryAfterSeconds = 0 }: Refusal,
): number {
  const pauseMs = Math.max(Math.min(FIRST_RETRY_MS * 2 ** failures, LONGEST_RETRY_MS), retryAfterSeconds * 1000);
  // The pauses shrink near the end, so that a peer that comes back late is still tried.
  const leftMs = expiryOf(grant.limits) * 1000 - nowMs;
  const latestMs = Math.max(leftMs / 2, FIRST_RETRY_MS, retryAfterSeconds * 1000);
  if (leftMs <= 0) return nowMs + Math.min(pauseMs, DOUBT_RETRY_MS);
  return nowMs + Math.min(pauseMs, latestMs, leftMs, LONGEST_ROW_WAIT_MS);
}

/** A forward may have waited for hours, so everything that allowed it is checked again. */
async function permittedDestination(
  agent: AgentContext,
  outbound: Outbound,
  forward: StoredForward,
  grant: Grant,
): Promise<AacDestination> {
  const { authorizer, verifier } = agent;
  const { presenter, workloadKey } = forward.received;
  const received = grantFrom(forward.received);
  let destination: Destination;
  try {
    outbound.authorize(forward.destination, { received });
    destination = findDestination(agent.destinations, forward.destination);
    if (destination.kind !== "aac" || destination.terms.audience !== grant.token.caveats.at(-1)?.audience)
      throw new Refusal("ERR_DESTINATION_NOT_FOUND", "the name has been given to another agent");
    if (workloadKey && authorizer.isKeyWithdrawn(presenter, workloadKey)) throw new KeyWithdrawn();
  } catch (error) {
    const { code, detail } = Refusal.from(error);
    // A policy that cannot be read, or a suspension that keeps the tasks, has withdrawn nothing.
    throw authorizer.endsRefusedTasks ? error : notYet(code, detail);
  }
  if (received.token.caveats.length === 1) return destination;
  // Trust that is polled may be missing for a while after a start.
  await verifier.checkBeforeContinuing(received).catch((error: unknown) => {
    const { code, detail } = Refusal.from(error);
    throw notYet(code, detail);
  });
  return destination;
}
