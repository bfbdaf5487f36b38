import { expect, test } from "bun:test";
import { capabilitiesOf } from "../../src/a2a/capabilities.ts";
import { readEnvelope } from "../../src/api/local/envelope.ts";
import { measureJson, NO_JSON_LIMITS } from "../../src/lib/json/counter.ts";
import { envelope, sendMessage } from "../support/messages.ts";

const request = sendMessage("", { parts: [{ data: { a: { b: [1, 2, 3] } } }] });
const text = JSON.stringify(envelope("peer", { a2a_request: request }));
const { nodes, deepest } = measureJson(Buffer.from(JSON.stringify(request)), NO_JSON_LIMITS);

function read(body: string, maxNodes: number, maxDepth: number): string {
  const rules = { capabilities: capabilitiesOf(), limits: { maxBytes: 10_000, maxNodes, maxDepth } };
  return Buffer.from(readEnvelope(Buffer.from(body), rules).operation.bytes).toString();
}

test("the limits on JSON apply to the request alone, to the last value and level", () => {
  expect(read(text, nodes, deepest)).toBe(JSON.stringify(request));
  expect(() => read(text, nodes - 1, deepest)).toThrow(
    expect.objectContaining({ detail: expect.stringContaining("max_json_nodes") }),
  );
  expect(() => read(text, 1000, deepest - 1)).toThrow(
    expect.objectContaining({ detail: expect.stringContaining("nesting_depth") }),
  );
});

test.each(['"\\u00612a_request"', '"a2a_reques\\u0074" '])("the request is found under the name %s", (name) => {
  expect(read(text.replace('"a2a_request"', name), 1000, 32)).toBe(JSON.stringify(request));
});
