import { createPrivateKey, type KeyObject, sign } from "node:crypto";
import { chmodSync, cpSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { createSync } from "tar";
import { sha256 } from "../../src/identity/keys.ts";
import { ROOT } from "../compile.ts";

const CHECKSUMS = "checksums.txt";
export const SIGNATURE = "checksums.txt.sig";

/** One fixed time for every member, so that the same source gives the same archive. */
const MEMBER_TIME = new Date("2000-01-01T00:00:00Z");

/** The manual ships with the program, because error messages refer to its pages. The README is its index. */
export const MANUAL = ["README.md", "CHANGELOG.md", "LICENSE", "docs"];

/** Adds the installer, the units and the manual to the executable in `stage`, and archives that folder in `out`. */
export function writeArchive(stage: string, out: string, version: string, platform: string): void {
  for (const path of [...MANUAL, "install.sh"]) cpSync(join(ROOT, path), join(stage, path), { recursive: true });
  cpSync(join(ROOT, "packaging", "systemd"), join(stage, "systemd"), { recursive: true });
  const members = readdirSync(stage, { recursive: true, encoding: "utf8" })
    .filter((member) => statSync(join(stage, member)).isFile())
    .sort();
  for (const member of members) chmodSync(join(stage, member), member === "aac-sidecar" ? 0o755 : 0o644);
  const file = join(out, `aac-sidecar_${version}_${platform}.tar.gz`);
  createSync({ file, cwd: stage, portable: true, mtime: MEMBER_TIME }, members);
  writeFileSync(file, Bun.gzipSync(readFileSync(file), { library: "libdeflate", level: 7 }));
}

/** P-256, because every openssl that a host may have verifies it, macOS's included. */
export function readSigningKey(path: string): KeyObject {
  const advice = "Make one with: openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out release.key";
  const pem = readFileSync(path);
  try {
    const key = createPrivateKey(pem);
    if (key.asymmetricKeyDetails?.namedCurve === "prime256v1") return key;
  } catch {
    // Reported below, in words that do not quote the file.
  }
  throw new Error(`${path} is not an unencrypted P-256 private key. ${advice}`);
}

/** Lists every file in `folder` as sha256sum would, and signs the list when given a key. */
export function writeChecksums(folder: string, key?: KeyObject): void {
  const text = readdirSync(folder)
    .sort()
    .map((file) => `${sha256(readFileSync(join(folder, file)))}  ${file}\n`)
    .join("");
  writeFileSync(join(folder, CHECKSUMS), text);
  if (key) writeFileSync(join(folder, SIGNATURE), sign("sha256", Buffer.from(text), key));
}
