import { dirname, join } from "node:path";
import type { z } from "zod";
import { agentPrefix } from "../http/agent-path.ts";
import { matchesPattern, trustDomainOf } from "../identity/spiffe.ts";
import { OperatorError } from "../lib/errors.ts";
import { fileStamp } from "../lib/files.ts";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { FIRST_AGENT } from "../store/policy-agents.ts";
import { checkSettings } from "./checks.ts";
import { block, refused } from "./fields.ts";
import { type FileFields, fileFields } from "./file-fields.ts";
import { type Config, problemsOf, withoutBlanks } from "./load.ts";
import type { Refuse } from "./partial-settings.ts";
import { type A2aSettings, ACCESS_DEFAULTS, settingsSchema } from "./schema.ts";
import { ConfigError, ConfigSource, type Problem } from "./source.ts";
import { agentStateFolder } from "./state-paths.ts";

export const AGENT_FILE = "agent.yaml";

/** The settings of `a2a` that describe one agent's own program, so that no other agent inherits them. */
const NOT_INHERITED = ["local_handler_url", "card_signing_key_file", "agent_protocol", "amount_pointer"];

const SITE_ONLY = "is the same for every agent of a site; set it in the site's configuration";

function agentSchema(files: FileFields) {
  const { sidecar, agent, a2a, access, classes_of_action, destinations } = settingsSchema(files).shape;
  const { agent_invoke_auth, agent_invoke_url } = sidecar.shape;
  return block({
    agent,
    sidecar: block({ agent_invoke_auth: agent_invoke_auth.unwrap(), agent_invoke_url }),
    a2a: a2a
      .unwrap()
      .partial()
      .extend({
        public_base_url: refused(SITE_ONLY),
        public_tls_ca_file: refused(SITE_ONLY),
        egress_idempotency: a2a.unwrap().shape.egress_idempotency.unwrap().partial({ state_file: true }).optional(),
      })
      .optional(),
    access,
    classes_of_action,
    destinations,
  });
}

/** What one `agent.yaml` says, with the content of every file that it names. */
export interface AgentSettings {
  name: string;
  source: ConfigSource;
  files: ReadonlyMap<string, string>;
  given: z.output<ReturnType<typeof agentSchema>>;
}

/** The file that is being parsed. Building a schema costs more than using it, so all agents share one. */
let parsing: { source: ConfigSource; files: Map<string, string> };
let schema: ReturnType<typeof agentSchema> | undefined;

export function agentFolder(siteConfigPath: string, name: string): string {
  return join(dirname(siteConfigPath), "agents", name);
}

export function agentSource(site: Config, name: string): ConfigSource {
  return new ConfigSource(join(agentFolder(site.source.path, name), AGENT_FILE));
}

/** Leaves out the defaults that parsing filled in, so that the site's values apply in their place. */
function onlyWritten<T extends object>(parsed: T | undefined, written: unknown): T | undefined {
  const isWritten = ([key]: [string, unknown]): boolean => isObject(written) && Object.hasOwn(written, key);
  return parsed && (Object.fromEntries(Object.entries(parsed).filter(isWritten)) as T);
}

/** Validates an agent's file, and reads the files that it names as they are now. Throws `ConfigError`. */
export function loadAgentSettings(name: string, source: ConfigSource): AgentSettings {
  parsing = { source, files: new Map() };
  schema ??= agentSchema(
    fileFields({ resolve: (path) => parsing.source.resolve(path) }, (path) => parsing.files.set(path, fileStamp(path))),
  );
  const written = withoutBlanks(source.value) as JsonObject;
  const { data, error } = schema.safeParse(written);
  const problems = [...source.problems, ...problemsOf(source, error)];
  if (!data || problems.length > 0) throw new ConfigError(source.path, problems);
  const given = { ...data, a2a: onlyWritten(data.a2a, written.a2a), access: onlyWritten(data.access, written.access) };
  return { name, source, files: parsing.files, given };
}

