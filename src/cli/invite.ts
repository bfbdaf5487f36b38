import { randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import { type PolicyHome, readPolicyHome } from "../config/load.ts";
import { ownPeer } from "../config/own-peer.ts";
import { isSpiffeId, isTrustDomain } from "../identity/spiffe.ts";
import { parseDuration } from "../lib/clock.ts";
import { OperatorError } from "../lib/errors.ts";
import { addInvitation, INVITATION_LIMITS, MAX_BUNDLED_AGENTS, newInvitationToken } from "../peers/invitations.ts";
import { invitationStatus, nameConflict } from "../peers/names.ts";
import { isSameOrganization } from "../peers/peer-file.ts";
import { databaseMarkerPath } from "../store/database-marker.ts";
import { Inventory } from "../store/inventory.ts";
import { policyPath } from "../store/policy.ts";
import { FIRST_AGENT, forAgents } from "../store/policy-agents.ts";
import type { Invitation, Peer, PeerDirection, Policy } from "../store/policy-schema.ts";
import { changePolicy, type PolicyPlace } from "../store/policy-store.ts";
import { asAgent, configuredFor, FOR_OPTION, grantedAgents } from "./agent-options.ts";
import { type Command, configAt, type Input, table, tell, UsageError } from "./command.ts";
import { emailOption, nameOption, openSite, policyHomeOf, policyOf } from "./context.ts";
import { directionOption, peerDirectionIn } from "./peer-access.ts";
import { becomeOwnerOf } from "./site-owner.ts";

const DEFAULT_LIFETIME_MS = 7 * 86_400_000;

const ALLOWS: Record<PeerDirection, string> = {
  both: "It allows inbound and outbound calls: whoever accepts it may call us, and we may call them.",
  inbound: "It allows only inbound calls: whoever accepts it may call us.",
  outbound: "It allows only outbound calls: we may call whoever accepts it.",
  none: "It allows no calls. Whoever accepts it is trusted only as the originator of relayed chains.",
};

interface Inviter {
  home: PolicyHome;
  /** The site's agents that the invitation opens: their ids, and what their peer files say. */
  agents: string[];
  peers: Peer[];
  /** Throws if the site cannot reserve this name for an invitee. */
  assertFree(name: string | undefined, policy?: Policy): void;
}

/** Without `input`, the invitation opens the site's first agent. */
async function inviterAt(path: string, input?: Input): Promise<Inviter> {
  const site = await openSite(configAt(path));
  const home = readPolicyHome(site.config.source);
  const { self } = home;
  const agents = input ? grantedAgents(input, site.policy, self) : [FIRST_AGENT];
  checkCount(agents.length);
  return {
    home,
    agents,
    peers: agents.map((id) => ownPeer(asAgent(site, id).config, site.trust, Date.now())),
    assertFree(name, policy = site.policy) {
      const conflict = name && nameConflict(name, policy, configuredFor(site), Date.now());
      if (conflict) throw new OperatorError(`${conflict}. Choose another name with --name.`);
    },
  };
}

function checkCount(agents: number): void {
  if (agents > MAX_BUNDLED_AGENTS) throw new UsageError(`One invitation covers at most ${MAX_BUNDLED_AGENTS} agents.`);
}

async function invitersOf(input: Input): Promise<{ inviters: Inviter[]; peers: [Peer, ...Peer[]] }> {
  const first = await inviterAt(input.configPath, input);
  const named = await Promise.all(input.options("with").map((path) => inviterAt(path)));
  const others = [...new Map(named.map((one) => [one.home.stateDir, one])).values()].filter(
    (one) => one.home.stateDir !== first.home.stateDir,
  );
  const inviters = [first, ...others];
  const peers = inviters.flatMap((one) => one.peers) as [Peer, ...Peer[]];
  checkCount(peers.length);
  const unrelated = peers.find((peer) => !isSameOrganization(peer, peers[0]));
  if (unrelated) {
    throw new OperatorError(
      `${unrelated.name} is of another tenant or CA. Bundle only agents made with \`init --tenant-of\`.`,
    );
  }
  return { inviters, peers };
}

function addresseeOf(text: string): string | undefined {
  const domain = text.replace(/^spiffe:\/\/|\/\*?$/g, "");
  return isSpiffeId(text) ? text : isTrustDomain(domain) ? domain : undefined;
}

function emailText({ email, expires_at }: Invitation, names: string, token: string): string {
  return `To: ${email}
Subject: An invitation to connect your agent with ${names}

To connect our agents, save the token below as token.txt on your sidecar's host,
and run this there before ${expires_at}:

  aac-sidecar invite accept < token.txt

The token works once, so keep it private.

${token}`;
}

export const inviteCreate: Command = {
  options: {
    ...FOR_OPTION,
    ...directionOption("both"),
    name: { value: "NAME", help: "Reserve this name for the invitee (default: its own, with a suffix from its CA)" },
    to: { value: "ID|DOMAIN", help: "The only SPIFFE ID or trust domain that may accept" },
    email: { value: "EMAIL", help: "Print the token in a message to this address. It does not limit who can accept" },
    expires: { value: "DURATION", help: "How long it can be accepted, up to 30d (default: 7d)" },
    with: { value: "DIR", repeats: true, help: "Also connect the invitee with this other agent of the same tenant" },
  },
  async run(input) {
    const to = input.parsed("to", "a SPIFFE ID or a trust domain", addresseeOf);
    const [email, direction = "both"] = [emailOption(input, "email"), peerDirectionIn(input)];
    const lifetimeMs = input.parsed("expires", "a duration of at most 30d, such as 12h", (text) => {
      const ms = parseDuration(text);
      return ms !== undefined && ms <= INVITATION_LIMITS.maxLifetimeMs ? ms : undefined;
    });
    const name = nameOption(input);
    const { inviters, peers } = await invitersOf(input);
    for (const inviter of inviters) inviter.assertFree(name);
    const { text: token, sha256 } = newInvitationToken(peers);
    const now = Date.now();
    const invitation: Invitation = {
      id: `inv-${randomBytes(6).toString("hex")}`,
      sha256,
      created_at: new Date(now).toISOString(),
      expires_at: new Date(now + (lifetimeMs ?? DEFAULT_LIFETIME_MS)).toISOString(),
      to,
      email,
      name,
      direction: direction === "both" ? undefined : direction,
      bundled: [],
    };
    // If this fails partway, it leaves only hashes of a token that was never shown.
    const folders = inviters.map((one) => one.home.stateDir);
    for (const { home, agents, assertFree } of inviters) {
      const bundled = folders.filter((other) => other !== home.stateDir);
      await changePolicy(home, (policy) => {
        assertFree(name, policy);
        addInvitation(policy, { ...invitation, bundled, agents: forAgents(agents) }, now);
      });
    }
    const agents = peers.map((peer) => peer.name);
    const message = email && emailText(invitation, agents.join(", "), token);
    const { id, expires_at } = invitation;
    // The token is a secret, and stderr often ends up in a log.
    input.result({ id, token, expires_at, to, email, name, direction, agents, message }, message ?? token);
    tell(
      `Invitation ${id} works once, until ${expires_at}. Keep this sidecar running, and have the other side run:\n  aac-sidecar invite accept TOKEN`,
    );
    tell(ALLOWS[direction]);
    tell(
      name
        ? `The invitee will be called ${name} here.`
        : "The invitee's name here will end in a suffix from its CA; see `aac-sidecar invite list`. To choose it, give --name.",
    );
    if (email && !to)
      tell("\nwarning: --email is only a label. Anyone who has the token can accept it, unless you also give --to.");
  },
};

export const inviteList: Command = {
  async run(input) {
    const invitations = (await policyOf(policyHomeOf(input))).invitations.map((invitation) => {
      const { id, created_at, expires_at, to, email, name, direction = "both", accepted } = invitation;
      const status = invitationStatus(invitation, Date.now());
      return { id, status, created_at, expires_at, to, email, name, direction, accepted };
    });
    const rows = invitations.map((one) => [
      one.id,
      one.status,
      one.expires_at,
      one.direction,
      [one.email, one.to].filter(Boolean).join(" ") || "-",
      one.accepted?.peer_name ?? one.name ?? "-",
    ]);
    input.result({ invitations }, table(["ID", "STATUS", "EXPIRES", "DIRECTION", "FOR", "NAME"], rows));
    if (rows.length === 0) tell("There are no invitations. Make one with `aac-sidecar invite create`.");
  },
};

export const inviteRevoke: Command = {
  arguments: ["ID"],
  async run(input) {
    const id = input.arg(0);
    const revokeIn = (place: PolicyPlace): Promise<Invitation | undefined> =>
      changePolicy(place, (policy) => {
        const invitation = policy.invitations.find((one) => one.id === id);
        // An accepted invitation is marked too, or its holder could withdraw and accept again.
        if (invitation) invitation.revoked_at ??= new Date().toISOString();
        return invitation;
      });
    const own = await revokeIn(policyHomeOf(input));
    if (!own) throw new OperatorError("There is no such invitation. See `aac-sidecar invite list`.");
    // Only its own configuration says how to reach the database of another site.
    const hasPolicyFile = (folder: string): boolean =>
      existsSync(policyPath(folder)) && !existsSync(databaseMarkerPath(folder));
    const [here, gone] = [own.bundled.filter(hasPolicyFile), own.bundled.filter((folder) => !hasPolicyFile(folder))];
    for (const folder of here) becomeOwnerOf(folder);
    const accepted = [
      own,
      ...(await Promise.all(
        here.map((stateDir) => revokeIn({ stateDir, inventory: new Inventory(stateDir), self: "" })),
      )),
    ].find((one) => one?.accepted)?.accepted;
    if (accepted)
      throw new OperatorError(
        `It has been accepted. To undo that, run \`aac-sidecar peer remove ${accepted.peer_name}\` for each agent that it opened.`,
      );
    if (gone.length > 0)
      throw new OperatorError(
        `It is revoked here, but ${gone.join(", ")} could not be found. Revoke it for those agents too.`,
      );
    input.result({ revoked: id }, `Revoked ${id}.`);
  },
};
