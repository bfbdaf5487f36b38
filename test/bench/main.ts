// `bun run bench [NAME…] [--quick]`. docs/reference/performance.md explains the method.
import { cpus } from "node:os";
import { ensureCleanEnvironment } from "../../src/cli/environment.ts";
import { cleanUp } from "../support/binary.ts";
import { agents, policyChanges } from "./agents.ts";
import { audit } from "./audit.ts";
import { budgets } from "./budgets.ts";
import { footprint } from "./footprint.ts";
import { bodies, hops, hosted, outcomes } from "./growth.ts";
import { large, pressure } from "./large.ts";
import { accessTokens, cold, dialects, lists, streams, tasks } from "./paths.ts";
import { postgres } from "./postgres.ts";
import { keys, rules, verified } from "./receiving.ts";
import { release } from "./release.ts";
import { scale } from "./scale.ts";
import { dispatch, endToEnd } from "./sending.ts";
import { LOAD_CORE } from "./stage.ts";

const SUITES = {
  verified,
  keys,
  rules,
  dispatch,
  "end-to-end": endToEnd,
  tasks,
  "access-tokens": accessTokens,
  dialects,
  cold,
  large,
  lists,
  streams,
  pressure,
  bodies,
  hops,
  outcomes,
  hosted,
  postgres,
  footprint,
  agents,
  "policy-changes": policyChanges,
  budgets,
  audit,
  scale,
  release,
};

const args = process.argv.slice(2);
// Lifts the runtime's cap on requests in flight, which 2,000 streams would meet.
await ensureCleanEnvironment(args);
const wanted = args.filter((arg) => arg !== "--quick");
if (wanted.some((name) => !(name in SUITES))) {
  console.error(`Usage: bun run bench [${Object.keys(SUITES).join(" | ")}]… [--quick]`);
  process.exit(2);
}
const pin = ["taskset", "--all-tasks", "--cpu-list", "--pid", LOAD_CORE, String(process.pid)];
if (!Bun.which("taskset") || !Bun.spawnSync(pin).success) {
  console.error("The benchmark needs Linux, taskset, and cores 0 and 1.");
  process.exit(1);
}

const node = Bun.spawnSync(["node", "--version"]).stdout.toString().trim();
console.log(`${cpus()[0]?.model}, ${cpus().length} cores; Bun ${Bun.version}; the SDK server on Node ${node}`);
for (const [name, suite] of Object.entries(SUITES)) {
  if (wanted.length === 0 || wanted.includes(name)) await suite().finally(cleanUp);
}
process.exit(0);
