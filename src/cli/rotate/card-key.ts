import type { KeyObject } from "node:crypto";
import { generateKey, privatePem } from "../../identity/issue.ts";
import type { Key } from "../../identity/keys.ts";
import { OperatorError } from "../../lib/errors.ts";
import type { Rotated, Rotation } from "./rotation.ts";
import { replaceTogether } from "./site-writes.ts";

/** A card key's file holds the newest key first. During a rotation the old key follows it, and both sign the card. */
export function rotateCard({ step, agents }: Rotation): Rotated {
  const files = new Map(
    agents.flatMap(({ a2a }) =>
      a2a?.card_signing_key_file ? [[a2a.card_signing_key_file.path, a2a.card_signing_key_file.content] as const] : [],
    ),
  );
  if (files.size === 0) throw new OperatorError("No card is signed, as a2a.card_signing_key_file is not set.");
  const overlapping = [...files].filter(([, keys]) => keys.length > 1);
  if (step === "start" && overlapping.length > 0) {
    throw new OperatorError("Two keys still sign the card. End that first, with `aac-sidecar rotate card --retire`.");
  }
  if (step === "retire" && overlapping.length === 0) throw new OperatorError("No old card key is left to retire.");

  const keysAfter = ({ object: newest }: Key): KeyObject[] => {
    if (step === "retire") return [newest];
    return step === "leaked" ? [generateKey("ES256")] : [generateKey("ES256"), newest];
  };
  const changed = step === "retire" ? overlapping : [...files];
  replaceTogether(new Map(changed.map(([path, [newest]]) => [path, keysAfter(newest).map(privatePem).join("")])));
  const share = "Give the new public key (`openssl pkey -pubout -in FILE`) to each client that has pinned the old one.";
  const finish =
    "Both keys sign the card until you run `aac-sidecar rotate card --retire`. Wait at least five minutes, for which clients cache it.";
  const next = {
    start: `${share} ${finish}`,
    leaked: `${share} Until it has that key, it trusts the old one and refuses your card.`,
  };
  return {
    files: changed.map(([path]) => path),
    next: step === "start" || step === "leaked" ? next[step] : "Only the new key signs the card now.",
  };
}
