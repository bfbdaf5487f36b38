// Executables of earlier releases, built from this repository's history, for tests of compatibility.
import { copyFileSync, mkdirSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { mustRun, type Source, unpacked } from "./debian.ts";

const REPOSITORY = join(import.meta.dir, "../..");
const COMMITS = { "0.1.0": "590e7d1240349ac7e15dd50a2665530fcd0d4f65" };

/** Runs the commit's own build, which installs the Bun and the libraries that its lock file names. */
function builtFrom(commit: string): Source {
  return (work, target) => {
    const archive = join(work, "source.tar");
    // Outside the repository, so that the build cannot find today's libraries in a parent folder.
    const source = mkdtempSync(join(tmpdir(), "aac-released-"));
    try {
      mustRun(["git", "archive", "--output", archive, commit], REPOSITORY);
      mustRun(["tar", "-xf", archive], source);
      mustRun([process.execPath, "run", "build"], source);
      mkdirSync(target);
      copyFileSync(join(source, "dist/aac-sidecar"), join(target, "aac-sidecar"));
    } finally {
      rmSync(source, { recursive: true, force: true });
    }
  };
}

/**
 * The path of a release's executable, which is built once and kept under node_modules. Call it at the top of a test
 * file, because the first build can take longer than a test or a hook may.
 */
export function releasedBinary(version: keyof typeof COMMITS): string {
  const commit = COMMITS[version];
  const advice = `It is built from commit ${commit}, so in a shallow clone run \`git fetch --unshallow\`.`;
  return join(unpacked(`aac-sidecar-${version}`, [builtFrom(commit)], advice), "aac-sidecar");
}
