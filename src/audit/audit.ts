import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import type { LineSink } from "./sink.ts";

export type AuditFields = Record<string, string | number | boolean | readonly string[] | undefined>;

export interface AuditEvent extends AuditFields {
  event_type: "mint" | "dispatch" | "receive" | "respond" | "a2a_ingress" | "a2a_egress" | "access" | "invitation";
  result: "success" | "failure" | "accepted" | "rejected" | "failed" | "canceled";
}

const MAX_DETAIL_LENGTH = 512;

export function failureFields(refusal: Refusal): AuditFields {
  return { failure_code: refusal.code, failure_detail: refusal.detail?.slice(0, MAX_DETAIL_LENGTH) };
}

/** The record of who did what under which authority. Events never hold a token, a proof or a message body. */
export class Audit {
  constructor(
    /** Undefined when the sink is `none`. */
    private readonly sink: LineSink | undefined,
    private readonly clock: Clock,
  ) {}

  get writable(): boolean {
    return !this.sink?.failing;
  }

  /** Nothing new starts while it could not be recorded. */
  assertWritable(): void {
    if (!this.writable) throw new Refusal("ERR_AUDIT_UNAVAILABLE");
  }

  /** Resolves to whether the events reached the sink. It never rejects. */
  record(...events: AuditEvent[]): Promise<boolean> {
    if (!this.sink) return Promise.resolve(true);
    const start = `{"timestamp_unix_seconds":${this.clock.now() / 1000},`;
    let lines = "";
    for (const event of events) lines += `${start}${JSON.stringify(event).slice(1)}\n`;
    return this.sink.append(lines);
  }

  /** Milliseconds since a reading of `Clock.elapsed`, as `latency_ms` gives them. */
  latencySince(started: number): number {
    return Math.round((this.clock.elapsed() - started) * 1000) / 1000;
  }
}
