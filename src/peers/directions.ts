// The directions in which a peer was added. An allow rule opens a direction. The others are recorded as closed, because
// a filter mode that admits every trusted caller would otherwise admit a peer that was added only to be called.
import { agentsOf, forAgents, isFor } from "../store/policy-agents.ts";
import type { Direction, PeerDirection, Policy } from "../store/policy-schema.ts";

type PeerEntry = Policy["peers"][number];

export const BOTH_DIRECTIONS: readonly Direction[] = ["outbound", "inbound"];

export function openedBy(direction: PeerDirection): Direction[] {
  return BOTH_DIRECTIONS.filter((one) => direction === one || direction === "both");
}

export function isClosed(entry: PeerEntry, direction: Direction, agent: string): boolean {
  const agents = entry.closed?.[direction];
  return agents !== undefined && isFor({ agents }, agent);
}

export function setClosed(entry: PeerEntry, direction: Direction, agents: readonly string[], closed: boolean): void {
  const [before, given] = [new Set(entry.closed?.[direction]), new Set(agents)];
  const after = [...(closed ? before.union(given) : before.difference(given))];
  const both = { ...entry.closed, [direction]: after.length > 0 ? after : undefined };
  entry.closed = both.inbound || both.outbound ? both : undefined;
}

/** Gives a peer to these agents in these directions. For an agent that did not have it, the others are closed. */
export function givePeer(entry: PeerEntry, agents: readonly string[], directions: readonly Direction[]): void {
  const newcomers = agents.filter((agent) => !isFor(entry, agent));
  entry.agents = forAgents([...agentsOf(entry), ...agents]);
  for (const direction of BOTH_DIRECTIONS) {
    const opens = directions.includes(direction);
    setClosed(entry, direction, opens ? agents : newcomers, !opens);
  }
}

/**
 * Whether an agent's peers keep this direction closed for a workload. `peers` are those of the workload's trust domain.
 * A peer file makes its whole domain trusted, so a caller that is not a peer itself is treated like those that are.
 */
export function isClosedFor(peers: readonly PeerEntry[], id: string, direction: Direction, agent: string): boolean {
  const ours = peers.filter((entry) => isFor(entry, agent));
  const own = ours.find(({ peer }) => peer.spiffe_id === id);
  if (own) return isClosed(own, direction, agent);
  if (direction === "outbound") return false;
  if (ours.length > 0) return ours.every((entry) => isClosed(entry, direction, agent));
  return peers.every((entry) => agentsOf(entry).every((other) => isClosed(entry, direction, other)));
}
