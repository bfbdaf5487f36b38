import { afterAll, expect, test } from "bun:test";
import { copyFileSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { BINARY, cleanUp, run, tempFolder } from "../../support/binary.ts";

afterAll(cleanUp);

test("the executable alone, in an empty folder, plays the demo and leaves nothing behind", async () => {
  const [folder, temporary] = [tempFolder(), tempFolder()];
  copyFileSync(BINARY, join(folder, "aac-sidecar"));
  const { code, stdout } = await run([join(folder, "aac-sidecar"), "demo"], {
    cwd: folder,
    env: { PATH: "", TMPDIR: temporary },
  });
  expect(stdout.match(/^\d\. .*$/gm)).toEqual([
    "1. A grant of 500 passes through three companies: ok",
    "2. A second order of 400 under the same grant is refused: ok",
    "3. The buyer gets a signed receipt, and the rest back: ok",
    "4. An identical retry delivers nothing: ok",
    "5. A widened authority is refused: ok",
    "6. A stranger is refused: ok",
  ]);
  expect(code).toBe(0);
  expect([...readdirSync(folder), ...readdirSync(temporary)]).toEqual(["aac-sidecar"]);
});
