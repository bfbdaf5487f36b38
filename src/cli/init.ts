import { existsSync, mkdirSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { credentialFaults } from "../config/credentials.ts";
import { expiryOfCertificate, ownCertificates } from "../config/expiry.ts";
import { type Config, readConfig } from "../config/load.ts";
import { ConfigError } from "../config/source.ts";
import { Trust } from "../identity/trust.ts";
import { codeOf, messageOf, OperatorError } from "../lib/errors.ts";
import { INVENTORY_FOLDER } from "../store/inventory.ts";
import { type Command, type Input, shellWord, tell } from "./command.ts";
import { configText } from "./init/config-text.ts";
import { describeAgent } from "./init/describe-agent.ts";
import { type Identity, makeIdentity } from "./init/identity.ts";
import { hostOf, INIT_OPTIONS, readPlan } from "./init/plan.ts";
import { SITE_FILES } from "./site-files.ts";
import { becomeOwnerOf } from "./site-owner.ts";

const PRIVATE_FOLDERS = ["agent", "sidecar", "keep", SITE_FILES.state];

/** A certificate that the user supplied may be out of date, or for another host. */
function checkOwnCertificates(config: Config): void {
  for (const [setting, certificate] of ownCertificates(config)) {
    const { state, text } = expiryOfCertificate(certificate, Date.now());
    if (state === "expired" || state === "early") throw new Error(`${setting}: the certificate ${text}.`);
  }
  for (const [setting, fault] of credentialFaults(config, new Trust(), Date.now()))
    throw new Error(`${setting}: ${fault}.`);
}

/** The configuration has been removed again, so its lines are not cited. */
function faultOf(error: unknown, folder: string): string {
  if (error instanceof ConfigError) return error.problems.map(({ key, message }) => `${key}: ${message}.`).join("\n");
  if (!codeOf(error)) return messageOf(error);
  return `${folder} cannot be written (${codeOf(error)}). Name a folder that this user may create or write in.`;
}

/** Writes every file or none. It refuses an existing subfolder, because the site would trust or expose its content. */
function writeSite(folder: string, { files, links }: Identity): void {
  const taken = [SITE_FILES.config, ...PRIVATE_FOLDERS, SITE_FILES.trust, INVENTORY_FOLDER].find((name) =>
    existsSync(join(folder, name)),
  );
  if (taken)
    throw new OperatorError(`${join(folder, taken)} exists, and init never overwrites. Choose another folder.`);
  const made: (string | undefined)[] = [];
  try {
    made.push(mkdirSync(folder, { recursive: true }));
    for (const [name, content] of files) {
      const path = join(folder, name);
      made.push(mkdirSync(dirname(path), { recursive: true, mode: 0o700 }));
      writeFileSync(path, content, { flag: "wx", mode: /\.(crt|pem)$/.test(name) ? 0o644 : 0o600, flush: true });
      made.push(path);
    }
    for (const [name, target] of links) {
      symlinkSync(target, join(folder, name));
      made.push(join(folder, name));
    }
    checkOwnCertificates(readConfig(join(folder, SITE_FILES.config)));
  } catch (error) {
    for (const path of made.reverse()) if (path) rmSync(path, { recursive: true, force: true });
    throw new OperatorError(`Nothing was made. ${faultOf(error, folder)}`);
  }
}

export interface Initialized {
  config: string;
  spiffe_id: string;
  tenant_id: string;
  url: string;
  loopback_url: string;
  handler_url: string | undefined;
}

async function initialize(input: Input): Promise<Initialized> {
  const plan = readPlan(input);
  const [identity, agent] = await Promise.all([makeIdentity(plan), describeAgent(plan)]);
  identity.files.set(SITE_FILES.config, configText(plan, identity, agent));
  const filled = new Set([SITE_FILES.state, ...[...identity.files.keys()].map(dirname)]);
  for (const name of PRIVATE_FOLDERS) if (filled.has(name)) identity.files.set(`${name}/.gitignore`, "*\n");
  // An empty inventory says that the site has had no state yet.
  identity.files.set(`${INVENTORY_FOLDER}/${SITE_FILES.config}/.gitignore`, "*\n");
  if (existsSync(plan.folder)) becomeOwnerOf(join(plan.folder, SITE_FILES.config));
  writeSite(plan.folder, identity);
  return {
    config: join(plan.folder, SITE_FILES.config),
    spiffe_id: identity.spiffeId,
    tenant_id: identity.tenantId,
    url: plan.url,
    loopback_url: `http://127.0.0.1:${plan.loopbackPort}`,
    handler_url: plan.handler,
  };
}

export const init: Command = {
  arguments: ["DIR"],
  options: INIT_OPTIONS,
  async run(input) {
    const made = await initialize(input);
    const config = `-config ${shellWord(made.config)}`;
    const file = `${input.option("name")}.peer.json`;
    input.result(made, `Made ${made.config} for ${made.spiffe_id} at ${made.url}`);
    const steps = [
      `aac-sidecar ${config} &`,
      input.has("handler") || !made.handler_url
        ? ""
        : `aac-sidecar echo ${config} &    # or your own agent, at ${made.handler_url}`,
      `aac-sidecar peer export ${config} > ${file}    # public; give it to the other side`,
      `aac-sidecar peer add THEIR.peer.json ${config}    # to be called by them, add --direction inbound or both`,
      `aac-sidecar send THEIR-NAME hello ${config}`,
    ];
    tell(["\nNext:", ...steps.filter(Boolean)].join("\n  "));
    if (!input.has("url") && hostOf(made.url) === "127.0.0.1")
      tell("\nOnly this host can reach that address. For peers elsewhere, run init with --url https://YOUR-HOST:PORT.");
  },
};
