import { afterAll, expect, test } from "bun:test";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { cleanUp, run } from "../support/binary.ts";

afterAll(cleanUp);

// The benchmark fails on any wrong answer. Its figures are not judged here.
test.skipIf(availableParallelism() < 2)(
  "every suite of the benchmark runs",
  async () => {
    const { code, stdout, stderr } = await run([
      process.execPath,
      join(import.meta.dir, "../bench/main.ts"),
      "--quick",
    ]);
    expect({ code, stderr }).toEqual({ code: 0, stderr: expect.any(String) });
    expect(stdout).toMatch(/## Verified calls[\s\S]*## Durable dispatches[\s\S]*open streams/);
  },
  900_000,
);
