import * as z from "zod";
import type { Message } from "../../a2a/objects.ts";
import { RpcError } from "../../a2a/rpc.ts";
import { Refusal } from "../../errors.ts";
import { isObject } from "../../json/admit.ts";
import { firstIssue } from "../../json/text.ts";

/** Something that a task waits for its owner to settle. */
export interface Waiting {
  id: string;
  kind: "question" | "approval";
  /** The text of what was asked. */
  prompt: string;
  /** ISO 8601. Then it is denied. */
  deadline: string;
}

/** How a waiting item ended. Only the sidecar writes one, so a worker can rely on it. */
export interface Settlement {
  id: string;
  kind: Waiting["kind"];
  approve?: boolean;
  comment?: string;
  expired?: true;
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
 * it decided an approval that was waiting.
 */
export function settlementBy(
  message: Message,
  waiting: readonly Waiting[],
  mayApprove: boolean,
): Settlement | undefined {
  const { id, approve, comment } = decisionIn(message, waiting);
  if (waiting.length === 0 && id === undefined && approve === undefined) return undefined;
  if (id === undefined && waiting.length > 1) {
    throw invalid(
      'Several are waiting; name one in a data part, as {"id": "…", "answer": "…"} or {"id": "…", "approve": true}',
    );
  }
  const item = id === undefined ? waiting[0] : waiting.find((one) => one.id === id);
  if (!item) throw invalid("The task is not waiting for that; it may have passed its deadline. Read the task");
  if (item.kind === "question") {
    if (approve !== undefined) throw invalid("A question takes an answer, not a verdict");
    return { id: item.id, kind: item.kind };
  }
  if (approve === undefined)
    throw invalid('An approval takes a data part, {"approve": true} or {"approve": false}; text never approves');
  if (!mayApprove) throw new Refusal("ERR_API_KEY_SCOPE", "deciding an approval needs the approve scope");
  return { id: item.id, kind: item.kind, approve, comment };
}
