// Finds and replaces the context ids in A2A's JSON, under either spelling of the member's name.
import { isObject } from "../lib/json/admit.ts";

/** What lies under these members belongs to the agent or its caller, and is never read as the protocol's. */
const CONTENT = new Set(["parts", "metadata", "artifact", "artifacts", "configuration", "error"]);

/** A copy of a request, reply or event in which each context id is what `rename` makes of it. */
export function mapContextIds<Value>(value: Value, rename: (id: string) => string): Value {
  if (Array.isArray(value)) return value.map((item) => mapContextIds(item, rename)) as Value;
  if (!isObject(value)) return value;
  const members = Object.entries(value).map(([name, member]) => {
    if (name === "contextId" || name === "context_id")
      return [name, typeof member === "string" ? rename(member) : member];
    return [name, CONTENT.has(name) ? member : mapContextIds(member, rename)];
  });
  return Object.fromEntries(members);
}

export function contextIdsIn(value: unknown): Set<string> {
  const found = new Set<string>();
  mapContextIds(value, (id) => {
    found.add(id);
    return id;
  });
  return found;
}
