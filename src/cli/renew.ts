import { expiryOfCertificate } from "../config/expiry.ts";
import { readConfig } from "../config/load.ts";
import { agentsOnDisk } from "./agent-options.ts";
import { type Command, table, tell } from "./command.ts";
import { dueAt, type Renewal, readCaKey, renewCertificates } from "./renew/reissue.ts";
import { utc } from "./wording.ts";

function describe({ status, certificate }: Renewal): string {
  const words = {
    renewed: "renewed",
    due: "would be renewed",
    current: `due from ${utc(dueAt(certificate))}`,
    foreign: "left alone (another issuer's)",
    failed: "not renewed",
  };
  return words[status];
}

/** What the operator still has to do. */
function remarks({ kind, file, status, certificate, previous, problem }: Renewal, nowMs: number): string[] {
  if (problem) return [`error: ${problem}`];
  if (kind === "ca" && status === "renewed") {
    return [
      `The CA was renewed with the same key. Peers' and clients' copies of the old one end at ${utc(previous.notAfter)}. Before then, give each peer a new \`aac-sidecar peer export\` to add with \`peer add FILE --name NAME --replace\`.`,
    ];
  }
  const isNearItsEnd = /^expir/.test(expiryOfCertificate(certificate, nowMs).state);
  if (status !== "foreign" || !isNearItsEnd) return [];
  return [`warning: ${file} ends at ${utc(certificate.notAfter)}. Have its issuer replace it.`];
}

export const renew: Command = {
  options: {
    "dry-run": { help: "Say what is due, and change nothing" },
    force: { help: "Renew the TLS, workload and receipt certificates even if they are not due" },
    "ca-key": { value: "FILE", help: "The CA's key (default: keep/ca.key beside the configuration)" },
  },
  async run(input) {
    const nowMs = Date.now();
    const caKeyFile = input.option("ca-key");
    const caKey = caKeyFile === undefined ? undefined : readCaKey(caKeyFile);
    const site = readConfig(input.configPathWithoutState);
    const agents = agentsOnDisk(site);
    const unreadable = agents.flatMap(({ name, problem }) =>
      problem ? [`agent ${name} was not renewed: ${problem}`] : [],
    );
    const renewals = await renewCertificates(site, {
      added: agents.flatMap(({ config }) => config ?? []),
      nowMs,
      force: input.has("force"),
      dryRun: input.has("dry-run"),
      caKeyFile,
      caKey,
    });
    const ok = unreadable.length === 0 && renewals.every(({ status }) => status !== "failed");
    const certificates = renewals.map(({ kind, file, status, certificate, problem }) => ({
      kind,
      file,
      status,
      not_after: utc(certificate.notAfter),
      due_at: status === "foreign" ? undefined : utc(dueAt(certificate)),
      problem,
    }));
    const rows = renewals.map((one) => [one.kind, utc(one.certificate.notAfter), describe(one), one.file]);
    input.result({ ok, certificates }, table(["CERTIFICATE", "VALID UNTIL", "STATUS", "FILE"], rows));
    for (const remark of new Set(renewals.flatMap((one) => remarks(one, nowMs)))) tell(remark);
    for (const problem of unreadable) tell(`error: ${problem}`);
    return ok ? 0 : 1;
  },
};
