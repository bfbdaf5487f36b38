import { isIP } from "node:net";
import { resolve } from "node:path";
import type { Profile } from "../../a2a/capabilities.ts";
import { A2A_PATH } from "../../a2a/card.ts";
import { httpUrl } from "../../config/fields.ts";
import { BASE_URL_RULE, baseUrlOf } from "../../http/agent-path.ts";
import { looksDerived } from "../../identity/derived-names.ts";
import { isTrustDomain } from "../../identity/spiffe.ts";
import { type Input, type Option, UsageError } from "../command.ts";
import { nameOption } from "../context.ts";

/** Below the range from which systems give out ports to outgoing connections. */
const FREE_PORTS = { from: 10_000, count: 20_000 };

export const INIT_OPTIONS: Record<string, Option> = {
  name: { value: "NAME", help: "The agent's name (required)" },
  url: { value: "URL", help: "The https address at which peers reach it (default: a free port on 127.0.0.1)" },
  listen: { value: "ADDR", help: "HOST:PORT or PORT to listen on, if not the URL's port" },
  handler: { value: "URL", help: "The agent's A2A endpoint (default: none in the hosted profile, else a free port)" },
  "loopback-port": { value: "PORT", help: "Where the agent reaches the sidecar (default: a free port)" },
  profile: { value: "PROFILE", help: "unary, full (the default) or hosted" },
  "tls-cert": { value: "FILE", help: "A TLS certificate to serve instead of a new one, with --tls-key" },
  "tls-key": { value: "FILE", help: "The private key of --tls-cert" },
  "tls-ca": { value: "FILE", help: "The private CA that issued --tls-cert or the proxy's certificate" },
  "behind-proxy": { help: "Serve plain HTTP to a proxy that ends TLS at --url" },
  "trust-domain": { value: "DOMAIN", help: "The trust domain (default: one derived from the new CA's key)" },
  "tenant-of": { value: "DIR", help: "Join the tenant of the agent that init made in DIR" },
  "svid-cert": { value: "FILE", help: "An identity from your own issuer or SPIRE, with --svid-key and --bundle" },
  "svid-key": { value: "FILE", help: "The private key of --svid-cert" },
  bundle: { value: "FILE", help: "The CAs of the trust domain of --svid-cert" },
};

/** What `init` was asked for, with every default filled in. Paths of the user's own files are absolute. */
export interface Plan {
  folder: string;
  name: string;
  profile: Profile;
  url: string;
  listen: { host: string; port: number };
  loopbackPort: number;
  handler: string | undefined;
  /** Whether the handler is the user's own, which may have a card. */
  hasOwnAgent: boolean;
  tls: "issue" | "proxy" | { cert: string; key: string };
  tlsCa: string | undefined;
  trustDomain: string | undefined;
  tenantOf: string | undefined;
  svid: { cert: string; key: string; bundle: string } | undefined;
}

function portOf(text: string): number | undefined {
  return /^[1-9]\d{0,4}$/.test(text) && Number(text) <= 65_535 ? Number(text) : undefined;
}

function addressOf(text: string): { host?: string; port?: number } | undefined {
  if (isIP(text)) return { host: text };
  const [, host, digits = ""] = /^(?:\[?([\w.:-]*?)\]?:)?(\d+)$/.exec(text) ?? [];
  const port = portOf(digits);
  return port && (!host?.includes(":") || isIP(host)) ? { host: host || undefined, port } : undefined;
}

export function freePort(taken: Set<number>): number {
  for (let attempt = 0; ; attempt++) {
    const port = FREE_PORTS.from + Math.floor(Math.random() * FREE_PORTS.count);
    try {
      Bun.listen({ hostname: "127.0.0.1", port, exclusive: true, socket: { data: () => {} } }).stop(true);
      if (!taken.has(port) && taken.add(port)) return port;
    } catch (error) {
      if (attempt > 100) throw error;
    }
  }
}

/** The absolute paths of options that only work together. */
function together(input: Input, names: readonly string[]): string[] | undefined {
  const given = names.flatMap((name) => input.options(name));
  if (given.length > 0 && given.length < names.length)
    throw new UsageError(`${names.map((name) => `--${name}`).join(", ")} go together.`);
  return given.length > 0 ? given.map((path) => resolve(path)) : undefined;
}

