import { capabilitiesOf } from "../a2a/capabilities.ts";
import { A2A_PATH } from "../a2a/card.ts";
import { keyExpiry, keyStatus, newKeyId, newKeySecret } from "../authn/api-keys.ts";
import { siteConfigOf } from "../config/agent-config.ts";
import { policyPlaceOf } from "../config/database.ts";
import { type Config, readConfig } from "../config/load.ts";
import { DURATION_HINT, parseDuration } from "../lib/clock.ts";
import { OperatorError } from "../lib/errors.ts";
import { agentIds, agentsOf, forAgents } from "../store/policy-agents.ts";
import { type ApiKey, KEY_NAME, type Policy, SCOPES, type Scope } from "../store/policy-schema.ts";
import { changePolicy } from "../store/policy-store.ts";
import { parseRate, RATE_HINT } from "../store/rate-counts.ts";
import { agentNames, assertClassExists, configOfAgent, FOR_OPTION, grantedAgents } from "./agent-options.ts";
import { type Command, type Input, shellWord, table, tell, UsageError } from "./command.ts";
import { emailOption, policyHomeOf, policyOf } from "./context.ts";
import { ownTlsRootFile } from "./site-files.ts";

const EXPIRES = { value: "DURATION", help: "How long it lasts from now, such as 90d" };

/** The time at which the duration in an option ends. */
function expiryOption(input: Input, name: "expires" | "overlap" = "expires"): string | undefined {
  const ms = input.parsed(name, DURATION_HINT, parseDuration);
  return ms === undefined ? undefined : new Date(Date.now() + ms).toISOString();
}

function scopesOf(text: string): Scope[] | undefined {
  const given = text.split(",").map((scope) => scope.trim());
  const scopes = SCOPES.filter((scope) => given.includes(scope));
  return scopes.length === new Set(given).size ? scopes : undefined;
}

function organizationOf(input: Input): ApiKey["organization"] {
  const name = input.parsed(
    "org",
    "one line of at most 128 characters",
    (text) => /^\P{Cc}{1,128}$/u.exec(text.trim())?.[0],
  );
  const owner = emailOption(input, "owner");
  if (name && !owner)
    throw new OperatorError(
      "A key for another organization needs a person there who answers for it. Add --owner EMAIL.",
    );
  if (owner && !name) throw new UsageError("--owner goes with --org.");
  return name && owner ? { name, owner } : undefined;
}

function liveKey(policy: Policy, name: string): ApiKey {
  const key = policy.keys.find((one) => one.name === name && !one.revoked_at);
  if (!key) throw new OperatorError("There is no such key, or it is revoked. See `aac-sidecar key list`.");
  return key;
}

/** A key without the hashes of its secrets. */
function publicPart({
  sha256: _,
  previous,
  ...key
}: ApiKey): Omit<ApiKey, "sha256" | "previous"> & { overlap_ends_at?: string } {
  const overlaps = previous && !key.revoked_at && Date.parse(previous.expires_at) > Date.now();
  return { ...key, overlap_ends_at: overlaps ? previous.expires_at : undefined };
}

/** A sample curl command for a call that this key's scopes allow. */
function curlFor(config: Config, { scopes }: ApiKey): string {
  const message = { messageId: "hello-1", role: "ROLE_USER", parts: [{ text: "hello" }] };
  const call = scopes.includes("send")
    ? { method: "SendMessage", params: { message } }
    : { method: "ListTasks", params: {} };
  const root = ownTlsRootFile(siteConfigOf(config));
  return [
    `curl ${root ? `--cacert ${shellWord(root)} ` : ""}${shellWord(config.a2a?.public_base_url + A2A_PATH)}`,
    `-H "Authorization: Bearer $AAC_API_KEY" -H 'A2A-Version: 1.0' -H 'Content-Type: application/json'`,
    `-d ${shellWord(JSON.stringify({ jsonrpc: "2.0", id: 1, ...call }))}`,
  ].join(" \\\n  ");
}

