import { isatty } from "node:tty";
import { identityOf } from "../config/derive.ts";
import { networkErrorName } from "../http/client.ts";
import { JwsSigner } from "../identity/jws.ts";
import { sha256 } from "../identity/keys.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { isObject, type JsonObject, readJson } from "../lib/json/admit.ts";
import { readText } from "../lib/json/text.ts";
import { Lifetime } from "../lib/lifetime.ts";
import {
  ACCEPTANCE_TYPE,
  acceptanceClaims,
  connectPeer,
  INVITATION_PATH,
  type InvitationToken,
  knownAs,
  MAX_BUNDLED_AGENTS,
  type Opened,
  readInvitationToken,
  type Step,
} from "../peers/invitations.ts";
import { isSameOrganization, readPeerFile } from "../peers/peer-file.ts";
import { FIRST_AGENT } from "../store/policy-agents.ts";
import type { Peer, Policy } from "../store/policy-schema.ts";
import { changePolicy } from "../store/policy-store.ts";
import { asAgent, configuredFor, FOR_OPTION, grantedAgents, peerFileOf } from "./agent-options.ts";
import { type Command, tell, UsageError } from "./command.ts";
import { nameOption, openSite, policyHomeOf, type Site } from "./context.ts";
import {
  accessOfPeers,
  allowedDirections,
  directionOption,
  peerDirectionIn,
  suggestSending,
  tellAccess,
  warnIfRenamed,
} from "./peer-access.ts";

const ANSWER_LIMITS = { maxBytes: 256 * 1024, maxDepth: 8, maxNodes: 5000 };
const TIMEOUT_MS = 20_000;

interface InviterAnswer {
  peer: Peer;
  /** It had already accepted us. */
  repeated: boolean;
  /** Its invitation lets us call it. */
  takesCalls: boolean;
}

/** One of the agents that an invitation token connects us with. */
class Inviter {
  constructor(
    /** The site as the agent that signs our requests sees it. */
    private readonly site: Site,
    private readonly ownPeerFile: JsonObject,
    private readonly token: InvitationToken,
    private readonly agent: InvitationToken["agents"][number],
  ) {}

  /** Asks the inviter to apply one step. */
  async ask(step: Step): Promise<InviterAnswer> {
    const { url } = this.agent;
    const { status, value } = await this.#post(step);
    if (status !== 200) {
      const {
        message = `It answered HTTP ${status}. Check that it runs aac-sidecar with a state_dir.`,
        detail,
        code,
      } = isObject(value.error) ? value.error : {};
      throw new OperatorError(
        `${url} refused: ${[code, message, detail && `(${detail})`].filter(Boolean).join(" ").slice(0, 600)}`,
      );
    }
    const peer = await readPeerFile(value.peer_file, Date.now());
    if (sha256(peer.identity_cas) !== this.token.pin || peer.url !== url) {
      throw new OperatorError(`${url} is not the agent that made this invitation. Ask for a new one.`);
    }
    return {
      peer,
      repeated: value.repeated === true,
      takesCalls: value.direction !== "outbound" && value.direction !== "none",
    };
  }

  async #post(step: Step): Promise<{ status: number; value: Record<string, unknown> }> {
    const { config, http } = this.site;
    const { secret, tls_cas } = this.token;
    const { url, tls } = this.agent;
    const identity = identityOf(config);

    const proof = new JwsSigner(identity, ACCEPTANCE_TYPE).sign(acceptanceClaims(step, secret, url));
    const request = {
      headers: { authorization: `Bearer ${secret}`, "content-type": "application/json" },
      body: Buffer.from(JSON.stringify({ step, peer_file: this.ownPeerFile, proof })),
    };
    const connect = { ca: tls === undefined ? config.sidecar.tls_ca_file?.content : tls_cas[tls] };
    const lifetime = new Lifetime().endAfter(TIMEOUT_MS, () => new DOMException("", "TimeoutError"));
    try {
      const response = await http.request(url + INVITATION_PATH, connect, request, lifetime);
      const { value } = await readJson(response, ANSWER_LIMITS).catch(() => ({ value: undefined }));
      return { status: response.status, value: isObject(value) ? value : {} };
    } catch (error) {
      throw new OperatorError(
        `${url} did not answer (${networkErrorName(error)}). Check that its sidecar runs and can be reached, and accept again.`,
      );
    } finally {
      lifetime.release();
    }
  }
}

