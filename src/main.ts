import { ensureCleanEnvironment } from "./cli/environment.ts";

const args = process.argv.slice(2);
await ensureCleanEnvironment(args);
const { runCommandLine } = await import("./cli/command-line.ts");
process.exit(await runCommandLine(args));
