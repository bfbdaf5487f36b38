import * as z from "zod";
import type { SpiffeId } from "../identity/spiffe.ts";
import { OperatorError } from "../lib/errors.ts";
import { fileStamp } from "../lib/files.ts";
import { isObject } from "../lib/json/admit.ts";
import type { PolicyPlace } from "../store/policy-store.ts";
import { checkSettings } from "./checks.ts";
import { policyPlaceOf } from "./database.ts";
import { fileFields } from "./file-fields.ts";
import { checkFolders } from "./folders.ts";
import type { PartialSettings, Refuse } from "./partial-settings.ts";
import { databaseUrl, type Settings, settingsSchema, spiffeId, tenantId } from "./schema.ts";
import { ConfigError, ConfigSource, type KeyPath, type Problem } from "./source.ts";

/** Blocks in which a key with no value counts as left out. Elsewhere it is a mistake. */
const MAY_BE_BLANK =
  /^(a2a\.agent_card(\..+)?|classes_of_action|destinations|.+\.predicates|access\.(rules|rate_limits))$/;

/** Valid settings, with the content of every file that they name. */
export interface Config extends Settings {
  /** Present for an agent that `agent add` made, whose `source` and `files` are then those of its `agent.yaml`. */
  added?: { name: string; site: Config };
  source: ConfigSource;
  /** The path of each of those files, and its `fileStamp` from just before it was read. */
  files: ReadonlyMap<string, string>;
}

export function withoutBlanks(value: unknown, path = ""): unknown {
  if (Array.isArray(value)) return value.map((item) => withoutBlanks(item, path));
  if (!isObject(value) || value instanceof Date) return value;
  const members = Object.entries(value).map(([name, item]) => [name, path ? `${path}.${name}` : name, item] as const);
  return Object.fromEntries(
    members
      .filter(([, at, item]) => item !== null || !MAY_BE_BLANK.test(at))
      // An `access` block whose lines are all commented out keeps its defaults, so it does not admit everyone.
      .map(([name, at, item]) => [name, at === "access" && item === null ? {} : withoutBlanks(item, at)]),
  );
}

/** The parts of a value that fit its schema, so that one mistake does not hide the others. */
function validParts(schema: z.ZodType, value: unknown): unknown {
  const parsed = schema.safeParse(value);
  if (parsed.success) return parsed.data;
  if (!isObject(value)) return undefined;
  if (schema instanceof z.ZodObject) {
    const members = Object.entries<z.ZodType>(schema.shape);
    return Object.fromEntries(members.map(([name, member]) => [name, validParts(member, value[name])]));
  }
  if (schema instanceof z.ZodRecord) {
    const member = schema.valueType as z.ZodType;
    return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, validParts(member, item)]));
  }
  return "innerType" in schema.def ? validParts(schema.def.innerType as z.ZodType, value) : undefined;
}

export function problemsOf(source: ConfigSource, error: z.ZodError | undefined): Problem[] {
  return (error?.issues ?? []).flatMap((issue) => {
    const paths: KeyPath[] =
      issue.code === "unrecognized_keys" ? issue.keys.map((key) => [...issue.path, key]) : [issue.path];
    return paths.map((path) => source.problem(path, issue.message));
  });
}

/**
 * Validates a source and reads the files that it names as they are now. Throws every mistake at once. A missing folder
 * is listed with any other mistakes, but is an error on its own only with `isStarting`.
 */
export function loadConfig(source: ConfigSource, { isStarting = false } = {}): Config {
  const files = new Map<string, string>();
  const schema = settingsSchema(fileFields(source, (path) => files.set(path, files.get(path) ?? fileStamp(path))));
  const value = withoutBlanks(source.value);
  const parsed = schema.safeParse(value);
  const unreadable = problemsOf(source, parsed.error);
  const problems = [...source.problems, ...unreadable];
  const refuse: Refuse = (isWrong, key, message, ...related) => {
    if (!isWrong) return;
    const problem = source.problem(typeof key === "string" ? key.split(".") : key, message);
    const follows = (at: string): boolean =>
      unreadable.some((known) => !known.key || `${at}.`.startsWith(`${known.key}.`));
    if (![problem.key, ...related].some(follows)) problems.push(problem);
  };
  const readable = parsed.data ?? (validParts(schema, value) as PartialSettings | undefined) ?? {};
  checkSettings(readable, refuse);
  if (isStarting || problems.length > 0) checkFolders(readable, refuse);
  if (!parsed.success || problems.length > 0) throw new ConfigError(source.path, problems);

  const { tenant } = parsed.data;
  tenant.key_id = tenant.signing_key_file?.content.id ?? tenant.key_id;
  const { telemetry } = parsed.data.sidecar;
  const egress = parsed.data.a2a?.egress_idempotency;
  if (!["stdout", "none"].includes(telemetry.sink)) telemetry.sink = source.resolve(telemetry.sink);
  if (egress) egress.state_file = source.resolve(egress.state_file);
  return { ...parsed.data, source, files };
}

export function readConfig(path: string): Config {
  return loadConfig(new ConfigSource(path));
}

/** Where the policy is kept, and the agent that it belongs to. */
export interface PolicyHome extends PolicyPlace {
  self: SpiffeId;
  tenantId: string;
}

/** Reads only the settings that it needs, so that access can be withdrawn while another setting or a key file is broken. */
export function readPolicyHome(source: ConfigSource): PolicyHome {
  const files = fileFields(source, () => {});
  const parsed = z
    .object({
      sidecar: z.object({
        state_dir: files.path.optional(),
        database_url: databaseUrl.optional(),
        database_url_file: files.databaseUrl.optional(),
      }),
      replay_protection: z.object({ backend: z.unknown() }).optional().catch(undefined),
      agent: z.object({ spiffe_id: spiffeId }),
      tenant: z.object({ id: tenantId }),
    })
    .safeParse(source.value);
  if (!parsed.success) throw new ConfigError(source.path, problemsOf(source, parsed.error));
  const { sidecar, tenant } = parsed.data;
  if (!sidecar.state_dir) {
    throw new OperatorError(
      `${source.path} has no sidecar.state_dir, where keys, peers and rules are kept. Set it to a folder that the agent cannot write, and restart the sidecar.`,
    );
  }
  return {
    ...(policyPlaceOf({ ...parsed.data, source }) as PolicyPlace),
    self: parsed.data.agent.spiffe_id,
    tenantId: tenant.id,
  };
}
