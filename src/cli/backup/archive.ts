import {
  closeSync,
  createReadStream,
  createWriteStream,
  fstatSync,
  mkdirSync,
  openSync,
  readdirSync,
  rmSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { dirname, join, relative } from "node:path";
import { pipeline as pipe } from "node:stream";
import { finished, pipeline } from "node:stream/promises";
import { createGunzip, createGzip } from "node:zlib";
import { entries, Header, Pax, type ReadEntry } from "tar";
import * as z from "zod";
import { codeOf, messageOf, OperatorError } from "../../lib/errors.ts";
import { isObject } from "../../lib/json/admit.ts";
import { readText } from "../../lib/json/text.ts";

// A backup is a tar file, compressed with gzip. Its last member is the manifest, which lists all the others.

const MANIFEST = "aac-backup.json";
const VERSION = 1;
const BLOCK_BYTES = 512;
const CHUNK_BYTES = 1024 * 1024;

const nameInArchive = z
  .string()
  .refine((name) => name.split("/").every((segment) => !["", ".", ".."].includes(segment)));

const manifestSchema = z.object({
  version: z.literal(VERSION),
  created_at: z.iso.datetime(),
  sidecar_version: z.string(),
  /** Where the site was. Relative paths in its configuration started there. */
  site_folder: z.string(),
  /** Whether the site keeps its state in PostgreSQL, and so not in this archive. */
  postgresql: z.boolean(),
  folders: z.array(nameInArchive),
  files: z.array(
    z.object({
      name: nameInArchive,
      kind: z.enum(["site_config", "agent_config", "database", "other"]),
      bytes: z.number(),
      sha256: z.string(),
    }),
  ),
});

export type Manifest = z.output<typeof manifestSchema>;
export type FileKind = Manifest["files"][number]["kind"];

export interface Member {
  name: string;
  kind: FileKind;
  /** Opens the file that holds its content. */
  open(): number;
}

function* headerOf(name: string, size: number, mtime: Date): Generator<Uint8Array> {
  const header = new Header({ path: name, size, mtime, mode: 0o600, type: "File" });
  header.encode();
  if (header.needPax) yield new Pax({ path: name, size }).encode();
  yield header.block as Uint8Array;
}

function paddingAfter(size: number): Buffer {
  return Buffer.alloc((BLOCK_BYTES - (size % BLOCK_BYTES)) % BLOCK_BYTES);
}

/** Adds each member to `manifest` as it goes. Of a file that grows, as the audit file does, it takes what is there. */
async function* tarOf(members: Iterable<Member>, manifest: Manifest): AsyncGenerator<Uint8Array> {
  for (const { name, kind, open } of members) {
    const fd = open();
    try {
      const { size, mtime } = fstatSync(fd);
      const hasher = new Bun.CryptoHasher("sha256");
      yield* headerOf(name, size, mtime);
      let bytes = 0;
      const range = { fd, autoClose: false, start: 0, end: size - 1, highWaterMark: CHUNK_BYTES };
      for await (const chunk of size > 0 ? createReadStream("", range) : []) {
        hasher.update(chunk);
        bytes += chunk.length;
        yield chunk;
      }
      if (bytes < size) throw new OperatorError(`${name} shrank while it was read. Try again.`);
      yield paddingAfter(size);
      manifest.files.push({ name, kind, bytes, sha256: hasher.digest("hex") });
    } finally {
      closeSync(fd);
    }
  }
  const text = Buffer.from(`${JSON.stringify(manifest, null, 2)}\n`);
  yield* headerOf(MANIFEST, text.length, new Date(manifest.created_at));
  yield Buffer.concat([text, paddingAfter(text.length), Buffer.alloc(2 * BLOCK_BYTES)]);
}

export async function writeArchive(
  fd: number,
  members: Iterable<Member>,
  about: Omit<Manifest, "version" | "files">,
): Promise<Manifest> {
  const manifest: Manifest = { version: VERSION, ...about, files: [] };
  // The fastest level, because the sidecar shares these processors.
  const gzip = createGzip({ level: 1, chunkSize: CHUNK_BYTES });
  await pipeline(tarOf(members, manifest), gzip, createWriteStream("", { fd, autoClose: false }));
  return manifest;
}

/** Makes nothing but new private files below `folder`, whatever the archive asks for. */
async function unpackEntry(entry: ReadEntry, folder: string): Promise<void> {
  if (entry.type !== "File" || !nameInArchive.safeParse(entry.path).success)
    throw new Error("it holds something other than plain files");
  const path = join(folder, entry.path);
  mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
  const fd = openSync(path, "wx", 0o600);
  try {
    for await (const chunk of entry.body) writeFileSync(fd, chunk);
  } finally {
    closeSync(fd);
  }
}

async function unpack(fd: number, folder: string): Promise<void> {
  const bytes = pipe(createReadStream("", { fd, highWaterMark: CHUNK_BYTES }), createGunzip(), () => {});
  for await (const entry of entries(bytes.iterator({ destroyOnReturn: false }), { strict: true }))
    await unpackEntry(entry, folder);
  // The checksum of gzip, which alone covers the manifest, comes after the last entry.
  await finished(bytes.resume());
}

function readManifest(folder: string): Manifest {
  if (!statSync(join(folder, MANIFEST), { throwIfNoEntry: false })) throw new Error(`it has no ${MANIFEST}`);
  const value: unknown = JSON.parse(readText(join(folder, MANIFEST)));
  if (isObject(value) && typeof value.version === "number" && value.version > VERSION)
    throw new OperatorError(`The backup is in format ${value.version}, from a newer release. Run that release.`);
  const parsed = manifestSchema.safeParse(value);
  if (!parsed.success) throw new Error(`its ${MANIFEST} is not valid`);
  return parsed.data;
}

async function sha256Of(path: string): Promise<string> {
  const hasher = new Bun.CryptoHasher("sha256");
  for await (const chunk of Bun.file(path).stream()) hasher.update(chunk);
  return hasher.digest("hex");
}

async function compareWith({ files }: Manifest, folder: string): Promise<void> {
  const unpacked = readdirSync(folder, { recursive: true, withFileTypes: true }).filter((entry) => entry.isFile());
  const found = new Set(unpacked.map(({ parentPath, name }) => relative(folder, join(parentPath, name))));
  for (const { name, sha256 } of files) {
    if (!found.delete(name)) throw new Error(`${name} is missing from it`);
    if ((await sha256Of(join(folder, name))) !== sha256) throw new Error(`${name} does not match its checksum`);
  }
  const [extra] = [...found].filter((name) => name !== MANIFEST);
  if (extra) throw new Error(`its manifest does not list ${extra}`);
}

/** Unpacks a backup into the empty `folder`. Throws unless that then holds exactly what the manifest lists. */
export async function readArchive(fd: number, archiveName: string, folder: string): Promise<Manifest> {
  try {
    await unpack(fd, folder);
    const manifest = readManifest(folder);
    await compareWith(manifest, folder);
    rmSync(join(folder, MANIFEST));
    return manifest;
  } catch (error) {
    if (error instanceof OperatorError) throw error;
    if (/^E(NOSPC|DQUOT|IO|ISDIR|FBIG)$/.test(codeOf(error) ?? ""))
      throw new OperatorError(`${archiveName} could not be unpacked (${messageOf(error)}). Nothing was restored.`);
    throw new OperatorError(
      `${archiveName} is damaged, or is not from \`aac-sidecar backup\` (${messageOf(error)}). Nothing was restored. Use another backup.`,
    );
  }
}
