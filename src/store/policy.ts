import { existsSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import * as z from "zod";
import { apiKeySchema } from "../authn/api-keys.ts";
import { isSubject } from "../authz/rules.ts";
import { codeOf, messageOf, OperatorError } from "../lib/errors.ts";
import { replaceFile } from "../lib/files.ts";
import { isObject } from "../lib/json/admit.ts";
import { firstIssue, readText } from "../lib/json/text.ts";
import { DESTINATION_NAME } from "../peers/destination.ts";
import { peerSchema } from "../peers/peer-file.ts";
import { withLock } from "./file-lock.ts";

const VERSION = 1;
const time = z.iso.datetime();
const named = { name: z.string().regex(DESTINATION_NAME), added_at: time };

const policySchema = z.strictObject({
  version: z.literal(VERSION),
  suspended: z.strictObject({ at: time, reason: z.string().optional() }).optional(),
  keys: z.array(apiKeySchema),
  peers: z.array(z.strictObject({ ...named, peer: peerSchema })),
  outside_agents: z.array(
    z.strictObject({
      ...named,
      card_url: z.url(),
      api_key_file: z.string().optional(),
      card_key: z.string().optional(),
      tls_cas: z.string().optional(),
    }),
  ),
  rules: z.array(
    z.strictObject({
      peer: z.string().refine(isSubject),
      action: z.enum(["allow", "block"]),
      direction: z.enum(["inbound", "outbound"]),
    }),
  ),
  invitations: z.array(
    z.strictObject({
      id: z.string(),
      sha256: z.string().length(64),
      created_at: time,
      expires_at: time,
      to: z.string().optional(),
      email: z.string().optional(),
      /** The state folders of the other agents that the same token opens. */
      bundled: z.array(z.string()),
      revoked_at: time.optional(),
      accepted: z
        .strictObject({
          at: time,
          spiffe_id: z.string(),
          peer_name: z.string(),
          /** The invitee was a peer already, so a withdrawal leaves it one. */
          was_known: z.literal(true).optional(),
        })
        .optional(),
    }),
  ),
});

/** What commands make. It holds hashes and public material only. */
export type Policy = z.output<typeof policySchema>;
export type Invitation = Policy["invitations"][number];

export function emptyPolicy(): Policy {
  return { version: VERSION, keys: [], peers: [], outside_agents: [], rules: [], invitations: [] };
}

export function policyPath(stateDir: string): string {
  return join(stateDir, "policy.json");
}

export function createStateDir(stateDir: string): void {
  if (existsSync(stateDir)) return;
  try {
    mkdirSync(stateDir, { mode: 0o700 });
  } catch (error) {
    if (codeOf(error) !== "EEXIST")
      throw new OperatorError(`${messageOf(error)}. Create that folder for this user, with mode 700.`);
  }
}

/** An empty file that tells a policy that was lost from one that was never made. */
function markerPath(stateDir: string): string {
  return join(stateDir, "had-policy");
}

/** Call it once the policy file exists. From then on, a missing one is an error. */
export function markPolicy(stateDir: string): void {
  if (!existsSync(markerPath(stateDir))) replaceFile(markerPath(stateDir), "", 0o600);
}

/** Undefined if there never was a policy file. One that is lost or cannot be read throws, since it may hold blocks. */
export function readPolicy(stateDir: string): Policy | undefined {
  const path = policyPath(stateDir);
  const unreadable = (cause: string): OperatorError =>
    new OperatorError(`${path} cannot be read: ${cause}. Restore it from a backup or a replica.`);
  // Looked at first, as another process may be writing the first policy and then the marker.
  const isExpected = existsSync(markerPath(stateDir));
  let value: unknown;
  try {
    value = JSON.parse(readText(path));
  } catch (error) {
    if (codeOf(error) !== "ENOENT")
      throw unreadable(error instanceof SyntaxError ? "it is not JSON" : messageOf(error));
    if (!isExpected) return undefined;
    throw new OperatorError(
      `${path} is gone. Restore it from a backup or a replica. To start again without its blocks, keys and peers, remove ${markerPath(stateDir)}.`,
    );
  }
  if (isObject(value) && typeof value.version === "number" && value.version > VERSION) {
    throw new OperatorError(`${path} is in format ${value.version}, from a newer release. Run that release.`);
  }
  const parsed = policySchema.safeParse(value);
  if (!parsed.success) throw unreadable(firstIssue(parsed.error));
  return parsed.data;
}

/** Lets `change` edit the current policy under the lock, and replaces the file unless it throws. */
export function updatePolicy<T>(stateDir: string, change: (policy: Policy) => T): Promise<T> {
  createStateDir(stateDir);
  return withLock(join(stateDir, "policy.lock"), () => {
    const policy = readPolicy(stateDir) ?? emptyPolicy();
    const result = change(policy);
    replaceFile(policyPath(stateDir), `${JSON.stringify(policySchema.parse(policy), null, 2)}\n`, 0o600);
    markPolicy(stateDir);
    return result;
  });
}
