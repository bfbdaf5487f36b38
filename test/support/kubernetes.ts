// Stands in for the parts of a cluster that the Kubernetes guide's manifests need.
import { mkdirSync, readdirSync, readFileSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { Certificate, Issuer } from "@kubernetes-models/cert-manager/cert-manager.io/v1";
import { Deployment, StatefulSet } from "kubernetes-models/apps/v1";
import { ConfigMap, Service } from "kubernetes-models/v1";
import type { Json } from "./messages.ts";
import { issue } from "./openssl.ts";

const MODELS: Record<string, Json> = { Certificate, ConfigMap, Deployment, Issuer, Service, StatefulSet };

/** The content of a Secret or a ConfigMap, by file name. */
export type Files = Record<string, string>;

/**
 * Throws if an object does not fit its schema. The schemas allow unknown fields, so this also returns the paths of the
 * fields that the validator never read, which the API server would refuse or drop.
 */
export function unknownFields(object: Json): string[] {
  const unread = new Set<string>();
  const watched = (value: Json, path: string): Json => {
    if (typeof value !== "object" || value === null) return value;
    const copy = Array.isArray(value) ? [...value] : { ...value };
    for (const key of Object.keys(value)) {
      unread.add(`${path}.${key}`);
      copy[key] = watched(value[key], `${path}.${key}`);
    }
    return new Proxy(copy, {
      get(target, key) {
        unread.delete(`${path}.${String(key)}`);
        return target[key];
      },
    });
  };
  MODELS[object.kind].prototype.validate.call(watched(object, object.kind));
  return [...unread];
}

/** The object that a `kubectl create secret` or `kubectl create configmap` line makes from the files in `cwd`. */
export function created(line: string, cwd: string): [name: string, files: Files] {
  const words = line.split(" ");
  const name = words.findLast((word) => !word.startsWith("--")) ?? "";
  const entries = words.flatMap((word): string[][] => {
    const [flag, ...values] = word.split("=");
    const path = join(cwd, values.at(-1) ?? "");
    if (flag === "--cert" || flag === "--key") return [[flag === "--cert" ? "tls.crt" : "tls.key", path]];
    if (flag !== "--from-file") return [];
    if (statSync(path).isDirectory()) return readdirSync(path).map((file) => [file, join(path, file)]);
    return [[values.length > 1 ? (values[0] ?? "") : basename(path), path]];
  });
  return [name, Object.fromEntries(entries.map(([file, path = ""]) => [file, readFileSync(path, "utf8")]))];
}

/** Writes a volume as the kubelet does: each file is a link into a hidden folder. */
export function mountVolume(folder: string, files: Files, mode = 0o644): void {
  mkdirSync(join(folder, "..data"), { recursive: true });
  for (const [name, content] of Object.entries(files)) {
    writeFileSync(join(folder, "..data", name), content, { mode });
    symlinkSync(join("..data", name), join(folder, name));
  }
}

/** The Secret that cert-manager's CA issuer makes for a Certificate's `spec`. OpenSSL issues it here. */
export async function issuedFor(
  { uris = [], dnsNames = [], privateKey, usages }: Json,
  caFolder: string,
): Promise<Files> {
  const names = [...uris.map((uri: string) => `URI:${uri}`), ...dnsNames.map((name: string) => `DNS:${name}`)];
  const purposes = ["client", "server"].filter((side) => usages.includes(`${side} auth`)).map((side) => `${side}Auth`);
  const extensions = [
    `subjectAltName=${names}`,
    "basicConstraints=critical,CA:FALSE",
    `keyUsage=critical,${usages.includes("digital signature") ? "digitalSignature" : "keyEncipherment"}`,
    `extendedKeyUsage=${purposes}`,
  ];
  const [cert, key] = [join(caFolder, "tls.crt"), join(caFolder, "tls.key")];
  const keyType = privateKey?.algorithm === "ECDSA" ? (privateKey.size === 384 ? "p384" : "p256") : "rsa";
  const leaf = await issue(keyType, extensions, { cert, key, chain: cert });
  return { "tls.crt": readFileSync(leaf.cert, "utf8"), "tls.key": readFileSync(leaf.key, "utf8") };
}
