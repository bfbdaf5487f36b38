import type { KeyObject } from "node:crypto";
import { Key, parsePrivateKey } from "./keys.ts";

export const ROOT_KEY_ID = /^[!-~]{1,256}$/;
export const PEM_PRIVATE_KEY = /-----BEGIN (?:\w+ )?PRIVATE KEY-----[^-]*-----END (?:\w+ )?PRIVATE KEY-----/g;

/** A tenant's private root key. Its file may give its id, so that one rename changes both together. */
export class RootSigningKey extends Key {
  constructor(
    object: KeyObject,
    readonly id: string | undefined,
  ) {
    super(object);
  }
}

/** The id stands on a line before the PEM block, where other tools ignore it (RFC 7468 §2). */
export function withKeyId(id: string, pem: string): string {
  return `Key-Id: ${id}\n${pem}`;
}

export function parseRootKey(text: string): RootSigningKey {
  const id = /^Key-Id:(.*)$/m.exec(text)?.[1]?.trim();
  if (id !== undefined && !ROOT_KEY_ID.test(id)) throw new Error("its Key-Id line is not a key's id; correct it");
  return new RootSigningKey(parsePrivateKey(text), id);
}

/** Every private key in a PEM file, in order. */
export function parsePrivateKeys(text: string): [Key, ...Key[]] {
  const [first = text, ...rest] = text.match(PEM_PRIVATE_KEY) ?? [];
  const parse = (pem: string): Key => new Key(parsePrivateKey(pem));
  return [parse(first), ...rest.map(parse)];
}
