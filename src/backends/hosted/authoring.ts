import { randomUUID } from "node:crypto";
import { HASH_KEY, hashParts } from "../../a2a/artifact-hash.ts";
import type { Artifact, Message, Part } from "../../a2a/objects.ts";
import { Refusal } from "../../lib/errors.ts";
import type { JsonObject } from "../../lib/json/admit.ts";

const LABEL_KEY = "aac/ai-label";

/** An artifact as the agent gives it. */
export type Output = Omit<Artifact, "artifactId">;

/** Writes what callers read in the agent's name, with the AI label and the hash of each artifact. */
export class Author {
  /** `sentence` is undefined while the label is turned off. */
  constructor(private readonly sentence: string | undefined) {}

  label(): JsonObject | undefined {
    return this.sentence === undefined ? undefined : { [LABEL_KEY]: this.sentence };
  }

  message({ id, contextId }: { id: string; contextId: string }, parts: Part[]): Message {
    return { messageId: randomUUID(), role: "ROLE_AGENT", taskId: id, contextId, parts, metadata: this.label() };
  }

  artifact({ name = "output", description, parts: given, metadata }: Output): Artifact {
    const parts = given.map(asSdksWriteIt);
    return {
      artifactId: randomUUID(),
      name,
      description,
      parts,
      metadata: { ...metadata, ...this.label(), [HASH_KEY]: hashOf(parts) },
    };
  }
}

/** An SDK drops empty strings and pads base64, and the hash must still hold for the parts that it hands on. */
function asSdksWriteIt({ raw, mediaType, filename, ...rest }: Part): Part {
  return {
    ...rest,
    ...(raw !== undefined && { raw: Buffer.from(raw, "base64").toString("base64") }),
    ...(mediaType && { mediaType }),
    ...(filename && { filename }),
  };
}

function hashOf(parts: Part[]): string {
  try {
    return hashParts(parts);
  } catch {
    throw new Refusal(
      "ERR_INVALID_REQUEST",
      "parts: hold a lone surrogate or an infinite number, which cannot be hashed",
    );
  }
}
