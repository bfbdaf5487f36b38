import type { Clock } from "../lib/clock.ts";
import { Refusal } from "../lib/errors.ts";
import { printableJson } from "../lib/printable.ts";
import type { AuditEvent } from "./events.ts";
import type { LineSink } from "./sink.ts";

/** The record of who did what under which authority. Events never hold a token, a proof or a message body. */
export class Audit {
  constructor(
    /** Undefined when the sink is `none`. */
    private readonly sink: LineSink | undefined,
    private readonly clock: Clock,
    /** Sees every event, even when the sink is `none`. */
    private readonly onEvent: (event: AuditEvent) => void = () => {},
    /** The members that every event has, as JSON with a comma after each. */
    private readonly common: string = "",
    /** Shared by the audits of all agents. */
    private readonly followers = new Set<(lines: string) => void>(),
  ) {}

  /** An audit whose events name an added agent. */
  forAgent(name: string | undefined): Audit {
    return name === undefined
      ? this
      : new Audit(this.sink, this.clock, this.onEvent, `"agent":${JSON.stringify(name)},`, this.followers);
  }

  /** Passes every later event to `follower` too, whatever the sink is, until the returned function is called. */
  follow(follower: (lines: string) => void): () => void {
    this.followers.add(follower);
    return () => this.followers.delete(follower);
  }

  get writable(): boolean {
    return !this.sink?.failing;
  }

  /** Nothing new starts while it could not be recorded. */
  assertWritable(): void {
    if (!this.writable) throw new Refusal("ERR_AUDIT_UNAVAILABLE");
  }

  /** Resolves to whether the events reached the sink. It never rejects. */
  record(...events: AuditEvent[]): Promise<boolean> {
    for (const event of events) this.onEvent(event);
    if (!this.sink && this.followers.size === 0) return Promise.resolve(true);
    const start = `{"timestamp_unix_seconds":${this.clock.now() / 1000},${this.common}`;
    let lines = "";
    for (const event of events) lines += `${start}${printableJson(event).slice(1)}\n`;
    for (const follower of this.followers) follower(lines);
    return this.sink?.append(lines) ?? Promise.resolve(true);
  }
}
