import { Counter, Gauge, Histogram, Registry } from "prom-client";

export type Route = "a2a" | "dispatch" | "mirror" | "receive" | "chain_start" | "forward";

/** Prometheus metrics. Every label comes from a fixed set, never from a caller. */
export class Metrics {
  readonly #registry = new Registry();
  readonly #calls = new Counter({
    name: "aac_calls_total",
    help: "Calls answered, by route and by error code or ok",
    labelNames: ["route", "code", "agent"],
    registers: [this.#registry],
  });
  readonly #latency = new Histogram({
    name: "aac_call_duration_seconds",
    help: "Time from a call's arrival to its answer, or to the start of its stream",
    labelNames: ["route"],
    buckets: [0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300],
    registers: [this.#registry],
  });

  /** The calls of the site's first agent have no `agent` label. */
  observe(route: Route, code: string, latencyMs: number, agent?: string): void {
    this.#calls.inc(agent === undefined ? { route, code } : { route, code, agent });
    this.#latency.observe({ route }, latencyMs / 1000);
  }

  /** A gauge that is read at each scrape. With `label`, `read` gives one value for each of that label's values. */
  gauge(name: string, help: string, read: () => number | Record<string, number>, label?: string): void {
    new Gauge({
      name,
      help,
      labelNames: label ? [label] : [],
      registers: [this.#registry],
      collect() {
        const reading = read();
        this.reset();
        if (typeof reading === "number") this.set(reading);
        else for (const [key, value] of Object.entries(reading)) this.labels(key).set(value);
      },
    });
  }

  async response(): Promise<Response> {
    return new Response(await this.#registry.metrics(), { headers: { "content-type": this.#registry.contentType } });
  }
}
