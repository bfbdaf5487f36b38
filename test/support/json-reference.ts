export interface JsonShape {
  nodes: number;
  deepest: number;
  members: number;
}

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
