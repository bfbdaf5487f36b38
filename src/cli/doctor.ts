import { AgentDestinations, destinationsOf } from "../config/destinations.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { oneLine } from "../lib/printable.ts";
import { FIRST_AGENT } from "../store/policy-agents.ts";
import { eachAgent, findAgent, readAgent } from "./agent-options.ts";
import type { Command, Input } from "./command.ts";
import { authorizerOf, MIGRATION_OPTIONS, migrationFlags, openSite, type Site } from "./context.ts";
import { checkServed, ofAgent } from "./doctor/agents.ts";
import { checkCertificates } from "./doctor/certificates.ts";
import { checkDatabases } from "./doctor/databases.ts";
import { DestinationCheck } from "./doctor/destination.ts";
import { checkFiles } from "./doctor/files.ts";
import { type Finding, Findings } from "./doctor/finding.ts";
import { checkHandlers } from "./doctor/handler.ts";
import { checkLimits } from "./doctor/limits.ts";
import { addProblem, checkConfiguration, checkSidecar } from "./doctor/own.ts";
import { counted } from "./wording.ts";

const PEERS_AT_ONCE = 32;
const MARKS = { ok: "ok  ", warning: "warn", failed: "FAIL" };

async function checkDestinations(site: Site, names: readonly string[]): Promise<Finding[]> {
  const { config, policy } = site;
  const authorizer = authorizerOf(site);
  // A destination that cannot be loaded is reported by `checkConfiguration`.
  const all = destinationsOf(config, policy, () => {});
  const chosen = names.length > 0 ? names.flatMap((name) => all.get(name) ?? []) : [...all.values()];
  const found: Finding[][] = [];
  for (let at = 0; at < chosen.length; at += PEERS_AT_ONCE) {
    const batch = chosen.slice(at, at + PEERS_AT_ONCE);
    found.push(
      ...(await Promise.all(batch.map((destination) => new DestinationCheck(site, authorizer, destination).run()))),
    );
  }
  return found.flat();
}

function unreadable(problems: string): Finding[] {
  const findings = new Findings("configuration");
  for (const problem of problems.split("\n")) addProblem(findings, "failed", problem);
  return findings.all;
}

/** Examines every agent of the site, or the one that `--as` names. */
async function examine(input: Input): Promise<Finding[]> {
  const flags = migrationFlags(input);
  let site: Site;
  try {
    site = await openSite(input.configPath);
  } catch (error) {
    return unreadable(messageOf(error));
  }
  const only = input.parsed("as", "a name", (name) => findAgent(name, site.policy, site.config.agent.spiffe_id));
  const agents = only ? [readAgent(site.config, only)] : eachAgent(site);
  const isKnown = (name: string): boolean =>
    agents.some(({ config }) => config && new AgentDestinations(config, site.policy, () => {}).get(name));
  if (!input.args.every(isKnown)) throw new OperatorError("There is no such destination. See `aac-sidecar peer list`.");
  let shared: Finding[] = [];
  const added: Finding[] = [];
  for (const { id, name, config, problem = "" } of agents) {
    const findings = config ? await examineAgent({ ...site, config }, input, flags) : unreadable(problem);
    if (id === FIRST_AGENT) shared = findings;
    else added.push(...ofAgent(name, findings, shared));
  }
  return [...shared, ...added, ...(await checkLimits(site, only))];
}

async function examineAgent(site: Site, input: Input, flags: ReturnType<typeof migrationFlags>): Promise<Finding[]> {
  const local = [checkConfiguration(site, flags), checkFiles(site), checkCertificates(site)];
  const remote = await Promise.all([
    site.config.added ? checkServed(site) : checkSidecar(site),
    checkHandlers(site, input.has("signed")),
    checkDestinations(site, input.args),
  ]);
  // It comes last, because it would hold up the probes above and make them time out.
  return [...local, ...remote, await checkDatabases(site)].flat();
}

function report(findings: readonly Finding[]): string {
  const sections = [...Map.groupBy(findings, ({ area }) => area)].map(([area, found]) => [
    area,
    ...found.flatMap(({ status, message, fix }) => [
      `  ${MARKS[status]}  ${message}`,
      ...(fix ? [`        ${fix}`] : []),
    ]),
    "",
  ]);
  const count = (wanted: Finding["status"]): number => findings.filter(({ status }) => status === wanted).length;
  const total = `${count("ok")} ok, ${counted(count("warning"), "warning")}, ${count("failed")} failed.`;
  return [...sections.flat(), total].map(oneLine).join("\n");
}

export const doctor: Command = {
  arguments: ["[DESTINATION...]"],
  options: {
    as: { value: "NAME", help: "Examine only this agent (default: every agent)" },
    signed: { help: "Also test the pairing secret on a handler that is not an A2A server, with a dummy request" },
    ...MIGRATION_OPTIONS,
  },
  async run(input) {
    const findings = await examine(input);
    const ok = findings.every(({ status }) => status !== "failed");
    input.result({ ok, findings }, report(findings));
    return ok ? 0 : 1;
  },
};
