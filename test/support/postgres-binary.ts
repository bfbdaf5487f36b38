import { existsSync, readdirSync, realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import { fromCondaForge, fromDebian, libraryEnv, type Source, unpacked } from "./debian.ts";

const ADVICE = "Install PostgreSQL 14 or later, or set POSTGRES_BIN to the folder that holds initdb and postgres.";

export interface PostgresPrograms {
  /** The folder that holds `initdb` and `postgres`. */
  folder: string;
  env: Record<string, string>;
  /** The folder that they were unpacked into, unless they are installed. */
  root?: string;
}

/** The server's package has the release in its name, and needs libraries that a stock system lacks. */
const debianServer: Source = fromDebian((apt) => {
  const dependencies = (name: string): string[] =>
    [...apt("apt-cache", "depends", name).matchAll(/^ +Depends: ([\w.+-]+)$/gm)].map((match) => match[1] as string);
  const server = dependencies("postgresql").find((name) => /^postgresql-\d+$/.test(name)) ?? "postgresql";
  const planned = apt("apt-get", "install", "--simulate", "--no-install-recommends", server);
  // LLVM and its solver serve only the JIT compiler, and are most of the download.
  const libraries = [...planned.matchAll(/^Inst (lib(?!llvm|z3)\S+)/gm)].map((match) => match[1] as string);
  return [server, server.replace("-", "-client-"), ...libraries];
});

/** Debian keeps the programs of each release in a folder of their own, which is not on the PATH. */
function folderBelow(root: string): string | undefined {
  const releases = join(root, "usr/lib/postgresql");
  const folders = existsSync(releases) ? readdirSync(releases).map((name) => join(releases, name, "bin")) : [];
  return [...folders.reverse(), join(root, "bin")].find((folder) => existsSync(join(folder, "initdb")));
}

export function programsBelow(root: string): PostgresPrograms {
  const folder = folderBelow(root);
  if (!folder) throw new Error(`${root} holds no initdb. Remove that folder, and run the tests again.`);
  return { folder, env: libraryEnv(root), root };
}

/** Finds the server's programs, or unpacks them under node_modules. */
export function postgresPrograms(): PostgresPrograms {
  const onPath = Bun.which("initdb");
  const folder = process.env.POSTGRES_BIN || (onPath ? dirname(realpathSync(onPath)) : folderBelow("/"));
  if (folder) return { folder, env: {} };
  return programsBelow(unpacked("postgresql", [debianServer, fromCondaForge("postgresql")], ADVICE));
}
