import { type Clock, sleep } from "../lib/clock.ts";
import { type AcceptedSocket, acceptedSockets, descriptorLimit, isDescriptorOpen, shutDown } from "../lib/sockets.ts";
import type { Log } from "../telemetry/log.ts";
import { NEAR, type UsageMonitor } from "./usage.ts";

/** Idle connections may hold this share of the process's descriptors. Their memory sets the second bound. */
const SHARE_OF_DESCRIPTORS = 1 / 4;
const MAX_IDLE = 16_384;
/** A look that finds nothing to close is followed by a pause this many times as long, so a busy sidecar spends little on it. */
const PAUSE_FACTOR = 50;
/** After connections were closed, they are looked at this often, for this long. */
const [ALERT_EVERY_MS, ALERT_MS] = [2, 5000];
const WARN_EVERY_MS = 60_000;

type Remote = Pick<AcceptedSocket, "address" | "port">;

/** The `count` connections to close. The address that has the most gives up its most silent one, again and again. */
export function connectionsToClose(idle: readonly AcceptedSocket[], count: number): AcceptedSocket[] {
  return [...Map.groupBy(idle, ({ address }) => address).values()]
    .flatMap((own) => own.sort((a, b) => a.silentMs - b.silentMs).map((socket, rank) => ({ socket, rank })))
    .sort((a, b) => b.rank - a.rank || b.socket.silentMs - a.socket.silentMs)
    .slice(0, count)
    .map(({ socket }) => socket);
}

/**
 * Keeps idle connections from using up the descriptors that calls need. A connection is idle unless it carries the call
 * of a verified caller, so one that has sent nothing, or half of a request, is idle too. It works only on Linux.
 */
export class IdleConnectionLimit {
  #descriptors = descriptorLimit();
  #pausedUntil = 0;
  #warnAt = 0;

  constructor(
    private readonly port: number,
    /** The other ends of the connections that carry a verified caller's call. */
    private readonly inUse: () => Remote[],
    private readonly usage: UsageMonitor,
    private readonly log: Log,
    private readonly clock: Clock,
  ) {}

  /** Resolves once the idle connections have stayed within the limit for a while. */
  async enforce(): Promise<void> {
    // Whoever was cut off comes back in a burst, which must be met before it has taken every descriptor.
    for (let calmAt = 0; ; await sleep(this.clock, ALERT_EVERY_MS)) {
      if (this.#closeExcess()) calmAt = this.clock.elapsed() + ALERT_MS;
      if (this.clock.elapsed() >= calmAt) return;
    }
  }

  #closeExcess(): boolean {
    this.#descriptors = descriptorLimit() ?? this.#descriptors;
    if (!this.#descriptors) return false;
    const limit = Math.min(Math.floor(this.#descriptors * SHARE_OF_DESCRIPTORS), MAX_IDLE);
    const began = this.clock.elapsed();
    // Linux gives out the lowest free number, so the descriptors cannot run out while this one is free.
    const isDue = began >= this.#pausedUntil ? isDescriptorOpen(Math.floor(NEAR * limit)) : isDescriptorOpen(2 * limit);
    if (!isDue) return false;
    const keyOf = ({ address, port }: Remote): string => `${address} ${port}`;
    const inUse = new Set(this.inUse().map(keyOf));
    const idle = acceptedSockets(this.port, this.#descriptors).filter((socket) => !inUse.has(keyOf(socket)));
    this.usage.note({ name: "idle_connections", used: idle.length, limit });
    if (idle.length <= limit) {
      this.#pausedUntil = began + (this.clock.elapsed() - began) * PAUSE_FACTOR;
      return false;
    }
    // Closing more than the excess leaves room for newcomers until the next look.
    const closed = connectionsToClose(idle, idle.length - Math.floor((limit * 3) / 4));
    for (const socket of closed) shutDown(socket);
    if (began >= this.#warnAt) {
      this.#warnAt = began + WARN_EVERY_MS;
      this.log.warn("idle connections are being closed, as there are too many", {
        limit,
        most_from: closed[0]?.address,
      });
    }
    return true;
  }
}
