import type * as Prometheus from "prom-client";

type Library = typeof Prometheus;

export type Route = "a2a" | "dispatch" | "mirror" | "receive" | "chain_start" | "forward";

type Reading = number | Record<string, number>;

/** A scrape must not wait long for a database that is away. */
const READ_TIMEOUT_MS = 2000;

function library(): Library {
  return require("prom-client");
}

/** Undefined if the reading fails or is late. */
async function attempt(read: () => Reading | Promise<Reading>): Promise<Reading | undefined> {
  const { promise: late, resolve } = Promise.withResolvers<undefined>();
  const timer = setTimeout(resolve, READ_TIMEOUT_MS);
  try {
    return await Promise.race([read(), late]);
  } catch {
    return undefined;
  } finally {
    clearTimeout(timer);
  }
}

/**
 * Prometheus metrics. Every label comes from a fixed set, never from a caller. The library brings several of the
 * runtime's modules with it, so it is loaded by the first count or scrape and does not delay the start.
 */
export class Metrics {
  #registry: Prometheus.Registry | undefined;
  readonly #declared: (() => unknown)[] = [];
  readonly #calls = this.#declare(
    ({ Counter }, registers) =>
      new Counter({
        name: "aac_calls_total",
        help: "Calls answered, by route and by error code or ok",
        labelNames: ["route", "code", "agent"],
        registers,
      }),
  );
  readonly #latency = this.#declare(
    ({ Histogram }, registers) =>
      new Histogram({
        name: "aac_call_duration_seconds",
        help: "Time from a call's arrival to its answer, or to the start of its stream",
        labelNames: ["route"],
        buckets: [0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300],
        registers,
      }),
  );

  /** The calls of the site's first agent have no `agent` label. */
  observe(route: Route, code: string, latencyMs: number, agent?: string): void {
    this.#calls().inc(agent === undefined ? { route, code } : { route, code, agent });
    this.#latency().observe({ route }, latencyMs / 1000);
  }

  /** A counter whose labels take these values. Every series starts at 0, so that its first increase shows in a rate. */
  counter<Label extends string>(
    name: string,
    help: string,
    labels: Record<Label, readonly string[]>,
  ): (labels: Record<Label, string>, by?: number) => void {
    const counter = this.#declare(({ Counter }, registers) => {
      const made = new Counter({ name, help, labelNames: Object.keys(labels), registers });
      let series: Record<string, string>[] = [{}];
      for (const [label, values] of Object.entries<readonly string[]>(labels)) {
        series = series.flatMap((others) => values.map((value) => ({ ...others, [label]: value })));
      }
      for (const one of series) made.inc(one, 0);
      return made;
    });
    return (chosen, by = 1) => counter().inc(chosen, by);
  }

  /**
   * A gauge that is read at each scrape. With `label`, `read` gives one value for each of that label's values. If `read`
   * fails, the scrape has no value for this gauge, and still has the others.
   */
  gauge(name: string, help: string, read: () => Reading | Promise<Reading>, label?: string): void {
    this.#declare(
      ({ Gauge }, registers) =>
        new Gauge({
          name,
          help,
          labelNames: label ? [label] : [],
          registers,
          async collect() {
            const reading = await attempt(read);
            this.reset();
            if (reading === undefined) this.remove({});
            else if (typeof reading === "number") this.set(reading);
            else for (const [key, value] of Object.entries(reading)) this.labels(key).set(value);
          },
        }),
    );
  }

  async response(): Promise<Response> {
    for (const metric of this.#declared) metric();
    const registry = this.#openRegistry();
    return new Response(await registry.metrics(), { headers: { "content-type": registry.contentType } });
  }

  #openRegistry(): Prometheus.Registry {
    this.#registry ??= new (library().Registry)();
    return this.#registry;
  }

  /** Gives a function that makes the metric when it is first called, and returns the same one from then on. */
  #declare<Metric>(make: (library: Library, registers: Prometheus.Registry[]) => Metric): () => Metric {
    let metric: Metric | undefined;
    const get = (): Metric => (metric ??= make(library(), [this.#openRegistry()]));
    this.#declared.push(get);
    return get;
  }
}
