import { createHmac, hkdfSync } from "node:crypto";
import { decodeSegment } from "../identity/jws.ts";
import { type Key, sha256 } from "../identity/keys.ts";
import { isIssuerText } from "../identity/provider-names.ts";
import { isObject } from "../lib/json/admit.ts";
import type { Human } from "./issuer.ts";

/** The person behind a root, with the salt that opens the root's hash. Only the originator has it. */
export interface RootOpening extends Human {
  salt: string;
}

/** The `human` claim of the originator's seal. It says that a person was verified and by whom, but not who they are. */
export interface HumanClaim {
  iss: string;
  /** Only a holder of the root key can tell whether this stands for a given person. It differs for every chain. */
  tag: string;
}

/** The hop of the originator's first delegation, whose seal carries the `human` claim. */
export const ORIGINATOR_HOP = 2;

export function humanHash({ salt, iss, sub, auth_time_unix_seconds }: RootOpening): string {
  return sha256(JSON.stringify([salt, iss, sub, auth_time_unix_seconds]));
}

/** An HMAC key for one purpose, which follows from a private key. */
export function derivedSecret({ object }: Key, purpose: string): Buffer {
  return Buffer.from(hkdfSync("sha256", object.export({ type: "pkcs8", format: "der" }), "", purpose, 32));
}

export function personTag(rootKey: Key, rootTokenId: string, { iss, sub }: Pick<Human, "iss" | "sub">): string {
  return createHmac("sha256", derivedSecret(rootKey, "aac-person-tag"))
    .update(JSON.stringify([rootTokenId, iss, sub]))
    .digest("base64url");
}

/** What the first seal in an `AAC-Seals` value claims about the person. It counts only once that seal is verified. */
export function humanClaimIn(seals: string): HumanClaim | undefined {
  const { hop, human } = decodeSegment(seals.split(".", 2)[1] ?? "") ?? {};
  if (hop !== ORIGINATOR_HOP || !isObject(human)) return undefined;
  return isIssuerText(human.iss) && typeof human.tag === "string" ? { iss: human.iss, tag: human.tag } : undefined;
}
