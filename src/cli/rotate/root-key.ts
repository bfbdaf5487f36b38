import { existsSync } from "node:fs";
import { join } from "node:path";
import { MAX_CHAIN_SECONDS } from "../../authority/limits.ts";
import type { Config } from "../../config/load.ts";
import { generateKey, privatePem } from "../../identity/issue.ts";
import { parseRootKey, RootSigningKey, withKeyId } from "../../identity/key-files.ts";
import { type Key, keyFingerprint, publicPem } from "../../identity/keys.ts";
import { TrustFolder } from "../../identity/trust-folder.ts";
import { OperatorError } from "../../lib/errors.ts";
import { readNamedFile } from "../context.ts";
import { utc } from "../wording.ts";
import { recordRetired, retiredKeys } from "./retired-keys.ts";
import { type Rotated, type Rotation, UPTAKE_MS } from "./rotation.ts";
import { readSiteFile, removeSiteFile, replaceTogether, writeLike } from "./site-writes.ts";

export const SHARE_PEER_FILE =
  "Send your new peer file, which --export or `aac-sidecar peer export` prints (with --as for agents that you added), and have each peer run `aac-sidecar peer add FILE --name NAME --replace`";

/** The site's root key, the next one if it has been made, and the folder that holds their public halves. */
class RootKeyFiles {
  readonly current: Key;
  readonly path: string;
  readonly pendingPath: string;
  readonly #folder: string;

  constructor(private readonly site: Config) {
    const { signing_key_file: file } = site.tenant;
    const { source, directory } = site.trust_anchors;
    if (!file) throw new OperatorError("This sidecar has no root key, as tenant.signing_key_file is not set.");
    if (source !== "filesystem" || !directory) {
      throw new OperatorError(
        "Your root keys are published by a control plane. Publish a new key there, and then change tenant.key_id and tenant.signing_key_file.",
      );
    }
    this.current = file.content;
    this.path = file.path;
    this.pendingPath = `${file.path}.pending`;
    this.#folder = directory;
  }

  pending(): RootSigningKey | undefined {
    if (!existsSync(this.pendingPath)) return undefined;
    return readNamedFile(this.pendingPath, (path) => parseRootKey(readSiteFile(path)));
  }

  /** The id comes from the key, so that two sites of one tenant never choose the same one. */
  generate(): RootSigningKey {
    const key = generateKey(this.current.algorithm);
    return new RootSigningKey(key, `root-${keyFingerprint(key).slice(0, 12)}`);
  }

  /** Puts the public half in the trust folder, and so in the next peer file. */
  publish({ id, object }: RootSigningKey): string {
    const model = this.#published()[0]?.path ?? this.site.source.path;
    writeLike(this.#publicPath(id), publicPem(object), model);
    return this.#publicPath(id);
  }

  /** Removes the public halves of the keys that have been replaced. */
  unpublishRetired(): string[] {
    const retired = new Set(retiredKeys(this.site).map(({ fingerprint }) => fingerprint));
    const inUse = parseRootKey(readSiteFile(this.path)).fingerprint;
    const old = this.#published().filter(({ key }) => retired.has(key.fingerprint) && key.fingerprint !== inUse);
    for (const { path } of old) removeSiteFile(path);
    return old.map(({ path }) => path);
  }

  #published(): { key: Key; path: string }[] {
    const folder = new TrustFolder("trust_anchors", this.#folder);
    folder.scan();
    const own = folder.material.rootKeys.filter(({ tenantId }) => tenantId === this.site.tenant.id);
    return own.map(({ key, keyId }) => ({ key, path: this.#publicPath(keyId) }));
  }

  #publicPath(id: string | undefined): string {
    return join(this.#folder, `${this.site.tenant.id}.${id}.pub.pem`);
  }
}

function fileText({ id = "", object }: RootSigningKey): string {
  return withKeyId(id, privatePem(object));
}

/** Repeating this step keeps the key that it first made, which peers may already have. */
function start(files: RootKeyFiles): Rotated {
  const next = files.pending() ?? files.generate();
  writeLike(files.pendingPath, fileText(next), files.path);
  return {
    files: [files.pendingPath, files.publish(next)],
    next: `The old key still signs. ${SHARE_PEER_FILE}. When all have, run \`aac-sidecar rotate root --activate\`.`,
  };
}

/** Starts signing with `next`. The public half goes first, so that the site's own agents accept each other's chains. */
async function signWith(
  next: RootSigningKey,
  replaced: readonly Key[],
  files: RootKeyFiles,
  { site, nowMs }: Rotation,
): Promise<string[]> {
  recordRetired(
    site,
    replaced.map(({ fingerprint }) => ({ kind: "root", fingerprint })),
    nowMs,
  );
  const published = files.publish(next);
  await Bun.sleep(UPTAKE_MS);
  replaceTogether(new Map([[files.path, fileText(next)]]));
  removeSiteFile(files.pendingPath);
  return [files.path, published];
}

async function activate(files: RootKeyFiles, rotation: Rotation): Promise<Rotated> {
  const next = files.pending();
  if (!next) throw new OperatorError("No new root key is waiting. Make one with `aac-sidecar rotate root`.");
  const replaced = [files.current].filter(({ fingerprint }) => fingerprint !== next.fingerprint);
  const expired = utc(rotation.nowMs + MAX_CHAIN_SECONDS * 1000);
  return {
    files: await signWith(next, replaced, files, rotation),
    next: `The new key signs now. After ${expired}, when the old key's chains have expired, run \`aac-sidecar rotate root --retire\`.`,
  };
}

function retire(files: RootKeyFiles, { site, nowMs }: Rotation): Rotated {
  const last = retiredKeys(site).findLast(({ kind }) => kind === "root");
  const expiresAt = last ? Date.parse(last.at) + MAX_CHAIN_SECONDS * 1000 : 0;
  if (nowMs < expiresAt) {
    throw new OperatorError(
      `Chains of the old root key may be in use until ${utc(expiresAt)}. Run this after that time, or use --leaked if the key must stop working now.`,
    );
  }
  const removed = files.unpublishRetired();
  if (removed.length === 0) throw new OperatorError("No old root key is left to retire.");
  return { files: removed, next: `${SHARE_PEER_FILE}. It then stops trusting the old key.` };
}

/** A key that was waiting lay beside the leaked one, so it is given up too. */
async function replaceLeaked(files: RootKeyFiles, rotation: Rotation): Promise<Rotated> {
  const replaced = [files.current, files.pending() ?? []].flat();
  const written = await signWith(files.generate(), replaced, files, rotation);
  await Bun.sleep(UPTAKE_MS);
  return { files: [...written, ...files.unpublishRetired()], next: `${SHARE_PEER_FILE}.` };
}

export async function rotateRoot(rotation: Rotation): Promise<Rotated> {
  return { start, activate, retire, leaked: replaceLeaked }[rotation.step](new RootKeyFiles(rotation.site), rotation);
}
