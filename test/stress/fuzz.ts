import { messageOf } from "../../src/lib/errors.ts";
import { fuzzTargets, type Target } from "./fuzz-targets.ts";
import { Mutator } from "./mutator.ts";

/** Processor time, so that a busy machine is not taken for a hang. An input that never ends stops the run instead. */
const HANG_CPU_MS = 2000;
const MAX_FAULTS = 20;

export interface FuzzResult {
  parser: string;
  inputs: number;
  /** Inputs that the parser took, rightly: the damage changed nothing, or nothing that it must protect. */
  accepted: number;
  /** The first few. Keys differ between runs, so each quotes its input in base64. */
  faults: string[];
}

export async function fuzzOne(target: Target, { seed, inputs }: { seed: number; inputs: number }): Promise<FuzzResult> {
  const mutator = new Mutator(seed);
  const result: FuzzResult = { parser: target.parser, inputs, accepted: 0, faults: [] };
  for (let index = 0; index < inputs; index++) {
    const [input, parse] = target.next(mutator);
    const before = process.cpuUsage();
    let fault: string | undefined;
    try {
      await parse();
      result.accepted++;
    } catch (error) {
      if (!(error instanceof target.refusesWith)) fault = messageOf(error).split("\n")[0];
    }
    const { user, system } = process.cpuUsage(before);
    if (user + system > HANG_CPU_MS * 1000) fault ??= `it took over ${HANG_CPU_MS} ms`;
    if (fault !== undefined && result.faults.length < MAX_FAULTS) {
      result.faults.push(`input ${index}: ${fault}: ${Buffer.from(input).toString("base64")}`);
    }
  }
  return result;
}

/** Gives every parser `inputs` damaged copies of valid input. */
export async function fuzz(options: { seed: number; inputs: number }): Promise<FuzzResult[]> {
  const results: FuzzResult[] = [];
  for (const target of await fuzzTargets()) results.push(await fuzzOne(target, options));
  return results;
}
