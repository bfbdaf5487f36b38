import { fromCondaForge, fromDebian, type Program, programIn, unpacked } from "./debian.ts";

/** Older Debian releases have no Valkey, and their Redis 7 does all that we need. */
const FLAVOURS = ["valkey", "redis"];
const SERVERS = FLAVOURS.map((name) => `${name}-server`);
const DEBIAN_LIBRARIES = ["libjemalloc2", "liblzf1", "libatomic1"];
const ADVICE = "Install valkey-server, or Redis 7, built with TLS, or set VALKEY_SERVER.";

/** Finds a server, or installs one under node_modules. */
export function serverBinary(): Program {
  const path = process.env.VALKEY_SERVER || SERVERS.map((name) => Bun.which(name)).find(Boolean);
  if (path) return { path, env: {} };
  const debian = FLAVOURS.map((name) => fromDebian(`${name}-server`, `${name}-tools`, ...DEBIAN_LIBRARIES));
  return programIn(unpacked("valkey", [fromCondaForge("valkey-server"), ...debian], ADVICE), ...SERVERS);
}
