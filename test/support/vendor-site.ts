import { type KeyObject, randomBytes, randomUUID } from "node:crypto";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { stringify } from "yaml";
import type { Initialized } from "../../src/cli/init.ts";
import { identityOf } from "../../src/config/derive.ts";
import { readConfig } from "../../src/config/load.ts";
import {
  CA_LIFETIME_MS,
  type CertificateAuthority,
  createAuthority,
  generateKey,
  issueLeaf,
  LEAF_LIFETIME_MS,
  privatePem,
  startingAt,
} from "../../src/identity/issue.ts";
import { type Algorithm, Key, publicPem } from "../../src/identity/keys.ts";
import { freePort, tempFolder } from "./binary.ts";
import type { Json } from "./messages.ts";
import { KEY_ID, type Workload } from "./pki.ts";
import { Site } from "./site.ts";

interface Tenant {
  id: string;
  trustDomain: string;
  ca: CertificateAuthority;
  rootKey: KeyObject;
}

function write(path: string, content: string): void {
  mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
  writeFileSync(path, content, { mode: 0o600 });
}

function newAuthority(algorithm: Algorithm): Promise<CertificateAuthority> {
  return createAuthority(generateKey(algorithm), startingAt(Date.now(), CA_LIFETIME_MS));
}

/** The vendor's keys and no others, at the values of its template. The class is the one that `envelope` names. */
function vendorSettings(folder: string, made: Initialized, algorithm: Algorithm): Json {
  const portOf = (url: string): number => Number(new URL(url).port);
  return {
    schema_version: "1.0",
    sidecar: {
      loopback_port: portOf(made.loopback_url),
      external_port: portOf(made.url),
      loopback_bind_address: "127.0.0.1",
      external_bind_address: "127.0.0.1",
      tls_cert_file: "pki/server.crt",
      tls_key_file: "pki/server.key",
      tls_ca_file: "pki/outbound-ca.pem",
      agent_invoke_url: new URL("/invoke", made.handler_url).href,
      agent_invoke_auth: { secret_file: "agent/pairing.secret" },
      dev_mode: false,
      log_level: "info",
      telemetry: { sink: join(folder, "state/audit.jsonl") },
    },
    tenant: {
      id: made.tenant_id,
      key_id: KEY_ID,
      signing_key_file: "pki/root.pem",
      signing_key_algorithm: algorithm === "EdDSA" ? "ed25519" : "es256",
    },
    agent: {
      spiffe_id: made.spiffe_id,
      svid_key_file: "pki/workload.key",
      svid_cert_file: "pki/workload.crt",
      attestation_key_file: "pki/terminal.key",
      attestation_cert_file: "pki/terminal.crt",
    },
    trust_anchors: { source: "filesystem", directory: "trust-anchors" },
    spiffe_bundles: { source: "filesystem", directory: "spiffe-bundles" },
    replay_protection: { backend: "memory", deployment_profile: "basic", memory_max_entries: 100_000 },
    state_store: { hot: { source: "in-process" } },
    timeouts: { agent_invoke_timeout_seconds: 30, cross_org_dispatch_timeout_seconds: 30 },
    classes_of_action: { default: { predicates: {}, valid_for: "+10m", audience_self: made.spiffe_id } },
    destinations: {},
    a2a: {
      public_base_url: made.url,
      local_handler_url: made.handler_url,
      max_request_body_bytes: 262_144,
      deadline_seconds: 60,
      max_concurrent_requests: 20,
      max_json_nesting_depth: 32,
      max_json_nodes: 10_000,
      continuation_authority: { retention_seconds: 600 },
      egress_idempotency: {
        state_file: join(folder, "state/a2a-egress.db"),
        retention_seconds: 86_400,
        max_entries_per_pair: 4096,
        max_cached_response_body_bytes: 262_236,
        max_reserved_cached_bytes_per_pair: 1_074_118_656,
      },
    },
  };
}

/**
 * A site as a user of the vendor's sidecar has it: a tenant of its own in `NAME.example`, trust in folders, the unary
 * profile and no `state_dir`. It trusts itself. Its agent's address serves `/a2a/v1` and `/invoke`.
 */
