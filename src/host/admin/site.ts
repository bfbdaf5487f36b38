import type { Agent } from "../../agent/agent.ts";
import type { Config } from "../../config/load.ts";
import { messageOf, OperatorError, Refusal } from "../../lib/errors.ts";
import type { Policy } from "../../store/policy-schema.ts";
import type { Expiries } from "../certificate-expiry.ts";
import type { RegisteredAgent, SiteServices } from "../registered-agent.ts";
import type { AgentRegistry } from "../registry.ts";

/** What the admin API sees of the host. */
export interface AdminSite {
  services: SiteServices;
  agents: AgentRegistry;
  expiries: Expiries;
  config(): Config;
  /** Undefined while the policy cannot be read. */
  policy(): Policy | undefined;
  /** When the process was ready, by `Clock.now` and by `Clock.elapsed`. */
  started: { at: number; elapsed: number };
}

/** The agent that `name` names, or all agents without one. */
export function agentsNamed({ agents }: AdminSite, name: string | undefined): RegisteredAgent[] {
  if (name === undefined) return agents.list();
  const entry = agents.get(name);
  if (!entry) throw new OperatorError("There is no such agent. See `aac-sidecar status`.");
  return [entry];
}

/**
 * Runs `read` on an agent, which is opened only for as long as that takes. Gives nothing for an agent that has never had
 * any state. Throws `OperatorError` if its settings or its state cannot be used.
 */
export async function readAgent<T>(entry: RegisteredAgent, read: (agent: Agent) => Promise<T>): Promise<T | undefined> {
  if (entry.config && !entry.mayHaveState) return undefined;
  try {
    return await entry.hold(read);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    const cause = entry.problem ?? messageOf(error.cause ?? error);
    throw new OperatorError(`The agent ${entry.name} cannot be read: ${cause}`);
  }
}

/**
 * Runs `read` on the named agent, or on every agent, and gives what it found at each. With `skipped`, an agent that
 * cannot be read does not hide the others, and the reason is added to that list.
 */
export async function readAgents<T>(
  site: AdminSite,
  name: string | undefined,
  read: (agent: Agent, entry: RegisteredAgent) => Promise<T | undefined>,
  skipped?: string[],
): Promise<[RegisteredAgent, T][]> {
  const found: [RegisteredAgent, T][] = [];
  for (const entry of agentsNamed(site, name)) {
    const value = await readAgent(entry, (agent) => read(agent, entry)).catch((error: unknown) => {
      if (name !== undefined || !(error instanceof OperatorError)) throw error;
      if (!skipped) throw new OperatorError(`${error.message}\nName another agent with --as.`);
      skipped.push(error.message);
      return undefined;
    });
    if (value !== undefined) found.push([entry, value]);
  }
  return found;
}

const NOT_FOUND = {
  task: "There is no such task. See `aac-sidecar task list --all`.",
  approval:
    "No such approval is waiting. It may have been decided or passed its deadline. See `aac-sidecar approval list`.",
};

export function notFound(what: keyof typeof NOT_FOUND): OperatorError {
  return new OperatorError(NOT_FOUND[what]);
}

/** Two agents can use the same id, so an action goes ahead only where exactly one agent has it. */
export function onlyOne<T>(what: keyof typeof NOT_FOUND, found: readonly [RegisteredAgent, T][]): [RegisteredAgent, T] {
  if (!found[0]) throw notFound(what);
  if (found.length === 1) return found[0];
  const names = found.map(([entry]) => entry.name).join(", ");
  throw new OperatorError(`Several agents have this ${what} id (${names}). Choose one with --as.`);
}
