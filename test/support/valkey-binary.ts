import { existsSync, mkdirSync, mkdtempSync, readdirSync, renameSync, rmSync } from "node:fs";
import { dirname, join } from "node:path";

const CACHE = join(import.meta.dir, "../../node_modules/.cache/valkey");
/** Older Debian releases have no Valkey, and their Redis 7 does all that we need. */
const DEBIAN_FLAVOURS = ["valkey", "redis"];
const DEBIAN_LIBRARIES = ["libjemalloc2", "liblzf1", "libatomic1"];

export interface ServerBinary {
  path: string;
  env: Record<string, string>;
}

function succeeds(command: string[], cwd: string, failures: string[]): boolean {
  const { success, stderr } = Bun.spawnSync(command, { cwd, stdout: "ignore" });
  if (!success) failures.push(`${command.slice(0, 3).join(" ")}: ${stderr.toString().trim().split("\n").at(-1)}`);
  return success;
}

function installedIn(folder: string): ServerBinary | undefined {
  const path = ["bin/valkey-server", "usr/bin/valkey-server", "usr/bin/redis-server"]
    .map((name) => join(folder, name))
    .find((candidate) => existsSync(candidate));
  if (!path) return undefined;
  const libraries = join(folder, "usr/lib", `${process.arch === "arm64" ? "aarch64" : "x86_64"}-linux-gnu`);
  return { path, env: existsSync(libraries) ? { LD_LIBRARY_PATH: libraries } : {} };
}

function fromCondaForge(work: string, target: string, failures: string[]): boolean {
  const command = [
    "micromamba",
    "create",
    "-y",
    "-q",
    "-p",
    target,
    "--override-channels",
    "-c",
    "conda-forge",
    "valkey-server",
  ];
  return Bun.which("micromamba") !== null && succeeds(command, work, failures);
}

/** Keeps apt's lists in the work folder, so that it needs no root and no earlier `apt-get update`. */
function fromDebian(work: string, target: string, failures: string[]): boolean {
  if (!Bun.which("apt-get") || !Bun.which("dpkg")) return false;
  mkdirSync(join(work, "lists/partial"), { recursive: true });
  const options = ["-qq", "-o", `Dir::State::Lists=${join(work, "lists")}`, "-o", `Dir::Cache=${work}`];
  const apt = (...words: string[]): boolean => succeeds(["apt-get", ...words, ...options], work, failures);
  return (
    apt("update") &&
    DEBIAN_FLAVOURS.some((name) => apt("download", `${name}-server`, `${name}-tools`, ...DEBIAN_LIBRARIES)) &&
    readdirSync(work)
      .filter((name) => name.endsWith(".deb"))
      .every((name) => succeeds(["dpkg", "-x", name, target], work, failures))
  );
}

/** The cache appears complete or not at all, so test runs may install side by side. */
function install(): ServerBinary {
  const failures: string[] = [];
  mkdirSync(dirname(CACHE), { recursive: true });
  for (const source of [fromCondaForge, fromDebian]) {
    const work = mkdtempSync(`${CACHE}-`);
    try {
      if (source(work, join(work, "root"), failures)) renameSync(join(work, "root"), CACHE);
    } catch (error) {
      failures.push(String(error));
    } finally {
      rmSync(work, { recursive: true, force: true });
    }
    const binary = installedIn(CACHE);
    if (binary) return binary;
  }
  const advice = "These tests need Valkey, or Redis 7, built with TLS. Install valkey-server, or set VALKEY_SERVER.";
  throw new Error([advice, ...failures].join("\n"));
}

/** Finds a server, or installs one under node_modules. */
export function serverBinary(): ServerBinary {
  const path = process.env.VALKEY_SERVER || Bun.which("valkey-server") || Bun.which("redis-server");
  return path ? { path, env: {} } : (installedIn(CACHE) ?? install());
}
