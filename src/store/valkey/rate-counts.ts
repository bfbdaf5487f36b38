import { Refusal } from "../../lib/errors.ts";
import { type Bucket, MAX_CALLERS_PER_ORGANIZATION, MAX_WINDOW_SKEW_MS, type RateCounts } from "../rate-counts.ts";
import { Script, type Valkey } from "./client.ts";

/** Takes four arguments per bucket. Returns the number of a full bucket and its wait, or two zeros and each new count. */
const CHARGE = new Script(
  "refuse when full",
  `local charges, full, longest = {}, 0, 0
  for at = 1, #args, 4 do
    local name, count, window, group = args[at], tonumber(args[at + 1]), tonumber(args[at + 2]), args[at + 3]
    local members = group ~= '' and prefix .. 'rate-group:' .. group
    if members and redis.call('EXISTS', prefix .. 'rate:' .. name) == 0 then
      redis.call('ZREMRANGEBYSCORE', members, '-inf', now)
      if redis.call('ZCARD', members) >= ${MAX_CALLERS_PER_ORGANIZATION} then name = 'others ' .. group end
    end
    local key = prefix .. 'rate:' .. name
    local left = redis.call('PTTL', key)
    if left > window + ${MAX_WINDOW_SKEW_MS} then left = 0 end
    charges[#charges + 1] = {name = name, key = key, open = left > 0, endsAt = now + window, members = members}
    if left > longest and tonumber(redis.call('GET', key)) >= count then full, longest = #charges, left end
  end
  if full > 0 then return {full, longest} end
  local counts = {0, 0}
  for _, charge in ipairs(charges) do
    counts[#counts + 1] = charge.open and redis.call('INCR', charge.key) or 1
    if not charge.open then
      redis.call('SET', charge.key, 1, 'PXAT', charge.endsAt)
      if charge.members then
        redis.call('ZADD', charge.members, charge.endsAt, charge.name)
        redis.call('PEXPIREAT', charge.members, redis.call('ZRANGE', charge.members, -1, -1, 'WITHSCORES')[2])
      end
    end
  end
  return counts`,
);

/** Counts that replicas share. An organization's callers beyond the first thousand in a window share one bucket. */
export class ValkeyRateCounts implements RateCounts {
  constructor(private readonly valkey: Valkey) {}

  async charge(buckets: readonly Bucket[]): Promise<{ full: Bucket; waitMs: number } | undefined> {
    const args = buckets.flatMap(({ key, count, windowMs, group = "" }) => [key, count, Math.ceil(windowMs), group]);
    const [number, waitMs, ...counts] = (await this.valkey.runOnState(CHARGE, args)) as [number, number, ...number[]];
    for (const [at, used] of counts.entries()) buckets[at]?.onCharged?.(used);
    if (number === 0) return undefined;
    const full = buckets[number - 1];
    if (!full) throw new Refusal("ERR_STATE_STORE_UNAVAILABLE");
    return { full, waitMs };
  }
}
