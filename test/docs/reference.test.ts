// The reference pages list exactly what the product has.
import { afterAll, expect, test } from "bun:test";
import { parse } from "yaml";
import * as z from "zod";
import { RPC_CODES } from "../../src/a2a/rpc.ts";
import { predicateProblem } from "../../src/authority/predicates.ts";
import { COMMANDS } from "../../src/cli/commands.ts";
import { fileFields } from "../../src/config/file-fields.ts";
import { readConfig } from "../../src/config/load.ts";
import { settingsSchema } from "../../src/config/schema.ts";
import type { ConfigSource } from "../../src/config/source.ts";
import { ERRORS } from "../../src/lib/errors.ts";
import { cleanUp, cli } from "../support/binary.ts";
import { example, page, tableRows } from "../support/docs.ts";
import { VendorSite } from "../support/vendor-site.ts";

afterAll(cleanUp);

const quotedIn = (cell = ""): string[] => [...cell.matchAll(/`([^`]+)`/g)].map(([, text = ""]) => text);

/** The dotted key of every setting. A list or a map of plain values is one setting. */
function keysOf(schema: z.core.$ZodType, at: string): string[] {
  if (schema instanceof z.ZodObject) {
    return Object.entries<z.ZodType>(schema.shape).flatMap(([name, member]) =>
      keysOf(member, at ? `${at}.${name}` : name),
    );
  }
  if (schema instanceof z.ZodRecord && schema.valueType instanceof z.ZodObject)
    return keysOf(schema.valueType, `${at}.*`);
  if (schema instanceof z.ZodArray && schema.element instanceof z.ZodObject) return keysOf(schema.element, `${at}[]`);
  if (schema instanceof z.ZodPipe) return keysOf(schema.in, at);
  const { def } = schema._zod;
  return "innerType" in def ? keysOf(def.innerType as z.ZodType, at) : [at];
}

test("configuration.md has one row for each setting", () => {
  const tables = page("docs/reference/configuration.md")
    .split("\n\n")
    .filter((block) => block.startsWith("| Key "));
  const documented = tables.flatMap(tableRows).flatMap(([keys]) => quotedIn(keys));
  const schema = settingsSchema(fileFields({} as ConfigSource, () => {}));
  expect(documented.sort()).toEqual(keysOf(schema, "").sort());
});

test("its example loads, and its predicates are registered", async () => {
  const site = await VendorSite.create("orders");
  site.edit((config) => Object.assign(config, parse(example("docs/reference/configuration.md", "destination"))));
  expect(readConfig(site.made.config).destinations.partner?.predicates).toEqual({ amount_max: 500n });
  const names = example("docs/reference/configuration.md", "predicates").trim().split(/\s+/);
  expect([names.length, names.filter((name) => predicateProblem(name, "1"))]).toEqual([36, []]);
});

test("errors.md has each code, with its status and its words", () => {
  const [before = "", codes = ""] = page("docs/reference/errors.md").split("\n## Codes\n");
  expect(tableRows(codes).slice(1)).toEqual(
    Object.entries(ERRORS).map(([code, [status, message]]) => [`\`${code}\``, String(status), message]),
  );
  const rpcRows = tableRows(before).filter(([code]) => Number(code) < 0);
  expect(Object.fromEntries(rpcRows.map(([code, name]) => [quotedIn(name)[0], Number(code)]))).toEqual(RPC_CODES);
});

test("commands.md has each command, with the arguments and options that its help shows", async () => {
  const [common = "", ...sections] = page("docs/reference/commands.md").split("\n## ");
  const optionsIn = (text: string): string[] =>
    tableRows(text).flatMap(([cell]) => quotedIn(cell).filter((quoted) => quoted.startsWith("--")));
  const documented = sections.map((section) => [quotedIn(section)[0], ...optionsIn(section), ...optionsIn(common)]);
  const shown: string[][] = [];
  for (const name of COMMANDS.keys()) {
    const { stdout } = await cli([...name.split(" ").filter(Boolean), "--help"]);
    const usage = /^Usage: (.*) \[options\]$/m.exec(stdout)?.[1] ?? "aac-sidecar";
    shown.push([usage, ...(stdout.match(/(?<=^ {2})--[\w-]+( \S+)?/gm) ?? [])]);
  }
  expect(documented).toEqual(shown);
});
