import { cpSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parse } from "yaml";
import { eventually, freePort, tempFolder } from "./binary.ts";
import { example } from "./docs.ts";
import { type Answered, answered, type Json } from "./messages.ts";
import { Site } from "./site.ts";
import type { ValkeyServer } from "./valkey.ts";

/** A copy of a site that has never run, on ports of its own, which shares a Valkey server as the manual says. */
export class Replica extends Site {
  /** `settings` adds to `replay_protection`. The defaults are a brief quarantine, and timeouts that a busy machine meets. */
  static of(site: Site, server: ValkeyServer, settings: Json = {}): Replica {
    const folder = join(tempFolder(), site.name);
    const [external, loopback] = [freePort(), freePort()];
    cpSync(site.folder, folder, { recursive: true });
    writeFileSync(join(folder, "outbound-ca.pem"), server.caPem);
    return new Replica(site.name, folder, {
      ...site.made,
      config: join(folder, "sidecar-config.yaml"),
      url: `https://127.0.0.1:${external}`,
      loopback_url: `http://127.0.0.1:${loopback}`,
    }).edit((config) => {
      Object.assign(config.sidecar, {
        external_port: external,
        loopback_port: loopback,
        tls_ca_file: "outbound-ca.pem",
      });
      config.replay_protection = {
        ...parse(example("docs/guides/replicas.md", "replay")).replay_protection,
        url: server.url,
        connect_timeout_ms: 10_000,
        operation_timeout_ms: 10_000,
        cold_start_quarantine_seconds: 0,
        ...settings,
      };
    });
  }

  readiness(): Promise<Answered> {
    return answered(fetch(`${this.made.loopback_url}/readyz`));
  }

  async ready(): Promise<this> {
    await eventually(async () => (await this.readiness()).status === 200);
    return this;
  }
}

/** Starts them, and waits for the quarantine to end. */
export async function startReplicas(...replicas: Replica[]): Promise<void> {
  await Promise.all(replicas.map(async (replica) => (await replica.start()).ready()));
}