export const inviteAccept: Command = {
  arguments: ["[TOKEN]"],
  options: {
    ...FOR_OPTION,
    ...directionOption("both"),
    name: { value: "NAME", help: "What to call the inviter here (default: its own name)" },
  },
  async run(input) {
    const given = input.args[0] ?? "-";
    if (given === "-" && isatty(0)) tell("Paste the token, then press Enter and Ctrl-D.");
    const token = readInvitationToken(given === "-" ? readText(0) : given);
    const [wanted, direction = "both"] = [nameOption(input), peerDirectionIn(input)];
    if (wanted && token.agents.length > 1) throw new UsageError("--name cannot name a bundle of agents.");
    const home = policyHomeOf(input);
    const site = await openSite(input.configPath);
    const configured = configuredFor(site);
    const agents = grantedAgents(input, site.policy, configured.self);
    if (agents.length > MAX_BUNDLED_AGENTS)
      throw new UsageError(`At most ${MAX_BUNDLED_AGENTS} agents can accept together.`);
    const [signer, ownPeerFile] = [asAgent(site, agents[0] ?? FIRST_AGENT), peerFileOf(site, agents)];
    const inviters = token.agents.map((agent) => new Inviter(signer, ownPeerFile, token, agent));

    // Both sides try the change on a copy first, so that a refusal by either leaves nothing to undo.
    const previews = await Promise.all(inviters.map((inviter) => inviter.ask("preview")));
    const peers = previews.map((preview) => preview.peer);
    if (peers.some((peer) => !isSameOrganization(peer, peers[0] ?? peer))) {
      throw new OperatorError("The agents of this invitation are of several organizations. Ask each for its own.");
    }
    const draft = structuredClone(site.policy);
    const connectAll = (policy: Policy): Opened[] =>
      peers.map((peer) => connectPeer(policy, configured, peer, { agents, direction, wanted, nowMs: Date.now() }));
    const opensNothing = connectAll(draft).every((opened) => opened.agents.length === 0 && !opened.widened);
    if (previews.every(({ repeated }) => repeated) && opensNothing) {
      throw new OperatorError("This invitation has already been accepted here. See `aac-sidecar peer list`.");
    }

    const asked: Inviter[] = [];
    try {
      for (const inviter of inviters) {
        asked.push(inviter);
        await inviter.ask("accept");
      }
      const names = (await changePolicy(home, connectAll)).map((opened) => opened.peer_name);
      const changed = { ...site, policy: draft };
      const access = accessOfPeers(changed, names, agents);
      const added = peers.map(({ spiffe_id }, index) => {
        const name = names[index] ?? "";
        return { name, spiffe_id, allowed: allowedDirections(access, name) };
      });
      input.result({ peers: added }, added.map(({ name, spiffe_id }) => `Added ${name}: ${spiffe_id}`).join("\n"));
      for (const [index, peer] of peers.entries())
        if (!wanted && !knownAs(site.policy, peer)) warnIfRenamed(peer.name, names[index]);
      tellAccess(changed, access, direction);
      if (previews.every(({ takesCalls }) => takesCalls)) suggestSending(access, input.configPath);
      else tell("On the inviter's side, this invitation does not allow calls from us.");
    } catch (error) {
      for (const inviter of asked) {
        await inviter.ask("withdraw").catch((failure: unknown) => {
          if (!messageOf(failure).includes("ERR_INVITATION_INVALID"))
            tell(`warning: the other side may have added us: ${messageOf(failure)}`);
        });
      }
      throw error;
    }
  },
};
