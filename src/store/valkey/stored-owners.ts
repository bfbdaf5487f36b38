// Reads the owners that an agent has in Valkey, for `state import`. Release 0.1.0 kept tasks there as well as contexts.
import { Script, type Valkey } from "./client.ts";

/** A task's entry is its state's number (one digit), its time plus `TIME_OFFSET` (16 digits), and its context. */
const TIME_END = 17;
const TIME_OFFSET = 1e15;

/** Answers the next cursor, and for each key of one kind its id, its owner, the time that it has left and its entry. */
const SCAN = new Script(
  "run when full",
  `local kind, found = prefix .. args[1] .. ':', {}
  local page = redis.call('SCAN', args[2], 'MATCH', kind .. '*', 'COUNT', 200)
  for _, key in ipairs(page[2]) do
    local id, owner = string.sub(key, #kind + 1), redis.call('GET', key)
    local entry = owner and redis.call('HGET', prefix .. 'task-entries:' .. owner, id)
    if owner then found[#found + 1] = {id, owner, redis.call('PTTL', key), entry or ''} end
  end
  return {page[1], found}`,
);

type Found = [id: string, owner: string, leftMs: number, entry: string];

/** Pages of rows for the table `contexts` or `tasks`, with the owner's name as `owner`. Throws `ValkeyError`. */
export async function* storedOwners(
  valkey: Valkey,
  table: "contexts" | "tasks",
  usedAt: (leftMs: number) => number,
): AsyncGenerator<Record<string, string | number>[]> {
  let cursor = "0";
  do {
    const [next, found] = (await valkey.run(SCAN, [table.slice(0, -1), cursor])) as [string, Found[]];
    cursor = next;
    yield found.map(([id, owner, leftMs, entry]) => ({
      id,
      owner,
      used_at: usedAt(leftMs),
      ...(table === "tasks" && {
        state: Number(entry[0] ?? 0),
        updated_at: entry ? Number(entry.slice(1, TIME_END)) - TIME_OFFSET : 0,
        context_id: entry.slice(TIME_END),
      }),
    }));
  } while (cursor !== "0");
}
