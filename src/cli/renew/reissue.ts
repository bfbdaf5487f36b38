import type { KeyObject } from "node:crypto";
import { existsSync, realpathSync, type Stats, statSync } from "node:fs";
import { join } from "node:path";
import { expiryOfCertificate } from "../../config/expiry.ts";
import { fileProblem, readCertificates, readPrivateKey } from "../../config/file-fields.ts";
import type { Config } from "../../config/load.ts";
import { Certificate } from "../../identity/certificate.ts";
import {
  CA_LIFETIME_MS,
  type CertificateAuthority,
  createAuthority,
  issueLeaf,
  LEAF_LIFETIME_MS,
  namesOurIssuer,
  startingAt,
} from "../../identity/issue.ts";
import { type SpiffeId, trustDomainOf } from "../../identity/spiffe.ts";
import { codeOf, messageOf, OperatorError } from "../../lib/errors.ts";
import { replaceFile } from "../../lib/files.ts";
import { readText } from "../../lib/json/text.ts";
import { readNamedFile } from "../context.ts";
import { asOwner, isRoot, type Owner, ownerOfWayTo } from "../file-owner.ts";
import { hostOf } from "../init/plan.ts";
import { SITE_FILES } from "../site-files.ts";

const DUE_AT_LIFE_GONE = 2 / 3;
export const PEM_CERTIFICATE = /-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----/g;

export type CertificateKind = "ca" | "tls" | "workload" | "receipt";

export interface Renewal {
  kind: CertificateKind;
  file: string;
  /** `due` is what a dry run would renew, and `foreign` is another issuer's. */
  status: "renewed" | "due" | "current" | "foreign" | "failed";
  /** What the file holds now, and what it held before. */
  certificate: Certificate;
  previous: Certificate;
  problem?: string;
}

export interface RenewOptions {
  /** The site's added agents, whose certificates are renewed too. */
  added?: readonly Config[];
  nowMs: number;
  force?: boolean;
  dryRun?: boolean;
  caKeyFile?: string;
  /** What that file holds, if it has been read. */
  caKey?: KeyObject;
}

interface CertificateFile {
  kind: CertificateKind;
  file: string;
  certificate: Certificate;
  /** A leaf's own key. */
  key?: KeyObject;
  /** The agent that a leaf belongs to. */
  spiffeId?: SpiffeId;
}

export function dueAt({ notBefore, notAfter }: Certificate): number {
  return notBefore + (notAfter - notBefore) * DUE_AT_LIFE_GONE;
}

function leavesOf({ sidecar, agent }: Config): CertificateFile[] {
  const pairs = [
    ["tls", sidecar.tls_cert_file, sidecar.tls_key_file?.content],
    ["workload", agent.svid_cert_file, agent.svid_key_file.content.object],
    ["receipt", agent.attestation_cert_file, agent.attestation_key_file?.content.object],
  ] as const;
  return pairs.flatMap(([kind, chain, key]) =>
    chain ? [{ kind, file: chain.path, certificate: chain.content[0], key, spiffeId: agent.spiffe_id }] : [],
  );
}

/** Every copy of the CA that `init` made. An unreadable copy, such as one that the agent damaged, is skipped. */
function authoritiesOf(
  { source, spiffe_bundles, agent, sidecar, a2a }: Config,
  leaves: readonly CertificateFile[],
): CertificateFile[] {
  const files = [
    source.resolve(SITE_FILES.caCert),
    source.resolve(SITE_FILES.agentCaCert),
    spiffe_bundles?.directory && join(spiffe_bundles.directory, `${trustDomainOf(agent.spiffe_id)}.ca.pem`),
    sidecar.tls_ca_file?.path,
    a2a?.public_tls_ca_file?.path,
    ...leaves.map((leaf) => leaf.file),
  ].flatMap((file) => (file && existsSync(file) && statSync(file).isFile() ? [file] : []));
  const isOurs = (ca: Certificate): boolean =>
    namesOurIssuer(ca) && ca.isIssuedBy(ca) && leaves.some((leaf) => leaf.certificate.isIssuedBy(ca));
  return [...new Set(files)].flatMap((file) => {
    try {
      const certificate = readCertificates(file).find(isOurs);
      return certificate ? [{ kind: "ca" as const, file, certificate }] : [];
    } catch {
      return [];
    }
  });
}

