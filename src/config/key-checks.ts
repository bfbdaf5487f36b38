// Checks that the keys and certificates in the settings belong together.
import type { KeyObject } from "node:crypto";
import { type Key, keyFingerprint } from "../identity/keys.ts";
import type { Chain, Loaded } from "./file-fields.ts";
import type { PartialSettings, Refuse } from "./partial-settings.ts";

function sameKey(a: KeyObject | undefined, b: KeyObject | undefined): boolean {
  return a !== undefined && b !== undefined && keyFingerprint(a) === keyFingerprint(b);
}

function checkPair(
  refuse: Refuse,
  [certKey, chain]: [string, Loaded<Chain> | undefined],
  [keyKey, key]: [string, KeyObject | undefined],
): void {
  refuse(chain && !key, keyKey, `is missing; give it together with ${certKey}`);
  refuse(key && !chain, certKey, `is missing; give it together with ${keyKey}`);
  const matches = !chain || !key || sameKey(chain.content[0].x509.publicKey, key);
  refuse(!matches, certKey, `its first certificate is not for the key in ${keyKey}; supply a matching pair`);
}

export function checkKeys({ sidecar = {}, tenant = {}, agent = {}, a2a }: PartialSettings, refuse: Refuse): void {
  const keyOf = (file: Loaded<Key> | undefined): KeyObject | undefined => file?.content.object;
  const [root, svid, attestation] = [tenant.signing_key_file, agent.svid_key_file, agent.attestation_key_file].map(
    keyOf,
  );
  checkPair(
    refuse,
    ["sidecar.tls_cert_file", sidecar.tls_cert_file],
    ["sidecar.tls_key_file", sidecar.tls_key_file?.content],
  );
  for (const [kind, key] of [
    ["svid", svid],
    ["attestation", attestation],
  ] as const) {
    const chain = agent[`${kind}_cert_file`];
    checkPair(refuse, [`agent.${kind}_cert_file`, chain], [`agent.${kind}_key_file`, key]);
    const isOurs = !chain || !agent.spiffe_id || chain.content[0].uris.includes(agent.spiffe_id);
    refuse(!isOurs, `agent.${kind}_cert_file`, "does not name agent.spiffe_id; supply this agent's certificate");
  }
  refuse(sameKey(root, svid), "tenant.signing_key_file", "is also the SVID key; give each its own");
  refuse(
    sameKey(attestation, root) || sameKey(attestation, svid),
    "agent.attestation_key_file",
    "is also the root or SVID key; give each its own",
  );
  refuse(root && !tenant.key_id, "tenant.key_id", "is missing; give the id by which peers know the root key");
  const algorithm = tenant.signing_key_file?.content.algorithm === "ES256" ? "es256" : "ed25519";
  refuse(
    root && (tenant.signing_key_algorithm ?? algorithm) !== algorithm,
    "tenant.signing_key_algorithm",
    `does not fit tenant.signing_key_file; give ${algorithm}`,
  );
  refuse(
    a2a?.card_signing_key_file?.content.some((key) => key.algorithm === "EdDSA"),
    "a2a.card_signing_key_file",
    "is not a P-256 key; supply one",
  );
}
