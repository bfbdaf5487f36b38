import { ERRORS, type ErrorCode } from "../lib/errors.ts";

/** A time in UTC to the second, or the bare number if no date can hold it. */
export function utc(unixMs: number): string {
  const date = new Date(unixMs);
  return Number.isNaN(date.getTime()) ? String(unixMs / 1000) : date.toISOString().replace(/\.\d+Z$/, "Z");
}

export function counted(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

/** Escapes control and invisible characters, so that untrusted text cannot start a new line or hide anything. */
export function oneLine(text: string): string {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (char) => {
    return `\\u${(char.codePointAt(0) ?? 0).toString(16).padStart(4, "0")}`;
  });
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
