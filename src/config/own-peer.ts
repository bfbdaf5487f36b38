import { capabilitiesOf } from "../a2a/capabilities.ts";
import { type Certificate, parseCertificates } from "../identity/certificate.ts";
import { publicPem } from "../identity/keys.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { verifySvid } from "../identity/svid.ts";
import type { Trust } from "../identity/trust.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import type { OwnPeer } from "../peers/peer-file.ts";
import { agentNameOf } from "./agent-config.ts";
import { identityOf } from "./derive.ts";
import type { Config } from "./load.ts";

function pems(certificates: readonly Certificate[]): string | undefined {
  return [...new Set(certificates.map((certificate) => certificate.pem))].join("") || undefined;
}

/** What a peer needs to verify our TLS certificate. Undefined if no private root that we know of issued it. */
function tlsRootsOf({ sidecar, a2a }: Config, identityCas: readonly Certificate[]): string | undefined {
  if (a2a?.public_tls_ca_file) return a2a.public_tls_ca_file.content;
  const top = sidecar.tls_cert_file?.content.at(-1);
  if (!top) return undefined;
  // Give all the CAs, so that during a rollover peers already have the one that will issue the next certificate.
  if (identityCas.some((ca) => top.isIssuedBy(ca))) return pems(identityCas);
  const outbound = sidecar.tls_ca_file ? parseCertificates(sidecar.tls_ca_file.content) : [];
  return pems([top, ...outbound].filter((candidate) => top.isIssuedBy(candidate)));
}

/** Everything public that another sidecar needs in order to trust and call this one. */
export function ownPeer(config: Config, trust: Trust, nowMs: number): OwnPeer {
  const { a2a, tenant } = config;
  const { id, chain } = identityOf(config);
  if (!a2a) throw new OperatorError("The configuration has no a2a block, so it gives peers no address. Add one.");
  const identityCas = trust.authorities(trustDomainOf(id));
  try {
    verifySvid(chain, () => identityCas, { from: nowMs, until: nowMs });
  } catch (error) {
    throw new OperatorError(
      `This agent's own certificate does not verify: ${messageOf(error)}. Renew it, or add the CA of ${trustDomainOf(id)} to spiffe_bundles.`,
    );
  }
  const rootKeys = new Map(trust.rootKeys(tenant.id).map(({ keyId, key }) => [keyId, key]));
  if (tenant.key_id && tenant.signing_key_file) rootKeys.set(tenant.key_id, tenant.signing_key_file.content);
  const { name, description, skills } = a2a.agent_card;
  const withdrawals = trust.withdrawals(trustDomainOf(id)).flatMap(({ signed }) => signed ?? []);
  return {
    ...(withdrawals.length > 0 && { withdrawals }),
    name: agentNameOf(config),
    spiffe_id: id,
    tenant_id: tenant.id,
    url: a2a.public_base_url,
    root_keys: [...rootKeys].map(([key_id, key]) => ({ key_id, public_key: publicPem(key.object) })),
    identity_cas: pems(identityCas) ?? "",
    tls_cas: tlsRootsOf(config, identityCas),
    streaming: capabilitiesOf(a2a.profile).openTasks && a2a.agent_card.streaming !== false,
    card: { name, description, skills },
  };
}