/** The names that the TLS certificate has, and the one at which peers now call. */
export function hostsOf({ x509 }: Certificate, { a2a }: Config): string[] {
  const hosts = [...(x509.subjectAltName ?? "").matchAll(/(?:^|, )(?:DNS|IP Address):([^,]+)/g)].map(([, host = ""]) =>
    host.includes(":") ? hostOf(`https://[${host}]`) : host,
  );
  return [...new Set(a2a ? [...hosts, hostOf(a2a.public_base_url)] : hosts)];
}

/**
 * `chown USER` leaves a file in root's group, which USER cannot give to a new one. Where the mode treats that group as
 * it does others, the group means nothing, and must not stop a renewal.
 */
export function replacementOwner({ uid, gid, mode }: Stats): Owner {
  if (isRoot()) return { uid, gid };
  const mayChange = !process.getgroups?.().includes(gid) && ((mode >> 3) & 7) === (mode & 7);
  return { uid: process.geteuid?.() ?? uid, gid: mayChange ? (process.getegid?.() ?? gid) : gid };
}

export function readCaKey(file: string): KeyObject {
  if (!existsSync(file)) throw new OperatorError(`The CA's key is not at ${file}. Name it with --ca-key.`);
  return asOwner(ownerOfWayTo(file), () => readNamedFile(file, readPrivateKey));
}

/** Changes one certificate and leaves the rest of its file, which may hold a chain or the key, as it is. */
function replaceCertificate(file: string, previous: Certificate, next: Certificate): void {
  try {
    const path = realpathSync(file);
    const stats = statSync(path);
    const text = readText(path);
    const changed = text.replace(PEM_CERTIFICATE, (block) =>
      new Certificate(block).pem === previous.pem ? next.pem.trimEnd() : block,
    );
    if (changed !== text) replaceFile(path, changed, stats.mode & 0o777, replacementOwner(stats));
  } catch (error) {
    if (!/^(EACCES|EPERM|EROFS)$/.test(codeOf(error) ?? "")) throw new OperatorError(fileProblem(file, error));
    throw new OperatorError(
      `${file} cannot be replaced (${codeOf(error)}). The site's owner must be in its group, and able to write in its folder.`,
    );
  }
}

/**
 * Reissues what is due. Keys stay the same, so each step is one rename that leaves a working site, and whatever
 * trusted the old certificate trusts the new one. The CA goes first, so that no new leaf outlives it.
 */
export async function renewCertificates(config: Config, options: RenewOptions): Promise<Renewal[]> {
  const { nowMs, force, dryRun, caKey, caKeyFile = config.source.resolve(SITE_FILES.caKey) } = options;
  let authority: Promise<CertificateAuthority> | undefined;

  const renew = async ({
    kind,
    file,
    certificate,
    key,
    spiffeId = config.agent.spiffe_id,
  }: CertificateFile): Promise<Partial<Renewal>> => {
    if (!namesOurIssuer(certificate)) return { status: "foreign" };
    const { state, text } = expiryOfCertificate(certificate, nowMs);
    // If this host's clock is behind, a certificate issued now might already have expired for everyone else.
    if (state === "early" && !force) throw new OperatorError(`${file} ${text}. If that is right, pass --force.`);
    if (nowMs < dueAt(certificate) && state !== "early" && !(force && key)) return { status: "current" };
    authority ??= createAuthority(caKey ?? readCaKey(caKeyFile), startingAt(nowMs, CA_LIFETIME_MS));
    const ca = await authority;
    if (!certificate.isIssuedBy(ca.certificate)) {
      throw new OperatorError(`The key in ${caKeyFile} did not issue ${file}. Name the one that did with --ca-key.`);
    }
    if (dryRun) return { status: "due" };
    const names = kind === "tls" ? { hosts: hostsOf(certificate, config) } : { spiffeId };
    const next = key ? await issueLeaf(ca, key, names, startingAt(nowMs, LEAF_LIFETIME_MS)) : ca.certificate;
    // Even in root's own site, a folder such as the agent's may be another user's.
    asOwner(ownerOfWayTo(file), () => replaceCertificate(file, certificate, next));
    return { status: "renewed", certificate: next };
  };

  // Agents share the TLS certificate and the trust folder, which are renewed once.
  const configs = [config, ...(options.added ?? [])];
  const files = [...configs.flatMap((one) => authoritiesOf(one, leavesOf(one))), ...configs.flatMap(leavesOf)];
  const renewals: Renewal[] = [];
  for (const entry of new Map(files.map((one) => [`${one.kind} ${one.file}`, one])).values()) {
    const { kind, file, certificate } = entry;
    const outcome = await renew(entry).catch((error: unknown) => ({ problem: messageOf(error) }));
    renewals.push({ kind, file, certificate, previous: certificate, status: "failed", ...outcome });
  }
  return renewals;
}
