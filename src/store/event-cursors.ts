// A cursor is an event's id: the log's name, the event's number and the event's random tag. A log that is put back from a
// backup or a snapshot gives out the same numbers again, and nothing in it says so. The tag shows whether a number still
// means the event that the reader saw. Events from before tags existed have none, and neither has the start of a log.
import { Refusal } from "../lib/errors.ts";
import type { Transaction } from "./database.ts";

/** The type of the row that `restore` writes. It is numbered above every event that the backup can be missing. */
export const RESTORED = "restored";

export interface EventPosition {
  id: number;
  tag: string | null;
}

/** A log's name, and the last event that it has dropped. */
export interface LogStart extends EventPosition {
  name: string;
}

export function cursorAt({ name }: LogStart, { id, tag }: EventPosition): string {
  return tag ? `${name}-${id}-${tag}` : `${name}-${id}`;
}

/** Throws unless every event that the cursor's holder has not seen comes after it. */
export async function positionOf(tx: Transaction, cursor: string, start: LogStart): Promise<EventPosition> {
  const [, name, number, tag = null] = /^([0-9a-f]{12})-(\d{1,15})(?:-([0-9a-f]{12}))?$/.exec(cursor) ?? [];
  const id = Number(number);
  if (name !== start.name) throw refusal("is not a cursor from this sidecar", 400);
  if (id < start.id) throw refusal("later events have passed a2a.tasks.retention", 410);
  if (id === start.id && tag === start.tag) return { id, tag };
  const sql = "SELECT id, tag, type FROM events WHERE id >= ? ORDER BY id LIMIT 1";
  const next = await tx.get<EventPosition & { type: string }>(sql, id);
  if (next && (next.id === id ? next.tag === tag : id > start.id && next.type === RESTORED)) return { id, tag };
  throw refusal("names an event that this sidecar does not have, as its state was put back to an earlier time", 410);
}

function refusal(problem: string, status: number): Refusal {
  return new Refusal("ERR_INVALID_REQUEST", `after: ${problem}; leave it out to start at the oldest event`, { status });
}
