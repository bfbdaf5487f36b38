import { signPairing } from "../../src/client/pairing.ts";
import { readConfig } from "../../src/config/load.ts";
import { Host, type Side } from "../../src/host/host.ts";
import { Log } from "../../src/telemetry/log.ts";
import { onCleanUp } from "./binary.ts";
import { TestClock } from "./clock.ts";
import { type Answered, answered, asBytes } from "./messages.ts";
import { post, type Site } from "./site.ts";

/** A site's sidecar inside the test's own process. It binds no port, and its time passes only when the test says so. */
export class InProcessSidecar {
  private constructor(
    readonly site: Site,
    readonly host: Host,
    readonly clock: TestClock,
  ) {}

  static async open(site: Site): Promise<InProcessSidecar> {
    const clock = new TestClock(Date.now());
    const log = new Log("error", clock, () => {});
    const host = await Host.open(readConfig(site.made.config), {
      trustedRelays: [],
      forgetVendorRetries: false,
      log,
      clock,
    });
    const sidecar = new InProcessSidecar(site, host, clock);
    onCleanUp(() => sidecar.advanceUntil(host.stop(), 1000));
    return sidecar;
  }

  /** Moves the clock on in steps until `work` has ended. */
  async advanceUntil<T>(work: Promise<T>, stepMs: number): Promise<T> {
    const timer = setInterval(() => this.clock.advance(stepMs), 1);
    return work.finally(() => clearInterval(timer));
  }

  /** A POST to its external listener. */
  receive(path: string, body: unknown, headers: Record<string, string>): Promise<Answered> {
    return this.#fetch("external", this.site.made.url + path, post(body, { "a2a-version": "1.0", ...headers }));
  }

  /** A pairing-signed POST from its agent to the loopback listener. */
  paired(path: string, value: unknown, covered: Record<string, string> = {}): Promise<Answered> {
    const body = asBytes(value);
    const headers = signPairing(this.site.secret, { path, headers: covered, body }, this.clock.now());
    return this.#fetch("loopback", this.site.made.loopback_url + path, post(body, headers));
  }

  dispatch(envelope: unknown): Promise<Answered> {
    return this.paired("/v1/agent/a2a/dispatch", envelope, { "x-aac-envelope-schema": "aac.a2a.egress.v1" });
  }

  #fetch(side: Side, url: string, init: RequestInit): Promise<Answered> {
    return answered(Promise.resolve(this.host.fetch(side, new Request(url, init), { timeout: () => {} })));
  }
}
