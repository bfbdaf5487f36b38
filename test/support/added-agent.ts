import { readFileSync, writeFileSync } from "node:fs";
import { parse, stringify } from "yaml";
import { Issuer } from "../../src/authority/issuer.ts";
import { signPairing } from "../../src/client/pairing.ts";
import { readAgentConfig } from "../../src/config/agent-config.ts";
import { identityOf } from "../../src/config/derive.ts";
import { readConfig } from "../../src/config/load.ts";
import { systemClock } from "../../src/lib/clock.ts";
import { eventually, freePort } from "./binary.ts";
import { type Answered, answered, asBytes, type Json } from "./messages.ts";
import { post, Site } from "./site.ts";

/** An agent that `agent add` made. It is called, and calls, as a `Site` is; its site's sidecar serves it. */
export class AddedAgent extends Site {
  #issuer: Issuer | undefined;

  private constructor(
    readonly site: Site,
    added: Json,
  ) {
    super(added.name, added.folder, { ...site.made, ...added, handler_url: added.handler_url });
  }

  static async to(site: Site, name: string, ...flags: string[]): Promise<AddedAgent> {
    const handler = flags.includes("--handler") ? [] : ["--handler", `http://127.0.0.1:${freePort()}/a2a/v1`];
    return new AddedAgent(site, JSON.parse(await site.must("agent", "add", name, "--json", ...handler, ...flags)));
  }

  /** A hosted agent without a handler, whose worker is the test itself. */
  static worker(site: Site, name: string): Promise<AddedAgent> {
    return AddedAgent.to(site, name, "--profile", "hosted", "--handler", "none");
  }

  /** Changes its `agent.yaml`. */
  override edit(change: (config: Json) => unknown): this {
    const config = parse(readFileSync(this.path("agent.yaml"), "utf8"));
    change(config);
    writeFileSync(this.path("agent.yaml"), stringify(config));
    return this;
  }

  override paired(path: string, value: unknown, covered: Record<string, string> = {}): Promise<Answered> {
    return pairedPost(this, this.secret, path, value, covered);
  }

  override get issuer(): Issuer {
    if (!this.#issuer) {
      const config = readAgentConfig(readConfig(this.made.config), this.name);
      const { id: tenantId, key_id: keyId = "", signing_key_file: root } = config.tenant;
      const identity = identityOf(config);
      this.#issuer = new Issuer({ tenantId, keyId, rootKey: root?.content, identity, clock: systemClock });
    }
    return this.#issuer;
  }
}

/** A POST to one of an agent's paired routes, signed for that route with `secret`, which may be another agent's. */
export function pairedPost(
  to: Site,
  secret: Uint8Array,
  route: string,
  value: unknown,
  covered: Record<string, string> = {},
): Promise<Answered> {
  const isExternal = /mint-root|delegations/.test(route);
  const url = (isExternal ? to.made.url : to.made.loopback_url) + route;
  const body = asBytes(value);
  const init = post(body, signPairing(secret, { path: new URL(url).pathname, headers: covered, body }, Date.now()));
  return answered(isExternal ? to.fetch(route, init) : fetch(url, init));
}

/** Sends SIGHUP, and waits until the sidecar has taken it. */
export async function reload(site: Site): Promise<void> {
  const count = (): number => site.log.split("the configuration was reloaded").length;
  const before = count();
  site.process?.kill("SIGHUP");
  await eventually(() => count() > before);
}

export function bearer(secret: string): Record<string, string> {
  return { authorization: `Bearer ${secret}` };
}
