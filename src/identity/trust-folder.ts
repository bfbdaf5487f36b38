import { readdirSync } from "node:fs";
import { join } from "node:path";
import { codeOf, messageOf } from "../lib/errors.ts";
import { fileStamp } from "../lib/files.ts";
import { readText } from "../lib/json/text.ts";
import { withoutConstrained } from "./bundle.ts";
import { parseCertificates } from "./certificate.ts";
import { parsePublicKey } from "./keys.ts";
import { isTenantId, isTrustDomain } from "./spiffe.ts";
import { authorityProblem } from "./svid.ts";
import { mergeTrust, NO_TRUST, namesIn, type TrustMaterial } from "./trust.ts";
import type { ParsedTrust } from "./trust-documents.ts";

export type TrustKind = "trust_anchors" | "spiffe_bundles";

const SUFFIX: Record<TrustKind, string> = { trust_anchors: ".pub.pem", spiffe_bundles: ".ca.pem" };

function readRootKey(stem: string, pem: string): ParsedTrust {
  const [, tenantId = "", keyId = ""] = /^([^.]+)\.(.+)$/.exec(stem) ?? [];
  if (!isTenantId(tenantId)) throw new Error("name it <tenant_id>.<key_id>.pub.pem");
  return { material: { ...NO_TRUST, rootKeys: [{ tenantId, keyId, key: parsePublicKey(pem) }] }, problems: [] };
}

function readAuthorities(stem: string, pem: string): ParsedTrust {
  const trustDomain = stem.replace(/\.\d+$/, "");
  if (!isTrustDomain(trustDomain)) throw new Error("name it <trust-domain>.ca.pem, in lower case");
  const { usable, leftOut } = withoutConstrained(parseCertificates(pem));
  const authorities = usable.map((certificate) => {
    const problem = authorityProblem(certificate);
    if (problem) throw new Error(`its certificate ${problem}; supply the trust domain's CA`);
    return { trustDomain, certificate };
  });
  // The name stays reserved even if every CA is left out, so that no peer file can bring CAs for it.
  return { material: { ...NO_TRUST, authorities, reserved: [trustDomain] }, problems: leftOut };
}

function asUnreadable(material: TrustMaterial = NO_TRUST): TrustMaterial {
  return { ...NO_TRUST, unreadable: namesIn(material) };
}

/** A folder of root keys or of CAs. A file that turns bad keeps its last good content; a removed one is dropped. */
export class TrustFolder {
  readonly #files = new Map<string, { stamp: string; material: TrustMaterial }>();
  #unreadable = false;

  constructor(
    readonly kind: TrustKind,
    readonly directory: string,
    /** Told of each CA that is left out of a file whose other CAs are used. */
    private readonly onLeftOut: (reason: string) => void = () => {},
  ) {}

  get material(): TrustMaterial {
    const all = [...this.#files.values()].map((file) => file.material);
    const reserved = all.flatMap((one) => one.reserved ?? []);
    const unreadable = all.flatMap((one) => one.unreadable ?? []);
    return { ...mergeTrust(all), unreadable, ...(reserved.length > 0 && { reserved }) };
  }

  /** Reads what changed since the last scan. Each problem is reported once. */
  scan(): { changed: boolean; problems: string[] } {
    const problems: string[] = [];
    let names: string[];
    try {
      names = readdirSync(this.directory).filter((name) => name.endsWith(SUFFIX[this.kind]) && !name.startsWith("."));
      this.#unreadable = false;
    } catch (error) {
      if (this.#unreadable) return { changed: false, problems };
      this.#unreadable = true;
      for (const [name, { material }] of this.#files)
        this.#files.set(name, { stamp: "", material: asUnreadable(material) });
      return {
        changed: true,
        problems: [`${this.directory} cannot be listed (${codeOf(error)}); name a readable folder`],
      };
    }
    let changed = false;
    const present = new Set(names);
    for (const name of this.#files.keys()) if (!present.has(name)) changed = this.#files.delete(name);
    for (const name of names) {
      const path = join(this.directory, name);
      const [stamp, known] = [fileStamp(path), this.#files.get(name)];
      if (stamp === known?.stamp) continue;
      let material = stamp === "absent" ? asUnreadable(known?.material) : (known?.material ?? NO_TRUST);
      try {
        const read = this.kind === "trust_anchors" ? readRootKey : readAuthorities;
        const parsed = read(name.slice(0, -SUFFIX[this.kind].length), readText(path));
        material = parsed.material;
        for (const reason of parsed.problems) this.onLeftOut(`${path}: ${reason}`);
      } catch (error) {
        problems.push(`${path}: ${messageOf(error)}`);
      }
      this.#files.set(name, { stamp, material });
      changed = true;
    }
    return { changed, problems };
  }
}
