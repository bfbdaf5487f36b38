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

const LIST_SETTING: Record<TrustKind, string> = {
  trust_anchors: "trust_anchors.tenant_ids",
  spiffe_bundles: "spiffe_bundles.trust_domains",
};
/** What ends the tenant or trust domain in a file's name. It is a character that neither can contain. */
const NAME_END: Record<TrustKind, string> = { trust_anchors: ".", spiffe_bundles: "@" };

function readRootKey(tenantId: string, keyId: string, pem: string): ParsedTrust {
  if (!isTenantId(tenantId) || !keyId) throw new Error("name it <tenant_id>.<key_id>.pub.pem");
  return { material: { ...NO_TRUST, rootKeys: [{ tenantId, keyId, key: parsePublicKey(pem) }] }, problems: [] };
}

function readAuthorities(trustDomain: string, pem: string): ParsedTrust {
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

/** A file called `a.example.2.ca.pem` is for `a.example.2`, though it may have been meant as a second CA of `a.example`. */
function numberingAdvice(trustDomain: string): string[] {
  const [, shorter, number] = /^(.+)\.(\d+)$/.exec(trustDomain) ?? [];
  if (!shorter) return [];
  const advice = `rename it ${shorter}@${number}.ca.pem, or append it to ${shorter}.ca.pem`;
  return [`it is only for the trust domain ${trustDomain}; if it is a CA of ${shorter}, ${advice}`];
}

function isOutOfDescriptors(error: unknown): boolean {
  return ["EMFILE", "ENFILE"].includes(codeOf(error) ?? "");
}

function asUnreadable(material: TrustMaterial = NO_TRUST): TrustMaterial {
  return { ...NO_TRUST, unreadable: namesIn(material) };
}

/** A folder of root keys or of CAs. A file that turns bad keeps its last good content; a removed one is dropped. */
export class TrustFolder {
  readonly #files = new Map<string, { stamp: string; material: TrustMaterial }>();
  #unreadable = false;
  /** The folder's names, and its `fileStamp` from just before they were listed. */
  #listing: { stamp: string; names: string[] } | undefined;

  constructor(
    readonly kind: TrustKind,
    readonly directory: string,
    /** Told of each file, or CA in a file, that is left out or may be misnamed. */
    private readonly onLeftOut: (reason: string) => void = () => {},
    /** The only tenants or trust domains whose files count. If it is empty, all do. */
    private readonly listed: readonly string[] = [],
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
      names = this.#list().filter((name) => name.endsWith(SUFFIX[this.kind]) && !name.startsWith("."));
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
      const known = this.#files.get(name);
      let stamp = fileStamp(path);
      if (stamp === known?.stamp) continue;
      let material = stamp === "absent" ? asUnreadable(known?.material) : (known?.material ?? NO_TRUST);
      try {
        const parsed = this.#read(name.slice(0, -SUFFIX[this.kind].length), path);
        material = parsed.material;
        for (const reason of parsed.problems) this.onLeftOut(`${path}: ${reason}`);
      } catch (error) {
        problems.push(`${path}: ${messageOf(error)}`);
        // The file is not at fault, so it is read again. Until then its old content, which may be withdrawn, is not trusted.
        if (isOutOfDescriptors(error)) [stamp, material] = ["", asUnreadable(known?.material)];
      }
      this.#files.set(name, { stamp, material });
      changed = true;
    }
    return { changed, problems };
  }

  /** A burst of connections can take every descriptor for a moment. A stamp needs none, and shows that no name has changed. */
  #list(): string[] {
    const stamp = fileStamp(this.directory);
    try {
      this.#listing = { stamp, names: readdirSync(this.directory) };
    } catch (error) {
      if (!isOutOfDescriptors(error) || stamp !== this.#listing?.stamp) throw error;
    }
    return this.#listing.names;
  }

  #read(stem: string, path: string): ParsedTrust {
    const { kind, listed } = this;
    const [name = "", ...rest] = stem.split(NAME_END[kind]);
    const advice =
      kind === "spiffe_bundles" && rest.length === 0 && !listed.includes(name) ? numberingAdvice(name) : [];
    if (listed.length > 0 && !listed.includes(name))
      return {
        material: NO_TRUST,
        problems: [`${name} is not in ${LIST_SETTING[kind]}, so it is not trusted`, ...advice],
      };
    if (kind === "trust_anchors") return readRootKey(name, rest.join(NAME_END[kind]), readText(path));
    const { material, problems } = readAuthorities(name, readText(path));
    return { material, problems: [...problems, ...advice] };
  }
}
