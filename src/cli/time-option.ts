import * as z from "zod";
import { parseDuration } from "../lib/clock.ts";
import type { Input } from "./command.ts";

const EXPECTED = "a time with its zone (2027-01-31T09:00:00Z), a date in UTC, Unix seconds, or an age such as 2h";
const isoTime = z.union([z.iso.date(), z.iso.datetime({ offset: true })]);

/** A moment that an option names, in Unix milliseconds. */
export function timeOption(input: Input, name: string): number | undefined {
  return input.parsed(name, EXPECTED, (text) => {
    if (/^\d{9,11}(\.\d+)?$/.test(text)) return Number(text) * 1000;
    const age = text.startsWith("+") ? undefined : parseDuration(text);
    if (age !== undefined) return Date.now() - age;
    const iso = text.replace(/(T\d\d:\d\d)(?=[Z+-])/, "$1:00");
    return isoTime.safeParse(iso).success ? Date.parse(iso) : undefined;
  });
}
