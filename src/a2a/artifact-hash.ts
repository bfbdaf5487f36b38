import { sha256 } from "../identity/keys.ts";
import { isObject } from "../lib/json/admit.ts";
import { canonicalJson } from "../lib/json/text.ts";
import { InvalidReply, type Reply } from "./reply.ts";

export const HASH_KEY = "aac/sha256";
const CHECKED_KEYS = [HASH_KEY, "ai.oz0/sha256"];

/** Throws on parts that RFC 8785 cannot express. */
export function hashParts(parts: unknown): string {
  return `sha256:${sha256(canonicalJson(parts))}`;
}

/** The artifacts of a result as they were written, since a hash also covers members that we do not know. */
function writtenArtifacts(value: unknown): unknown[] {
  if (Array.isArray(value)) return value.flatMap(writtenArtifacts);
  if (!isObject(value)) return [];
  const { artifact, artifacts, task, tasks, artifactUpdate, artifact_update } = value;
  return [[artifact, artifacts].flat(), writtenArtifacts([task, tasks, artifactUpdate, artifact_update])].flat();
}

function matches(parts: unknown, claimed: unknown): boolean {
  try {
    return claimed === undefined || claimed === hashParts(parts);
  } catch {
    return false;
  }
}

export function checkArtifactHashes({ written }: Reply): void {
  for (const { parts, metadata } of writtenArtifacts(written).filter(isObject)) {
    if (isObject(metadata) && !CHECKED_KEYS.every((key) => matches(parts, metadata[key]))) {
      throw new InvalidReply("an artifact does not match its hash");
    }
  }
}
