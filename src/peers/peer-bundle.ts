import { OperatorError } from "../lib/errors.ts";
import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { isSameOrganization, type ReceivedPeer, readPeerFile } from "./peer-file.ts";

/** How many agents one peer file may describe. */
export const MAX_AGENTS_PER_FILE = 100;

/** Holds each agent's own signed file. Release 0.1.0 refuses this version, and tells its operator to upgrade. */
const BUNDLE = { format: "aac-peer", version: 2 } as const;

/** One peer file for several agents of a site, or for an agent that is not at the site's own address. */
export function bundlePeerFiles(files: readonly JsonObject[]): JsonObject {
  return { ...BUNDLE, agents: files };
}

/** The agents that a peer file describes, whether it is one agent's file or a bundle. Each signature is checked. */
export async function readPeerFiles(file: unknown, nowMs: number): Promise<[ReceivedPeer, ...ReceivedPeer[]]> {
  const isBundle =
    isObject(file) && file.format === BUNDLE.format && file.version === BUNDLE.version && "agents" in file;
  if (!isBundle) return [await readPeerFile(file, nowMs)];
  const invalid = (problem: string): OperatorError =>
    new OperatorError(
      `The peer file is invalid (${problem}). Ask its owner for a new one, from \`aac-sidecar peer export\`.`,
    );
  const files = Array.isArray(file.agents) && file.agents.length <= MAX_AGENTS_PER_FILE ? file.agents : [];
  const [first, ...others] = await Promise.all(files.map((one) => readPeerFile(one, nowMs)));
  if (!first) throw invalid(`agents: must list 1 to ${MAX_AGENTS_PER_FILE} agents`);
  if (!others.every((peer) => isSameOrganization(peer, first)))
    throw invalid("its agents are of several organizations");
  const ids = new Set([first, ...others].map((peer) => peer.spiffe_id));
  if (ids.size < files.length) throw invalid("it lists an agent twice");
  return [first, ...others];
}
