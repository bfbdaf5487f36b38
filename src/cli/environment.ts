/** Bun queues requests beyond 256 in flight unless this is set when the process starts. */
const REQUEST_CAP = "BUN_CONFIG_MAX_HTTP_REQUESTS";
const MAX_REQUESTS = "65000";

/** Variables by which the runtime would take other roots, a proxy, debugging output or code. */
const MEDDLING = /^(BUN_|NODE_|JSC_|SSL_CERT_|SSLKEYLOGFILE$|OPENSSL_|(HTTPS?|ALL|NO)_PROXY$)/i;

/** How to run this same program again. */
export function selfCommand(): [string, ...string[]] {
  return Bun.main.startsWith("/$bunfs/") ? [process.execPath] : [process.execPath, ...process.execArgv, Bun.main];
}

/** Starts the program afresh, before any key is read, unless its environment is already one that changes nothing. */
export function ensureCleanEnvironment(args: readonly string[]): void {
  const { env } = process;
  if (env.BUN_OPTIONS) {
    process.stderr.write("aac-sidecar: BUN_OPTIONS is set, and could expose keys or load code. Unset it.\n");
    process.exit(1);
  }
  const names = Object.keys(env);
  const kept = names.filter((name) => !MEDDLING.test(name));
  if (env[REQUEST_CAP] === MAX_REQUESTS && kept.length === names.length - 1) return;
  const command = selfCommand();
  const clean = Object.fromEntries(kept.map((name) => [name, env[name]]));
  process.execve?.(command[0], [...command, ...args], { ...clean, [REQUEST_CAP]: MAX_REQUESTS });
}
