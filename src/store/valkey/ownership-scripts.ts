import { OPEN_STATES, TASK_STATES } from "../../a2a/objects.ts";
import { Script } from "./client.ts";

/**
 * The scripts behind `ValkeyOwnershipStore`; docs/guides/replicas.md lists their keys. `task:ID` and `context:ID` alone say who
 * owns an id. An owner's other keys only order and count, and are never believed against those two.
 *
 * A task's entry is its state's number (one digit), its time (`TIME_DIGITS`) and its context. Its members in the
 * owner's index are a scope, its time and its id, so that every page is one range in byte order.
 */

export const TIME_DIGITS = 16;
/** In a scope, this matches every state that ListTasks shows. */
export const ANY_STATE = "*";
/** The most expired tasks that one script removes, so that it does not block the server for long. */
const SWEEP_TASKS = 200;

const OPEN = OPEN_STATES.map((state) => TASK_STATES.indexOf(state)).join("");
const NOT_OPEN = TASK_STATES.flatMap((state, number) => (OPEN_STATES.includes(state) ? [] : number)).join("");

const COMMON = `
  -- An id is new only if the server cannot have evicted it.
  local function requireNoEviction()
    if not string.find(redis.call('INFO', 'memory'), '\\nmaxmemory_policy:noeviction', 1, true) then
      error({err = 'UNFIT set maxmemory-policy noeviction'})
    end
  end
  local function lastScore(key)
    return tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2])
  end
  local function expireWith(scores, ...)
    local last = lastScore(scores)
    if not last then return end
    for _, key in ipairs({scores, ...}) do redis.call('PEXPIREAT', key, math.ceil(last)) end
  end`;

/** Lua helpers for one owner's tasks. The script must define `owner` first. */
const OWNER_TASKS = `
  local entries, index = prefix .. 'task-entries:' .. owner, prefix .. 'task-index:' .. owner
  local expiries, open = prefix .. 'task-expiries:' .. owner, prefix .. 'open-tasks:' .. owner
  local function scope(state, context)
    return state .. (context == '' and '' or redis.sha1hex(context)) .. ':'
  end
  local function split(entry)
    return string.sub(entry, 1, 1), string.sub(entry, 2, ${TIME_DIGITS + 1}), string.sub(entry, ${TIME_DIGITS + 2})
  end
  local function members(id, entry)
    local state, at, context = split(entry)
    local all = {scope(state, '') .. at .. id}
    if state == '0' then return all end
    all[2] = scope('${ANY_STATE}', '') .. at .. id
    if context ~= '' then all[3], all[4] = scope(state, context) .. at .. id, scope('${ANY_STATE}', context) .. at .. id end
    return all
  end
  local function forget(id)
    local entry = redis.call('HGET', entries, id)
    if entry then redis.call('ZREM', index, unpack(members(id, entry))) end
    redis.call('HDEL', entries, id)
    redis.call('ZREM', expiries, id)
    redis.call('ZREM', open, id)
    if redis.call('GET', prefix .. 'task:' .. id) == owner then redis.call('DEL', prefix .. 'task:' .. id) end
  end
  local function sweep()
    local due = redis.call('ZRANGE', expiries, '-inf', now, 'BYSCORE', 'LIMIT', 0, ${SWEEP_TASKS})
    for _, id in ipairs(due) do forget(id) end
    return #due == ${SWEEP_TASKS}
  end
  local function settle()
    local owners, openUntil = prefix .. 'open-owners', lastScore(open)
    if openUntil then redis.call('ZADD', owners, openUntil, owner) else redis.call('ZREM', owners, owner) end
    expireWith(expiries, entries, index, open)
    expireWith(owners)
  end`;

/** Answers 1 if the context is the owner's. Scores have microseconds, to keep the order of use. */
export const CLAIM_CONTEXT = new Script(
  "refuse when full",
  `local owner, id, retention, cap = args[1], args[2], tonumber(args[3]), tonumber(args[4])
  ${COMMON}
  local key, owned = prefix .. 'context:' .. id, prefix .. 'contexts:' .. owner
  local holder = redis.call('GET', key)
  if holder and holder ~= owner then return 0 end
  if not holder then
    requireNoEviction()
    redis.call('ZREMRANGEBYSCORE', owned, '-inf', now - 1)
    redis.call('ZREM', owned, id)
    if redis.call('ZCARD', owned) >= cap then
      local oldest = prefix .. 'context:' .. redis.call('ZPOPMIN', owned)[1]
      if redis.call('GET', oldest) == owner then redis.call('DEL', oldest) end
    end
  end
  redis.call('SET', key, owner, 'PXAT', now + retention)
  redis.call('ZADD', owned, now + retention + time[2] % 1000 / 1000, id)
  expireWith(owned)
  return 1`,
);