function mergedA2a(site: A2aSettings, { name, given }: AgentSettings, stateFolder: string): A2aSettings {
  const inherited = Object.entries(site).filter(([key]) => !NOT_INHERITED.includes(key));
  const merged = {
    ...Object.fromEntries(inherited),
    agent_card: { name },
    agent_protocol: "1.0",
    ...given.a2a,
  } as Partial<A2aSettings>;
  const egress = merged.egress_idempotency;
  return {
    ...(merged as A2aSettings),
    public_base_url: site.public_base_url + agentPrefix(name),
    egress_idempotency: egress && { ...egress, state_file: join(stateFolder, "outcomes.sqlite") },
  };
}

/** An agent's own rules replace the site's allow rules. The site's blocks hold for every agent. */
function mergedAccess(site: Config["access"], own: Config["access"]): Config["access"] {
  if (!own) return site;
  const merged = { ...(site ?? ACCESS_DEFAULTS), ...own };
  const siteBlocks = own.rules ? (site?.rules.filter((rule) => rule.action === "block") ?? []) : [];
  return { ...merged, rules: [...merged.rules, ...siteBlocks] };
}

/**
 * The configuration of an added agent: the site's, with the agent's own identity, address and state. In `a2a`,
 * `access`, `classes_of_action` and `destinations`, each key of the agent's replaces the site's key of that name.
 */
export function agentConfig(site: Config, own: AgentSettings): Config {
  const { name, source, files, given } = own;
  const { state_dir: stateDir } = site.sidecar;
  if (!site.a2a || !stateDir) {
    throw new OperatorError(`${site.source.path} needs an a2a block and sidecar.state_dir to serve several agents.`);
  }
  // A class that is tied to the first agent's identity would be refused by every peer of another agent.
  const siteClasses = Object.entries(site.classes_of_action).filter(
    ([, { audience_self: audience }]) => !audience || matchesPattern(audience, given.agent.spiffe_id),
  );
  const config: Config = {
    ...site,
    added: { name, site },
    source,
    files,
    agent: given.agent,
    sidecar: { ...site.sidecar, agent_invoke_url: undefined, ...given.sidecar },
    a2a: mergedA2a(site.a2a, own, agentStateFolder(stateDir, name)),
    access: mergedAccess(site.access, given.access),
    classes_of_action: { ...Object.fromEntries(siteClasses), ...given.classes_of_action },
    destinations: { ...site.destinations, ...given.destinations },
  };
  const problems: Problem[] = [];
  const refuse: Refuse = (isWrong, key, message) => {
    if (isWrong) problems.push(source.problem(typeof key === "string" ? key.split(".") : key, message));
  };
  checkSettings(config, refuse);
  refuse(
    trustDomainOf(config.agent.spiffe_id) !== trustDomainOf(site.agent.spiffe_id),
    "agent.spiffe_id",
    "is not in the site's trust domain; give one that is",
  );
  if (problems.length > 0) throw new ConfigError(source.path, problems);
  return config;
}

export function readAgentConfig(site: Config, name: string): Config {
  return agentConfig(site, loadAgentSettings(name, agentSource(site, name)));
}

/** The agent's id in the policy and in the host's registry. */
export function agentIdOf({ added }: Config): string {
  return added?.name ?? FIRST_AGENT;
}

/** The last segment of a SPIFFE ID, as a destination name. */
export function nameFromId(spiffeId: string): string {
  const segment = spiffeId.slice(spiffeId.lastIndexOf("/") + 1).toLowerCase();
  return (/^[a-z]/.test(segment) ? segment : `agent-${segment}`).slice(0, 128);
}

/** What people and the other agents call this agent. */
export function agentNameOf({ added, agent }: Config): string {
  return added?.name ?? nameFromId(agent.spiffe_id);
}

/** The site's own configuration, which is also the first agent's. */
export function siteConfigOf(config: Config): Config {
  return config.added?.site ?? config;
}
