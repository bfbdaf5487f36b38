import { existsSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import type { z } from "zod";
import { codeOf, messageOf, OperatorError } from "../lib/errors.ts";
import { replaceFile } from "../lib/files.ts";
import { isObject } from "../lib/json/admit.ts";
import { firstIssue, readText } from "../lib/json/text.ts";
import { withLock } from "./file-lock.ts";
import { emptyPolicy, POLICY_VERSION, type Policy, policySchema } from "./policy-schema.ts";

/**
 * A call makes the sidecar look at the policy file if it has not for this long, and a command that changes the file
 * waits as long before it exits. So a change holds for every call that begins after its command.
 */
export const POLICY_FRESH_MS = 5;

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
export function policyMarkerPath(stateDir: string): string {
  return join(stateDir, "had-policy");
}

/** Call it once the policy file exists. From then on, a missing one is an error. */
export function markPolicy(stateDir: string): void {
  if (!existsSync(policyMarkerPath(stateDir))) replaceFile(policyMarkerPath(stateDir), "", 0o600);
}

/**
 * Validates a stored policy. Peers are most of a large one, so an entry that `earlier` already has is not checked again
 * and stays the same object. Whatever was derived from it, such as its parsed keys, then stays valid too.
 */
export function parsePolicy(value: unknown, earlier?: Policy): z.ZodSafeParseResult<Policy> {
  if (!earlier || !isObject(value) || !Array.isArray(value.peers)) return policySchema.safeParse(value);
  const known = new Map<unknown, Policy["peers"][number]>(earlier.peers.map((entry) => [entry.name, entry]));
  const unchanged = value.peers.map((entry: unknown) => {
    const same = isObject(entry) ? known.get(entry.name) : undefined;
    return same && Bun.deepEquals(same, entry) ? same : undefined;
  });
  const parsed = policySchema.safeParse({ ...value, peers: value.peers.filter((_, at) => !unchanged[at]) });
  // Parsing it whole makes the error name the right entry.
  if (!parsed.success) return policySchema.safeParse(value);
  const changed = parsed.data.peers.values();
  parsed.data.peers = unchanged.flatMap((entry) => entry ?? changed.next().value ?? []);
  return parsed;
}

/** Undefined if there never was a policy file. One that is lost or cannot be read throws, since it may hold blocks. */
export function readPolicyFile(stateDir: string, earlier?: Policy): Policy | undefined {
  const path = policyPath(stateDir);
  // Looked at first, as another process may be writing the first policy and then the marker.
  const isExpected = existsSync(policyMarkerPath(stateDir));
  let text: string;
  try {
    text = readText(path);
  } catch (error) {
    if (codeOf(error) !== "ENOENT") throw unreadable(path, messageOf(error));
    if (!isExpected) return undefined;
    throw new OperatorError(
      `${path} is gone. Restore it from a backup. To go on without its blocks, keys and peers, start the sidecar once with --new-state.`,
    );
  }
  return policyFromText(text, path, earlier);
}

function unreadable(name: string, cause: string): OperatorError {
  return new OperatorError(`${name} cannot be read: ${cause}. Restore it from a backup.`);
}

/** Reads a stored policy, which messages call `name`. Throws `OperatorError`. */
export function policyFromText(text: string, name: string, earlier?: Policy): Policy {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch {
    throw unreadable(name, "it is not JSON");
  }
  if (isObject(value) && typeof value.version === "number" && value.version > POLICY_VERSION) {
    throw new OperatorError(`${name} is in format ${value.version}, from a newer release. Run that release.`);
  }
  const parsed = parsePolicy(value, earlier);
  if (!parsed.success) throw unreadable(name, firstIssue(parsed.error));
  return parsed.data;
}

export function policyText(policy: Policy): string {
  return `${JSON.stringify(policySchema.parse(policy), null, 2)}\n`;
}

/** Lets `change` edit the current policy under the lock, and replaces the file unless it throws. */
export async function updatePolicyFile<T>(stateDir: string, change: (policy: Policy) => T): Promise<T> {
  createStateDir(stateDir);
  const changed = await withLock(join(stateDir, "policy.lock"), () => {
    const policy = readPolicyFile(stateDir) ?? emptyPolicy();
    const result = change(policy);
    replaceFile(policyPath(stateDir), policyText(policy), 0o600);
    markPolicy(stateDir);
    return result;
  });
  await Bun.sleep(POLICY_FRESH_MS);
  return changed;
}
