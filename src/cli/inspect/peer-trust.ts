import { trustDomainOf } from "../../identity/spiffe.ts";
import { mergeTrust, Trust } from "../../identity/trust.ts";
import { OperatorError } from "../../lib/errors.ts";
import { readPeerFiles } from "../../peers/peer-bundle.ts";
import { isSameOrganization, trustOf } from "../../peers/peer-file.ts";
import type { Peer } from "../../store/policy-schema.ts";
import { readNamedFile } from "../context.ts";
import { readPeerJson } from "../peer-add.ts";

/** Trusts the agents of some peer files, and nobody else. `nowMs` is the time as of which each file must be valid. */
export async function trustOfPeerFiles(paths: readonly string[], nowMs: number): Promise<Trust> {
  const peers = (
    await Promise.all(paths.map((path) => readPeerFiles(readNamedFile(path, readPeerJson), nowMs)))
  ).flat();
  for (const peer of peers) {
    const sharesName = (other: Peer): boolean =>
      other.tenant_id === peer.tenant_id || trustDomainOf(other.spiffe_id) === trustDomainOf(peer.spiffe_id);
    // Otherwise one organization's file could add its own keys to another's name.
    if (peers.some((other) => sharesName(other) && !isSameOrganization(peer, other)))
      throw new OperatorError(
        `Two peer files claim the organization of ${peer.spiffe_id} with different CAs. Give one of them.`,
      );
  }
  const trust = new Trust();
  trust.setPeers(mergeTrust(peers.map(trustOf)));
  trust.setWithdrawals(peers.flatMap(({ file }) => file?.withdrawals ?? []));
  return trust;
}
