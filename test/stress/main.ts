// `bun run stress [--seed N] [WORD…]` runs the scenarios whose names hold one of the words, or all of them.
import { parseArgs } from "node:util";
import { ensureCleanEnvironment } from "../../src/cli/environment.ts";
import { messageOf } from "../../src/lib/errors.ts";
import { cleanUp } from "../support/binary.ts";
import { figure, printTable } from "../support/table.ts";
import { BAD_ANSWERS } from "./bad-answers.ts";
import { fuzzOne } from "./fuzz.ts";
import { fuzzTargets, type Target } from "./fuzz-targets.ts";
import { KILLS } from "./kills.ts";
import { OVERLOAD } from "./overload.ts";
import { REPLICAS } from "./replicas.ts";
import type { Scenario } from "./scenario.ts";
import { IDLE_CONNECTION, SILENCE } from "./silence.ts";
import { FULL_DISK, STORAGE } from "./storage.ts";
import { SURROUNDINGS } from "./surroundings.ts";

const MUTATED_INPUTS = 1_000_000;
const LIMIT_MS = 45 * 60_000;

function mutatedInput(target: Target): [string, Scenario] {
  const scenario: Scenario = async ({ seed }) => {
    const { faults, accepted } = await fuzzOne(target, { seed, inputs: MUTATED_INPUTS });
    if (faults.length > 0) throw new Error(faults.join("\n"));
    return `${figure(MUTATED_INPUTS)} inputs with no fault, of which ${figure(accepted)} were still valid`;
  };
  return [`mutated ${target.parser}`, scenario];
}

const SCENARIOS = {
  ...KILLS,
  ...REPLICAS,
  ...FULL_DISK,
  ...STORAGE,
  ...SURROUNDINGS,
  ...BAD_ANSWERS,
  ...OVERLOAD,
  ...SILENCE,
  ...IDLE_CONNECTION,
  ...Object.fromEntries((await fuzzTargets()).map(mutatedInput)),
};

// Lifts the runtime's cap on requests in flight, which the overload would meet.
await ensureCleanEnvironment(process.argv.slice(2));
const { values, positionals } = parseArgs({ options: { seed: { type: "string" } }, allowPositionals: true });
const run = { seed: Number(values.seed ?? 1), isShort: false };
const rows = [["Scenario", "Result", "Seconds", "What was seen"]];
for (const [name, scenario] of Object.entries(SCENARIOS)) {
  if (positionals.length > 0 && !positionals.some((word) => name.includes(word))) continue;
  console.error(`Running: ${name}`);
  const started = performance.now();
  const overdue = Bun.sleep(LIMIT_MS).then(() => Promise.reject(new Error("It did not end.")));
  const [result, seen] = await Promise.race([scenario(run), overdue]).then(
    (seen) => ["pass", seen] as const,
    (error: unknown) => {
      console.error(error);
      return ["FAIL", messageOf(error).split("\n")[0] ?? ""] as const;
    },
  );
  await cleanUp();
  rows.push([name, result, figure((performance.now() - started) / 1000), seen]);
}
printTable(`Seed ${run.seed}`, rows);
process.exit(rows.length > 1 && rows.every(([, result]) => result !== "FAIL") ? 0 : 1);
