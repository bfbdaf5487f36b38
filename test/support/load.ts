import { readdirSync, readFileSync } from "node:fs";

/** The kernel reports processor time in hundredths of a second. */
const TICK_US = 10_000;

/** A POST that is ready to send, so that making it costs nothing while the clock runs. */
export interface Shot {
  headers: Record<string, string>;
  body: Uint8Array;
}

export interface Target {
  url: string;
  ca?: string;
  /** What every good answer contains. */
  expect: string;
}

/** Runs `work` for 0, 1, 2 and so on, `width` at a time, for as long as `more` says. */
export async function inParallel(
  width: number,
  more: (index: number) => boolean,
  work: (index: number) => Promise<unknown>,
): Promise<void> {
  let next = 0;
  const worker = async (): Promise<void> => {
    while (more(next)) await work(next++);
  };
  await Promise.all(Array.from({ length: width }, worker));
}

/** Connections that are kept between requests, and are not shared with any other load. */
export function keptConnections(ca: string | undefined): Bun.FetchSession {
  return new Bun.FetchSession({ proxy: false, tls: { ca }, keepAlive: { maxIdleSockets: 1024 } });
}

/** Sends each shot once and gives its latency in milliseconds. One wrong answer fails the run. */
export async function fire({ url, ca, expect }: Target, shots: readonly Shot[], width: number): Promise<number[]> {
  using session = keptConnections(ca);
  const latencies: number[] = [];
  await inParallel(
    width,
    (index) => index < shots.length,
    async (index) => {
      const started = performance.now();
      const response = await fetch(url, { method: "POST", ...shots[index], session });
      const text = await response.text();
      latencies.push(performance.now() - started);
      if (!text.includes(expect)) throw new Error(`${url} answered ${response.status}: ${text.slice(0, 400)}`);
    },
  );
  return latencies;
}

export function percentile(values: readonly number[], share: number): number {
  return values.toSorted((a, b) => a - b)[Math.min(values.length - 1, Math.floor(values.length * share))] ?? Number.NaN;
}

/** User and system time of every thread so far, in microseconds. */
export function cpuTime(pid: number): number {
  const [user, system] = readFileSync(`/proc/${pid}/stat`, "latin1").replace(/.*\) /, "").split(" ").slice(11, 13);
  return (Number(user) + Number(system)) * TICK_US;
}

/** The same for a server and its child processes, including those that have ended. */
export function cpuTimeWithChildren(pid: number): number {
  const fieldsOf = (id: string | number): number[] => {
    try {
      return readFileSync(`/proc/${id}/stat`, "latin1").replace(/.*\) /, "").split(" ").map(Number);
    } catch {
      return [];
    }
  };
  const processes = readdirSync("/proc").filter((name) => /^\d+$/.test(name));
  const family = [fieldsOf(pid), ...processes.map(fieldsOf).filter(([, parent]) => parent === pid)];
  return family.flatMap((fields) => fields.slice(11, 15)).reduce((total, ticks) => total + ticks, 0) * TICK_US;
}

/** In MB: what is resident now, the most that ever was, or the part of it that is not the executable's own pages. */
export function memory(pid: number, field: "VmRSS" | "VmHWM" | "RssAnon" = "VmRSS"): number {
  const kilobytes = new RegExp(`${field}:\\s+(\\d+)`).exec(readFileSync(`/proc/${pid}/status`, "latin1"))?.[1];
  return Number(kilobytes) / 1024;
}

export function descriptors(pid: number): number {
  return readdirSync(`/proc/${pid}/fd`).length;
}
