import { configuredOf } from "../config/derive.ts";
import { OperatorError } from "../lib/errors.ts";
import { admitJson } from "../lib/json/admit.ts";
import { JsonFault } from "../lib/json/counter.ts";
import { readText } from "../lib/json/text.ts";
import { readPeerFile } from "../peers/peer-file.ts";
import { addPeer, allowByDefault, claimName } from "../peers/peers.ts";
import { updatePolicy } from "../store/policy.ts";
import { type Command, type Input, shellWord, tell, UsageError } from "./command.ts";
import { nameOption, openSite, policyHomeOf, readNamedFile } from "./context.ts";
import { CARD_OPTIONS, completeEntry, externalEntryOf } from "./peer-add-external.ts";

const PEER_FILE_LIMITS = { maxBytes: 1024 * 1024, maxDepth: 8, maxNodes: 5000 };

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
  const misplaced = Object.keys(CARD_OPTIONS).find((option) => input.has(option));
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

async function addExternal(input: Input): Promise<{ name: string; id: string }> {
  const given = { ...externalEntryOf(input), own_authority: ownAuthorityOption(input) };
  const { stateDir } = policyHomeOf(input);
  const { config, trust, http } = await openSite(input.configPath);
  const agent = await completeEntry(given, config, http);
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
    ...CARD_OPTIONS,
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
