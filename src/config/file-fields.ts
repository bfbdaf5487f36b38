import { createPublicKey, type KeyObject } from "node:crypto";
import { readFileSync } from "node:fs";
import * as z from "zod";
import { pairingSecret } from "../client/pairing.ts";
import { type Certificate, parseCertificates } from "../identity/certificate.ts";
import { Key, parsePrivateKey } from "../identity/keys.ts";
import { codeOf, messageOf } from "../lib/errors.ts";
import { readText } from "../lib/json/text.ts";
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

/** Roots as clean PEM, whatever else the file holds. */
export function readRoots(path: string): string {
  return parseCertificates(readText(path))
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

/** The settings that name files. Each file is read as its setting is, and `onFile` hears of it first. */
export function fileFields(source: ConfigSource, onFile: (path: string) => void) {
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
    chain: file<Chain>((at) => parseCertificates(readText(at))),
    roots: file(readRoots),
    tlsKey: file((at) => parsePrivateKey(readText(at))),
    signingKey: file((at) => new Key(parsePrivateKey(readText(at)))),
    cardKey: file(readCardKey),
    apiKey: file(readApiKey),
    secret: file((at) => pairingSecret(readFileSync(at))),
  };
}

export type FileFields = ReturnType<typeof fileFields>;
