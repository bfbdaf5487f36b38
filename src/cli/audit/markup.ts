import { html } from "hono/html";
import { oneLine } from "../../lib/printable.ts";
import { utc } from "../wording.ts";

// The small pieces of HTML that the report and the console share. `html` escapes every value that is not such a piece.

export type Markup = ReturnType<typeof html>;
export type Tone = "good" | "warn" | "bad";

/** Others' text, kept from reordering what stands around it. */
export function text(value: string): Markup {
  return html`<bdi>${oneLine(value)}</bdi>`;
}

/** A whole number with its thousands set apart. */
export function number(value: number | bigint): string {
  return value.toLocaleString("en");
}

export function time(seconds: number, shown: (whole: string) => string = (whole) => whole): Markup {
  return html`<time>${shown(utc(seconds * 1000).replace(/T(.*)Z$/, " $1 UTC"))}</time>`;
}

export function badge(tone: Tone, words: string): Markup {
  return html`<span class="badge ${tone}">${{ good: "✓", warn: "!", bad: "✗" }[tone]} ${text(words)}</span>`;
}
