import { Admission } from "../access/admission.ts";
import { Authenticator } from "../access/authenticate.ts";
import { Gate } from "../access/gate.ts";
import type { Policy } from "../access/policy.ts";
import type { Slots } from "../access/slots.ts";
import { Issuer } from "../authority/issuer.ts";
import { Verifier } from "../authority/verifier.ts";
import { accessOf, classesOf, destinationsOf, identityOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import { messageOf } from "../errors.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { Handler } from "../transport/handler.ts";
import type { Resources } from "./resources.ts";

/** What A2A and native delivery have in common under one configuration and one policy. */
export function sharedParts(
  config: Config,
  policy: Policy | undefined,
  resources: Resources,
  trustedRelays: readonly string[],
) {
  const { sidecar, tenant, a2a } = config;
  const { http, replay, audit, calls, metrics, watchlist, rateCounts, log, clock } = resources;
  const { trust } = resources.trustSources;
  const identity = identityOf(config);
  const self = identity.id;
  const secret = sidecar.agent_invoke_auth?.secret_file.content;
  const classes = classesOf(config);
  const gate = new Gate(self, accessOf(config), policy, trust);
  const relays = new Set([...config.authority.trusted_relays, ...trustedRelays]);
  const isRefused = (id: string): boolean => !gate.verdict("inbound", gate.workloadParty(id)).allowed;
  const verifier = new Verifier({ self, trust, replay, trustedRelays: relays, isRefused, clock });
  const rootKey = tenant.signing_key_file?.content;
  const reach = { ca: sidecar.tls_ca_file?.content };
  return {
    self,
    secret,
    classes,
    gate,
    verifier,
    actor: { tenant_id: tenant.id, actor_spiffe_id: self },
    issuer: new Issuer({ tenantId: tenant.id, keyId: tenant.key_id ?? "", rootKey, identity, clock }),
    destinations: destinationsOf(config, policy, (error) =>
      log.error("a peer cannot be called", { cause: messageOf(error) }),
    ),
    defaultTimeoutMs: Math.trunc(config.timeouts.cross_org_dispatch_timeout_seconds * 1000),
    authenticator: new Authenticator({
      verifier,
      address: { publicBaseUrl: a2a?.public_base_url, tlsCertificate: sidecar.tls_cert_file?.content[0].x509 },
      keysById: gate.keysById,
      classes,
      trustDomain: trustDomainOf(self),
      clock,
    }),
    admissionTo: (slots: Slots, maxConcurrent: number): Admission =>
      new Admission({
        gate,
        watchlist,
        audit,
        slots,
        maxConcurrent,
        rateCounts,
        rateLimits: config.access?.rate_limits,
      }),
    handlerAt: (url: string | undefined): Handler | undefined =>
      url ? new Handler({ url, secret, reach, http, clock }) : undefined,
    ...{ trust, http, audit, calls, metrics, watchlist, log, clock },
  };
}

export type SharedParts = ReturnType<typeof sharedParts>;
