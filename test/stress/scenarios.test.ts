import { afterEach, test } from "bun:test";
import { cleanUp } from "../support/binary.ts";
import { BAD_ANSWERS } from "./bad-answers.ts";
import { KILLS } from "./kills.ts";
import { OVERLOAD } from "./overload.ts";
import { SILENCE } from "./silence.ts";
import { STORAGE } from "./storage.ts";
import { SURROUNDINGS } from "./surroundings.ts";

afterEach(cleanUp);

const SCENARIOS = { ...KILLS, ...STORAGE, ...SURROUNDINGS, ...BAD_ANSWERS, ...OVERLOAD, ...SILENCE };

// Each scenario makes its own assertions.
for (const [name, scenario] of Object.entries(SCENARIOS)) {
  test(`the short version of: ${name}`, () => scenario({ seed: 1, isShort: true }), 120_000);
}