export const keyCreate: Command = {
  arguments: ["NAME"],
  options: {
    ...FOR_OPTION,
    org: { value: "ORG", help: "The organization that the key is for, if not our own" },
    owner: { value: "EMAIL", help: "The person at that organization who is responsible for the key" },
    scope: { value: "LIST", help: "Any of send, read and approve (default: send,read)" },
    class: { value: "NAME", help: "Give the handler this class's predicates" },
    expires: EXPIRES,
    rate: {
      value: "RATE",
      help: "How many new messages it may send, such as 60/m (default: the rate for each caller)",
    },
  },
  async run(input) {
    const name = input.arg(0);
    if (!KEY_NAME.test(name))
      throw new UsageError("NAME takes 1 to 64 letters, digits, _, . and -, starting with a letter or digit.");
    const id = newKeyId();
    const { secret, sha256 } = newKeySecret(id);
    const key: ApiKey = {
      id,
      name,
      sha256,
      scopes: input.parsed("scope", "any of send, read and approve, separated by commas", scopesOf) ?? ["send", "read"],
      rate: input.parsed("rate", RATE_HINT, (text) => parseRate(text) && text),
      class_of_action: input.option("class"),
      organization: organizationOf(input),
      created_at: new Date().toISOString(),
      expires_at: expiryOption(input),
    };
    const site = readConfig(input.configPath);
    const agents = grantedAgents(input, await policyOf(policyPlaceOf(site)), site.agent.spiffe_id);
    key.agents = forAgents(agents);
    // With `all`, the key simply has no use at an agent that takes no keys.
    const configs = agents.map((id) => configOfAgent(site, id));
    const takesKeys = ({ a2a }: Config): boolean => capabilitiesOf(a2a?.profile).bearerCallers;
    const config = configs.find(takesKeys);
    if (!config || (input.option("for") !== "all" && !configs.every(takesKeys)))
      throw new OperatorError("API keys need a2a.profile: full or hosted. Set it, and restart the sidecar.");
    assertClassExists(site, agents, key.class_of_action);
    const curl = curlFor(config, key);
    await changePolicy(policyHomeOf(input), (policy) => {
      // An agent's database may ignore case, and would then take two such names for one caller.
      const earlier = policy.keys.findLast((one) => one.name.toLowerCase() === name.toLowerCase());
      if (earlier?.revoked_at) {
        throw new OperatorError(
          `${earlier.name} is the name of a revoked key, and a new key would get whatever the agent has stored for key:${earlier.name}. Choose another name.`,
        );
      }
      if (earlier)
        throw new OperatorError(`There is already a key called ${earlier.name}. Rotate it, or choose another name.`);
      policy.keys = [...policy.keys, key];
    });
    input.result({ ...publicPart(key), key: secret }, secret);
    // The secret goes to stdout alone, because stderr often ends up in a log.
    tell(`The key is shown only now. To try it, put it in the variable AAC_API_KEY and run:\n\n${curl}`);
  },
};

export const keyList: Command = {
  async run(input) {
    const home = policyHomeOf(input);
    const { self } = home;
    const policy = await policyOf(home);
    const served = new Set(agentIds(policy));
    const keys = policy.keys.map((key) => ({
      ...publicPart(key),
      agents: agentNames(
        agentsOf(key).filter((id) => served.has(id)),
        self,
      ),
      status: keyStatus(key, Date.now()),
    }));
    const rows = keys.map(
      ({ name, status, scopes, expires_at, class_of_action, organization, rate, overlap_ends_at, agents }) => [
        name,
        overlap_ends_at && status === "active" ? `active (old secret until ${overlap_ends_at})` : status,
        scopes.join(","),
        expires_at ?? "never",
        class_of_action ?? "-",
        rate ?? "-",
        organization ? `${organization.name} (${organization.owner})` : "ours",
        ...(policy.agents.length > 0 ? [agents.join(",") || "-"] : []),
      ],
    );
    input.result(
      { keys },
      table(
        [
          "NAME",
          "STATUS",
          "SCOPES",
          "EXPIRES",
          "CLASS",
          "RATE",
          "ORGANIZATION",
          ...(policy.agents.length > 0 ? ["AGENTS"] : []),
        ],
        rows,
      ),
    );
    if (rows.length === 0) tell("There are no keys. Make one with `aac-sidecar key create NAME`.");
  },
};

export const keyRotate: Command = {
  arguments: ["NAME"],
  options: {
    expires: EXPIRES,
    overlap: { value: "DURATION", help: "How long the old secret keeps working, such as 1h (default: not at all)" },
  },
  async run(input) {
    const [expiry, overlapEnd] = [expiryOption(input), expiryOption(input, "overlap")];
    const rotated = await changePolicy(policyHomeOf(input), (policy) => {
      const key = liveKey(policy, input.arg(0));
      const { secret, sha256 } = newKeySecret(key.id);
      // The overlap never gives the old secret more time than it had.
      const oldUntil = overlapEnd && new Date(Math.min(Date.parse(overlapEnd), keyExpiry(key))).toISOString();
      key.previous = oldUntil ? { sha256: key.sha256, expires_at: oldUntil } : undefined;
      Object.assign(key, { sha256, expires_at: expiry ?? key.expires_at });
      if (keyStatus(key, Date.now()) === "expired")
        throw new OperatorError("The key has expired. Give it a new lifetime with --expires.");
      return { ...publicPart(key), key: secret };
    });
    input.result(rotated, rotated.key);
    const old = rotated.overlap_ends_at ? `works until ${rotated.overlap_ends_at}` : "no longer works";
    tell(`The old secret ${old}, and this one is shown only once.`);
  },
};

export const keyRevoke: Command = {
  arguments: ["NAME"],
  async run(input) {
    await changePolicy(policyHomeOf(input), (policy) => {
      liveKey(policy, input.arg(0)).revoked_at = new Date().toISOString();
    });
    input.result({ revoked: input.arg(0) }, `Revoked ${input.arg(0)}.`);
  },
};
