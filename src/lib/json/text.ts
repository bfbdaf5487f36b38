import { readFileSync } from "node:fs";
import canonicalize from "canonicalize";
import type * as z from "zod";
import { isObject } from "./admit.ts";

/** The RFC 8785 form. It reads every number as a double, and throws on a lone surrogate or an infinite one. */
export function canonicalJson(value: unknown): string {
  return canonicalize(JSON.parse(JSON.stringify(value))) ?? "null";
}

/** The same text for equal values in any member order. Unlike RFC 8785, it never rounds a number or throws. */
export function sortedJson(value: unknown): string {
  return JSON.stringify(value, (_, item: unknown) =>
    isObject(item) ? Object.fromEntries(Object.entries(item).sort(([a], [b]) => (a < b ? -1 : 1))) : item,
  );
}

export function jsonBytes(value: unknown): Buffer {
  return Buffer.from(JSON.stringify(value));
}

/** Rewrites JSON text in printable ASCII alone, as a header value needs. */
export function asciiJson(json: string): string {
  return json.replace(/[\x7f-\uffff]/g, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Reads a UTF-8 file that a person may have saved; a byte order mark is dropped. */
export function readText(path: string | number): string {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(readFileSync(path));
  } catch (error) {
    throw error instanceof TypeError ? new Error("it is not UTF-8 text; save it as UTF-8") : error;
  }
}

/** Names the first field that failed a schema and why, without quoting its value. */
export function firstIssue(error: z.ZodError, prefix: readonly PropertyKey[] = []): string {
  const [issue] = error.issues;
  const path = [...prefix, ...(issue?.path ?? [])].map(String).join(".").slice(0, 200);
  const reason = issue?.code === "unrecognized_keys" ? "has a member that is not allowed" : issue?.message;
  return `${path || "the body"}: ${reason}`;
}