export function hostOf(url: string): string {
  return new URL(url).hostname.replace(/^\[|\]$/g, "");
}

function localPortOf(url: string | undefined): number | undefined {
  const { hostname = "", port } = URL.parse(url ?? "") ?? {};
  return ["localhost", "127.0.0.1"].includes(hostname) ? Number(port) : undefined;
}

function localUrl(listenHost: string | undefined, port: number): string {
  const host = !listenHost || listenHost === "0.0.0.0" || listenHost === "::" ? "127.0.0.1" : listenHost;
  return new URL(`https://${isIP(host) === 6 ? `[${host}]` : host}:${port}`).origin;
}

function listenHost(url: string, isBehindProxy: boolean): string {
  const host = hostOf(url);
  if (isBehindProxy || host === "localhost") return "127.0.0.1";
  return /^(127\.|::1$)/.test(host) && isIP(host) ? host : isIP(host) === 6 ? "::" : "0.0.0.0";
}

/** A hosted agent has no handler unless one is named, because its tasks would fail at an address that nothing serves. */
export function handlerOption(input: Input, profile: Profile): string | undefined {
  const none = profile === "hosted" ? "none" : undefined;
  const parse = (text: string): string | undefined => (text === none ? text : httpUrl.safeParse(text).data);
  return input.parsed("handler", "an http:// URL, or none with --profile hosted", parse) ?? none;
}

export function readPlan(input: Input): Plan {
  const name = nameOption(input);
  if (!name) throw new UsageError("--name is missing. Give the agent one, such as --name orders.");
  input.refuseTogether("behind-proxy", "tls-cert");
  input.refuseTogether("trust-domain", "tenant-of");
  input.refuseTogether("trust-domain", "svid-cert");
  const [cert, key] = together(input, ["tls-cert", "tls-key"]) ?? [];
  const [svidCert, svidKey, bundle] = together(input, ["svid-cert", "svid-key", "bundle"]) ?? [];
  const [tlsCa] = together(input, ["tls-ca"]) ?? [];
  const isBehindProxy = input.has("behind-proxy");
  const givenUrl = input.parsed("url", BASE_URL_RULE, baseUrlOf);
  if (!givenUrl && (isBehindProxy || cert))
    throw new UsageError("--url is missing. Give the address that peers will call.");
  if (tlsCa && !isBehindProxy && !cert) throw new UsageError("--tls-ca goes with --tls-cert or --behind-proxy.");
  const profile = input.choice("profile", ["unary", "full", "hosted"]) ?? "full";
  const givenHandler = handlerOption(input, profile);

  const listen = input.parsed("listen", "HOST:PORT, or a port", addressOf);
  const givenLoopback = input.parsed("loopback-port", "a port", portOf);
  const urlPort = givenUrl && !isBehindProxy ? Number(new URL(givenUrl).port || 443) : undefined;
  const taken = new Set([listen?.port ?? urlPort ?? 0, givenLoopback ?? 0]);
  const handlerPort = localPortOf(givenHandler);
  if (handlerPort && taken.has(handlerPort)) {
    throw new UsageError(
      `--handler is the agent's address, and the sidecar would also listen on port ${handlerPort}. Give each its own.`,
    );
  }
  taken.add(handlerPort ?? 0);
  const port = listen?.port ?? urlPort ?? freePort(taken);
  const url = givenUrl ?? localUrl(listen?.host, port);
  return {
    folder: input.arg(0),
    name,
    profile,
    url,
    listen: { host: listen?.host ?? listenHost(url, isBehindProxy), port },
    loopbackPort: givenLoopback ?? freePort(taken),
    handler: givenHandler === "none" ? undefined : (givenHandler ?? `http://127.0.0.1:${freePort(taken)}${A2A_PATH}`),
    hasOwnAgent: givenHandler !== undefined,
    tls: isBehindProxy ? "proxy" : cert && key ? { cert, key } : "issue",
    tlsCa,
    trustDomain: input.parsed("trust-domain", "a lower-case domain name of your own", (text) =>
      isTrustDomain(text) && !looksDerived(text) ? text : undefined,
    ),
    tenantOf: input.option("tenant-of"),
    svid: svidCert && svidKey && bundle ? { cert: svidCert, key: svidKey, bundle } : undefined,
  };
}
