import { existsSync, mkdirSync, mkdtempSync, readdirSync, renameSync, rmSync } from "node:fs";
import { join } from "node:path";

const CACHE = join(import.meta.dir, "../../node_modules/.cache");

/** Where Debian keeps this machine's libraries, below the root. */
const LIBRARIES = `usr/lib/${process.arch === "arm64" ? "aarch64" : "x86_64"}-linux-gnu`;

export interface Program {
  path: string;
  /** What it needs in its environment to run. */
  env: Record<string, string>;
}

/** Fills the new folder `target`, with `work` for scratch, or throws. `target` is then renamed to `final`. */
export type Source = (work: string, target: string, final: string) => void;

/** Gives the command's output. */
export function mustRun(command: string[], cwd: string): string {
  const { success, stdout, stderr } = Bun.spawnSync(command, { cwd, env: { ...process.env, LC_ALL: "C" } });
  if (!success) throw new Error(`${command.slice(0, 3).join(" ")}: ${stderr.toString().trim().split("\n").at(-1)}`);
  return stdout.toString();
}

/** Names packages, and may ask apt's programs which. */
type PackageChoice = (apt: (...command: string[]) => string) => string[];

/** Keeps apt's lists in the work folder, so that it needs no root and no earlier `apt-get update`. */
export function fromDebian(...packages: (string | PackageChoice)[]): Source {
  return (work, target) => {
    mkdirSync(join(work, "lists/partial"), { recursive: true });
    const options = ["-q", "-o", `Dir::State::Lists=${join(work, "lists")}`, "-o", `Dir::Cache=${work}`];
    const apt = (...command: string[]): string => mustRun([...command, ...options], work);
    apt("apt-get", "update");
    apt("apt-get", "download", ...packages.flatMap((one) => (typeof one === "string" ? one : one(apt))));
    for (const name of readdirSync(work)) if (name.endsWith(".deb")) mustRun(["dpkg", "-x", name, target], work);
  };
}

/** A conda package has its folder written into its programs, so it is told where it will end up. */
export function fromCondaForge(name: string): Source {
  const create = ["micromamba", "create", "-y", "-q", "--override-channels", "-c", "conda-forge", name];
  return (work, target, final) => mustRun([...create, "-p", target, "--relocate-prefix", final], work);
}

/** The environment in which the programs of a folder from `unpacked` find their libraries. */
export function libraryEnv(folder: string): Record<string, string> {
  const libraries = [LIBRARIES, LIBRARIES.replace("usr/", "")].map((path) => join(folder, path)).filter(existsSync);
  return libraries.length > 0 ? { LD_LIBRARY_PATH: libraries.join(":") } : {};
}

/**
 * A folder under node_modules that the first working source has filled. It appears complete or not at all, so test
 * runs may install side by side.
 */
export function unpacked(name: string, sources: readonly Source[], advice = `Install ${name}.`): string {
  const [folder, failures] = [join(CACHE, name), [] as string[]];
  mkdirSync(CACHE, { recursive: true });
  for (const source of sources) {
    if (existsSync(folder)) break;
    const work = mkdtempSync(`${folder}-`);
    try {
      source(work, join(work, "root"), folder);
      renameSync(join(work, "root"), folder);
    } catch (error) {
      failures.push(String(error));
    } finally {
      rmSync(work, { recursive: true, force: true });
    }
  }
  if (existsSync(folder)) return folder;
  throw new Error([`These tests need ${name}, which could not be fetched. ${advice}`, ...failures].join("\n"));
}

/** The first of `names` in a folder from `unpacked`. */
export function programIn(folder: string, ...names: string[]): Program {
  const PATH = ["bin", "usr/bin", "usr/sbin"].map((place) => join(folder, place)).join(":");
  const path = names.map((name) => Bun.which(name, { PATH })).find(Boolean);
  if (!path) throw new Error(`${folder} holds no ${names[0]}. Remove that folder, and run the tests again.`);
  return { path, env: libraryEnv(folder) };
}

/** The installed program, or else that of the Debian package of its name. It may use only a stock system's libraries. */
export function debianProgram(name: string): string {
  const installed = Bun.which(name, { PATH: `${process.env.PATH}:/usr/sbin` });
  return installed ?? programIn(unpacked(name, [fromDebian(name)]), name).path;
}

/** The same for a library, whose `file` is below the folder of libraries. */
export function debianLibrary(name: string, file: string): string {
  const installed = join("/", LIBRARIES, file);
  return existsSync(installed) ? installed : join(unpacked(name, [fromDebian(name)]), LIBRARIES, file);
}
