import type { HostServices } from "../agent/agent.ts";
import { expiryOfCertificate, ownCertificates } from "../config/expiry.ts";
import type { Config } from "../config/load.ts";
import { type Certificate, longestLived } from "../identity/certificate.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import { DAY_MS } from "../lib/clock.ts";
import { trustOf } from "../peers/peer-file.ts";
import type { Policy } from "../store/policy-schema.ts";

/** A warning is repeated this often in a certificate's life, but at least daily. */
const WARNINGS_PER_LIFETIME = 50;

interface Watched {
  /** `peers` for a peer's CA. */
  setting: string;
  peer?: string;
  /** The name of the added agent whose certificate it is. */
  agent?: string;
  certificate: Certificate;
}

/** Watches the certificates whose end would stop calls: our own, our trust domain's CA, and those of peer files. */
export class Expiries {
  readonly #quietUntil = new Map<string, number>();

  constructor(
    private readonly host: Pick<HostServices, "trust" | "log" | "clock">,
    private readonly current: () => { config: Config; added: Config[]; policy: Policy | undefined },
  ) {}

  /** By setting. All peers share one, as do all agents, and it holds the soonest. */
  secondsLeft(): Record<string, number> {
    const seconds: Record<string, number> = {};
    for (const { setting, certificate } of this.#watched()) {
      const left = (certificate.notAfter - this.host.clock.now()) / 1000;
      seconds[setting] = Math.min(left, seconds[setting] ?? left);
    }
    return seconds;
  }

  /** A sentence about each that is near or past its end. */
  due(): { agent?: string; message: string }[] {
    return this.#watched().flatMap(({ setting, peer, agent, certificate }) => {
      const { state, text } = expiryOfCertificate(certificate, this.host.clock.now());
      const message = peer
        ? `A CA of the peer ${peer} ${text.split(";")[0]}; get a new peer file.`
        : `The certificate of ${setting} ${text}.`;
      return state === "valid" ? [] : [{ agent, message }];
    });
  }

  /** Logs each that is near or past its end, at a pace that fits its lifetime. */
  warn(): void {
    const { log, clock } = this.host;
    for (const { setting, peer, agent, certificate } of this.#watched()) {
      const { state, text } = expiryOfCertificate(certificate, clock.now());
      const key = `${setting} ${peer} ${agent} ${state}`;
      if (state === "valid" || clock.elapsed() < (this.#quietUntil.get(key) ?? 0)) continue;
      const pause = Math.min((certificate.notAfter - certificate.notBefore) / WARNINGS_PER_LIFETIME, DAY_MS);
      this.#quietUntil.set(key, clock.elapsed() + pause);
      const level = state === "expiring" ? "warn" : "error";
      const [when] = text.split(";");
      if (peer)
        log[level](`a peer's CA ${when}; get a new peer file, and run \`peer add FILE --name ${peer} --replace\``, {
          peer,
        });
      else log[level](`a certificate ${text}`, { setting, agent });
    }
  }

  #watched(): Watched[] {
    const { config, added, policy } = this.current();
    const ownCas = this.host.trust.authorities(trustDomainOf(config.agent.spiffe_id));
    const watched: Watched[] = [...ownCertificates(config)].map(([setting, certificate]) => ({ setting, certificate }));
    const ownCa = longestLived(ownCas);
    if (ownCa) watched.push({ setting: "spiffe_bundles", certificate: ownCa });
    for (const one of added) {
      for (const [setting, certificate] of ownCertificates(one))
        if (setting.startsWith("agent.")) watched.push({ setting, agent: one.added?.name, certificate });
    }
    for (const { name, peer } of policy?.peers ?? []) {
      const { authorities, tlsRoots } = trustOf(peer);
      for (const certificates of [authorities.map(({ certificate }) => certificate), tlsRoots]) {
        const last = longestLived(certificates);
        if (last) watched.push({ setting: "peers", peer: name, certificate: last });
      }
    }
    return watched;
  }
}
