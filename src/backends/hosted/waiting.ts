import { randomBytes } from "node:crypto";
import * as z from "zod";
import type { Message, Part } from "../../a2a/objects.ts";
import { RpcError } from "../../a2a/rpc.ts";
import { assertScope, type Principal } from "../../authz/principal.ts";
import { assertVerdictIsAbout } from "../../authz/relayed-verdict.ts";
import { Refusal } from "../../lib/errors.ts";
import { isObject } from "../../lib/json/admit.ts";
import { firstIssue } from "../../lib/json/text.ts";
import type { HostedTask, Pending, Waiting } from "../../store/hosted-tasks.ts";

export const MAX_WAITING = 32;
export const MAX_PROMPT_LENGTH = 1000;

/** How a waiting item ended. Only the sidecar writes one, so a worker can rely on it. */
export interface Settlement {
  id: string;
  kind: Waiting["kind"];
  approve?: boolean;
  comment?: string;
  expired?: true;
  /** Who gave the verdict on an approval: a caller's name, or `operator`. */
  by?: string;
}

export function textOf(parts: readonly Part[]): string {
  return parts
    .flatMap((part) => part.text ?? [])
    .join("\n")
    .slice(0, MAX_PROMPT_LENGTH)
    .toWellFormed();
}

export function newWaiting({ waiting }: Pending, kind: Waiting["kind"], parts: Part[], deadlineMs: number): Waiting {
  if (waiting.length >= MAX_WAITING)
    throw new Refusal("ERR_INVALID_REQUEST", `a task waits for at most ${MAX_WAITING} things at once`);
  const id = `${kind[0]}-${randomBytes(6).toString("hex")}`;
  return { id, kind, prompt: textOf(parts), deadline: new Date(deadlineMs).toISOString() };
}

export function isOverdue({ deadline }: Waiting, nowMs: number): boolean {
  return Date.parse(deadline) <= nowMs;
}

const decision = z.object({
  approve: z.boolean().optional(),
  comment: z.string().optional(),
  id: z.string().optional(),
  approval: z.string().optional(),
});

function invalid(reason: string): RpcError {
  return new RpcError("INVALID_PARAMS", reason);
}

function decisionIn({ parts }: Message, waiting: readonly Waiting[]): z.output<typeof decision> {
  const [data, ...more] = parts
    .map((part) => part.data)
    .filter(isObject)
    .filter(
      (one) =>
        "approve" in one ||
        "approval" in one ||
        ("id" in one && ("answer" in one || waiting.some(({ id }) => id === one.id))),
    );
  if (more.length > 0) throw invalid("One message settles one question or approval");
  const parsed = decision.safeParse(data ?? {});
  if (!parsed.success) throw invalid(firstIssue(parsed.error, ["data"]));
  const { id, approval = id } = parsed.data;
  if (id !== undefined && id !== approval) throw invalid("data: id and approval name different things; give one");
  return { ...parsed.data, id: approval };
}

/**
 * What a message to a task settles, if anything. Text never approves, and `approve` never reaches the worker unless
 * it decided an approval that was waiting. `maySettle` says which items are this sender's to settle.
 */
export function settlementBy(
  message: Message,
  pending: Pending & Pick<HostedTask, "origin">,
  principal: Principal,
  nowMs: number,
  maySettle: (item: Waiting) => boolean,
): Settlement | undefined {
  const waiting = pending.waiting.filter((item) => !isOverdue(item, nowMs));
  const { id, approve, comment } = decisionIn(message, waiting);
  if (waiting.length === 0 && id === undefined && approve === undefined) return undefined;
  if (id === undefined && waiting.length > 1) {
    throw invalid(
      'Several are waiting; name one in a data part, as {"id": "…", "answer": "…"} or {"id": "…", "approve": true}',
    );
  }
  const item = id === undefined ? waiting[0] : waiting.find((one) => one.id === id);
  if (!item) throw invalid("The task is not waiting for that; it may have passed its deadline. Read the task");
  if (!maySettle(item)) throw new Refusal("ERR_NOT_A_DECIDER");
  if (item.kind === "question") {
    if (approve !== undefined) throw invalid("A question takes an answer, not a verdict");
    return { id: item.id, kind: item.kind };
  }
  if (approve === undefined)
    throw invalid('An approval takes a data part, {"approve": true} or {"approve": false}; text never approves');
  assertScope(principal, "approve", "deciding an approval");
  assertVerdictIsAbout(pending.origin, principal);
  // A yes that comes late or twice for one approval must not land on the next.
  if (approve && id === undefined && (pending.hadApproval || pending.waiting.length > 1))
    throw invalid(
      'The task has asked for something else before, so name the one that you approve: {"id": "…", "approve": true}',
    );
  return { id: item.id, kind: item.kind, approve, comment, by: principal.name };
}

/** The word that the audit and the evidence use for how an approval ended. */
export function verdictWord({ approve, expired }: Settlement): "approved" | "denied" | "expired" {
  return expired ? "expired" : approve ? "approved" : "denied";
}
