import type { Clock } from "../lib/clock.ts";
import { messageOf } from "../lib/errors.ts";
import type { JsonObject } from "../lib/json/admit.ts";
import type { Log } from "../telemetry/log.ts";
import { keyFingerprint } from "./keys.ts";
import { mergeTrust, NO_TRUST, type Trust, type TrustMaterial, type TrustSource } from "./trust.ts";
import { noTrust, type ParsedTrust, readBundle, readRootKeys } from "./trust-documents.ts";
import type { TrustKind } from "./trust-folder.ts";

/** Unknown keys and CAs cause at most one fetch of a name in this time. */
export const UNKNOWN_KEY_FETCH_INTERVAL_MS = 30_000;
/** A failed fetch is tried again after this, or after the refresh interval if that is shorter. */
export const RETRY_MS = 10_000;
const TICK_MS = 100;

const DOCUMENTS: Record<TrustKind, { path: string; read: (name: string, document: JsonObject) => ParsedTrust }> = {
  trust_anchors: { path: "/.well-known/aac-root-keys/", read: readRootKeys },
  spiffe_bundles: { path: "/.well-known/spiffe-bundle/", read: readBundle },
};

export interface PolledTrustOptions {
  kind: TrustKind;
  /** A control plane's URL, below which each name has its document. */
  baseUrl: string;
  /** Set for a SPIFFE bundle endpoint, where `baseUrl` is the document of the one name. It names this source in `trust`. */
  endpointId?: string;
  /** The only tenants (`trust_anchors`) or trust domains (`spiffe_bundles`) that are ever fetched. */
  names: readonly string[];
  refreshMs: number;
  /** How long trust is still used after its refresh was due, while the source cannot be reached. */
  maxStaleMs: number;
  /** Must end in bounded time. If the server answers with an error status, the thrown error has it as its `cause`. */
  fetchJson: (url: string) => Promise<JsonObject>;
  trust: Trust;
  log: Log;
  clock: Clock;
}

/** A moment on both the wall clock (`now`) and the monotonic clock (`elapsed`). */
interface Moment {
  now: number;
  elapsed: number;
}

interface Polled {
  name: string;
  material: TrustMaterial;
  /** When we asked for the material. Undefined while we hold no answer. */
  askedAt?: Moment;
  dueAt: number;
  forcedAt?: number;
  fetching?: Promise<void>;
  /** The last problem that was logged, so that it is not logged again. */
  reported?: string;
}

function fingerprint({ rootKeys, authorities, unreadable = [] }: TrustMaterial): string {
  const keys = rootKeys.map(({ keyId, key }) => `${keyFingerprint(key.object)} ${keyId}`);
  const cas = authorities.map(({ certificate, tenantId }) => `${certificate.x509.fingerprint256} ${tenantId}`);
  return JSON.stringify([...keys, ...cas, ...unreadable].sort());
}

/** Root keys or CAs polled from a control plane. Any answer replaces a name's material; only an outage keeps it. */
export class PolledTrust implements TrustSource {
  readonly #polled: Map<string, Polled>;
  #ticker: ReturnType<typeof setInterval> | undefined;
  #stopped = false;

