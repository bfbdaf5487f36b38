import { type JsonShape as Measured, measureJson, NO_JSON_LIMITS } from "../../src/lib/json/counter.ts";

export type JsonShape = Omit<Measured, "mayLoseDigits">;

/** What the counter should say of a value, found by walking what `JSON.parse` made of it. */
export function shapeOf(value: unknown): JsonShape {
  const children = typeof value === "object" && value !== null ? Object.values(value) : [];
  const shape = { nodes: 1, deepest: 1, members: Array.isArray(value) ? 0 : children.length };
  for (const child of children.map(shapeOf)) {
    shape.nodes += child.nodes;
    shape.members += child.members;
    shape.deepest = Math.max(shape.deepest, child.deepest + 1);
  }
  return shape;
}

/** Whether valid JSON has a member twice in one object, found by comparing names rather than by counting. */
export function hasDuplicateMember(json: string): boolean {
  const open: Set<string>[] = [];
  for (const [token, name, colon] of json.matchAll(/("(?:[^"\\]|\\.)*")(\s*:)?|[{}]/g)) {
    if (token === "{") open.push(new Set());
    else if (token === "}") open.pop();
    else if (name && colon) {
      if (open.at(-1)?.has(JSON.parse(name))) return true;
      open.at(-1)?.add(JSON.parse(name));
    }
  }
  return false;
}

/** What the counter does say, without limits. */
export function counted(bytes: Uint8Array): JsonShape {
  const { nodes, deepest, members } = measureJson(bytes, NO_JSON_LIMITS);
  return { nodes, deepest, members };
}

/** The bytes cut in two at each position, and cut at all positions at once. */
export function everyChunking(bytes: Uint8Array): Uint8Array[][] {
  const positions = [...bytes.keys()];
  const halves = positions.map((at) => [bytes.subarray(0, at), bytes.subarray(at)]);
  return [...halves, positions.map((at) => bytes.subarray(at, at + 1))];
}
