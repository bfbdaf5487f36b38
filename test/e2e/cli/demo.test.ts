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
    "1. A message is delivered under verified authority: ok",
    "2. An identical retry delivers nothing: ok",
    "3. A widened authority is refused: ok",
    "4. A stranger is refused: ok",
  ]);
  expect(code).toBe(0);
  expect([...readdirSync(folder), ...readdirSync(temporary)]).toEqual(["aac-sidecar"]);
});
