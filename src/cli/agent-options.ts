import { existsSync, readdirSync } from "node:fs";
import { dirname, join } from "node:path";
import {
  AGENT_FILE,
  agentFolder,
  agentNameOf,
  nameFromId,
  readAgentConfig,
  siteConfigOf,
} from "../config/agent-config.ts";
import { configuredOf, identityOf } from "../config/derive.ts";
import { type Config, readConfig } from "../config/load.ts";
import { ownPeer } from "../config/own-peer.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import type { JsonObject } from "../lib/json/admit.ts";
import { bundlePeerFiles, MAX_AGENTS_PER_FILE } from "../peers/peer-bundle.ts";
import { writePeerFile } from "../peers/peer-file.ts";
import type { Configured } from "../peers/peers.ts";
import { addedAgents, agentIds, FIRST_AGENT, forAgents } from "../store/policy-agents.ts";
import { AGENT_NAME, type Policy } from "../store/policy-schema.ts";
import { type Input, type Option, UsageError } from "./command.ts";
import { openSite, type Site } from "./context.ts";

/** For a command that acts as one agent. Read it with `actingConfig` or `actingSite`. */
export const AS_OPTION = {
  as: { value: "NAME", help: "The agent to act as (default: the one that init made)" },
} satisfies Record<string, Option>;

/** For a command that grants access. Read it with `grantedAgents`. */
export const FOR_OPTION = {
  for: { value: "NAMES", help: "The agents that this is for, with commas between, or all" },
} satisfies Record<string, Option>;

/** The id of the agent that has this name. `self` is the first agent's SPIFFE ID. */
export function findAgent(name: string, policy: Policy, self: string): string {
  const added = policy.agents.find((agent) => agent.name === name);
  if (added?.removed_at) throw new OperatorError(`The agent ${name} was removed. See \`aac-sidecar agent list\`.`);
  if (added) return name;
  if (name === nameFromId(self)) return FIRST_AGENT;
  throw new OperatorError(`There is no agent called ${name}. See \`aac-sidecar agent list\`.`);
}

/** The ids of the agents in a list such as `a,b`. `all` stands for the agents that the site has now. */
export function findAgents(names: string, policy: Policy, self: string): string[] {
  if (names === "all") return agentIds(policy);
  const given = names.split(",").map((name) => name.trim());
  if (given.includes("")) throw new UsageError("Give agents' names with one comma between them, or all.");
  return [...new Set(given.map((name) => findAgent(name, policy, self)))];
}

/** The ids of the agents that `--for` names. It may be left out only while the site has one agent. */
export function grantedAgents(input: Input, policy: Policy, self: string): string[] {
  const names = input.option("for");
  if (names === undefined && addedAgents(policy).length > 0) {
    throw new UsageError("This site has several agents. Say which this is for, with --for NAME,NAME or --for all.");
  }
  return findAgents(names ?? "all", policy, self);
}

/** Agents' ids as the names that people know. */
export function agentNames(ids: readonly string[], self: string): string[] {
  return ids.map((id) => (id === FIRST_AGENT ? nameFromId(self) : id));
}

export function configOfAgent(site: Config, id: string): Config {
  return id === FIRST_AGENT ? site : readAgentConfig(site, id);
}

/** A key or a rule may name a class only if each agent that it is for has that class. */
export function assertClassExists(site: Config, ids: readonly string[], className: string | undefined): void {
  if (className === undefined) return;
  for (const config of ids.map((id) => configOfAgent(site, id))) {
    if (!Object.hasOwn(config.classes_of_action, className))
      throw new OperatorError(`There is no such class for ${agentNameOf(config)}. Name one from classes_of_action.`);
  }
}

/** The site as one of its agents sees it. */
export function asAgent(site: Site, id: string): Site {
  return { ...site, config: configOfAgent(siteConfigOf(site.config), id) };
}

/** The configuration of the agent that `--as` names. It reads no policy, so it works where that is out of reach. */
export function actingConfig(input: Input, site: Config = readConfig(input.configPath)): Config {
  const name = input.option("as");
  if (name === undefined) return site;
  if (hasAgentFile(site, name)) return readAgentConfig(site, name);
  if (name === agentNameOf(site)) return site;
  throw new OperatorError(`There is no agent called ${name}. See \`aac-sidecar agent list\`.`);
}

/** Like `openSite`, with the configuration of the agent that `--as` names. */
export async function actingSite(input: Input, options?: { offline?: boolean }): Promise<Site> {
  const site = await openSite(input.configPath, options);
  const name = input.option("as");
  return name === undefined ? site : asAgent(site, findAgent(name, site.policy, site.config.agent.spiffe_id));
}

/** One agent of a site, with its configuration or else with why that cannot be read. */
export interface ReadAgent {
  id: string;
  name: string;
  config?: Config;
  problem?: string;
}

export function readAgent(site: Config, id: string): ReadAgent {
  const name = id === FIRST_AGENT ? agentNameOf(site) : id;
  try {
    return { id, name, config: configOfAgent(site, id) };
  } catch (error) {
    return { id, name, problem: messageOf(error) };
  }
}

/** Every agent that the policy lists, with the first one first. */
export function eachAgent({ config, policy }: Site): ReadAgent[] {
  return agentIds(policy).map((id) => readAgent(siteConfigOf(config), id));
}

/** What the site's configuration files name, which a new peer may not contradict. */
export function configuredFor(site: Site): Configured {
  return configuredOf(
    site.config,
    site.trust,
    eachAgent(site).map(({ config }) => config),
  );
}

/** Every added agent that has a file, for a command that cannot read the policy. */
export function agentsOnDisk(site: Config): ReadAgent[] {
  const parent = dirname(agentFolder(site.source.path, "any"));
  const names = existsSync(parent) ? readdirSync(parent).sort() : [];
  return names.filter((name) => hasAgentFile(site, name)).map((name) => readAgent(site, name));
}

function hasAgentFile(site: Config, name: string): boolean {
  return AGENT_NAME.test(name) && existsSync(join(agentFolder(site.source.path, name), AGENT_FILE));
}

/** The peer file of some of a site's agents. For the first agent alone it has the form that every release reads. */
export function peerFileOf(site: Site, ids: readonly string[]): JsonObject {
  if (ids.length > MAX_AGENTS_PER_FILE)
    throw new UsageError(`One peer file holds at most ${MAX_AGENTS_PER_FILE} agents.`);
  const files = ids.map((id) => {
    const { config, trust } = asAgent(site, id);
    return writePeerFile(ownPeer(config, trust, Date.now()), identityOf(config));
  });
  return forAgents(ids) || !files[0] ? bundlePeerFiles(files) : files[0];
}

/** ` --as NAME`, for a suggested command that is to act as one of these agents. */
export function asHint([id = FIRST_AGENT]: readonly string[]): string {
  return id === FIRST_AGENT ? "" : ` --as ${id}`;
}
