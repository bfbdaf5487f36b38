import { renameSync } from "node:fs";
import { join } from "node:path";
import { compile, ROOT } from "./compile.ts";

// A sidecar that is running from the old file keeps it.
const [draft, executable] = [join(ROOT, "dist", `aac-sidecar-${process.pid}.new`), join(ROOT, "dist", "aac-sidecar")];
await compile("src/main.ts", draft);
renameSync(draft, executable);
console.error("Built dist/aac-sidecar");
