import type { Route } from "./metrics.ts";

export type SpanAttributes = Record<string, string | number | undefined>;

/** The span of one call. */
export interface CallSpan {
  /** The header that makes the next hop's span a child of this one. */
  traceparent: string;
  describe(attributes: SpanAttributes): void;
  fail(code: string): void;
  end(): void;
}

/** Makes spans. This file imports no library, so that a sidecar that exports none loads none. */
export interface Tracer {
  start(route: Route, traceparent: string | undefined): CallSpan;
  /** Sends the spans that are still waiting. */
  close(): Promise<void>;
}

/** The trace id in a valid `traceparent` (W3C Trace Context §3.2). */
export function traceIdOf(traceparent: string | undefined): string | undefined {
  return traceparent?.slice(3, 35);
}
