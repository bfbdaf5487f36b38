import {
  defaultTextMapGetter,
  type Tracer as OtelTracer,
  ROOT_CONTEXT,
  SpanKind,
  SpanStatusCode,
} from "@opentelemetry/api";
import { ExportResultCode, W3CTraceContextPropagator } from "@opentelemetry/core";
import { ProtobufTraceSerializer } from "@opentelemetry/otlp-transformer";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { AlwaysOnSampler, BatchSpanProcessor, type SpanExporter, TracerProvider } from "@opentelemetry/sdk-trace";
import { messageOf } from "../lib/errors.ts";
import { VERSION } from "../lib/version.ts";
import type { Log } from "./log.ts";
import type { Route } from "./metrics.ts";
import type { CallSpan, Tracer } from "./tracer.ts";

const BATCHES = { scheduledDelayMillis: 1000, maxQueueSize: 8192 };
const MAX_ATTRIBUTE_CHARS = 256;
const OUTBOUND_ROUTES: readonly Route[] = ["dispatch", "mirror", "forward"];

export interface OtlpTracerOptions {
  /** The SPIFFE ID of the site's first agent, which tells one sidecar from another. */
  site: string;
  /** Sends one OTLP request in protobuf. It must end in bounded time, and throw if the collector did not take it. */
  post(body: Uint8Array): Promise<void>;
  log: Log;
}

/**
 * OpenTelemetry's own exporter would take its headers and TLS settings from the environment, which the sidecar never
 * does. So this one sends the library's encoding through our HTTP client. An outage is logged once.
 */
function exporterOf({ post, log }: OtlpTracerOptions): SpanExporter {
  let isFailing = false;
  return {
    async export(spans, done) {
      try {
        await post(ProtobufTraceSerializer.serializeRequest(spans) ?? new Uint8Array());
        if (isFailing) log.info("spans reach the collector again");
        isFailing = false;
      } catch (error) {
        if (!isFailing)
          log.warn("spans are being lost; check sidecar.telemetry.otlp_endpoint", { cause: messageOf(error) });
        isFailing = true;
      }
      done({ code: isFailing ? ExportResultCode.FAILED : ExportResultCode.SUCCESS });
    },
    shutdown: async () => {},
  };
}

/** Exports spans in batches. A collector that is slow or away loses spans, and never delays a call. */
export class OtlpTracer implements Tracer {
  readonly #provider: TracerProvider;
  readonly #tracer: OtelTracer;
  readonly #propagator = new W3CTraceContextPropagator();

  constructor(options: OtlpTracerOptions) {
    this.#provider = new TracerProvider({
      resource: resourceFromAttributes({
        "service.name": "aac-sidecar",
        "service.version": VERSION,
        "aac.site": options.site,
      }),
      // A caller must not be able to keep its calls out of our traces by marking them as not sampled.
      sampler: new AlwaysOnSampler(),
      spanLimits: { attributeValueLengthLimit: MAX_ATTRIBUTE_CHARS },
      spanProcessors: [new BatchSpanProcessor({ ...BATCHES, exporter: exporterOf(options) })],
    });
    this.#tracer = this.#provider.getTracer("aac-sidecar", VERSION);
  }

  start(route: Route, traceparent: string | undefined): CallSpan {
    // `tracestate` is never read, because our member of it stands for a caller's authority and must stay on this host.
    const parent = this.#propagator.extract(ROOT_CONTEXT, { traceparent }, defaultTextMapGetter);
    const kind = OUTBOUND_ROUTES.includes(route) ? SpanKind.CLIENT : SpanKind.SERVER;
    const span = this.#tracer.startSpan(route, { kind, attributes: { "aac.route": route } }, parent);
    const { traceId, spanId } = span.spanContext();
    return {
      traceparent: `00-${traceId}-${spanId}-01`,
      describe(attributes) {
        span.setAttributes(attributes);
        if (attributes["rpc.method"]) span.updateName(`${route} ${attributes["rpc.method"]}`);
      },
      fail(code) {
        span.setAttribute("error.type", code).setStatus({ code: SpanStatusCode.ERROR });
      },
      end: () => span.end(),
    };
  }

  async close(): Promise<void> {
    // The exporter has already logged why spans could not be sent.
    await this.#provider.shutdown().catch(() => {});
  }
}
