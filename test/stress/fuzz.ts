import { messageOf } from "../../src/lib/errors.ts";
import { fuzzTargets, type Target } from "./fuzz-targets.ts";
import { Mutator } from "./mutator.ts";

/** Processor time, so that a busy machine is not taken for a hang. An input that never ends stops the run instead. */
const HANG_CPU_MS = 2000;
const MAX_FAULTS = 20;
/** Enough for every sample of every target to be picked. */
const VALID_INPUTS = 64;

export interface FuzzResult {
  parser: string;
  inputs: number;
  /** Damaged inputs that the parser took, rightly: the damage changed nothing, or nothing that it must protect. */
  accepted: number;
  /** The first few. Keys differ between runs, so each quotes its input in base64. */
  faults: string[];
}

/** Parses one input. A refusal is a fault only if the input was not damaged. */
async function tryInput(target: Target, mutator: Mutator): Promise<{ isAccepted: boolean; fault?: string }> {
  const [input, parse] = target.next(mutator);
  const before = process.cpuUsage();
  let isAccepted = false;
  let fault: string | undefined;
  try {
    await parse();
    isAccepted = true;
  } catch (error) {
    if (!(error instanceof target.refusesWith)) fault = messageOf(error).split("\n")[0];
    else if (!mutator.isDamaging) fault = "valid input was refused";
  }
  const { user, system } = process.cpuUsage(before);
  if (user + system > HANG_CPU_MS * 1000) fault ??= `it took over ${HANG_CPU_MS} ms`;
  return { isAccepted, fault: fault === undefined ? fault : `${fault}: ${Buffer.from(input).toString("base64")}` };
}

/** Gives the parser damaged inputs and then valid ones, without which a parser that refuses everything would pass. */
export async function fuzzOne(target: Target, { seed, inputs }: { seed: number; inputs: number }): Promise<FuzzResult> {
  const [damaging, harmless] = [new Mutator(seed), new Mutator(seed, false)];
  const result: FuzzResult = { parser: target.parser, inputs, accepted: 0, faults: [] };
  for (let index = 0; index < inputs + VALID_INPUTS; index++) {
    const isDamaged = index < inputs;
    const { isAccepted, fault } = await tryInput(target, isDamaged ? damaging : harmless);
    if (isAccepted && isDamaged) result.accepted++;
    if (fault !== undefined && result.faults.length < MAX_FAULTS) result.faults.push(`input ${index}: ${fault}`);
  }
  return result;
}

/** Gives every parser `inputs` damaged copies of valid input. */
export async function fuzz(options: { seed: number; inputs: number }): Promise<FuzzResult[]> {
  const results: FuzzResult[] = [];
  for (const target of await fuzzTargets()) results.push(await fuzzOne(target, options));
  return results;
}
