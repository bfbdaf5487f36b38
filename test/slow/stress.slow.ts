import { afterEach, test } from "bun:test";
import { BAD_ANSWERS } from "../stress/bad-answers.ts";
import { KILLS } from "../stress/kills.ts";
import { OVERLOAD } from "../stress/overload.ts";
import { SILENCE } from "../stress/silence.ts";
import { STORAGE } from "../stress/storage.ts";
import { SURROUNDINGS } from "../stress/surroundings.ts";
import { cleanUp } from "../support/binary.ts";

afterEach(cleanUp);

const SCENARIOS = { ...KILLS, ...STORAGE, ...SURROUNDINGS, ...BAD_ANSWERS, ...OVERLOAD, ...SILENCE };

// Each scenario makes its own assertions.
for (const [name, scenario] of Object.entries(SCENARIOS)) {
  test(`the short version of: ${name}`, () => scenario({ seed: 1, isShort: true }), 120_000);
}
