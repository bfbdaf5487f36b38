import * as z from "zod";
import { type Credential, decodeSegment, JwsError, JwsSigner, JwsVerifier, splitJws } from "../identity/jws.ts";
import { sha256 } from "../identity/keys.ts";
import type { SpiffeId } from "../identity/spiffe.ts";
import type { Trust } from "../identity/trust.ts";
import { messageOf } from "../lib/errors.ts";
import { isObject } from "../lib/json/admit.ts";
import { asciiJson, canonicalJson, firstIssue } from "../lib/json/text.ts";

// What a sidecar keeps about a task, and the file in which it hands that over. docs/reference/wire-formats.md has both.

export const EVIDENCE_FORMAT = "aac-evidence";
export const EVIDENCE_TYPE = "aac-evidence+jwt";
export const VERDICT_TYPE = "aac-verdict+jwt";
const VERSION = 1;

const seconds = z.int().min(0);

const messageSchema = z.strictObject({
  kind: z.enum(["received", "sent"]),
  at: seconds,
  /** Its task at the receiver, if it had one. */
  task_id: z.string().optional(),
  /** For a message that was sent for a caller, that caller's task here. */
  for_task: z.string().optional(),
  /** For a message that came without a chain, the name of its sender. */
  caller: z.string().optional(),
  token: z.string().optional(),
  seals: z.string().optional(),
  proof: z.string().optional(),
  person: z
    .strictObject({ salt: z.string(), iss: z.string(), sub: z.string(), auth_time_unix_seconds: seconds })
    .optional(),
  request_sha256: z.string(),
  parts_sha256: z.string().optional(),
  receipt: z.string().optional(),
});

const recordSchema = z.discriminatedUnion("kind", [
  messageSchema,
  z.strictObject({ kind: z.literal("verdict"), verdict: z.string() }),
]);

export type MessageRecord = z.output<typeof messageSchema>;
export type EvidenceRecord = z.output<typeof recordSchema>;

export const verdictClaimsSchema = z.object({
  v: z.literal(1),
  iat: seconds,
  task_id: z.string(),
  approval_id: z.string(),
  verdict: z.enum(["approved", "denied", "expired"]),
  decider: z.string().optional(),
  /** The issuer of the decider's access token, if it had one. */
  decider_iss: z.string().optional(),
  requester: z.string(),
  /** The token and the body of the message that opened the task. */
  token_id: z.string().optional(),
  request_sha256: z.string().optional(),
  prompt_sha256: z.string().optional(),
});

/** What the sidecar that keeps a task signs at the moment when one of its approvals ends. */
export type VerdictClaims = z.output<typeof verdictClaimsSchema>;

const fileSchema = z.strictObject({
  format: z.literal(EVIDENCE_FORMAT),
  version: z.literal(VERSION),
  task: z.string(),
  records: z.array(z.unknown()),
  signature: z.string(),
});

const fileClaimsSchema = z.object({
  v: z.literal(VERSION),
  iat: seconds,
  task: z.string(),
  records: z.array(z.string()),
});

/** A file whose signature holds. `signer` has signed every byte of the records, but nothing inside them is verified. */
export interface Evidence {
  signer: SpiffeId;
  signedAt: number;
  task: string;
  records: EvidenceRecord[];
}

/** The message says which part of an evidence file failed, and how. */
export class EvidenceError extends Error {}

/** The `parts_sha256` of a message. Undefined for parts that RFC 8785 cannot express. */
export function partsHash(parts: unknown): string | undefined {
  try {
    return sha256(canonicalJson(parts), "base64url");
  } catch {
    return undefined;
  }
}

function recordHash(record: unknown): string {
  return sha256(canonicalJson(record), "base64url");
}

function layOut(file: unknown): string {
  return asciiJson(JSON.stringify(file, null, 2));
}

/** Whether text is meant as an evidence file. Either of two marks will do, so that a damaged file is still recognized. */
export function looksLikeEvidence(text: string): boolean {
  return text.includes(`"${EVIDENCE_FORMAT}"`) || text.includes('\n  "records": [');
}

/** The text of an evidence file. */
export function writeEvidence(task: string, records: EvidenceRecord[], identity: Credential, iat: number): string {
  const signature = new JwsSigner(identity, EVIDENCE_TYPE).sign({
    v: VERSION,
    iat,
    task,
    records: records.map(recordHash),
  });
  return layOut({ format: EVIDENCE_FORMAT, version: VERSION, task, records, signature });
}

/** The time at which a JWS says that it was signed. Its certificate is checked as of then, so evidence outlasts it. */
export function statedTimeMs(jws: string): number {
  const iat = decodeSegment(splitJws(jws).payload)?.iat;
  if (!Number.isSafeInteger(iat)) throw new JwsError("it has no iat");
  return (iat as number) * 1000;
}

/** Verifies a JWS as of its own `iat`, and checks its claims. */
export async function openSigned<Claims>(
  trust: Trust,
  type: string,
  schema: z.ZodType<Claims>,
  jws: string,
): Promise<{ signer: SpiffeId; claims: Claims }> {
  const at = statedTimeMs(jws);
  const { signer, claims } = await new JwsVerifier(trust, type).verify(splitJws(jws), { from: at, until: at + 999 });
  const parsed = schema.safeParse(claims);
  if (!parsed.success) throw new JwsError(`its claims are not valid (${firstIssue(parsed.error)})`);
  return { signer: signer.id, claims: parsed.data };
}

/** Only one layout is accepted, so that a reader of the text cannot see anything that the signature does not cover. */
function parseFile(text: string): z.output<typeof fileSchema> {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch {
    throw new EvidenceError("its text is not JSON");
  }
  if (isObject(value) && typeof value.version === "number" && value.version > VERSION)
    throw new EvidenceError("its version is from a newer release, or was changed");
  const parsed = fileSchema.safeParse(value);
  if (!parsed.success) throw new EvidenceError(`its outline is not that of evidence (${firstIssue(parsed.error)})`);
  const [given, expected] = [text.replaceAll("\r\n", "\n"), layOut(value)];
  if (!given.startsWith(expected) || !/^(\n\s*)?$/.test(given.slice(expected.length)))
    throw new EvidenceError("its layout was changed; get the file again, exactly as `evidence` printed it");
  return parsed.data;
}

/** Throws `EvidenceError` unless a trusted workload signed exactly this text. */
export async function readEvidence(text: string, trust: Trust): Promise<Evidence> {
  const file = parseFile(text);
  const { signer, claims } = await openSigned(trust, EVIDENCE_TYPE, fileClaimsSchema, file.signature).catch(
    (error: unknown) => {
      throw new EvidenceError(`its signature does not hold: ${messageOf(error)}`, { cause: error });
    },
  );
  if (claims.task !== file.task) throw new EvidenceError("its task was changed after it was signed");
  if (claims.records.length !== file.records.length) throw new EvidenceError("a record was added or removed");
  const records = file.records.map((record, index) => {
    if (recordHash(record) !== claims.records[index])
      throw new EvidenceError(`record ${index + 1} was changed after it was signed`);
    const parsed = recordSchema.safeParse(record);
    if (!parsed.success) throw new EvidenceError(`record ${index + 1} is not valid (${firstIssue(parsed.error)})`);
    return parsed.data;
  });
  return { signer, signedAt: claims.iat, task: file.task, records };
}