export class VendorSite extends Site {
  private constructor(
    name: string,
    folder: string,
    made: Initialized,
    readonly tenant: Tenant,
  ) {
    super(name, folder, made);
  }

  /** `algorithm` is that of its root key, identity CA and workload keys. */
  static async create(name: string, algorithm: Algorithm = "EdDSA"): Promise<VendorSite> {
    const folder = join(tempFolder(), name);
    const [ca, tlsCa] = await Promise.all([newAuthority(algorithm), newAuthority("ES256")]);
    const tenant = { id: `tnt-${randomUUID()}`, trustDomain: `${name}.example`, ca, rootKey: generateKey(algorithm) };
    const made = {
      config: join(folder, "sidecar-config.yaml"),
      spiffe_id: `spiffe://${tenant.trustDomain}/agents/${name}`,
      tenant_id: tenant.id,
      url: `https://127.0.0.1:${freePort()}`,
      loopback_url: `http://127.0.0.1:${freePort()}`,
      handler_url: `http://127.0.0.1:${freePort()}/a2a/v1`,
    };
    for (const stem of ["workload", "terminal", "server"]) {
      const isTls = stem === "server";
      const key = generateKey(isTls ? "ES256" : algorithm);
      const names = isTls ? { hosts: ["127.0.0.1"] } : { spiffeId: made.spiffe_id };
      const leaf = await issueLeaf(isTls ? tlsCa : ca, key, names, startingAt(Date.now(), LEAF_LIFETIME_MS));
      write(join(folder, `pki/${stem}.key`), privatePem(key));
      write(join(folder, `pki/${stem}.crt`), leaf.pem);
    }
    write(join(folder, "pki/root.pem"), privatePem(tenant.rootKey));
    write(join(folder, "pki/outbound-ca.pem"), tlsCa.certificate.pem);
    write(join(folder, "agent/ca.crt"), tlsCa.certificate.pem);
    write(join(folder, "agent/pairing.secret"), `${randomBytes(32).toString("hex")}\n`);
    write(made.config, stringify(vendorSettings(folder, made, algorithm)));
    mkdirSync(join(folder, "state"), { mode: 0o700 });
    const site = new VendorSite(name, folder, made, tenant);
    return site.trust(site);
  }

  /** Its keys, for writing tokens and proofs that no sidecar would. */
  get workload(): Workload {
    const { id: tenantId, rootKey, ...rest } = this.tenant;
    const organization = { ...rest, tenantId, rootKey: new Key(rootKey) };
    return { ...identityOf(readConfig(this.made.config)), organization };
  }

  /** Copies each one's root key and identity CA into this site's trust folders, and its TLS CA into the roots. */
  trust(...others: VendorSite[]): this {
    for (const { tenant, ca } of others) {
      write(this.path(`trust-anchors/${tenant.id}.${KEY_ID}.pub.pem`), publicPem(tenant.rootKey));
      write(this.path(`spiffe-bundles/${tenant.trustDomain}.ca.pem`), tenant.ca.certificate.pem);
      const roots = readFileSync(this.path("pki/outbound-ca.pem"), "utf8");
      if (!roots.includes(ca)) write(this.path("pki/outbound-ca.pem"), roots + ca);
    }
    return this;
  }

  /** Writes a destination for `to`'s A2A address. `more` adds or replaces its settings. */
  destination(name: string, to: Site, more: Json = {}): this {
    const settings = { url: `${to.made.url}/a2a/v1`, audience_pattern: to.id, predicates: {}, valid_for: "+5m" };
    return this.edit((config) => {
      config.destinations[name] = { ...settings, ...more };
    });
  }

  /** Adds or replaces settings of the `a2a` block, and of its `egress_idempotency`. */
  limit(a2a: Json, egress: Json = {}): this {
    return this.edit((config) => Object.assign(Object.assign(config.a2a, a2a).egress_idempotency, egress));
  }

  /** Removes both sending blocks, which leaves it no folder for state. */
  receiveOnly(): this {
    return this.edit(({ a2a }) => {
      delete a2a.continuation_authority;
      delete a2a.egress_idempotency;
    });
  }

  /** Trusts `other`, and writes a destination under its name. `connect` does so both ways. */
  override async add(other: VendorSite): Promise<void> {
    this.trust(other).destination(other.name, other);
  }
}
