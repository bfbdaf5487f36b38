import { existsSync, readFileSync, statSync } from "node:fs";
import { pairingSecret } from "../client/pairing.ts";

/** The secret that an agent shares with its sidecar. During a rotation, the agent may be using `overlap` instead. */
export type PairingSecret = Uint8Array & { overlap?: Uint8Array };

/** The file that holds the second secret while a rotation lasts. */
export function overlapPath(secretPath: string): string {
  return `${secretPath}.overlap`;
}

export function readPairingSecret(path: string): PairingSecret {
  const secret = pairingSecret(readFileSync(path));
  const overlap = overlapPath(path);
  if (!existsSync(overlap)) return secret;
  // In a folder that everyone may write in, anyone could otherwise add a secret of their own.
  if (statSync(overlap).uid !== statSync(path).uid) throw new Error(`${overlap} has another owner; remove it`);
  return Object.assign(secret, { overlap: pairingSecret(readFileSync(overlap)) });
}

export function acceptedSecrets(secret: PairingSecret): Uint8Array[] {
  return secret.overlap ? [secret, secret.overlap] : [secret];
}
