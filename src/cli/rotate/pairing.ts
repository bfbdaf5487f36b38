import { randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { localToken, pairingSecret } from "../../client/pairing.ts";
import { overlapPath } from "../../http/pairing-secret.ts";
import { OperatorError } from "../../lib/errors.ts";
import { SITE_FILES } from "../site-files.ts";
import { type Rotated, type Rotation, UPTAKE_MS } from "./rotation.ts";
import { readWithoutLink, removeSiteFile, replaceTogether, writeLike } from "./site-writes.ts";

/** The agent may write its own folder, so a link there must not redirect a write. */
const IN_AGENTS_FOLDER = { followLinks: false };

interface Change {
  path: string;
  /** Whether an earlier rotation has not been ended. */
  hasOverlap: boolean;
  next: string;
}

/** The new secret, and the local token that derives from it if the agent has a file for that, by path. */
function newFiles({ path, next }: Change): [path: string, content: string][] {
  const tokenPath = join(dirname(path), basename(SITE_FILES.localToken));
  const token = `${localToken(pairingSecret(next))}\n`;
  return existsSync(tokenPath)
    ? [
        [path, next],
        [tokenPath, token],
      ]
    : [[path, next]];
}

async function start(changes: readonly Change[]): Promise<Rotated> {
  if (changes.some(({ hasOverlap }) => hasOverlap)) {
    throw new OperatorError("Two secrets still work. End that first, with `aac-sidecar rotate pairing --retire`.");
  }
  const contents = changes.flatMap((change): [string, string | Uint8Array][] => [
    ...newFiles(change),
    [overlapPath(change.path), readWithoutLink(change.path)],
  ]);
  // The sidecar must accept the new secret before the agent can read it, so it starts out as the second one.
  for (const { path, next } of changes) writeLike(overlapPath(path), next, path);
  await Bun.sleep(UPTAKE_MS);
  return {
    files: replaceTogether(new Map(contents), IN_AGENTS_FOLDER),
    next: "Both secrets work now. Restart the agent with the new files, and then run `aac-sidecar rotate pairing --retire`.",
  };
}

function retire(changes: readonly Change[]): Rotated {
  const files = changes.flatMap(({ path, hasOverlap }) => (hasOverlap ? [overlapPath(path)] : []));
  if (files.length === 0) throw new OperatorError("No old pairing secret is left to retire.");
  for (const file of files) removeSiteFile(file);
  return { files, next: "Only the new secret works now." };
}

function replaceLeaked(changes: readonly Change[]): Rotated {
  for (const { path } of changes) removeSiteFile(overlapPath(path));
  return {
    files: replaceTogether(new Map(changes.flatMap(newFiles)), IN_AGENTS_FOLDER),
    next: "Restart the agent with the new files now. Until then its calls fail, and it still accepts the leaked secret.",
  };
}

export async function rotatePairing({ step, agents }: Rotation): Promise<Rotated> {
  const secrets = agents.flatMap(({ sidecar }) => sidecar.agent_invoke_auth?.secret_file ?? []);
  if (secrets.length === 0) {
    throw new OperatorError("There is no pairing secret, as sidecar.agent_invoke_auth.secret_file is not set.");
  }
  const changes = secrets.map(({ path, content }) => ({
    path,
    hasOverlap: content.overlap !== undefined,
    next: `${randomBytes(32).toString("hex")}\n`,
  }));
  if (step === "retire") return retire(changes);
  return step === "leaked" ? replaceLeaked(changes) : start(changes);
}
