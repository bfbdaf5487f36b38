import * as z from "zod";
import { predicateProblem } from "../authority/predicates.ts";
import { DURATION_HINT, parseDuration } from "../lib/clock.ts";
import { isObject } from "../lib/json/admit.ts";
import { Timestamp } from "./source.ts";

/** A setting's schema. `read` returns undefined for an invalid value, and the error then says "give `expected`". */
export function field<T>(expected: string, read: (value: unknown) => T | undefined): z.ZodType<T> {
  return z
    .custom((value) => read(value) !== undefined, {
      error: ({ input }) => `${input == null ? "has no value" : "is not valid"}; give ${expected}`,
    })
    .transform((value) => read(value) as T);
}

export function text(expected: string, fits: (text: string) => boolean = (value) => value !== ""): z.ZodType<string> {
  return field(expected, (value) => (typeof value === "string" && fits(value) ? value : undefined));
}

export function parsedText<T>(expected: string, parse: (text: string) => T | undefined): z.ZodType<T> {
  return field(expected, (value) => (typeof value === "string" ? parse(value) : undefined));
}

export function whole(min: number, max: number = Number.MAX_SAFE_INTEGER): z.ZodType<number> {
  const range = max === Number.MAX_SAFE_INTEGER ? `of at least ${min}` : `from ${min} to ${max}`;
  return field(`a whole number ${range}, without quotes`, (value) =>
    typeof value === "bigint" && value >= min && value <= max ? Number(value) : undefined,
  );
}

export function oneOf<const Values extends readonly string[]>(values: Values): z.ZodType<Values[number]> {
  return parsedText(values.join(" or "), (given) => values.find((value) => value === given));
}

export const flag = field("true or false, without quotes", (value) => (typeof value === "boolean" ? value : undefined));

/** In milliseconds. */
export const duration = parsedText(DURATION_HINT, parseDuration);

/** In Unix milliseconds. It is read from the text, because YAML would assume UTC, and take 31 February for a day in March. */
export const moment = field("a time with its zone, such as 2027-01-31T18:00:00Z", (value) => {
  const written = value instanceof Timestamp ? value.text : value;
  const iso = typeof written === "string" ? written.replace(" ", "T") : "";
  return z.iso.datetime({ offset: true }).safeParse(iso).success ? Date.parse(iso) : undefined;
});

export const seconds = field("a number of seconds from 0.001, without quotes", (value) => {
  const count = typeof value === "bigint" ? Number(value) : value;
  return typeof count === "number" && count >= 0.001 && count <= 9_223_372_036 ? count : undefined;
});

function plainUrl(value: string): URL | undefined {
  const url = /^https?:\/\/[^\s/#][^\s#]*$/i.test(value) ? URL.parse(value) : undefined;
  return url && !url.username && !url.password ? url : undefined;
}

export const httpUrl = text("an http:// or https:// URL, without credentials or a fragment", (value) =>
  Boolean(plainUrl(value)),
);

/** For URLs that supply trust or receive a secret: they must use TLS, unless they are on this host. */
export function isSecureUrl(value: string): boolean {
  const url = plainUrl(value);
  return url?.protocol === "https:" || /^(localhost|127(\.\d+){3}|\[::1\])$/.test(url?.hostname ?? "");
}

export const secureUrl = text("an https:// URL, without credentials or a fragment", isSecureUrl);

export function block<Shape extends z.ZodRawShape>(shape: Shape): z.ZodObject<Shape, z.core.$strict> {
  const known = Object.keys(shape).join(", ");
  return z.strictObject(shape, {
    error: ({ code, input }) =>
      code === "unrecognized_keys"
        ? `is not a setting; remove it, or use one of: ${known}`
        : `${input == null ? "is missing or empty" : "is not a block"}; give a block with settings from: ${known}`,
  });
}

export function list<T>(item: z.ZodType<T>, min = 0, max: number = Number.MAX_SAFE_INTEGER): z.ZodType<T[]> {
  const size = max === Number.MAX_SAFE_INTEGER ? `at least ${min}` : `${min} to ${max}`;
  const error = `is not valid; give a list${min > 0 ? ` of ${size} entries` : ""}`;
  return z.array(item, error).min(min, error).max(max, error);
}

export function named<Value extends z.ZodType>(value: Value): z.ZodRecord<z.ZodString, Value> {
  return z.record(z.string(), value, "is not valid; give a map from names to their settings");
}

/** A setting of the vendor's that is not supported, and is refused with `reason`. */
export function refused(reason: string): z.ZodOptional<z.ZodNever> {
  return z.never(reason).optional();
}

/** Integers are not converted to strings, because the response to a chain start reports each as it was written. */
export const predicates = z
  .custom<Record<string, string | bigint>>(isObject, "is not valid; give a map from predicate names to values")
  .superRefine((given, context) => {
    for (const [name, value] of Object.entries(given)) {
      const isScalar = typeof value === "string" || typeof value === "bigint";
      const message =
        name === "valid_until"
          ? "is set by the sidecar; use valid_for"
          : isScalar
            ? predicateProblem(name, String(value))
            : "must be text or a whole number; put it in quotes";
      if (message) context.addIssue({ code: "custom", path: [name], message });
    }
  })
  .default({});
