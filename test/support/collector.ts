import { onCleanUp } from "./binary.ts";

export interface CollectedSpan {
  traceId: string;
  id: string;
  parentId: string;
  name: string;
  kind: number;
  isError: boolean;
  /** Those whose values are strings. */
  attributes: Record<string, string>;
}

/** One protobuf message, read by field number without a schema. */
class Message {
  readonly #fields: [number: number, value: Buffer | number][] = [];

  constructor(bytes: Buffer = Buffer.alloc(0)) {
    let at = 0;
    const varint = (): number => {
      let value = 0;
      for (let scale = 1; ; scale *= 128) {
        const byte = bytes.readUInt8(at++);
        value += (byte & 127) * scale;
        if (byte < 128) return value;
      }
    };
    while (at < bytes.length) {
      const tag = varint();
      const wireType = tag & 7;
      if (wireType === 0) this.#fields.push([tag >> 3, varint()]);
      else {
        const length = wireType === 2 ? varint() : wireType === 1 ? 8 : 4;
        this.#fields.push([tag >> 3, bytes.subarray(at, at + length)]);
        at += length;
      }
    }
  }

  messages(field: number): Message[] {
    return this.#fields.flatMap(([number, value]) => (number === field ? [new Message(value as Buffer)] : []));
  }

  text(field: number, encoding: BufferEncoding = "utf8"): string {
    return (this.#value(field) as Buffer | undefined)?.toString(encoding) ?? "";
  }

  number(field: number): number {
    return (this.#value(field) as number | undefined) ?? 0;
  }

  #value(field: number): Buffer | number | undefined {
    return this.#fields.find(([number]) => number === field)?.[1];
  }
}

/** The field numbers are those of OTLP's `ExportTraceServiceRequest` and the messages in it. */
function spansIn(request: Message): CollectedSpan[] {
  const spans = request.messages(1).flatMap((resource) => resource.messages(2).flatMap((scope) => scope.messages(2)));
  return spans.map((span) => ({
    traceId: span.text(1, "hex"),
    id: span.text(2, "hex"),
    parentId: span.text(4, "hex"),
    name: span.text(5),
    kind: span.number(6),
    attributes: Object.fromEntries(span.messages(9).map((pair) => [pair.text(1), pair.messages(2)[0]?.text(1) ?? ""])),
    isError: span.messages(15)[0]?.number(3) === 2,
  }));
}

/** Takes spans over OTLP/HTTP on loopback. */
export class Collector {
  readonly spans: CollectedSpan[] = [];
  /** Every byte that it was sent, headers included. */
  received = "";
  /** With any other status than 200, it keeps nothing. */
  status = 200;
  readonly port: number;

  constructor() {
    const accept = async (request: Request): Promise<Response> => {
      if (request.headers.get("content-type") !== "application/x-protobuf") return new Response(null, { status: 415 });
      const body = Buffer.from(await request.bytes());
      this.received += JSON.stringify(request.headers) + body.toString("latin1");
      if (this.status === 200) this.spans.push(...spansIn(new Message(body)));
      return new Response(null, { status: this.status });
    };
    const server = Bun.serve({ hostname: "127.0.0.1", port: 0, routes: { "/v1/traces": { POST: accept } } });
    onCleanUp(() => void server.stop(true));
    this.port = server.port ?? 0;
  }
}
