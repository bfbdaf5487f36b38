import { afterAll } from "bun:test";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

/** Call it at the top of a test file. It returns a maker of empty folders, which go when that file's tests end. */
export function scratchFolders(): () => string {
  const root = mkdtempSync(join(tmpdir(), "aac-test-"));
  afterAll(() => rmSync(root, { recursive: true, force: true }));
  return () => mkdtempSync(join(root, "case-"));
}
