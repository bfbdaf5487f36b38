import { afterEach, test } from "bun:test";
import { REPLICAS } from "../stress/replicas.ts";
import { cleanUp } from "../support/binary.ts";

afterEach(cleanUp);

// Each scenario makes its own assertions.
for (const [name, scenario] of Object.entries(REPLICAS)) {
  test(`the short version of: ${name}`, () => scenario({ seed: 1, isShort: true }), 120_000);
}
