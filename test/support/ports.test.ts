import { afterAll, expect, test } from "bun:test";
import { join } from "node:path";
import { background, cleanUp, run } from "./binary.ts";
import { freePort, reservePort } from "./ports.ts";

afterAll(cleanUp);

/** A command for another process, in which `ports` is the module under test. */
function withPorts(code: string): string[] {
  return [
    process.execPath,
    "-e",
    `import * as ports from ${JSON.stringify(join(import.meta.dir, "ports.ts"))}; ${code}`,
  ];
}

test("a port on which nothing listens yet is refused to this process and to another", async () => {
  const port = freePort();
  const other = await run(withPorts(`process.stdout.write(String(ports.reservePort(${port})))`));
  expect([reservePort(port), other.stdout]).toEqual([false, "false"]);
});

test("processes that reserve many ports at once never get the same one", async () => {
  const code = "console.log(JSON.stringify(Array.from({ length: 100 }, ports.freePort))); await Bun.sleep(60_000)";
  const lists = Array.from({ length: 4 }, async (): Promise<number[]> => {
    const { value } = await background(withPorts(code)).stdout.getReader().read();
    return JSON.parse(Buffer.from(value ?? []).toString());
  });
  expect(new Set((await Promise.all(lists)).flat()).size).toBe(400);
});
