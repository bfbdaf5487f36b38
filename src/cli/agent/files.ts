import { randomBytes } from "node:crypto";
import { existsSync, mkdirSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { stringify } from "yaml";
import type { Profile } from "../../a2a/capabilities.ts";
import { localToken, pairingSecret } from "../../client/pairing.ts";
import { AGENT_FILE } from "../../config/agent-config.ts";
import type { Config } from "../../config/load.ts";
import {
  type CertificateAuthority,
  generateKey,
  issueLeaf,
  LEAF_LIFETIME_MS,
  privatePem,
  startingAt,
} from "../../identity/issue.ts";
import { OperatorError } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { SITE_FILES } from "../site-files.ts";

/** What `agent add` was asked for. */
export interface AgentPlan {
  name: string;
  spiffeId: string;
  profile: Profile;
  handler: string | undefined;
  /** Further settings of `a2a`, from the agent's own card. */
  described: JsonObject;
  /** The site's CA, or the absolute paths of an identity from another issuer. */
  issuer: CertificateAuthority | { cert: string; key: string };
}

const UNARY_MAX_NODES = 10_000;
const quoted = JSON.stringify;

function agentText({ spiffeId, profile, handler, described, issuer }: AgentPlan, site: Config): string {
  const identity =
    "cert" in issuer
      ? { svid_cert_file: issuer.cert, svid_key_file: issuer.key }
      : {
          svid_cert_file: SITE_FILES.svidCert,
          svid_key_file: SITE_FILES.svidKey,
          attestation_cert_file: SITE_FILES.attestationCert,
          attestation_key_file: SITE_FILES.attestationKey,
        };
  const isOverUnaryLimit = profile === "unary" && (site.a2a?.max_json_nodes ?? 0) > UNARY_MAX_NODES;
  const a2a = {
    profile,
    local_handler_url: handler,
    card_signing_key_file: SITE_FILES.cardKey,
    max_json_nodes: isOverUnaryLimit ? UNARY_MAX_NODES : undefined,
    ...described,
  };
  const block = (value: object): string =>
    stringify(value, { defaultStringType: "QUOTE_DOUBLE", defaultKeyType: "PLAIN", lineWidth: 0 })
      .trimEnd()
      .replace(/^/gm, "  ");
  return `# One agent of the site. Paths are relative to this file. A key under a2a, access, classes_of_action or destinations
# replaces the site's key of that name. After a change, run \`aac-sidecar check\` and send the sidecar SIGHUP.
agent:
${block({ spiffe_id: spiffeId, ...identity })}

sidecar:
  agent_invoke_auth:
    secret_file: ${quoted(SITE_FILES.pairingSecret)} # shared with this agent, and with nothing else
  # agent_invoke_url: http://127.0.0.1:8000/invoke # turns on native delivery

# Whoever the site's own settings admit is not admitted here because of that. The site's blocks still hold.
access:
  filter_mode: whitelist
  discoverable: false
  allow_public_egress: false
  rules: []

a2a:
${block(a2a)}
`;
}

/** The content of each of a new agent's files, by its path in the agent's folder. */
export async function agentFiles(plan: AgentPlan, site: Config): Promise<Map<string, string>> {
  const secret = `${randomBytes(32).toString("hex")}\n`;
  const files = new Map<string, string>([
    [AGENT_FILE, agentText(plan, site)],
    [SITE_FILES.pairingSecret, secret],
    [SITE_FILES.localToken, `${localToken(pairingSecret(secret))}\n`],
    [SITE_FILES.cardKey, privatePem(generateKey("ES256"))],
    ["agent/.gitignore", "*\n"],
    ["sidecar/.gitignore", "*\n"],
  ]);
  if ("cert" in plan.issuer) return files;
  files.set(SITE_FILES.agentCaCert, plan.issuer.certificate.pem);
  for (const kind of ["svid", "attestation"] as const) {
    const key = generateKey("EdDSA");
    const validity = startingAt(Date.now(), LEAF_LIFETIME_MS);
    files.set(SITE_FILES[`${kind}Key`], privatePem(key));
    files.set(
      SITE_FILES[`${kind}Cert`],
      (await issueLeaf(plan.issuer, key, { spiffeId: plan.spiffeId }, validity)).pem,
    );
  }
  return files;
}

/** Makes the folder with every file, runs `finish`, and removes the folder again if either fails. */
export async function writeAgentFolder(
  folder: string,
  files: ReadonlyMap<string, string>,
  finish: () => Promise<unknown>,
): Promise<void> {
  if (existsSync(folder))
    throw new OperatorError(
      `${folder} exists, and \`agent add\` never overwrites. Move it away, or choose another name.`,
    );
  mkdirSync(dirname(folder), { recursive: true });
  mkdirSync(folder);
  try {
    for (const [name, content] of files) {
      const path = join(folder, name);
      mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
      writeFileSync(path, content, { flag: "wx", mode: name.endsWith(".crt") ? 0o644 : 0o600, flush: true });
    }
    await finish();
  } catch (error) {
    rmSync(folder, { recursive: true, force: true });
    throw error;
  }
}