/** Answers the owner and the entry, or nothing. */
export const READ_TASK = new Script(
  "run when full",
  `local owner = redis.call('GET', prefix .. 'task:' .. args[1])
  local entry = owner and redis.call('HGET', prefix .. 'task-entries:' .. owner, args[1])
  return entry and {owner, entry} or {}`,
);

/** Answers 1 if the task is the owner's. At the cap, an open task goes only if the owner has no other kind. */
export const RECORD_TASK = new Script(
  "refuse when full",
  `local owner, id, state, at, context = args[1], args[2], args[3], args[4], args[5]
  local updatedAt, retention, cap = tonumber(args[6]), tonumber(args[7]), tonumber(args[8])
  ${COMMON}
  ${OWNER_TASKS}
  local function oldestIn(states)
    local oldest, oldestAt
    for one in string.gmatch(states, '.') do
      local member = redis.call('ZRANGE', index, '[' .. one .. ':', '(' .. one .. ';', 'BYLEX', 'LIMIT', 0, 1)[1]
      local memberAt = member and tonumber(string.sub(member, 3, ${TIME_DIGITS + 2}))
      if member and (not oldest or memberAt < oldestAt) then
        oldest, oldestAt = string.sub(member, ${TIME_DIGITS + 3}), memberAt
      end
    end
    return oldest
  end

  local holder = redis.call('GET', prefix .. 'task:' .. id)
  if holder and holder ~= owner then return 0 end
  local known = holder and redis.call('HGET', entries, id)
  if known and state == '0' then return 1 end
  if known and context == '' then context = select(3, split(known)) end
  if not holder then requireNoEviction() end
  forget(id)
  sweep()
  if not known and redis.call('HLEN', entries) >= cap then
    local oldest = oldestIn('${NOT_OPEN}') or oldestIn('${OPEN}')
    if oldest then forget(oldest) end
  end
  local entry, expiry = state .. at .. context, math.max(now, updatedAt) + retention
  redis.call('SET', prefix .. 'task:' .. id, owner, 'PXAT', expiry)
  redis.call('HSET', entries, id, entry)
  redis.call('ZADD', expiries, expiry, id)
  for _, member in ipairs(members(id, entry)) do redis.call('ZADD', index, 0, member) end
  if string.find('${OPEN}', state, 1, true) then redis.call('ZADD', open, expiry, id) end
  settle()
  return 1`,
);

export const FORGET_TASK = new Script(
  "run when full",
  `local owner = redis.call('GET', prefix .. 'task:' .. args[1])
  if not owner then return 0 end
  ${COMMON}
  ${OWNER_TASKS}
  forget(args[1])
  settle()
  return 1`,
);

/** Answers the total and the pairs of id and entry, or nothing if it had tasks to forget and must be run again. */
export const PAGE_TASKS = new Script(
  "run when full",
  `local owner, state, context, since, after, limit = args[1], args[2], args[3], args[4], args[5], args[6]
  ${COMMON}
  ${OWNER_TASKS}
  local stale = sweep()
  local start = scope(state, context)
  local low, high = '[' .. start .. since, '(' .. start .. '~'
  local from = after == '' and high or '(' .. start .. after
  local found = {}
  for _, member in ipairs(redis.call('ZRANGE', index, from, low, 'BYLEX', 'REV', 'LIMIT', 0, limit)) do
    local id = string.sub(member, #start + ${TIME_DIGITS + 1})
    local entry = redis.call('HGET', entries, id)
    if entry and redis.call('GET', prefix .. 'task:' .. id) == owner then
      found[#found + 1] = {id, entry}
    else
      redis.call('ZREM', index, member)
      forget(id)
      stale = true
    end
  end
  if not stale then return {redis.call('ZLEXCOUNT', index, low, high), found} end
  settle()
  return {}`,
);

export const OPEN_OWNERS = new Script(
  "run when full",
  `redis.call('ZREMRANGEBYSCORE', prefix .. 'open-owners', '-inf', now)
  return redis.call('ZRANGE', prefix .. 'open-owners', 0, -1)`,
);

/** Takes or renews a lock for so many milliseconds, or releases it for 0. Answers 0 if it is another's. */
export const HOLD_LOCK = new Script(
  "run when full",
  `local key, token, lease = prefix .. 'lock:' .. args[1], args[2], args[3]
  local holder = redis.call('GET', key)
  if holder and holder ~= token then return 0 end
  if lease == '0' then redis.call('DEL', key) else redis.call('SET', key, token, 'PX', lease) end
  return 1`,
);
