import { isLongNumber, JsonFault, measureJson, NO_JSON_LIMITS } from "./counter.ts";

/** A number that a double cannot hold, kept as it was written. `JSON.stringify` writes it back unchanged. */
export interface ExactNumber {
  readonly rawJSON: string;
}

/** The standard's source text access, which TypeScript's library does not declare yet. */
const json = JSON as unknown as {
  rawJSON(text: string): ExactNumber;
  isRawJSON(value: unknown): value is ExactNumber;
  parse(text: string, reviver: (key: string, value: unknown, context: { source?: string }) => unknown): unknown;
};

export function isExactNumber(value: unknown): value is ExactNumber {
  // The first test is much the cheaper, and nearly always settles it.
  return (value as Partial<ExactNumber> | null | undefined)?.rawJSON !== undefined && json.isRawJSON(value);
}

export const exactNumber: (literal: string) => ExactNumber = json.rawJSON;

/** `JSON.parse`, except that long numbers such as 63-bit amounts and ids survive being written again. */
export function parseExact(text: string): unknown {
  return measureJson(Buffer.from(text), NO_JSON_LIMITS).mayLoseDigits ? parseLongNumbers(text) : JSON.parse(text);
}

/** The slow way of `parseExact`, for text in which `measureJson` has found a long number. */
export function parseLongNumbers(text: string, maxDigits: number = Number.POSITIVE_INFINITY): unknown {
  return json.parse(text, (_, value, { source = "" }) => {
    if (typeof value !== "number") return value;
    if (source.length > maxDigits && source.replace(/\D/g, "").length > maxDigits) throw new JsonFault("digits");
    const survives = Math.abs(value) <= Number.MAX_SAFE_INTEGER && String(value) === source;
    return survives || !isLongNumber(Buffer.from(source), 0) ? value : exactNumber(source);
  });
}
