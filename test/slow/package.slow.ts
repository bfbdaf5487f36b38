import { afterAll, expect, test } from "bun:test";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../scripts/compile.ts";
import { cleanUp, run, tempFolder } from "../support/binary.ts";
import { example } from "../support/docs.ts";
import { copyOfSource, manualIn, outputOf, withInstalledPackages } from "../support/release.ts";

afterAll(cleanUp);

const VERSION = "1.2.3";
const TSC = [join(ROOT, "node_modules", ".bin", "tsc"), "--strict", "--module", "nodenext"];
const MISUSE = `import { Sidecar } from "aac-sidecar";
// @ts-expect-error The types are real, not \`any\`.
new Sidecar({ url: 8080 });
`;

async function packed(): Promise<string[]> {
  const source = withInstalledPackages(copyOfSource(VERSION));
  await outputOf(run(["npm", "pack"], { cwd: source }));
  return ["--ignore-scripts", "--engine-strict", join(source, `aac-sidecar-${VERSION}.tgz`)];
}

async function committed(): Promise<string[]> {
  const source = copyOfSource(VERSION);
  const commit = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -qm Test";
  await outputOf(run(["sh", "-ec", `git init -q; git add .; ${commit}`], { cwd: source }));
  return [`git+file://${source}`];
}

test.each([
  ["npm pack", packed],
  ["a git URL", committed],
])(
  "installed from %s, it has the manual, the command plays the demo and the library imports with types",
  async (_, source) => {
    const cwd = tempFolder();
    const write = (file: string, text: string): void => writeFileSync(join(cwd, file), text);
    write("package.json", '{"type": "module"}');
    await outputOf(run(["npm", "install", "--prefer-offline", "--no-audit", ...(await source())], { cwd }));

    const installed = join(cwd, "node_modules", "aac-sidecar");
    expect(manualIn(installed)).toEqual(manualIn(ROOT));
    expect(readFileSync(join(installed, "lib", "THIRD-PARTY-NOTICES.txt"), "utf8")).toContain("\njose ");

    // Bun would load each of these unless told not to.
    write("preload.js", 'require("node:fs").writeFileSync("preloaded", "");');
    write("bunfig.toml", 'preload = ["./preload.js"]');
    write(".env", "TMPDIR=/nonexistent\nBUN_OPTIONS=--smol");
    const command = join(cwd, "node_modules", ".bin", "aac-sidecar");
    const demo = await outputOf(
      run([command, "demo", "--json"], { cwd, env: { BUN_OPTIONS: "--preload ./preload.js" } }),
    );
    expect([JSON.parse(demo).ok, existsSync(join(cwd, "preloaded"))]).toEqual([true, false]);

    await outputOf(run([command, "init", "orders", "--name", "orders"], { cwd }));
    write("agent.ts", `${example("docs/start/install.md", "import")}console.log(typeof sidecar.send);`);
    write("misuse.ts", MISUSE);
    await outputOf(run([...TSC, "agent.ts", "misuse.ts"], { cwd }));
    expect(await outputOf(run(["node", "agent.js"], { cwd }))).toBe("function");
  },
  600_000,
);
