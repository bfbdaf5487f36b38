import { readFileSync } from "node:fs";
import canonicalize from "canonicalize";
import type * as z from "zod";
import { isObject, type JsonObject } from "./admit.ts";

/** The RFC 8785 form. It reads every number as a double, and throws on a lone surrogate or an infinite one. */
export function canonicalJson(value: unknown): string {
  return canonicalize(JSON.parse(JSON.stringify(value))) ?? "null";
}

/** A sorted copy is several times quicker to write than the same order by a replacer of `JSON.stringify`. */
function withSortedMembers(value: unknown): unknown {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map(withSortedMembers);
  if (!isObject(value)) return value;
  const sorted: JsonObject = {};
  for (const name of Object.keys(value).sort()) {
    const member = withSortedMembers(value[name]);
    if (name === "__proto__") Object.defineProperty(sorted, name, { value: member, enumerable: true });
    else sorted[name] = member;
  }
  return sorted;
}

/** The same text for equal values in any member order. Unlike RFC 8785, it never rounds a number or throws. */
export function sortedJson(value: unknown): string {
  return JSON.stringify(withSortedMembers(value));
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
