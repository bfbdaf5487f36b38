import { Authenticator } from "../authn/authenticator.ts";
import { Issuer } from "../authority/issuer.ts";
import { Verifier } from "../authority/verifier.ts";
import { Authorizer } from "../authz/authorizer.ts";
import { Handler } from "../backends/handler.ts";
import { accessOf, classesOf, destinationsOf, identityOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { messageOf } from "../lib/errors.ts";
import type { ConcurrencyLimit } from "../limits/concurrency.ts";
import { Admission } from "../pipeline/admission.ts";
import type { Policy } from "../store/policy.ts";
import type { Resources } from "./state.ts";

/** What A2A and native delivery have in common under one configuration and one policy. */
export function sharedParts(
  config: Config,
  policy: Policy | undefined,
  resources: Resources,
  trustedRelays: readonly string[],
) {
  const { sidecar, tenant, a2a } = config;
  const { http, replay, audit, calls, metrics, revocation, rateCounts, log, clock } = resources;
  const { trust } = resources.trustSources;
  const identity = identityOf(config);
  const self = identity.id;
  const secret = sidecar.agent_invoke_auth?.secret_file.content;
  const classes = classesOf(config);
  const authorizer = new Authorizer(self, accessOf(config), policy, trust);
  const relays = new Set([...config.authority.trusted_relays, ...trustedRelays]);
  const isRefused = (id: string): boolean => !authorizer.verdict("inbound", authorizer.workloadParty(id)).allowed;
  const verifier = new Verifier({ self, trust, replay, trustedRelays: relays, isRefused, clock });
  const rootKey = tenant.signing_key_file?.content;
  const connect = { ca: sidecar.tls_ca_file?.content };
  return {
    self,
    secret,
    classes,
    authorizer,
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
      keysById: authorizer.keysById,
      classes,
      trustDomain: trustDomainOf(self),
      clock,
    }),
    admissionTo: (slots: ConcurrencyLimit, maxConcurrent: number): Admission =>
      new Admission({
        authorizer,
        revocation,
        audit,
        slots,
        maxConcurrent,
        rateCounts,
        rateLimits: config.access?.rate_limits,
      }),
    handlerAt: (url: string | undefined): Handler | undefined =>
      url ? new Handler({ url, secret, connect, http, clock }) : undefined,
    ...{ trust, http, audit, calls, metrics, revocation, log, clock },
  };
}

export type SharedParts = ReturnType<typeof sharedParts>;
