import { afterAll, expect, test } from "bun:test";
import { mkdirSync, readdirSync, readFileSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileStamp, replaceFile } from "../../src/lib/files.ts";
import { withLock } from "../../src/store/file-lock.ts";
import { cleanUp, run, tempFolder } from "../support/binary.ts";

afterAll(cleanUp);

test("a replaced file has its new content, exact mode and a new stamp, and leaves no draft", () => {
  const folder = tempFolder();
  const path = join(folder, "file");
  replaceFile(path, "old", 0o600);
  const stamp = fileStamp(path);
  replaceFile(path, "new", 0o664);
  expect([readFileSync(path, "utf8"), statSync(path).mode & 0o777]).toEqual(["new", 0o664]);
  expect(fileStamp(path)).not.toBe(stamp);
  mkdirSync(join(folder, "taken"));
  expect(() => replaceFile(join(folder, "taken"), "", 0o600)).toThrow();
  expect(readdirSync(folder).sort()).toEqual(["file", "taken"]);
});

test("processes take turns at a lock, and a killed one leaves it free", async () => {
  const folder = tempFolder();
  const [lock, counter] = [join(folder, "lock"), join(folder, "counter")];
  writeFileSync(counter, "0");
  const script = `import { readFileSync, writeFileSync } from "node:fs";
    import { withLock } from ${JSON.stringify(join(import.meta.dir, "../../src/store/file-lock.ts"))};
    for (let turn = 1; ; turn++) await withLock("lock", () => {
      const count = Number(readFileSync("counter", "utf8"));
      Bun.sleepSync(3);
      writeFileSync("counter", String(count + 1));
      if (turn === 10) process.kill(process.pid, "SIGKILL");
    });`;
  await Promise.all([1, 2, 3].map(() => run([process.execPath, "-e", script], { cwd: folder })));
  expect(await withLock(lock, () => readFileSync(counter, "utf8"))).toBe("30");
});

test("a damaged lock file is named, with its remedy", async () => {
  const lock = join(tempFolder(), "lock");
  writeFileSync(lock, "x".repeat(4096));
  await expect(withLock(lock, () => {})).rejects.toThrow(/lock cannot be locked: .* Remove it/);
});

test("a link in place of a lock file is not followed", async () => {
  const folder = tempFolder();
  symlinkSync(join(folder, "elsewhere"), join(folder, "lock"));
  await expect(withLock(join(folder, "lock"), () => {})).rejects.toThrow(/not a regular file. Remove it/);
  expect(readdirSync(folder)).toEqual(["lock"]);
});
