import { publicPem } from "../../src/identity/keys.ts";
import type { Configured } from "../../src/peers/peers.ts";
import type { Peer } from "../../src/store/policy-schema.ts";
import { KEY_ID, trusting, type Workload } from "./pki.ts";

export function peerOf({ id, organization }: Workload, changes: Partial<Peer> = {}): Peer {
  return {
    name: "partner",
    spiffe_id: id,
    tenant_id: organization.tenantId,
    url: "https://partner.example:9443",
    root_keys: [{ key_id: KEY_ID, public_key: publicPem(organization.rootKey.object) }],
    identity_cas: organization.ca.certificate.pem,
    streaming: false,
    card: { name: "Zoë's agent" },
    ...changes,
  };
}

/** The configuration of a sidecar that trusts only its own organization. */
export function configuredAs(self: Workload, changes: Partial<Configured> = {}): Configured {
  const mentions = [self.id, self.organization.tenantId];
  return { self: self.id, trust: trusting([self]), mentions, destinations: new Set(), ...changes };
}
