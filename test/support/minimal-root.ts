import { cpSync, mkdirSync, realpathSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { type Ran, run, tempFolder } from "./binary.ts";
import { outputOf } from "./release.ts";

/** All from Debian's essential packages. There is no Node, Bun, curl or openssl. */
const TOOLS =
  `sh cat chmod cp dirname getconf grep gzip id ln ls mkdir mv readlink rm rmdir sed sha256sum sleep sync tar
  tr uname`.split(/\s+/);
const DEVICES = ["null", "urandom"];

/** As root of its own users, mounts, processes and network, whoever runs the tests. */
const UNSHARE = ["unshare", "--map-root-user", "--mount", "--net", "--pid", "--kill-child"];

/** SIOCSIFFLAGS with IFF_UP. Debian always has perl, and may not have `ip`. */
const LOOPBACK_UP = `perl -e 'socket(S, 2, 2, 0); $r = pack("a16 s x22", "lo", 1); ioctl(S, 0x8914, $r) or die $!'`;

/** Some containers and distributions forbid the namespaces. */
export const CAN_ISOLATE: boolean =
  Bun.which("unshare") !== null && Bun.spawnSync([...UNSHARE, "--mount-proc", "sh", "-c", LOOPBACK_UP]).success;

/** A root folder with a few of this host's programs and their libraries, and no network but its own loopback. */
export class MinimalRoot {
  readonly folder = tempFolder();

  /** `executable` is not copied in, only the libraries that it needs. */
  static async make(executable?: string): Promise<MinimalRoot> {
    const root = new MinimalRoot();
    const tools = TOOLS.map((name) => ({ name, path: Bun.which(name) ?? name }));
    for (const { name, path } of tools) root.copy(path, `/bin/${name}`);
    const needs = await outputOf(run(["ldd", ...tools.map(({ path }) => path), ...(executable ? [executable] : [])]));
    for (const library of new Set(needs.match(/\/\S+(?= \(0x)/g))) root.copy(library, library);
    for (const folder of ["proc", "tmp", "etc"]) mkdirSync(root.path(folder));
    for (const device of DEVICES) root.write(`/dev/${device}`, "");
    return root;
  }

  path(inside: string): string {
    return join(this.folder, inside);
  }

  copy(from: string, inside: string): void {
    cpSync(realpathSync(from), this.path(inside), { recursive: true });
  }

  write(inside: string, content: string): void {
    mkdirSync(dirname(this.path(inside)), { recursive: true });
    writeFileSync(this.path(inside), content, { mode: 0o755 });
  }

  /** Runs shell commands in it, stopping at the first that fails. Whatever they start ends with them. */
  run(script: string): Promise<Ran> {
    const enter = `${LOOPBACK_UP}
      for device in ${DEVICES.join(" ")}; do mount --bind /dev/$device "$1/dev/$device"; done
      mount -t proc proc "$1/proc"
      exec env -i PATH=/usr/local/bin:/bin "$(command -v unshare)" --root="$1" /bin/sh -ec "$2"`;
    return run([...UNSHARE, "sh", "-ec", enter, "sh", this.folder, script]);
  }
}
