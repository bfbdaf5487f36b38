import { writeFileSync } from "node:fs";
import { parse } from "yaml";
import { example } from "./docs.ts";
import type { Json } from "./messages.ts";
import { Replica } from "./replica.ts";
import type { Site } from "./site.ts";
import type { ValkeyServer } from "./valkey.ts";

/**
 * A replica that uses a Valkey server as the manual says. `settings` adds to `replay_protection`. The defaults are a
 * brief quarantine, and timeouts that a busy machine meets.
 */
export function valkeyReplica(site: Site, server: ValkeyServer, settings: Json = {}): Replica {
  const replica = Replica.of(site);
  writeFileSync(replica.path("outbound-ca.pem"), server.caPem);
  return replica.edit((config) => {
    config.sidecar.tls_ca_file = "outbound-ca.pem";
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
