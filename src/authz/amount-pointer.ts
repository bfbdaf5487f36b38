import type { Message } from "../a2a/objects.ts";
import { foldName } from "../a2a/proto.ts";
import { RpcError } from "../a2a/rpc.ts";
import { AMOUNT_RULE, parseAmount } from "../authority/amounts.ts";
import { isObject } from "../lib/json/admit.ts";
import { sum } from "../store/budget.ts";

/** The reference tokens of a JSON Pointer (RFC 6901 §3 and §4), or undefined if the text is not one. */
export function parsePointer(text: string): string[] | undefined {
  if (!/^(\/([^/~]|~[01])*)+$/.test(text)) return undefined;
  return text
    .split("/")
    .slice(1)
    .map((token) => token.replaceAll("~1", "/").replaceAll("~0", "~"));
}

function invalid(reason: string): RpcError {
  return new RpcError("INVALID_PARAMS", `params.message.parts: the amount in a data part ${reason}`);
}

/**
 * Follows one step. Agents read JSON more leniently than a pointer does, so whatever one of them could take for the
 * amount is refused instead of being counted as absent.
 */
function step(value: unknown, token: string): unknown {
  if (value === undefined || value === null) return undefined;
  if (Array.isArray(value) && /^(0|[1-9]\d*)$/.test(token)) return value[Number(token)];
  if (!isObject(value)) throw invalid("is not where this agent reads it");
  if (Object.keys(value).some((name) => name !== token && foldName(name) === foldName(token)))
    throw invalid("must be spelled as this agent reads it");
  return Object.hasOwn(value, token) ? value[token] : undefined;
}

/** The total of the amounts at `pointer` in a message's data parts, which is 0 if none has one. */
export function amountAt({ parts }: Message, pointer: readonly string[]): bigint {
  return sum(parts, ({ data }) => {
    const given = pointer.reduce(step, data) ?? 0;
    const amount = parseAmount(given);
    if (amount === undefined) throw invalid(`must be ${AMOUNT_RULE}`);
    return amount;
  });
}
