import type { KeyObject } from "node:crypto";
import type { Chain, Loaded } from "../../config/file-fields.ts";
import type { Config } from "../../config/load.ts";
import {
  CA_LIFETIME_MS,
  createAuthority,
  generateKey,
  issueLeaf,
  LEAF_LIFETIME_MS,
  namesOurIssuer,
  privatePem,
  startingAt,
} from "../../identity/issue.ts";
import { PEM_PRIVATE_KEY } from "../../identity/key-files.ts";
import { Key } from "../../identity/keys.ts";
import { fingerprintOf } from "../../identity/withdrawal.ts";
import { OperatorError } from "../../lib/errors.ts";
import { hostsOf, PEM_CERTIFICATE } from "../renew/reissue.ts";
import { recordRetired } from "./retired-keys.ts";
import type { Rotated, Rotation } from "./rotation.ts";
import { readSiteFile, replaceTogether } from "./site-writes.ts";

/** A key that the site's CA has certified, and the names that its certificate has. */
interface Pair {
  chain: Loaded<Chain>;
  keyPath: string;
  key: KeyObject;
  names: { spiffeId: string } | { hosts: string[] };
}

/** The receipt key counts as a workload key, because its certificate has the same SPIFFE ID and can sign a proof. */
function workloadPairs({ agent }: Config): Pair[] {
  const pairs = [
    [agent.svid_cert_file, agent.svid_key_file],
    [agent.attestation_cert_file, agent.attestation_key_file],
  ] as const;
  return pairs.flatMap(([chain, key]) =>
    chain && key ? [{ chain, keyPath: key.path, key: key.content.object, names: { spiffeId: agent.spiffe_id } }] : [],
  );
}

async function replacePairs(kind: "workload" | "tls", pairs: readonly Pair[], rotation: Rotation): Promise<string[]> {
  const { site, nowMs } = rotation;
  const foreign = pairs.find(({ chain }) => !namesOurIssuer(chain.content[0]));
  if (foreign) {
    throw new OperatorError(`Another issuer made ${foreign.chain.path}. Have that issuer replace it and its key.`);
  }
  const ca = await createAuthority(rotation.caKey(), startingAt(nowMs, CA_LIFETIME_MS));
  const contents = new Map<string, string>();
  // One file may hold both a key and its certificate, or a whole chain. Only the first block of each kind changes.
  const replaceFirst = (path: string, block: RegExp, pem: string): void => {
    const text = contents.get(path) ?? readSiteFile(path);
    contents.set(path, text.replace(new RegExp(block.source), pem.trimEnd()));
  };
  const newKeys = new Map<string, KeyObject>();
  for (const { chain, keyPath, key, names } of pairs) {
    if (!chain.content[0].isIssuedBy(ca.certificate)) {
      throw new OperatorError(`That CA key did not issue ${chain.path}. Name the one that did with --ca-key.`);
    }
    const newKey = newKeys.get(keyPath) ?? generateKey(new Key(key).algorithm);
    newKeys.set(keyPath, newKey);
    const certificate = await issueLeaf(ca, newKey, names, startingAt(nowMs, LEAF_LIFETIME_MS));
    replaceFirst(keyPath, PEM_PRIVATE_KEY, privatePem(newKey));
    replaceFirst(chain.path, PEM_CERTIFICATE, certificate.pem);
  }
  const retired = pairs.map(({ key, names }) => ({
    kind,
    agent: "spiffeId" in names ? names.spiffeId : undefined,
    fingerprint: fingerprintOf(key),
  }));
  recordRetired(site, retired, nowMs);
  return replaceTogether(contents);
}

const NOTHING_TO_DO =
  "Peers need to do nothing, because they trust your CA. The old key stays valid until its certificate expires; if it may have leaked, run this again with --leaked.";

export async function rotateWorkload(rotation: Rotation): Promise<Rotated> {
  const files = await replacePairs("workload", rotation.agents.flatMap(workloadPairs), rotation);
  return { files, next: NOTHING_TO_DO };
}

export async function rotateTls(rotation: Rotation): Promise<Rotated> {
  const { tls_cert_file: chain, tls_key_file: key } = rotation.site.sidecar;
  if (!chain || !key)
    throw new OperatorError("This sidecar has no TLS key. Replace the key of the proxy in front of it.");
  const pair = {
    chain,
    keyPath: key.path,
    key: key.content,
    names: { hosts: hostsOf(chain.content[0], rotation.site) },
  };
  return { files: await replacePairs("tls", [pair], rotation), next: NOTHING_TO_DO };
}