  /** Material that `earlier` fetched from the same URL keeps its age, so a reload neither drops nor prolongs trust. */
  constructor(
    private readonly options: PolledTrustOptions,
    earlier?: PolledTrust,
  ) {
    const held = earlier?.options.baseUrl === options.baseUrl ? earlier.#polled : undefined;
    this.#polled = new Map(
      options.names.map((name) => {
        const { material = NO_TRUST, askedAt } = held?.get(name) ?? {};
        return [name, { name, material, askedAt, dueAt: 0 }];
      }),
    );
    this.#publish();
  }

  /** Resolves once the first fetch of every name has succeeded or failed. */
  async start(): Promise<void> {
    if (this.#stopped) return;
    this.#ticker ??= setInterval(() => this.#tick(), Math.min(this.options.refreshMs, TICK_MS)).unref();
    await Promise.all([...this.#polled.values()].map((polled) => this.#refresh(polled)));
  }

  /** Any caller can trigger this by naming an unknown key, so it is rate-limited. */
  async refreshFor(name: string): Promise<void> {
    const polled = this.#polled.get(name);
    if (!polled || this.#stopped) return;
    const now = this.options.clock.elapsed();
    const isTooSoon = polled.forcedAt !== undefined && now - polled.forcedAt < UNKNOWN_KEY_FETCH_INTERVAL_MS;
    if (polled.fetching || isTooSoon) return polled.fetching;
    polled.forcedAt = now;
    await this.#refresh(polled);
  }

  stop(): void {
    this.#stopped = true;
    clearInterval(this.#ticker);
  }

  #tick(): void {
    const { clock, kind, log, refreshMs, maxStaleMs } = this.options;
    for (const polled of this.#polled.values()) {
      const { askedAt, name } = polled;
      if (askedAt && clock.elapsed() - askedAt.elapsed >= refreshMs + maxStaleMs) {
        log.error("polled trust is too stale and was withdrawn; restore its source", { source: kind, name });
        this.#hold(polled, NO_TRUST, undefined);
        polled.dueAt = 0;
      } else if (askedAt && clock.now() - askedAt.now >= refreshMs + maxStaleMs && !polled.material.unreadable) {
        // The monotonic clock stops while a machine is suspended, so the wall clock ends the trust too. As it may be
        // wrong, this is no withdrawal, which would cancel tasks.
        log.error("polled trust is too stale by the wall clock, and is not used until it is fetched again", {
          source: kind,
          name,
        });
        this.#hold(polled, { ...NO_TRUST, unreadable: [name] }, askedAt);
        polled.dueAt = 0;
      }
      if (clock.elapsed() >= polled.dueAt) void this.#refresh(polled);
    }
  }

  /** One fetch of a name at a time, so that an old answer cannot overtake a newer one. */
  #refresh(polled: Polled): Promise<void> {
    polled.fetching ??= this.#fetch(polled).finally(() => {
      polled.fetching = undefined;
    });
    return polled.fetching;
  }

  async #fetch(polled: Polled): Promise<void> {
    const { clock, refreshMs } = this.options;
    const askedAt = { now: clock.now(), elapsed: clock.elapsed() };
    try {
      const { material, problems } = await this.#read(polled.name);
      if (this.#stopped) return;
      polled.dueAt = askedAt.elapsed + refreshMs;
      this.#hold(polled, material, askedAt);
      this.#report(polled, "a polled trust document cannot be used in full", problems.slice(0, 5).join("; "));
    } catch (error) {
      polled.dueAt = clock.elapsed() + Math.min(refreshMs, RETRY_MS);
      if (!this.#stopped) this.#report(polled, "polled trust could not be refreshed", messageOf(error));
    }
  }

  async #read(name: string): Promise<ParsedTrust> {
    const { baseUrl, endpointId, fetchJson, kind } = this.options;
    const { path, read } = DOCUMENTS[kind];
    const url = new URL(baseUrl);
    if (!endpointId) url.pathname = url.pathname.replace(/\/+$/, "") + path + encodeURIComponent(name);
    try {
      return read(name, await fetchJson(url.href));
    } catch (error) {
      const status = error instanceof Error ? error.cause : undefined;
      if (status === 404 || status === 410) return noTrust(`it is not published (HTTP ${status})`);
      throw error;
    }
  }

  #hold(polled: Polled, material: TrustMaterial, askedAt: Moment | undefined): void {
    polled.askedAt = askedAt;
    if (fingerprint(material) === fingerprint(polled.material)) return;
    polled.material = material;
    this.#publish();
    const { kind, log } = this.options;
    const count = material.rootKeys.length + material.authorities.length;
    log.info("polled trust changed", { source: kind, name: polled.name, count });
  }

  #report(polled: Polled, message: string, reason: string): void {
    const { kind, log } = this.options;
    if (reason && reason !== polled.reported) log.warn(message, { source: kind, name: polled.name, reason });
    if (!reason && polled.reported) log.info("polled trust was refreshed again", { source: kind, name: polled.name });
    polled.reported = reason;
  }

  #publish(): void {
    const { kind, endpointId, names, trust } = this.options;
    const all = [...this.#polled.values()].map((polled) => polled.material);
    const unreadable = all.flatMap((one) => one.unreadable ?? []);
    trust.set(endpointId ?? kind, { ...mergeTrust(all), reserved: names, unreadable });
  }
}
