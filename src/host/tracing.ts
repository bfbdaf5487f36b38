import type { Config } from "../config/load.ts";
import { HttpClient, networkErrorName } from "../http/client.ts";
import { Lifetime } from "../lib/lifetime.ts";
import type { Log } from "../telemetry/log.ts";
import type { Tracer } from "../telemetry/tracer.ts";

const TRACES_PATH = "/v1/traces";
const EXPORT_TIMEOUT_MS = 5000;

/** Loads OpenTelemetry and makes the tracer, if `sidecar.telemetry.otlp_endpoint` is set. */
export async function openTracer({ sidecar, agent }: Config, log: Log): Promise<Tracer | undefined> {
  const { otlp_endpoint: endpoint, otlp_ca_file: roots } = sidecar.telemetry;
  if (!endpoint) return undefined;
  const { OtlpTracer } = await import("../telemetry/otlp-tracer.ts");
  const url = new URL(endpoint);
  if (!url.pathname.endsWith(TRACES_PATH)) url.pathname = url.pathname.replace(/\/+$/, "") + TRACES_PATH;
  const connect = { ca: (roots ?? sidecar.tls_ca_file)?.content };
  const http = new HttpClient();
  const headers = { "content-type": "application/x-protobuf" };

  const post = async (body: Uint8Array): Promise<void> => {
    const lifetime = new Lifetime().endAfter(EXPORT_TIMEOUT_MS, () => new DOMException("", "TimeoutError"));
    try {
      const response = await http.request(url.href, connect, { headers, body }, lifetime).catch((error: unknown) => {
        throw new Error(networkErrorName(error));
      });
      await response.body?.cancel();
      if (!response.ok) throw new Error(`the collector answered HTTP ${response.status}`);
    } finally {
      lifetime.release();
    }
  };
  return new OtlpTracer({ site: agent.spiffe_id, post, log });
}
