import { cpuTime, fire, memory, percentile, type Shot, type Target } from "../support/load.ts";
import { figure, printTable } from "../support/table.ts";

/** `--quick` only shows that the benchmark runs. Its figures mean nothing. */
export const IS_QUICK = process.argv.includes("--quick");
const ROUNDS = IS_QUICK ? 1 : 5;

export function scaled(count: number): number {
  return IS_QUICK ? Math.max(2, Math.ceil(count / 1000)) : count;
}

/** One server under one kind of load. */
export interface Contender extends Target {
  name: string;
  /** The process whose cost is measured. */
  pid: number;
  /** The processor time of its database server so far, if it has one. */
  databaseCpu?(): number;
  /** Called once for every request. */
  shot(): Shot;
  /** Requests in a round. */
  calls: number;
  /** Requests in flight. The default is 32. */
  width?: number;
}

export interface Measured {
  rate: number;
  cpuUs: number;
  databaseUs: number;
  p50: number;
  p99: number;
}

export function shotsOf({ shot, calls }: Contender): Shot[] {
  return Array.from({ length: scaled(calls) }, () => shot());
}

async function round(contender: Contender): Promise<Measured> {
  const { width = 32, calls, databaseCpu = () => 0 } = contender;
  const [warmUp, shots] = [shotsOf({ ...contender, calls: Math.ceil(calls / 2) }), shotsOf(contender)];
  // A runtime that sat idle during the others' turns has given back memory and compiled code.
  await fire(contender, warmUp, width);
  const [database, cpu, started] = [databaseCpu(), cpuTime(contender.pid), performance.now()];
  const latencies = await fire(contender, shots, width);
  return {
    rate: shots.length / ((performance.now() - started) / 1000),
    cpuUs: (cpuTime(contender.pid) - cpu) / shots.length,
    databaseUs: (databaseCpu() - database) / shots.length,
    p50: percentile(latencies, 0.5),
    p99: percentile(latencies, 0.99),
  };
}

function medianOf(rounds: readonly Measured[]): Measured {
  const median = (field: keyof Measured): number =>
    percentile(
      rounds.map((one) => one[field]),
      0.5,
    );
  return {
    rate: median("rate"),
    cpuUs: median("cpuUs"),
    databaseUs: median("databaseUs"),
    p50: median("p50"),
    p99: median("p99"),
  };
}

/**
 * Prints each contender's median round, and its cost as a multiple of the first's. They take turns, after a round
 * to warm up, so that a machine whose speed drifts treats them alike.
 */
export async function compare(title: string, contenders: readonly Contender[]): Promise<void> {
  const rounds = contenders.map((): Measured[] => []);
  for (let turn = IS_QUICK ? 0 : -1; turn < ROUNDS; turn++) {
    for (const [index, contender] of contenders.entries()) {
      const measured = await round(contender);
      if (turn >= 0) rounds[index]?.push(measured);
    }
  }
  const results = rounds.map(medianOf);
  const ifDatabase = (cell: string): string[] => (contenders.some((one) => one.databaseCpu) ? [cell] : []);
  printTable(title, [
    ["", "Calls/s", "CPU µs", "CPU ratio", ...ifDatabase("Database CPU µs"), "p50 ms", "p99 ms", "Peak MB"],
    ...results.map(({ rate, cpuUs, databaseUs, p50, p99 }, index) => [
      contenders[index]?.name ?? "",
      figure(rate),
      figure(cpuUs),
      figure(cpuUs / (results[0]?.cpuUs ?? 0), 2),
      ...ifDatabase(figure(databaseUs)),
      figure(p50, 2),
      figure(p99, 2),
      figure(memory(contenders[index]?.pid ?? 0, "VmHWM")),
    ]),
  ]);
}
