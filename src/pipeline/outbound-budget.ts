import { isTerminal } from "../a2a/objects.ts";
import { isMessage, type Operation, sentMessage, taskOperation } from "../a2a/operation.ts";
import { type Reply, reportedTask } from "../a2a/reply.ts";
import { taskIdOf } from "../a2a/request.ts";
import { amountIn, grantedAmount } from "../authority/amounts.ts";
import type { Grant } from "../authority/grant.ts";
import type { ActionClass } from "../authority/issuer.ts";
import { expiryOf } from "../authority/limits.ts";
import { openSpendReceipt } from "../authority/spend-receipt.ts";
import { periodAccount } from "../authz/budgets.ts";
import type { PeerAnswer } from "../egress/delivery.ts";
import type { PeerCall } from "../egress/peer-client.ts";
import { sha256 } from "../identity/keys.ts";
import { messageOf } from "../lib/errors.ts";
import type { Destination } from "../peers/destination.ts";
import { type Budget, budgetExceeded, leftIn, smallest } from "../store/budget.ts";
import type { Account, Send } from "../store/ledger-rows.ts";
import type { SendReservation } from "../store/sends.ts";
import type { Basis } from "./authority.ts";
import type { AgentContext } from "./context.ts";
import { evidenceLost } from "./evidence.ts";
import type { OutboundRequest } from "./outbound.ts";

/** The amount that a send is to carry, and where it comes from. */
export interface Draw {
  amount: bigint;
  source?: Send["source"];
  /** The caller whose reservation that is. A task's money may have come with an earlier message than the one named. */
  callerId?: string;
}

/** A message to an existing task, a read and a cancel carry no money unless a message names an amount. */
function defaultsToAll({ operation }: OutboundRequest): boolean {
  return isMessage(operation) && !sentMessage(operation)?.taskId;
}

function namedAmount({ operation, predicates }: OutboundRequest): bigint | undefined {
  const named = amountIn(predicates);
  return named === undefined || isMessage(operation) ? named : 0n;
}

/** The amount of a new chain, which has none unless the agent, the class or the destination sets one. */
export function originatedAmount(request: OutboundRequest, limits: (bigint | undefined)[]): bigint | undefined {
  const limit = limits.find((one) => one !== undefined);
  return (
    namedAmount(request) ?? (limit === undefined ? undefined : defaultsToAll(request) ? smallest(limit, ...limits) : 0n)
  );
}

/** Plans to take the named amount from a caller's budget, or else all that is left within `limits`. Nothing is reserved yet. */
export function planDraw(
  request: OutboundRequest,
  budget: Budget | undefined,
  callerId: string,
  limits: (bigint | undefined)[],
  nowMs: number,
): Draw {
  const sources = (budget?.reservations ?? []).map((reservation, index) => ({
    index,
    callerId: reservation.callerId,
    left: budget ? leftIn(budget, reservation, nowMs) : 0n,
  }));
  const largest = sources.toSorted((a, b) => Number(b.left - a.left))[0];
  const amount = namedAmount(request) ?? (defaultsToAll(request) ? smallest(largest?.left ?? 0n, ...limits) : 0n);
  if (amount === 0n) return { amount };
  const source = sources.find((one) => one.callerId === callerId && one.left >= amount) ?? largest;
  if (!budget || !source || source.left < amount) throw budgetExceeded(budget, amount, nowMs);
  return { amount, source: { budgetId: budget.id, index: source.index }, callerId: source.callerId };
}

/** Reserves the amount of the token `grant`, and resolves as `SendStore.reserve` does. */
export type Reserve = (reservation: SendReservation, grant: Grant, basis: Basis) => Promise<number>;

/**
 * Signs a send's token with `sign`, and reserves the amount that it carries. Throws `ERR_BUDGET_EXCEEDED`.
 *
 * A token has no nonce, so continuing one chain twice with the same limits would give the same token, and the receiver
 * could not tell the two amounts apart. Each such repeat therefore expires one second earlier than the last.
 */
