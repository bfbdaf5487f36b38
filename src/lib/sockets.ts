// Bun's server shows no connection until a whole request has arrived, and can close none that is silent. So this file
// asks Linux about the process's descriptors. It never closes one: it shuts the socket down, and Bun then closes it.
import { existsSync, readdirSync, readFileSync } from "node:fs";

const [AF_INET, AF_INET6, IPPROTO_TCP, TCP_INFO, TCP_ESTABLISHED, SHUT_RDWR] = [2, 10, 6, 11, 1, 2];
/** Offsets in `struct tcp_info` of the milliseconds since data was last sent and last received. */
const [LAST_DATA_SENT, LAST_DATA_RECEIVED] = [44, 52];

/** A TCP connection that one of our listeners accepted. */
export interface AcceptedSocket {
  fd: number;
  /** The other side's IP address, written as Bun writes it. */
  address: string;
  port: number;
  /** How long no data has passed in either direction. */
  silentMs: number;
}

function loadLibc() {
  const { dlopen } = require("bun:ffi") as typeof import("bun:ffi");
  const address = { args: ["i32", "ptr", "ptr"], returns: "i32" } as const;
  return dlopen("libc.so.6", {
    getsockname: address,
    getpeername: address,
    getsockopt: { args: ["i32", "i32", "i32", "ptr", "ptr"], returns: "i32" },
    shutdown: { args: ["i32", "i32"], returns: "i32" },
    inet_ntop: { args: ["i32", "ptr", "ptr", "u32"], returns: "ptr" },
  }).symbols;
}

let loaded: ReturnType<typeof loadLibc> | undefined;

function libc(): ReturnType<typeof loadLibc> {
  loaded ??= loadLibc();
  return loaded;
}

/** How many descriptors this process may have open. Undefined outside Linux, or while it has none left to ask with. */
export function descriptorLimit(): number | undefined {
  try {
    return Number(/^Max open files +(\d+)/m.exec(readFileSync("/proc/self/limits", "utf8"))?.[1]) || undefined;
  } catch {
    return undefined;
  }
}

export function isDescriptorOpen(fd: number): boolean {
  return existsSync(`/proc/self/fd/${fd}`);
}

function openDescriptors(limit: number): number[] {
  try {
    return readdirSync("/proc/self/fd").map(Number);
  } catch {
    // Listing them takes one more, so all of them are open.
    return Array.from({ length: limit }, (_, fd) => fd);
  }
}

/** The established connections to the local `port`. `limit` is the last known `descriptorLimit`. */
export function acceptedSockets(port: number, limit: number): AcceptedSocket[] {
  const { getsockname, getpeername, getsockopt, inet_ntop } = libc();
  const [name, info, text, length] = [Buffer.alloc(128), Buffer.alloc(64), Buffer.alloc(64), new Uint32Array(1)];
  const sizeOf = (buffer: Buffer): Uint32Array => length.fill(buffer.length);
  const [ipv4, ipv6] = [name.subarray(4), name.subarray(8)];
  return openDescriptors(limit).flatMap((fd) => {
    if (getsockname(fd, name, sizeOf(name)) !== 0 || name.readUInt16BE(2) !== port) return [];
    const family = name.readUInt16LE(0);
    if (family !== AF_INET && family !== AF_INET6) return [];
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, info, sizeOf(info)) !== 0 || info[0] !== TCP_ESTABLISHED) return [];
    if (getpeername(fd, name, sizeOf(name)) !== 0) return [];
    inet_ntop(family, family === AF_INET ? ipv4 : ipv6, text, text.length);
    return {
      fd,
      address: text.toString("latin1", 0, text.indexOf(0)),
      port: name.readUInt16BE(2),
      silentMs: Math.min(info.readUInt32LE(LAST_DATA_SENT), info.readUInt32LE(LAST_DATA_RECEIVED)),
    };
  });
}

/** Call it in the same turn of the event loop as `acceptedSockets`, before the descriptor can be another socket's. */
export function shutDown({ fd }: AcceptedSocket): void {
  libc().shutdown(fd, SHUT_RDWR);
}
