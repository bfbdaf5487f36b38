import { isObject, type JsonObject } from "../../lib/json/admit.ts";

const RESULT = /^(success|failure|accepted|rejected|failed|canceled)$/;
/** A larger timestamp must be in another unit, such as milliseconds. */
const LAST_SECOND = 1e11;

/** One line of an audit file. The file may come from another organization, so every field is type-checked. */
export class RecordedEvent {
  private constructor(
    readonly line: string,
    private readonly fields: JsonObject,
    readonly type: string,
    readonly timeMs: number,
  ) {}

  static parse(line: string): RecordedEvent | undefined {
    if (!line.startsWith("{")) return undefined;
    try {
      const fields: unknown = JSON.parse(line);
      if (!isObject(fields)) return undefined;
      const { event_type: type, result, timestamp_unix_seconds: seconds } = fields;
      const isDated = typeof seconds === "number" && seconds >= 0 && seconds < LAST_SECOND;
      if (typeof type !== "string" || !isDated || typeof result !== "string" || !RESULT.test(result)) return undefined;
      if (!Number.isSafeInteger(fields.hop_index ?? 0)) return undefined;
      return new RecordedEvent(line, fields, type, Math.round(seconds * 1000));
    } catch {
      return undefined;
    }
  }

  text(name: string): string | undefined {
    const value = this.fields[name];
    return typeof value === "string" && value !== "" ? value : undefined;
  }

  get hopIndex(): number | undefined {
    return (this.fields.hop_index ?? undefined) as number | undefined;
  }

  get latencyMs(): number | undefined {
    const { latency_ms: ms } = this.fields;
    return typeof ms === "number" && Number.isFinite(ms) ? ms : undefined;
  }

  /** How many calls it stands for. */
  get count(): number {
    const { count } = this.fields;
    return this.type === "refusals" && Number.isSafeInteger(count) ? Math.max(1, count as number) : 1;
  }

  get isRetained(): boolean {
    return this.fields.retained === true;
  }

  get isA2aError(): boolean {
    return this.text("result_kind") === "error";
  }

  get isFailure(): boolean {
    return !/^(success|accepted)$/.test(this.text("result") ?? "");
  }

  /** Whether it records a failure, an A2A error, the agent's refusal or a bad receipt. */
  get isTrouble(): boolean {
    return (
      this.isFailure ||
      this.isA2aError ||
      this.text("agent_decision_action") === "refuse" ||
      this.badReceipt !== undefined
    );
  }

  get badReceipt(): string | undefined {
    const verdict = this.text("terminal_attestation_verification");
    return verdict === "verified" ? undefined : verdict;
  }

  get code(): string | undefined {
    return this.text("failure_code") ?? this.text("error_category");
  }

  /** The code with which a peer refused what we sent. */
  get peerCode(): string | undefined {
    return /^the peer answered HTTP \d+ (ERR_\w+)/.exec(this.text("failure_detail") ?? "")?.[1];
  }

  get actor(): string | undefined {
    return this.text("actor_spiffe_id");
  }

  get isInbound(): boolean {
    return (
      this.type === "receive" || this.type === "a2a_ingress" || this.type === "respond" || this.type === "refusals"
    );
  }

  get sender(): string | undefined {
    return this.isInbound ? (this.text("presenter_spiffe_id") ?? this.text("caller")) : this.actor;
  }

  get receiver(): string | undefined {
    return this.isInbound ? this.actor : (this.text("caveat_audience") ?? this.text("destination"));
  }
}

/** The last segment of a SPIFFE ID. Any other name is short already. */
export function shortName(name: string): string {
  return name.startsWith("spiffe://") && !name.endsWith("*") ? name.slice(name.lastIndexOf("/") + 1) : name;
}
