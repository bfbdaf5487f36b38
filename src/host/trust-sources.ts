import type { Config } from "../config/load.ts";
import { ConfigError } from "../config/source.ts";
import { fetchDocument } from "../egress/external-cards.ts";
import type { HttpClient } from "../http/client.ts";
import { PolledTrust, type PolledTrustOptions } from "../identity/polled-trust.ts";
import { Trust, type TrustMaterial } from "../identity/trust.ts";
import { TrustFolder, type TrustKind } from "../identity/trust-folder.ts";
import type { Clock } from "../lib/clock.ts";
import type { Log } from "../telemetry/log.ts";

const UNUSABLE_TRUST =
  "trust cannot be read; a damaged file keeps its last good content, and one out of reach trusts nobody";

const KINDS: readonly TrustKind[] = ["trust_anchors", "spiffe_bundles"];
const DEFAULT_REFRESH_MS = 300_000;
const DEFAULT_MAX_STALE_MS = 3_600_000;
const NOTHING: TrustMaterial = { rootKeys: [], authorities: [] };

interface Source {
  /** The settings that it was made from. */
  settings: string;
  folder?: TrustFolder;
  polled?: PolledTrust;
}

function listedNames({ trust_anchors, spiffe_bundles }: Config, kind: TrustKind): readonly string[] {
  return kind === "trust_anchors" ? trust_anchors.tenant_ids : (spiffe_bundles?.trust_domains ?? []);
}

/** Keeps a `Trust` in step with the folders and URLs that the configuration names. */
export class TrustSources {
  readonly trust = new Trust();
  readonly #sources = new Map<TrustKind, Source>();
  /** The SPIFFE bundle endpoints, by their names in `trust`. */
  readonly #endpoints = new Map<string, PolledTrust>();
  #fetched: Promise<unknown> = Promise.resolve();

  constructor(private readonly deps: { http: HttpClient; log: Log; clock: Clock }) {}

  /** Replaces the sources whose settings changed. If a new folder has a bad file, it throws and changes nothing. */
  configure(config: Config, mayFetch = true): void {
    const settingsOf = (kind: TrustKind): string => JSON.stringify([config[kind], config.sidecar.tls_ca_file?.content]);
    const changed = KINDS.filter((kind) => this.#sources.get(kind)?.settings !== settingsOf(kind));
    const folders = changed.map((kind) => {
      const { source, directory } = config[kind] ?? {};
      const warn = (reason: string): void => this.deps.log.warn("a trust file cannot be used in full", { reason });
      return source === "filesystem" && directory
        ? new TrustFolder(kind, directory, warn, listedNames(config, kind))
        : undefined;
    });
    const problems = folders.flatMap(
      (folder) =>
        folder?.scan().problems.map((problem) => config.source.problem([folder.kind, "directory"], problem)) ?? [],
    );
    if (problems.length > 0) throw new ConfigError(config.source.path, problems);

    for (const [index, kind] of changed.entries()) {
      const folder = folders[index];
      this.#sources.get(kind)?.polled?.stop();
      this.trust.set(kind, folder?.material ?? NOTHING);
      const polled = mayFetch ? this.#poll(config, kind) : undefined;
      this.#sources.set(kind, { settings: settingsOf(kind), folder, polled });
      if (polled) this.#fetched = Promise.all([this.#fetched, polled.start()]);
    }
    if (changed.includes("spiffe_bundles")) this.#pollEndpoints(config, mayFetch);
    const polled = [...this.#sources.values()].flatMap((source) => source.polled ?? []);
    this.trust.sources = [...polled, ...this.#endpoints.values()];
  }

  /** Resolves once every polled source has been asked once. */
  async fetched(): Promise<void> {
    await this.#fetched;
  }

  /** Picks up what has changed in the folders. */
  scan(): void {
    for (const [kind, { folder }] of this.#sources) {
      const { changed, problems = [] } = folder?.scan() ?? {};
      for (const cause of problems) this.deps.log.error(UNUSABLE_TRUST, { cause });
      if (!folder || !changed) continue;
      this.trust.set(kind, folder.material);
      this.deps.log.info("trust files were reloaded", { setting: `${kind}.directory` });
    }
  }

  stop(): void {
    for (const source of this.trust.sources) source.stop();
  }

  #poll(config: Config, kind: TrustKind): PolledTrust | undefined {
    const { source, control_plane_url: baseUrl } = config[kind] ?? {};
    if (source !== "control_plane" || !baseUrl) return undefined;
    const names = listedNames(config, kind);
    return new PolledTrust({ ...this.#polling(config, kind), baseUrl, names }, this.#sources.get(kind)?.polled);
  }

  #pollEndpoints(config: Config, mayFetch: boolean): void {
    const earlier = new Map(this.#endpoints);
    this.#endpoints.clear();
    for (const [endpointId, polled] of earlier) {
      polled.stop();
      this.trust.set(endpointId, NOTHING);
    }
    for (const [name, { url, ca_file }] of Object.entries(config.spiffe_bundles?.endpoints ?? {})) {
      const endpointId = `endpoint ${name}`;
      const polling = this.#polling(config, "spiffe_bundles", ca_file?.content);
      const polled = new PolledTrust({ ...polling, baseUrl: url, endpointId, names: [name] }, earlier.get(endpointId));
      if (!mayFetch) continue;
      this.#endpoints.set(endpointId, polled);
      this.#fetched = Promise.all([this.#fetched, polled.start()]);
    }
  }

  /** The options that control planes and bundle endpoints share. */
  #polling(config: Config, kind: TrustKind, ca?: string): Omit<PolledTrustOptions, "baseUrl" | "names"> {
    const { http, log, clock } = this.deps;
    const connect = { ca: ca ?? config.sidecar.tls_ca_file?.content };
    return {
      kind,
      refreshMs: config[kind]?.refresh_interval ?? DEFAULT_REFRESH_MS,
      maxStaleMs: config[kind]?.max_stale ?? DEFAULT_MAX_STALE_MS,
      fetchJson: (url) => fetchDocument(http, url, connect),
      trust: this.trust,
      log,
      clock,
    };
  }
}
