import { MAX_AHEAD_SECONDS, type Proof } from "../../authority/proof.ts";
import { CLAIM_RETENTION_MS, type ReplayGuard } from "../../authority/replay.ts";
import { sha256 } from "../../identity/keys.ts";
import { type Clock, unixSeconds } from "../../lib/clock.ts";
import { type ErrorCode, Refusal } from "../../lib/errors.ts";
import { keyPrefix, Script, type Valkey, ValkeyError, type ValkeyTrouble } from "./client.ts";

/** How far the server's clock may be ahead of ours before it could forget a proof that we still accept. */
const CLOCK_MARGIN_MS = 30_000;

const CODES: Record<ValkeyTrouble, ErrorCode> = {
  down: "ERR_REPLAY_AUTHORITY_UNAVAILABLE",
  timeout: "ERR_REPLAY_AUTHORITY_TIMEOUT",
  full: "ERR_REPLAY_AUTHORITY_SATURATED",
  refused: "ERR_REPLAY_AUTHORITY_INCOMPATIBLE",
};

/**
 * An epoch is a period in which the server has lost no claim. A new one starts when the server is emptied, restarted
 * (a new run id), promoted (a new replication id) or evicts a key. The last three are checked because a snapshot or a
 * replica can hold the epoch's key without its latest claims. An epoch starts at the later of our time and the
 * server's, so that one slow clock cannot shorten the quarantine. One that lies ahead of both was begun by a wrong clock,
 * and begins again. With no digest, the script only reports readiness,
 * by making a write.
 *
 * After a failover, an old primary that still runs would go on taking claims that the new one never sees. So a server that
 * has ever had a replica, or has been one, must stop taking writes when it loses its replicas.
 */
const CLAIM = new Script(
  "read when full",
  `local digest, ourNow, quarantine, ahead = args[1], tonumber(args[2]), tonumber(args[3]), tonumber(args[4])
  local issuedAt, keepUntil = tonumber(args[5]), tonumber(args[6])
  local epochKey = (args[7] == '' and prefix or args[7]) .. 'epoch'
  local info = redis.call('INFO', 'server', 'memory', 'stats', 'replication', 'cluster')
  local function fact(name)
    local _, last = string.find(info, '\\n' .. name .. ':', 1, true)
    return last and string.match(info, '^[^\\r]+', last + 1) or error({err = 'UNFIT INFO does not give ' .. name})
  end
  if fact('role') ~= 'master' then return redis.error_reply('READONLY it is a replica; name the primary') end
  if fact('cluster_enabled') ~= '0' then return redis.error_reply('UNFIT set cluster-enabled no') end
  if fact('maxmemory_policy') ~= 'noeviction' then return redis.error_reply('UNFIT set maxmemory-policy noeviction') end
  if now >= keepUntil then return redis.error_reply('UNFIT its clock is ahead of ours; synchronize them') end

  local server = fact('run_id') .. ' ' .. fact('master_replid') .. ' ' .. fact('evicted_keys')
  local epoch = redis.call('HMGET', epochKey, 'server', 'began', 'replicated')
  local isReplicated = epoch[3] or fact('repl_backlog_active') ~= '0' or string.find(fact('master_replid2'), '[^0]')
  if isReplicated and not epoch[3] then redis.call('HSET', epochKey, 'replicated', 1) end
  if isReplicated and not string.find(info, '\\nmin_slaves_good_slaves:', 1, true) then
    return redis.error_reply('UNFIT it has had replicas, so set min-replicas-to-write')
  end
  local began = epoch[1] == server and tonumber(epoch[2])
  if not began or began > math.max(now, ourNow) + ${CLOCK_MARGIN_MS} then
    began = math.max(now, ourNow)
    redis.call('HSET', epochKey, 'server', server, 'began', began)
  end
  local knownSince = (math.floor((began + ahead) / 1000) + 1) * 1000
  local opensAt = math.max(began + quarantine, knownSince)
  if ourNow < opensAt then return {'quarantined', opensAt - ourNow} end
  if digest == '' then
    redis.call('HSET', epochKey, 'checked', now)
    return {'ready'}
  end

  if issuedAt < knownSince then return {'unknown'} end
  local key = prefix .. 'proof:' .. digest
  if redis.call('EXISTS', key) == 1 then return {'used'} end
  redis.call('SET', key, '', 'PXAT', math.max(now + ${CLAIM_RETENTION_MS}, keepUntil))
  return {'claimed'}`,
);

interface ValkeyReplayOptions {
  quarantineMs: number;
  clock: Clock;
  /**
   * The SPIFFE ID of the site's first agent, whose epoch all of its agents use. The others connect only at their first
   * request, so an epoch of their own would begin, with a quarantine, just when they are needed.
   */
  site?: string;
}

/**
 * Claims in Valkey, shared by the replicas of one receiver.
 *
 * A proof that was used before the epoch began can be dated inside it, because proofs may be up to 30 s ahead of our
 * clock. Proofs dated in those first seconds are therefore refused too. A quarantine under 30 s lowers both limits.
 */
export class ValkeyReplay implements ReplayGuard {
  readonly #aheadMs: number;

  constructor(
    private readonly valkey: Valkey,
    private readonly options: ValkeyReplayOptions,
  ) {
    this.#aheadMs = Math.min(options.quarantineMs, MAX_AHEAD_SECONDS * 1000);
    // A new server's quarantine runs from when we reach it, and not from the first call.
    valkey.onConnect(() => void this.ready());
  }

  async ready(): Promise<boolean> {
    const now = unixSeconds(this.options.clock);
    return this.#ask("", now, now).then(
      ([verdict]) => verdict === "ready",
      (error: unknown) => Refusal.from(error).code === CODES.full,
    );
  }

  async claim({ presenter, jti, issuedAt, expiresAt }: Proof): Promise<void> {
    if (issuedAt * 1000 > this.options.clock.now() + this.#aheadMs) {
      throw new Refusal(
        "ERR_DPOP_TIME",
        "its issue time is further ahead of the receiver's clock than replay_protection.cold_start_quarantine_seconds",
      );
    }
    const [verdict, waitMs] = await this.#ask(sha256(`${presenter} ${jti}`, "base64url"), issuedAt, expiresAt);
    switch (verdict) {
      case "claimed":
        return;
      case "used":
        throw new Refusal("ERR_DPOP_REPLAY");
      case "unknown":
        throw new Refusal("ERR_DPOP_REPLAY", "it was issued before the receiver's record of proofs begins");
      case "quarantined":
        throw new Refusal("ERR_REPLAY_AUTHORITY_QUARANTINED", null, {
          retryAfterSeconds: Math.max(1, Math.ceil(Number(waitMs) / 1000)),
        });
      default:
        throw new Refusal("ERR_REPLAY_AUTHORITY_INCOMPATIBLE");
    }
  }

  async #ask(digest: string, issuedAt: number, expiresAt: number): Promise<unknown[]> {
    const { clock, quarantineMs, site } = this.options;
    const keepUntil = expiresAt * 1000 + CLOCK_MARGIN_MS;
    try {
      const args = [digest, Math.floor(clock.now()), quarantineMs, this.#aheadMs, issuedAt * 1000, keepUntil];
      const reply = await this.valkey.run(CLAIM, [...args, site ? keyPrefix(site) : ""]);
      return Array.isArray(reply) ? reply : [];
    } catch (cause) {
      const trouble = cause instanceof ValkeyError ? cause.trouble : "down";
      throw new Refusal(CODES[trouble], trouble === "full" ? "the Valkey server's maxmemory" : null, { cause });
    }
  }
}
