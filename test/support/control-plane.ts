import { createPublicKey, type KeyObject } from "node:crypto";
import type { Certificate } from "../../src/identity/certificate.ts";
import { Key } from "../../src/identity/keys.ts";
import type { JsonObject } from "../../src/lib/json/admit.ts";
import type { ServerTls } from "./server-tls.ts";

export function keysPath(tenantId: string): string {
  return `/.well-known/aac-root-keys/${tenantId}`;
}

export function bundlePath(trustDomain: string): string {
  return `/.well-known/spiffe-bundle/${trustDomain}`;
}

export function publicJwk(kid: string, key: KeyObject): JsonObject {
  return { ...createPublicKey(key).export({ format: "jwk" }), kid, alg: new Key(key).algorithm };
}

export function publishedBundle(tenantId: string, trustDomain: string, ...cas: Certificate[]): JsonObject {
  return {
    publisher_tenant_id: tenantId,
    trust_domain: trustDomain,
    trust_anchors: cas.map(({ pem }) => ({ cert_pem: pem })),
    binding: { status: "ACTIVE", binding_version: 1 },
  };
}

/** One of the `keys` of a standard SPIFFE bundle. */
export function bundleKey(use: string, ...cas: [Certificate, ...Certificate[]]): JsonObject {
  const x5c = cas.map(({ x509 }) => x509.raw.toString("base64"));
  return { ...cas[0].x509.publicKey.export({ format: "jwk" }), use, x5c };
}

/** Publishes trust documents on loopback. */
export class ControlPlane {
  /** By path: a document, an HTTP status or a body. Any other path is 404. */
  readonly published: Record<string, JsonObject | number | string> = {};
  readonly requests: string[] = [];
  /** Answers wait for it. */
  gate: Promise<void> | undefined;
  /** While it is set, every answer has this status. */
  outage: number | undefined;
  readonly #server: Bun.Server<undefined>;

  constructor(tls?: ServerTls) {
    this.#server = Bun.serve({
      hostname: "127.0.0.1",
      port: 0,
      tls: tls && { cert: tls.cert, key: tls.key },
      fetch: async (request) => {
        const { pathname } = new URL(request.url);
        this.requests.push(pathname);
        await this.gate;
        const answer = this.outage ?? this.published[pathname] ?? 404;
        if (typeof answer === "number") return new Response("", { status: answer });
        return typeof answer === "string" ? new Response(answer) : Response.json(answer);
      },
    });
  }

  get url(): string {
    return this.#server.url.origin;
  }

  fetchesOf(path: string): number {
    return this.requests.filter((requested) => requested === path).length;
  }

  stop(): Promise<void> {
    return this.#server.stop(true);
  }
}
