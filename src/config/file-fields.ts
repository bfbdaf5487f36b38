import { createPublicKey, type KeyObject } from "node:crypto";
import type { JSONWebKeySet } from "jose";
import * as z from "zod";
import { overlapPath, readPairingSecret } from "../http/pairing-secret.ts";
import { type Certificate, parseCertificates } from "../identity/certificate.ts";
import { parsePrivateKeys, parseRootKey } from "../identity/key-files.ts";
import { Key, parsePrivateKey } from "../identity/keys.ts";
import { codeOf, messageOf } from "../lib/errors.ts";
import { readText } from "../lib/json/text.ts";
import { type DatabaseAddress, parseDatabaseUrl } from "../store/postgres/url.ts";
import { text } from "./fields.ts";
import type { ConfigSource } from "./source.ts";

/** A file that a setting names, and what it held when it was read. */
export interface Loaded<T> {
  path: string;
  content: T;
}

export type Chain = [Certificate, ...Certificate[]];

const SYSTEM_ERRORS: Record<string, string> = {
  ENOENT: "it does not exist; correct the path",
  EACCES: "this user may not read it; change its owner or mode",
  EISDIR: "it is a folder; name a file",
};

export function fileProblem(path: string, error: unknown): string {
  return `${path}: ${SYSTEM_ERRORS[codeOf(error) ?? ""] ?? messageOf(error)}`;
}

export function readApiKey(path: string): string {
  const key = readText(path).trim();
  if (!/^[!-~]+$/.test(key)) throw new Error("it must hold one key and nothing else; remove the rest");
  return key;
}

function readDatabaseUrl(path: string): DatabaseAddress {
  const address = parseDatabaseUrl(readText(path).trim());
  if (typeof address === "string") throw new Error(`its URL ${address}`);
  return address;
}

export function readCertificates(path: string): Chain {
  return parseCertificates(readText(path));
}

export function readPrivateKey(path: string): KeyObject {
  return parsePrivateKey(readText(path));
}

/** The certificates in a file as PEM text, without anything else that the file holds. */
export function readRoots(path: string): string {
  return readCertificates(path)
    .map((certificate) => certificate.pem)
    .join("");
}

export function readCardKey(path: string): KeyObject {
  const pem = readText(path);
  try {
    return createPublicKey(pem);
  } catch {
    throw new Error("it is not a PEM public key; supply one");
  }
}

const keySetSchema = z.object({ keys: z.array(z.looseObject({ kty: z.string() })).min(1) });

export function readKeySet(path: string): JSONWebKeySet {
  const text = readText(path);
  let keySet: JSONWebKeySet;
  try {
    keySet = keySetSchema.parse(JSON.parse(text));
  } catch {
    throw new Error("it is not a JSON Web Key Set; save the document at the provider's jwks_uri");
  }
  if (keySet.keys.some((key) => "d" in key || "k" in key || "priv" in key))
    throw new Error("it holds a private key; supply only the provider's public keys");
  return keySet;
}

/** Schemas for settings that name files. Parsing one calls `onFile` with the path, and then reads the file. */
export function fileFields(source: Pick<ConfigSource, "resolve">, onFile: (path: string) => void) {
  const path = text("a path").transform((given) => source.resolve(given));
  const file = <T>(read: (path: string) => T): z.ZodType<Loaded<T>> =>
    path.transform((resolved, context) => {
      try {
        onFile(resolved);
        return { path: resolved, content: read(resolved) };
      } catch (error) {
        context.addIssue({ code: "custom", message: fileProblem(resolved, error) });
        return z.NEVER;
      }
    });
  return {
    path,
    chain: file(readCertificates),
    roots: file(readRoots),
    tlsKey: file(readPrivateKey),
    signingKey: file((at) => new Key(readPrivateKey(at))),
    cardKey: file(readCardKey),
    apiKey: file(readApiKey),
    databaseUrl: file(readDatabaseUrl),
    keySet: file(readKeySet),
    rootKey: file((at) => parseRootKey(readText(at))),
    signingKeys: file((at) => parsePrivateKeys(readText(at))),
    secret: file((at) => {
      onFile(overlapPath(at));
      return readPairingSecret(at);
    }),
  };
}

export type FileFields = ReturnType<typeof fileFields>;
