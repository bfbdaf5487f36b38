// A caller may name a context that the agent already has for someone else, and that the sidecar has forgotten or never
// knew. So a context that is not on record as the caller's reaches the agent under a private id, derived from the caller
// and the id that it chose. The caller only ever sees its own id.

import type { Answer } from "../a2a/answer.ts";
import { contextIdsIn, mapContextIds } from "../a2a/context-ids.ts";
import type { A2aOperation } from "../a2a/operation.ts";
import type { Reply } from "../a2a/reply.ts";
import { shortenHistory } from "../a2a/shorten-history.ts";
import { sha256 } from "../identity/keys.ts";
import { parseExact } from "../lib/json/exact.ts";
import { jsonBytes } from "../lib/json/text.ts";
import type { OwnershipStore } from "../store/ownership.ts";

/** The third group of every private id. Replies without it need not be looked into. */
const MARK = "-8aac-";
const HYPHEN = 0x2d;

/** A context as its caller names it, and as the agent does. */
export interface ContextNames {
  chosenId: string;
  privateId: string;
}

/** A version 8 UUID (RFC 9562 §5.8), because agents keep context ids in UUID columns. Stored ids rest on this formula. */
export function privateContextId(owner: string, chosenId: string): string {
  const hex = sha256(JSON.stringify(["context", owner, chosenId]));
  return `${hex.slice(0, 8)}-${hex.slice(8, 12)}${MARK}8${hex.slice(12, 15)}-${hex.slice(15, 27)}`;
}

function textOf(bytes: Uint8Array): Buffer {
  return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
}

/** Some random UUIDs have the mark as their fourth group. Only after a third group does another hyphen follow. */
function mayNamePrivateContext(json: Uint8Array): boolean {
  const text = textOf(json);
  for (let at = text.indexOf(MARK); at >= 0; at = text.indexOf(MARK, at + 1))
    if (text[at + MARK.length + 4] === HYPHEN) return true;
  return false;
}

/** The operation as the agent is to see it. */
export function withPrivateContext(operation: A2aOperation, { chosenId, privateId }: ContextNames): A2aOperation {
  const rename = (id: string): string => (id === chosenId ? privateId : id);
  const written = parseExact(textOf(operation.bytes).toString());
  return {
    ...operation,
    request: mapContextIds(operation.request, rename),
    bytes: jsonBytes(mapContextIds(written, rename)),
  };
}

/** Gives one caller's private contexts their chosen ids back. */
export class ChosenContextIds {
  /** By the agent's id. It is kept for the whole call, so that a stream asks the store once. */
  readonly #known = new Map<string, string>();

  constructor(
    private readonly records: Pick<OwnershipStore, "contexts">,
    private readonly owner: string,
    named?: ContextNames,
  ) {
    if (named) this.#known.set(named.privateId, named.chosenId);
  }

  /** A chosen id may be much longer than a private one, so old messages are left out where a reply would pass `maxBytes`. */
  inAnswer(answer: Answer, maxBytes: number): Answer | Promise<Answer> {
    const { reply, events } = answer;
    if (events) return { ...answer, events: this.#inEvents(events, maxBytes) };
    return mayNamePrivateContext(reply.bytes)
      ? this.#inReply(reply, maxBytes).then((shown) => ({ ...answer, reply: shown }))
      : answer;
  }

  /** For the body of a push notification. */
  async inText(json: string): Promise<string> {
    return json.includes(MARK) ? JSON.stringify(await this.#inJson(parseExact(json))) : json;
  }

  async *#inEvents(events: AsyncIterable<Reply> | Iterable<Reply>, maxBytes: number): AsyncGenerator<Reply> {
    for await (const event of events) yield mayNamePrivateContext(event.bytes) ? this.#inReply(event, maxBytes) : event;
  }

  async #inReply(reply: Reply, maxBytes: number): Promise<Reply> {
    const given = parseExact(textOf(reply.bytes).toString()) as { result?: unknown };
    const value = await this.#inJson(given);
    if (value === given) return reply;
    shortenHistory(value.result, reply.bytes.length + this.#growthOf(given) - maxBytes);
    return { ...reply, bytes: jsonBytes(value), result: this.#renamed(reply.result), written: value.result };
  }

  /** Gives `value` itself if it names no private context of this caller's. */
  async #inJson<Value>(value: Value): Promise<Value> {
    const known = this.#known;
    const named = [...contextIdsIn(value)].filter((id) => id.includes(MARK));
    const unknown = named.filter((id) => !known.has(id));
    const records = unknown.length > 0 ? await this.records.contexts(unknown) : [];
    for (const id of unknown) known.set(id, id);
    for (const { id, owner, chosenId } of records) if (owner === this.owner && chosenId) known.set(id, chosenId);
    return named.some((id) => known.get(id) !== id) ? this.#renamed(value) : value;
  }

  /** How many bytes the chosen ids add. It is worked out first, because the renamed JSON could be many times the limit. */
  #growthOf(value: unknown): number {
    const longer = this.#known
      .entries()
      .map(([id, chosenId]) => [id, jsonBytes(chosenId).length - jsonBytes(id).length] as const);
    const growthById = new Map(longer.filter(([, bytes]) => bytes > 0));
    let growth = 0;
    if (growthById.size === 0) return growth;
    mapContextIds(value, (id) => {
      growth += growthById.get(id) ?? 0;
      return id;
    });
    return growth;
  }

  #renamed<Value>(value: Value): Value {
    return mapContextIds(value, (id) => this.#known.get(id) ?? id);
  }
}
