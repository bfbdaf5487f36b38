import type { SharedContexts } from "../ownership.ts";
import { Script, type Valkey } from "./client.ts";

/** Answers the context's owner. Writing a key again takes away the expiry that an earlier release gave it. */
const CLAIM = new Script(
  "refuse when full",
  `local owner, key = args[1], prefix .. 'context:' .. args[2]
  local holder = redis.call('GET', key)
  -- An id is new only if the server cannot have evicted it.
  if not holder and not string.find(redis.call('INFO', 'memory'), '\\nmaxmemory_policy:noeviction', 1, true) then
    return redis.error_reply('UNFIT set maxmemory-policy noeviction')
  end
  redis.call('SET', key, holder or owner)
  return holder or owner`,
);

/** The owners of contexts, for `unary` replicas without a database. They are never forgotten. */
export class ValkeyContexts implements SharedContexts {
  constructor(private readonly valkey: Valkey) {}

  async claimContext(owner: string, contextId: string): Promise<string> {
    return (await this.valkey.runOnState(CLAIM, [owner, contextId])) as string;
  }
}
