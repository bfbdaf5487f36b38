import { existsSync } from "node:fs";
import * as z from "zod";
import type { Config } from "../../config/load.ts";
import { fingerprintSchema } from "../../identity/withdrawal.ts";
import { firstIssue, readText } from "../../lib/json/text.ts";
import { readNamedFile } from "../context.ts";
import { writeLike } from "./site-writes.ts";

export const RETIRED_KEYS_FILE = "retired-keys.json";

const fileSchema = z.strictObject({
  version: z.literal(1, "must be 1; the file may be from a newer release"),
  keys: z.array(
    z.strictObject({
      kind: z.enum(["workload", "root", "tls"]),
      /** The SPIFFE ID of the agent whose key it was. Only workload keys have it. */
      agent: z.string().optional(),
      fingerprint: fingerprintSchema,
      at: z.iso.datetime(),
    }),
  ),
});

/** A key that `rotate` has replaced. It is remembered because a leak may be found only later. */
export type RetiredKey = z.output<typeof fileSchema>["keys"][number];

export function retiredKeys({ source }: Config): RetiredKey[] {
  const path = source.resolve(RETIRED_KEYS_FILE);
  if (!existsSync(path)) return [];
  return readNamedFile(path, () => {
    const text = readText(path);
    try {
      return fileSchema.parse(JSON.parse(text)).keys;
    } catch (error) {
      const problem = error instanceof z.ZodError ? firstIssue(error) : "it is not JSON";
      throw new Error(
        `${problem}. Restore it from a backup, or move it aside and accept that its keys can no longer be withdrawn`,
      );
    }
  });
}

/** Call it before the keys are replaced, so that an interrupted command loses none of them. */
export function recordRetired(site: Config, keys: readonly Omit<RetiredKey, "at">[], nowMs: number): void {
  const at = new Date(nowMs).toISOString();
  const added = new Set(keys.map(({ fingerprint }) => fingerprint));
  const earlier = retiredKeys(site).filter(({ fingerprint }) => !added.has(fingerprint));
  const content = { version: 1, keys: [...earlier, ...keys.map((key) => ({ ...key, at }))] };
  writeLike(site.source.resolve(RETIRED_KEYS_FILE), `${JSON.stringify(content, null, 2)}\n`, site.source.path);
}
