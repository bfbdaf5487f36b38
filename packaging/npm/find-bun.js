// Prints the path of the Bun that was installed with this package.
import { createRequire } from "node:module";
import { hostRuntime } from "./host-runtime.js";

const require = createRequire(import.meta.url);
const runtime = hostRuntime();

/** @param {string} file */
function resolved(file) {
  try {
    return require.resolve(file);
  } catch {
    return undefined;
  }
}

// Where the `bun` package is installed too, its install script has moved the executable there.
const path = resolved(`${runtime}/bin/bun`) ?? (resolved(`${runtime}/package.json`) && resolved("bun/bin/bun.exe"));
if (path) console.log(path);
else {
  console.error(`aac-sidecar: ${runtime} is missing. Install again, on Linux or macOS, without --omit=optional.`);
  process.exitCode = 1;
}
