import * as z from "zod";
import { isObject, type JsonObject } from "../json/admit.ts";

/** What is left of a name for the most lenient parser, which ignores case (in Unicode), `_` and `-`. */
function fold(name: string): string {
  return name.toUpperCase().toLowerCase().replace(/[_-]/g, "");
}

/**
 * A protocol object as ProtoJSON reads it: camelCase or snake_case, with null for unset and unknown members ignored.
 * Whatever the official SDKs would read differently from each other is refused, because the agent gets the original
 * bytes and must not find in them an id that we did not check.
 */
export function protoObject<Shape extends z.ZodRawShape>(shape: Shape) {
  const names = Object.keys(shape);
  const spellings = new Map(
    names.flatMap(
      (name) =>
        [
          [name, name],
          [name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`), name],
        ] as const,
    ),
  );
  const folded = new Map(names.map((name) => [fold(name), name]));
  const normalize = (value: unknown, context: z.core.$RefinementCtx): unknown => {
    if (!isObject(value)) return typeof value === "object" ? null : value;
    const members: JsonObject = {};
    for (const given in value) {
      const name = spellings.get(given);
      const lookalike =
        name === undefined ? folded.get(fold(given)) : name !== given && name in value ? name : undefined;
      if (lookalike) {
        context.addIssue({
          code: "custom",
          path: [lookalike],
          message: "must be spelled once, in camelCase or snake_case",
        });
        break;
      }
      if (name !== undefined && (value[given] !== null || name === "data")) members[name] = value[given];
    }
    return members;
  };
  return z.preprocess(normalize, z.object(shape));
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
