import { Refusal } from "../lib/errors.ts";
import type { Bucket, Rate, RateCounts } from "../store/rate-counts.ts";
import type { UsageMonitor } from "./usage.ts";

export interface RateLimits {
  total?: Rate;
  per_caller?: Rate;
  per_organization?: Rate;
}

/** Counts one new message, or throws `ERR_RATE_LIMITED` and counts nothing. */
export async function chargeMessage(
  counts: RateCounts,
  limits: RateLimits,
  principal: { name: string; organization: string; account: string; rate?: Rate },
  usage: UsageMonitor,
): Promise<void> {
  const { total, per_organization, per_caller } = limits;
  const buckets: Bucket[] = [];
  if (total) buckets.push({ ...total, setting: "access.rate_limits.total", key: "total" });
  if (per_organization)
    buckets.push({
      ...per_organization,
      setting: "access.rate_limits.per_organization",
      key: `organization ${principal.organization}`,
    });
  if (principal.rate)
    buckets.push({ ...principal.rate, setting: "the API key's rate", key: `key ${principal.account}` });
  else if (per_caller) {
    buckets.push({
      ...per_caller,
      setting: "access.rate_limits.per_caller",
      key: `caller ${principal.name}`,
      // An organization that issues its own callers' names can open only so many buckets.
      group: principal.account === principal.organization ? principal.organization : undefined,
    });
  }
  const holders: Record<string, string> = {
    total: "all callers",
    [`organization ${principal.organization}`]: principal.organization,
  };
  for (const bucket of buckets) {
    const { key, count: limit, setting } = bucket;
    const holder = `from ${holders[key] ?? principal.name}`;
    bucket.onCharged = (used) => usage.note({ name: "rate", used, limit, holder, setting });
  }
  const refused = buckets.length > 0 ? await counts.charge(buckets) : undefined;
  if (refused) {
    const retryAfterSeconds = Math.max(1, Math.ceil(refused.waitMs / 1000));
    throw new Refusal("ERR_RATE_LIMITED", refused.full.setting, { retryAfterSeconds });
  }
}
