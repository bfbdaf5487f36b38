import { resolve } from "node:path";
import { CARD_PATH } from "../a2a/card.ts";
import { configuredOf, externalDestination } from "../config/derive.ts";
import { isSecureUrl } from "../config/fields.ts";
import { readCardKey, readRoots } from "../config/file-fields.ts";
import { discover } from "../egress/external-agents.ts";
import { publicPem } from "../identity/keys.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { admitJson } from "../lib/json/admit.ts";
import { JsonFault } from "../lib/json/counter.ts";
import { readText } from "../lib/json/text.ts";
import { readPeerFile } from "../peers/peer-file.ts";
import { addPeer, allowByDefault, claimName } from "../peers/peers.ts";
import { updatePolicy } from "../store/policy.ts";
import { type Command, type Input, shellWord, tell, UsageError } from "./command.ts";
import { nameOption, openSite, policyHomeOf, readNamedFile } from "./context.ts";

const PEER_FILE_LIMITS = { maxBytes: 1024 * 1024, maxDepth: 8, maxNodes: 5000 };
const CARD_OPTIONS = ["api-key-file", "card-key-file", "ca-file"];

function readPeerJson(path: string): unknown {
  try {
    return admitJson(Buffer.from(readText(path === "-" ? 0 : path)), PEER_FILE_LIMITS).value;
  } catch (error) {
    if (!(error instanceof JsonFault)) throw error;
    throw new Error("it is not a whole peer file; ask its owner for one from `aac-sidecar peer export`");
  }
}

function ownAuthorityOption(input: Input): true | undefined {
  return input.has("own-authority") || undefined;
}

async function addSidecar(input: Input): Promise<{ name: string; id: string }> {
  const misplaced = CARD_OPTIONS.find((option) => input.has(option));
  if (misplaced) throw new UsageError(`--${misplaced} goes with a card URL, not with a peer file.`);
  const nowMs = Date.now();
  const peer = await readPeerFile(readNamedFile(input.arg(0), readPeerJson), nowMs);
  const { stateDir } = policyHomeOf(input);
  const { config, trust } = await openSite(input.configPath);
  if (peer.spiffe_id === config.agent.spiffe_id)
    throw new OperatorError(
      "This is this agent's own peer file. Give it to the other side to add, and add theirs here.",
    );
  const name = nameOption(input) ?? peer.name;
  const options = { name, replace: input.has("replace"), nowMs };
  await updatePolicy(stateDir, (policy) => {
    addPeer(policy, configuredOf(config, trust), peer, options);
    for (const added of policy.peers) if (added.name === name) added.own_authority = ownAuthorityOption(input);
  });
  return { name, id: peer.spiffe_id };
}

/** A base URL stands for the card at its well-known path. */
function cardUrlOf(given: string): string {
  if (!isSecureUrl(given)) throw new UsageError("A card URL must be https://, without credentials or a fragment.");
  const url = new URL(given);
  url.pathname = url.pathname.replace(/\/$/, CARD_PATH);
  return url.href;
}

function adviceFor(problem: string): string {
  if (/UNABLE_TO_|SELF_SIGNED/.test(problem)) return " If its CA is private, name it with --ca-file.";
  if (/API key;|HTTP 401/.test(problem)) return " Name the key's file with --api-key-file.";
  return /HTTP 40[45]|not a JSON/.test(problem) ? " Give the card's URL, or a base URL that ends in /." : "";
}

async function addExternal(input: Input): Promise<{ name: string; id: string }> {
  const [keyFile, cardKeyFile, caFile] = CARD_OPTIONS.map((option) => input.option(option));
  const agent = {
    name: nameOption(input) ?? "",
    added_at: new Date().toISOString(),
    own_authority: ownAuthorityOption(input),
    card_url: cardUrlOf(input.arg(0)),
    api_key_file: keyFile && resolve(keyFile),
    card_key: cardKeyFile && publicPem(readNamedFile(cardKeyFile, readCardKey)),
    tls_cas: caFile && readNamedFile(caFile, readRoots),
  };
  const { stateDir } = policyHomeOf(input);
  const { config, trust, http } = await openSite(input.configPath);
  const { card } = await discover(http, externalDestination(config, agent)).catch((error: unknown) => {
    const problem = messageOf(error);
    throw new OperatorError(`The card at ${agent.card_url} cannot be used: ${problem}.${adviceFor(problem)}`);
  });
  agent.name ||= (card.agent.name ?? "")
    .toLowerCase()
    .replace(/[^a-z0-9]+/g, "-")
    .replace(/^[^a-z]+|-$/g, "")
    .slice(0, 64);
  if (!agent.name) throw new OperatorError("The card's name does not make a destination name. Give one with --name.");
  await updatePolicy(stateDir, (policy) => {
    claimName(agent.name, policy, configuredOf(config, trust), input.has("replace"));
    policy.outside_agents.push(agent);
    allowByDefault(policy, `destination:${agent.name}`, ["outbound"]);
  });
  return { name: agent.name, id: agent.card_url };
}

export const peerAdd: Command = {
  arguments: ["FILE|URL"],
  options: {
    name: { value: "NAME", help: "The peer's name here (default: the name that it gives itself)" },
    replace: { help: "Replace the peer that --name names" },
    "own-authority": { help: "Call it on the agent's own authority, even while serving a caller who set limits" },
    "api-key-file": { value: "FILE", help: "With a card URL: the key to present, which stays in that file" },
    "card-key-file": { value: "FILE", help: "With a card URL: the public key that must have signed the card" },
    "ca-file": { value: "FILE", help: "With a card URL: its TLS roots, if they are private" },
  },
  async run(input) {
    // Otherwise the file or the card would choose which peer it replaces.
    if (input.has("replace") && !input.has("name"))
      throw new UsageError("--replace needs --name, the peer to replace.");
    const isUrl = /^https?:\/\//i.test(input.arg(0));
    const { name, id } = await (isUrl ? addExternal : addSidecar)(input);
    input.result({ name, [isUrl ? "card_url" : "spiffe_id"]: id }, `Added ${name}: ${id}`);
    tell(`Try it: aac-sidecar send ${name} hello -config ${shellWord(input.configPath)}`);
  },
};
