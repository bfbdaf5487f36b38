import type * as z from "zod";
import type { AgentDescription } from "../a2a/card.ts";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { block, field, flag, list, text } from "./fields.ts";

const MAX_TOTAL_BYTES = 65_536;

function fits(value: string, maxBytes: number): boolean {
  return value.trim() !== "" && value.isWellFormed() && Buffer.byteLength(value) <= maxBytes;
}

function line(maxBytes: number): z.ZodType<string> {
  return text(
    `one line of text of at most ${maxBytes} bytes, in quotes if it looks like a number, a date or a boolean`,
    (value) => fits(value, maxBytes) && !/\p{Cc}/u.test(value),
  );
}

function paragraph(maxBytes: number): z.ZodType<string> {
  return text(
    `text of at most ${maxBytes} bytes, in quotes if it looks like a number, a date or a boolean`,
    (value) => fits(value, maxBytes) && !/[^\P{Cc}\t\n\r]/u.test(value),
  );
}

const link = text(
  "an https:// URL of at most 2048 bytes, with a host and without credentials",
  (value) => fits(value, 2048) && /^https:\/\/[^\s/?#@]+([/?#]\S*)?$/.test(value) && URL.canParse(value),
);

const modes = list(line(128), 1, 32).optional();

/** The configuration reads a whole number as a bigint, which JSON cannot hold. */
const params = field("a map of JSON values", (value) =>
  isObject(value)
    ? (JSON.parse(JSON.stringify(value, (_, item) => (typeof item === "bigint" ? Number(item) : item))) as JsonObject)
    : undefined,
).refine((value) => !/\\ud[89a-f]/.test(JSON.stringify(value)), "is not valid; give well-formed Unicode text");

const extension = block({
  uri: line(2048),
  description: paragraph(4096).optional(),
  required: flag.optional(),
  params: params.optional(),
});

const skill = block({
  id: line(128),
  name: line(128),
  description: paragraph(4096),
  tags: list(line(64), 1, 32),
  examples: list(paragraph(1024), 1, 16).optional(),
  input_modes: modes,
  output_modes: modes,
});

function textBytes(value: unknown): number {
  if (typeof value === "string") return Buffer.byteLength(value);
  return Object.values(value ?? {}).reduce((total: number, item) => total + textBytes(item), 0);
}

/** The `a2a.agent_card` block. */
export const cardSchema = block({
  name: line(128).optional(),
  description: paragraph(4096).optional(),
  version: line(64).optional(),
  provider: block({ organization: line(128), url: link }).optional(),
  documentation_url: link.optional(),
  icon_url: link.optional(),
  streaming: flag.optional(),
  default_input_modes: modes,
  default_output_modes: modes,
  extensions: list(extension, 1, 32).optional(),
  skills: list(skill, 1, 32)
    .refine((skills) => new Set(skills.map(({ id }) => id)).size === skills.length, "has two with one id; rename one")
    .optional(),
})
  .refine((card) => textBytes(card) <= MAX_TOTAL_BYTES, "has more than 64 KiB of text; shorten it")
  .transform(
    ({
      documentation_url,
      icon_url,
      default_input_modes,
      default_output_modes,
      skills,
      ...rest
    }): AgentDescription => ({
      ...rest,
      defaultInputModes: default_input_modes,
      defaultOutputModes: default_output_modes,
      documentationUrl: documentation_url,
      iconUrl: icon_url,
      skills: skills?.map(({ input_modes, output_modes, ...one }) => ({
        ...one,
        inputModes: input_modes,
        outputModes: output_modes,
      })),
    }),
  );
