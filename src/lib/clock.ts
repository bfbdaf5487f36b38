export const DAY_MS = 86_400_000;

/** Both readings are in milliseconds. */
export interface Clock {
  /** Unix time, which an operator or NTP may step either way. */
  now(): number;
  /** Time since an arbitrary moment, which never steps. */
  elapsed(): number;
  /** Runs `action` once `ms` have elapsed. Returns a function that cancels it. */
  after(ms: number, action: () => void): () => void;
}

export const systemClock: Clock = {
  now: () => Date.now(),
  elapsed: () => performance.now(),
  after(ms, action) {
    const timer = setTimeout(action, ms);
    return () => clearTimeout(timer);
  },
};

export function sleep(clock: Clock, ms: number): Promise<void> {
  return new Promise((resolve) => clock.after(ms, resolve));
}

export function unixSeconds(clock: Clock): number {
  return Math.floor(clock.now() / 1000);
}

const UNIT_MS: Record<string, number> = { s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };

export const DURATION_HINT = 'a duration such as "90s", "+5m", "1h30m" or "7d"';

/** Returns milliseconds, or undefined unless the text is a positive duration of at most a century. */
export function parseDuration(text: string): number | undefined {
  if (!/^\+?(\d{1,10}[smhd]){1,4}$/.test(text)) return undefined;
  let total = 0;
  for (const [, count, unit = ""] of text.matchAll(/(\d+)([smhd])/g)) total += Number(count) * (UNIT_MS[unit] ?? 0);
  return total > 0 && total <= 36_525 * 86_400_000 ? total : undefined;
}
