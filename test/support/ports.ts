// Ports for the servers that tests start. A test often needs the number long before it listens, or needs a port on
// which nothing ever listens, so finding a port that is free right now is not enough: it must also be reserved.

/**
 * Linux gives out 32768 to 60999 to outgoing connections and to servers that ask for port 0, and `init` picks from
 * 10000 to 29999. Neither knows of our reservations, so tests use the ranges that both leave alone.
 */
const RANGES = [
  [30_000, 32_767],
  [61_000, 65_535],
] as const;
const PORTS = RANGES.flatMap(([first, last]) => Array.from({ length: last - first + 1 }, (_, at) => first + at));

const socket = { data: (): void => {} };
const reservations: Bun.UnixSocketListener<undefined>[] = [];

/**
 * Reserves `port` if no other test has it and nothing listens on it. The reservation is a socket in Linux's abstract
 * namespace (unix(7)): only one process can bind a name, and the kernel frees it however that process ends.
 */
export function reservePort(port: number): boolean {
  let reservation: Bun.UnixSocketListener<undefined> | undefined;
  try {
    reservation = Bun.listen({ unix: `\0aac-sidecar-test-port-${port}`, socket });
    Bun.listen({ hostname: "127.0.0.1", port, exclusive: true, socket }).stop(true);
  } catch (error) {
    reservation?.stop(true);
    if ((error as NodeJS.ErrnoException).code === "EADDRINUSE") return false;
    throw error;
  }
  reservation.unref();
  reservations.push(reservation);
  return true;
}

/** A port that no other test gets, in any worker or run on this machine, for as long as this test file runs. */
export function freePort(): number {
  const start = Math.floor(Math.random() * PORTS.length);
  const port = [...PORTS.slice(start), ...PORTS.slice(0, start)].find(reservePort);
  if (port === undefined) throw new Error("Every port for tests is taken. Wait for another test run to end.");
  return port;
}

/** The flags that give `init` a reserved port wherever `flags` would leave the choice to it. */
export function portFlags(flags: readonly string[]): string[] {
  const has = (flag: string): boolean => flags.includes(flag);
  const hasExternalPort = has("--listen") || (has("--url") && !has("--behind-proxy"));
  return [
    ...(hasExternalPort ? [] : ["--listen", `${freePort()}`]),
    ...(has("--loopback-port") ? [] : ["--loopback-port", `${freePort()}`]),
    ...(has("--handler") ? [] : ["--handler", `http://127.0.0.1:${freePort()}/a2a/v1`]),
  ];
}
