import type { Verdict } from "../authz/decide.ts";
import { identityOf } from "../config/derive.ts";
import { destinationsOf } from "../config/destinations.ts";
import { ownPeer } from "../config/own-peer.ts";
import { messageOf } from "../lib/errors.ts";
import { writePeerFile } from "../peers/peer-file.ts";
import { removePeer } from "../peers/peers.ts";
import { updatePolicy } from "../store/policy.ts";
import type { Direction } from "../store/policy-schema.ts";
import { type Command, print, table, tell } from "./command.ts";
import { authorizerOf, openSite, policyHomeOf } from "./context.ts";

export const peerExport: Command = {
  async run(input) {
    const { config, trust } = await openSite(input.configPath);
    const peer = ownPeer(config, trust, Date.now());
    print(JSON.stringify(writePeerFile(peer, identityOf(config)), null, 2));
    if (!peer.tls_cas) {
      tell(
        `Peers will verify ${peer.url} against public CAs. If a private CA issued its certificate, set a2a.public_tls_ca_file and export again.`,
      );
    }
  },
};

function describe(verdict: Verdict | undefined): string {
  return verdict ? `${verdict.allowed ? "allowed" : "refused"} (step ${verdict.step}: ${verdict.reason})` : "-";
}

export const peerList: Command = {
  async run(input) {
    const site = await openSite(input.configPath);
    const { config, policy } = site;
    const authorizer = authorizerOf(site);
    const destinations = destinationsOf(config, policy, (error) => tell(`warning: ${messageOf(error)}`));
    const peers = [...destinations.values()].map((destination) => {
      const id = destination.kind === "aac" ? destination.terms.audience : undefined;
      const verdicts: Record<Direction, Verdict | undefined> = {
        inbound: id ? authorizer.verdict("inbound", authorizer.workloadParty(id)) : undefined,
        outbound: authorizer.verdict("outbound", authorizer.destinationParty(destination)),
      };
      const url = destination.kind === "aac" ? destination.url : destination.cardUrl;
      return { name: destination.name, kind: destination.kind, spiffe_id: id, url, ...verdicts };
    });
    const rows = peers.map((peer) => [
      peer.name,
      describe(peer.inbound),
      describe(peer.outbound),
      peer.spiffe_id ?? peer.url,
    ]);
    const blocks = policy.rules.filter((rule) => rule.action === "block").map((rule) => [rule.peer, rule.direction]);
    const tables = [table(["NAME", "INBOUND", "OUTBOUND", "IDENTITY"], rows), table(["BLOCKED", "DIRECTION"], blocks)];
    const text = tables.filter(Boolean).join("\n\n");
    input.result({ peers, rules: policy.rules, suspended: policy.suspended ?? null }, text);
    if (rows.length === 0)
      tell("There are no peers. Add one with `aac-sidecar peer add` or `aac-sidecar invite create`.");
  },
};

export const peerRemove: Command = {
  arguments: ["NAME"],
  async run(input) {
    const name = input.arg(0);
    await updatePolicy(policyHomeOf(input).stateDir, (policy) => removePeer(policy, name));
    input.result({ removed: name }, `Removed ${name}.`);
  },
};