export async function signAndReserve(
  { clock }: AgentContext,
  basis: Basis,
  operation: Operation,
  sign: (basis: Basis) => Grant | undefined,
  reserve: Reserve,
): Promise<{ grant: Grant | undefined; isFunded: boolean }> {
  const { draw, origination } = basis;
  const isRecorded = draw && (draw.amount > 0n || (!origination && sentMessage(operation)?.taskId));
  const period = origination && classPeriod(origination.className, origination.terms, clock.now());
  for (let grant = sign(basis); ; ) {
    if (!grant || !isRecorded) return { grant, isFunded: false };
    const { tokenId, rootTokenId, token, limits } = grant;
    const [audience, requestHash] = [token.caveats.at(-1)?.audience ?? "", sha256(operation.bytes, "base64url")];
    const send = { tokenId, rootTokenId, audience, requestHash, amount: draw.amount, source: draw.source };
    const repeats = await reserve({ send, period }, grant, basis);
    if (repeats === 0) return { grant, isFunded: true };
    grant = sign({
      ...basis,
      predicates: new Map(basis.predicates).set("valid_until", String(expiryOf(limits) - repeats)),
    });
  }
}

export function classPeriod(name: string, { budget }: ActionClass, nowMs: number): Account | undefined {
  return budget && periodAccount(`class ${name}`, budget, nowMs);
}

/**
 * Verifies a peer's receipt and releases what was not spent. Gives the amount spent. A receipt that is missing or
 * invalid releases nothing, and never fails the call that it came with.
 */
export async function settleReceipt(
  { receipts, ledger, evidence, rules, log, clock }: AgentContext,
  destination: Destination,
  receipt: string | undefined,
  reply: Reply | undefined,
): Promise<bigint | undefined> {
  if (!receipt || !reply || destination.kind !== "aac" || !rules.capabilities.budgets) return undefined;
  try {
    const { signer, claims } = await openSpendReceipt(receipts.verifier, receipt, clock.now());
    if (signer !== destination.terms.audience) throw new Error("another workload signed it");
    if (claims.result_sha256 !== sha256(reply.bytes, "base64url")) throw new Error("it is for another reply");
    const entries = claims.hops.map((hop) => ({
      tokenId: hop.token_id,
      rootTokenId: hop.root_token_id,
      requestHash: hop.request_sha256,
      spent: BigInt(hop.spent),
    }));

    const [spent] = await Promise.all([
      ledger.applyReceipt(signer, entries),
      evidence?.addReceipt("sent", signer, claims, receipt).catch((error: unknown) => evidenceLost(log, error)),
    ]);
    return spent;
  } catch (error) {
    log.warn("a receipt was not accepted, so its amount stays reserved", {
      destination: destination.name,
      cause: messageOf(error),
    });
    return undefined;
  }
}

/** Releases the amount of a send that provably was not delivered. If that cannot be recorded, it stays reserved. */
export async function takeBack({ ledger }: AgentContext, { tokenId }: Grant): Promise<void> {
  await ledger.takeBack(tokenId).catch(() => {});
}

/**
 * Gives the function that settles a stream, to be called with each event. The headers of a stream leave before its task
 * ends, so a later end is followed by a `GetTask` for the receipt.
 */
export function streamSettler(
  agent: AgentContext,
  call: PeerCall & { grant: Grant },
  answer: PeerAnswer,
): ((reply: Reply) => Promise<void>) | undefined {
  const { destination, grant, operation } = call;
  if (!agent.rules.capabilities.budgets || !(grantedAmount(grant.limits) || taskIdOf(operation.request)))
    return undefined;
  return async (reply) => {
    const task = reportedTask(reply.result);
    if (answer.receipt) await settleReceipt(agent, destination, answer.receipt, reply);
    else if (task && isTerminal(task.status.state)) {
      const read = await agent.peers
        .call({ ...call, operation: taskOperation("GetTask", { id: task.id, historyLength: 0 }) })
        .catch(() => undefined);
      await settleReceipt(agent, destination, read?.receipt, read?.reply);
    }
    answer.receipt = undefined;
  };
}
