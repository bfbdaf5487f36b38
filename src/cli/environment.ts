import { existsSync } from "node:fs";
import { basename } from "node:path";

/** Variables that Bun reads only when the process starts. */
const RUNTIME_SETTINGS: Record<string, string> = {
  // Otherwise it queues requests beyond 256 in flight.
  BUN_CONFIG_MAX_HTTP_REQUESTS: "65000",
  // This is not a memory limit. It makes garbage collection as frequent on a large host as on one with 1 GiB.
  BUN_JSC_forceRAMSize: String(2 ** 30),
};

/** Variables that could give Bun other TLS roots, a proxy, debugging output or code to load. */
const UNSAFE_VARIABLES = /^(BUN_|NODE_|JSC_|SSL_CERT_|SSLKEYLOGFILE$|OPENSSL_|(HTTPS?|ALL|NO)_PROXY$)/i;

/** How to run this same program again. */
export function selfCommand(): [string, ...string[]] {
  return Bun.main.startsWith("/$bunfs/") ? [process.execPath] : [process.execPath, ...process.execArgv, Bun.main];
}

/** The open descriptors that arguments name, as a shell's `<(command)` does. */
function descriptorsIn(args: readonly string[]): number[] {
  const named = args.flatMap((arg) => /(?<=^|=)\/(?:dev|proc\/self)\/fd\/\d{1,3}$/.exec(arg)?.[0] ?? []);
  return named.filter(existsSync).map((path) => Number(basename(path)));
}

/** Bun's `execve` closes every descriptor above stderr, so a command that needs one runs as a child instead. */
async function runAsChild(command: string[], env: NodeJS.ProcessEnv, descriptors: readonly number[]): Promise<never> {
  const length = Math.max(2, ...descriptors) - 2;
  const more = Array.from({ length }, (_, index) => (descriptors.includes(index + 3) ? index + 3 : "ignore"));
  const child = Bun.spawn(command, { env, stdio: ["inherit", "inherit", "inherit", ...more] });
  for (const signal of ["SIGTERM", "SIGINT", "SIGHUP"] as const) process.on(signal, () => child.kill(signal));
  process.exit(await child.exited);
}

/** Re-executes the program with a clean environment, before any key is read, unless it already has one. */
export async function ensureCleanEnvironment(args: readonly string[]): Promise<void> {
  const { env } = process;
  if (env.BUN_OPTIONS) {
    process.stderr.write("aac-sidecar: BUN_OPTIONS is set, and could expose keys or load code. Unset it.\n");
    process.exit(1);
  }
  const names = Object.keys(env);
  const kept = names.filter((name) => !UNSAFE_VARIABLES.test(name));
  const settings = Object.entries(RUNTIME_SETTINGS);
  if (settings.every(([name, value]) => env[name] === value) && kept.length + settings.length === names.length) return;
  const command = selfCommand();
  const clean = { ...Object.fromEntries(kept.map((name) => [name, env[name]])), ...RUNTIME_SETTINGS };
  const descriptors = descriptorsIn(args);
  if (descriptors.length === 0) process.execve?.(command[0], [...command, ...args], clean);
  await runAsChild([...command, ...args], clean, descriptors);
}
