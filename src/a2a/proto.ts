import * as z from "zod";
import { isObject, type JsonObject } from "../lib/json/admit.ts";

/** What is left of a name for the most lenient parser, which ignores case (in Unicode), `_` and `-`. */
export function foldName(name: string): string {
  return name.toUpperCase().toLowerCase().replace(/[_-]/g, "");
}

export function snakeCase(name: string): string {
  return name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
}

const SPELLED_ONCE = "must be spelled once, in camelCase or snake_case";

/**
 * A protocol object as ProtoJSON reads it (A2A 1.0 §5.5 and §5.7): camelCase or snake_case, with null for unset and unknown members ignored.
 * Whatever the official SDKs would read differently from each other is refused, because the agent gets the original
 * bytes and must not find in them an id that we did not check. Unlike `z.object`, it spends nothing on the optional
 * members that are absent, as most are.
 */
export function protoObject<Shape extends z.ZodRawShape>(shape: Shape): z.ZodType<z.output<z.ZodObject<Shape>>> {
  const members = Object.entries(shape).map(([name, given]) => {
    const isOptional = given instanceof z.ZodOptional;
    return { name, schema: isOptional ? given.unwrap() : given, isOptional };
  });
  const spellings = new Map(members.flatMap((one) => [[one.name, one] as const, [snakeCase(one.name), one] as const]));
  const folded = new Map(members.map(({ name }) => [foldName(name), name]));
  const required = members.filter(({ isOptional }) => !isOptional);

  return z.transform((value: unknown, { issues }) => {
    const read: JsonObject = {};
    if (!isObject(value)) {
      issues.push({ code: "invalid_type", expected: "object", input: value });
      return z.NEVER;
    }
    for (const given in value) {
      const member = spellings.get(given);
      const twin = member ? member.name !== given && member.name in value && member.name : folded.get(foldName(given));
      if (twin) {
        issues.push({ code: "custom", path: [twin], input: value, message: SPELLED_ONCE });
        return z.NEVER;
      }
      const isSet = member && value[given] !== undefined && (value[given] !== null || member.name === "data");
      if (isSet && !readMember(member, value[given], read, issues)) return z.NEVER;
    }
    for (const member of required) {
      if (!(member.name in read) && !readMember(member, undefined, read, issues)) return z.NEVER;
    }
    return read as z.output<z.ZodObject<Shape>>;
  });
}

/** Puts the member in `read`, or else its first fault in `issues`, and says whether it was valid. */
function readMember(
  { name, schema }: { name: string | number; schema: z.core.$ZodType },
  value: unknown,
  read: JsonObject | Record<number, unknown>,
  issues: z.core.$ZodRawIssue[],
): boolean {
  const { data, error } = z.safeParse(schema, value);
  const issue = error?.issues[0];
  if (issue)
    issues.push({ code: "custom", input: value, message: issue.message, path: [name, ...issue.path], continue: false });
  else (read as JsonObject)[name] = data;
  return !issue;
}

/** Unlike `z.array`, it stops at the first fault, so ten thousand bad items cost no more than one. */
export function protoList<Item>(schema: z.ZodType<Item>): z.ZodType<Item[]> {
  return z.transform((value: unknown, { issues }) => {
    const read: Item[] = [];
    if (!Array.isArray(value)) issues.push({ code: "invalid_type", expected: "array", input: value });
    else value.every((item, name) => readMember({ name, schema }, item, read, issues));
    return read;
  });
}

/** An enum given by name or by number, read as its name. `names` is in the order of the numbers. */
export function protoEnum<const Names extends readonly [string, ...string[]]>(names: Names) {
  return z.preprocess((value) => (typeof value === "number" ? names[value] : value), z.enum(names));
}

export const protoCount = z.preprocess(
  (value) => (typeof value === "string" && /^\d{1,10}$/.test(value) ? Number(value) : value),
  z
    .int()
    .min(0)
    .max(2 ** 31 - 1),
);

export const protoStruct = z.custom<JsonObject>(isObject, "must be an object");

export function hasExactlyOne(value: object, names: readonly string[]): boolean {
  let count = 0;
  for (const name of names) if (name in value) count++;
  return count === 1;
}
