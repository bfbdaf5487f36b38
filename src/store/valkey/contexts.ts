import type { Retention, SharedContexts } from "../ownership.ts";
import { Script, type Valkey } from "./client.ts";

/**
 * Answers 1 if the context is the owner's. `context:ID` alone says who owns an id. `contexts:OWNER` only orders and
 * counts, and its scores have microseconds, to keep the order of use.
 */
const CLAIM = new Script(
  "refuse when full",
  `local owner, id, retention, cap = args[1], args[2], tonumber(args[3]), tonumber(args[4])
  local key, owned = prefix .. 'context:' .. id, prefix .. 'contexts:' .. owner
  local holder = redis.call('GET', key)
  if holder and holder ~= owner then return 0 end
  if not holder then
    -- An id is new only if the server cannot have evicted it.
    if not string.find(redis.call('INFO', 'memory'), '\\nmaxmemory_policy:noeviction', 1, true) then
      return redis.error_reply('UNFIT set maxmemory-policy noeviction')
    end
    redis.call('ZREMRANGEBYSCORE', owned, '-inf', now - 1)
    redis.call('ZREM', owned, id)
    if redis.call('ZCARD', owned) >= cap then
      local oldest = prefix .. 'context:' .. redis.call('ZPOPMIN', owned)[1]
      if redis.call('GET', oldest) == owner then redis.call('DEL', oldest) end
    end
  end
  redis.call('SET', key, owner, 'PXAT', now + retention)
  redis.call('ZADD', owned, now + retention + time[2] % 1000 / 1000, id)
  redis.call('PEXPIREAT', owned, math.ceil(tonumber(redis.call('ZRANGE', owned, -1, -1, 'WITHSCORES')[2])))
  return 1`,
);

/** The owners of contexts, for `unary` replicas without a database. They expire in the server, so none needs sweeping. */
export class ValkeyContexts implements SharedContexts {
  constructor(
    private readonly valkey: Valkey,
    private readonly retention: () => Retention,
  ) {}

  async claimContext(owner: string, contextId: string): Promise<boolean> {
    const { retentionMs, maxPerOwner } = this.retention();
    return (await this.valkey.runOnState(CLAIM, [owner, contextId, Math.ceil(retentionMs), maxPerOwner])) === 1;
  }
}
