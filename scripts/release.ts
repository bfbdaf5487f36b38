import { copyFileSync, mkdirSync, mkdtempSync, readdirSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { parseArgs } from "node:util";
import { devDependencies, version } from "../package.json";
import { messageOf } from "../src/lib/errors.ts";
import { compile, ROOT } from "./compile.ts";
import { readSigningKey, SIGNATURE, writeArchive, writeChecksums } from "./release/archive.ts";
import { bundledPackages, sbom } from "./release/contents.ts";
import { NOTICES_FILE, notices } from "./release/notices.ts";
import { crossFlags, HOST, installRuntimes, PLATFORMS, type Platform } from "./release/platforms.ts";

const USAGE = "Usage: bun run release [--key FILE] [--platform NAME|host]... [--out DIR]";
/** What an earlier release may have left, which the new checksums would not cover. */
const STALE = /^aac-sidecar_.+\.(tar\.gz|cdx\.json)$/;

function platformNamed(name: string): Platform {
  const platform = name === "host" ? HOST : PLATFORMS.find((candidate) => candidate.name === name);
  if (platform) return platform;
  throw new Error(`There is no platform ${name}. Choose from ${PLATFORMS.map((known) => known.name).join(", ")}.`);
}

async function build(platforms: readonly Platform[], work: string, draft: string): Promise<void> {
  const [runtimes, metafile] = [join(work, "runtimes"), join(work, "inputs.json")];
  if (platforms.some((platform) => platform !== HOST)) await installRuntimes(runtimes);
  for (const platform of platforms) {
    const stage = join(work, platform.name);
    const flags = [`--metafile=${metafile}`, ...(platform === HOST ? [] : crossFlags(platform, runtimes))];
    await compile("src/main.ts", join(stage, "aac-sidecar"), flags);
    const packages = bundledPackages(metafile);
    for (const folder of [stage, draft]) {
      writeFileSync(join(folder, NOTICES_FILE), notices(packages, { hasRuntime: true }));
      writeFileSync(join(folder, `aac-sidecar_${version}.cdx.json`), sbom(packages));
    }
    writeArchive(stage, draft, version, platform.name);
    rmSync(stage, { recursive: true });
    console.error(`Built ${platform.name}`);
  }
  for (const file of ["install.sh", "Containerfile"]) copyFileSync(join(ROOT, file), join(draft, file));
}

async function release(): Promise<void> {
  const { values } = parseArgs({
    options: {
      key: { type: "string" },
      platform: { type: "string", multiple: true },
      out: { type: "string", default: join(ROOT, "dist") },
      help: { type: "boolean" },
    },
  });
  if (values.help) return console.log(USAGE);
  if (Bun.version !== devDependencies.bun) {
    throw new Error(`This is Bun ${Bun.version}. Run: npx bun@${devDependencies.bun} run release`);
  }
  const platforms = values.platform?.map(platformNamed) ?? PLATFORMS;
  const key = values.key === undefined ? undefined : readSigningKey(values.key);
  const out = resolve(values.out);
  mkdirSync(out, { recursive: true });
  // The last release stays whole until this one is.
  const work = mkdtempSync(join(out, ".release-"));
  try {
    const draft = join(work, "draft");
    mkdirSync(draft);
    await build(platforms, work, draft);
    writeChecksums(draft, key);
    for (const file of readdirSync(out)) if (STALE.test(file) || file === SIGNATURE) rmSync(join(out, file));
    for (const file of readdirSync(draft)) renameSync(join(draft, file), join(out, file));
  } finally {
    rmSync(work, { recursive: true, force: true });
  }
  console.error(`Release ${version} is in ${out}, ${key ? "signed" : "unsigned (--key signs it)"}.`);
}

await release().catch((error: unknown) => {
  console.error(`release: ${messageOf(error)}`);
  process.exitCode = 1;
});
