import { ERRORS, type ErrorCode } from "../lib/errors.ts";

/** A time in UTC to the second, or the bare number if no date can hold it. */
export function utc(unixMs: number): string {
  const date = new Date(unixMs);
  return Number.isNaN(date.getTime()) ? String(unixMs / 1000) : date.toISOString().replace(/\.\d+Z$/, "Z");
}

/** A length of time in its two largest units, such as `3h 12m`. */
export function timeSpan(ms: number): string {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  const counts = { d: seconds / 86_400, h: (seconds / 3600) % 24, m: (seconds / 60) % 60, s: seconds % 60 };
  const parts = Object.entries(counts).map(([unit, count]) => (count >= 1 ? Math.floor(count) + unit : ""));
  const largest = parts.findIndex(Boolean);
  return largest < 0
    ? "0s"
    : parts
        .slice(largest, largest + 2)
        .join(" ")
        .trimEnd();
}

export function megabytes(bytes: number): string {
  return `${Math.max(0.1, bytes / 1e6).toFixed(1)} MB`;
}

export function counted(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

/** A predicate's value as people read it. */
export function predicateValue(name: string, value: string): string {
  return /^valid_(from|until)$/.test(name) && /^\d{1,12}$/.test(value) ? utc(Number(value) * 1000) : value;
}

/** `name=value`, in quotes where the value could pass for another pair. */
export function pair(name: string, value: string): string {
  return `${name}=${/[\s"=\\]/.test(value) ? JSON.stringify(value) : value}`;
}

export function catalogued(code: string | undefined): readonly [status: number, message: string] | undefined {
  return code !== undefined && Object.hasOwn(ERRORS, code) ? ERRORS[code as ErrorCode] : undefined;
}

/** What an error code means, with its detail and without the catalogue's advice to the caller. */
export function meaningOf(code: string | undefined, detail?: string | null): string {
  const meaning = catalogued(code)?.[1].split(/\.(?: |$)/)[0];
  const words = [meaning, detail].filter(Boolean).join(": ");
  return words && `${words.replace(/\.$/, "")}.`;
}
