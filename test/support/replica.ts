import { cpSync } from "node:fs";
import { join } from "node:path";
import { eventually, freePort, tempFolder } from "./binary.ts";
import { type Answered, answered } from "./messages.ts";
import { Site } from "./site.ts";

/** A copy of a site's folder, on ports of its own. Its public address stays the site's, as behind a load balancer. */
export class Replica extends Site {
  static of(site: Site): Replica {
    const folder = join(tempFolder(), site.name);
    const [external, loopback] = [freePort(), freePort()];
    cpSync(site.folder, folder, { recursive: true });
    const replica = new Replica(site.name, folder, {
      ...site.made,
      config: join(folder, "sidecar-config.yaml"),
      url: `https://127.0.0.1:${external}`,
      loopback_url: `http://127.0.0.1:${loopback}`,
    });
    replica.binary = site.binary;
    return replica.edit(({ sidecar }) => Object.assign(sidecar, { external_port: external, loopback_port: loopback }));
  }

  readiness(): Promise<Answered> {
    return answered(fetch(`${this.made.loopback_url}/readyz`));
  }

  async ready(): Promise<this> {
    await eventually(async () => (await this.readiness()).status === 200);
    return this;
  }
}

/** Starts them at the same moment, and waits until all are ready. */
export async function startReplicas(...replicas: Replica[]): Promise<void> {
  await Promise.all(replicas.map(async (replica) => (await replica.start()).ready()));
}
