import { loopbackUrlOf } from "../../config/derive.ts";
import { ownCertificates } from "../../config/expiry.ts";
import { readRoots } from "../../config/file-fields.ts";
import { checkSite } from "../check.ts";
import { shellWord } from "../command.ts";
import type { migrationFlags, Site } from "../context.ts";
import { ownTlsRootFile } from "../site-files.ts";
import { type Finding, Findings } from "./finding.ts";
import { networkFix, probe } from "./probe.ts";

/** Splits a message from `check`, which gives a cause and then a next step, into a finding and its fix. */
export function addProblem(findings: Findings, status: "warning" | "failed", problem: string): void {
  const [, cause = problem, fix = "correct it, and run `aac-sidecar check`"] =
    /^(.*?)(?:; |\. )(.+?)\.?$/s.exec(problem) ?? [];
  const sentence = fix.charAt(0).toUpperCase() + fix.slice(1);
  findings.add(status, "settings", cause, sentence.startsWith("Run: ") ? sentence : `${sentence}.`);
}

export function checkConfiguration(site: Site, flags: ReturnType<typeof migrationFlags>): Finding[] {
  const { config, trust } = site;
  const findings = new Findings("configuration");
  const { errors, warnings } = checkSite(site, flags);
  // Certificates have a section of their own.
  const settings = [...ownCertificates(config).keys(), "tenant.signing_key_file"];
  const isNew = (problem: string): boolean => !settings.some((key) => problem.startsWith(`${key}: `));
  if (!errors.some(isNew)) findings.ok("settings", `${config.source.path} is valid`);
  for (const error of errors.filter(isNew)) addProblem(findings, "failed", error);
  for (const warning of warnings.filter(isNew)) addProblem(findings, "warning", warning);

  const missing = [
    ...config.trust_anchors.tenant_ids.filter((tenant) => trust.rootKeys(tenant).length === 0),
    ...(config.spiffe_bundles?.trust_domains ?? []).filter((domain) => trust.authorities(domain).length === 0),
  ];
  for (const name of missing) {
    const fix = "Check the name, and the directory or control_plane_url of trust_anchors and spiffe_bundles.";
    findings.add("failed", "trust", `no key or CA could be loaded for ${name}`, fix);
  }
  return findings.all;
}

/** Whether the sidecar runs, and can be reached where peers call it. */
export async function checkSidecar({ config, http }: Site): Promise<Finding[]> {
  const findings = new Findings("sidecar");
  const loopback = loopbackUrlOf(config);
  const ready = await probe(http, `${loopback}/readyz`, {});
  if (typeof ready === "string") {
    const fix = `Start it: aac-sidecar -config ${shellWord(config.source.path)}`;
    findings.add("failed", "ready", `it does not answer at ${loopback} (${ready})`, fix);
    return findings.all;
  }
  if (ready.status === 200) findings.ok("ready", `it is ready at ${loopback}`);
  else {
    const fix =
      ready.status === 503
        ? "Its log names the cause. With Valkey, check that server, or wait for the quarantine of a new one to end."
        : "Another program has that port. Stop it, or change sidecar.loopback_port.";
    findings.add("failed", "ready", `${loopback}/readyz answers HTTP ${ready.status}`, fix);
  }

  const url = config.a2a?.public_base_url;
  if (!url) return findings.all;
  const roots = ownTlsRootFile(config);
  const answer = await probe(http, `${url}/healthz`, { ca: roots && readRoots(roots) });
  if (typeof answer === "object" && answer.status === 200) findings.ok("address", `it answers at ${url}`);
  else {
    const [cause, fix] =
      typeof answer === "string"
        ? [answer, networkFix(answer, "Name that CA in a2a.public_tls_ca_file.")]
        : [`HTTP ${answer.status}`, "Check a2a.public_base_url, and that any proxy passes /healthz on."];
    const message = `from this host, ${url} does not reach it (${cause})`;
    findings.add("warning", "address", message, `${fix} Some networks let no host call its own public address.`);
  }
  return findings.all;
}
