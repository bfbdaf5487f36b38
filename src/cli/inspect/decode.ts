import { limitsOf } from "../../authority/limits.ts";
import { decodeToken, type Token, tokenId } from "../../authority/token.ts";
import { decodeSegment, headerChain, splitJws } from "../../identity/jws.ts";
import { Key, sha256 } from "../../identity/keys.ts";
import type { SpiffeId } from "../../identity/spiffe.ts";
import { claimedId } from "../../identity/svid.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { pair, predicateValue, utc } from "../wording.ts";
import type { Kind } from "./credentials.ts";

/** The unverified content of a credential. */
export interface Decoded {
  summary: string;
  rows: [label: string, value: string | undefined][];
  claims: JsonObject;
  /** When it claims to have been made, or to become valid if that is later. */
  madeAtMs: number | undefined;
}

/** Gives undefined if `read` throws. Verification reports the reason later. */
function orNothing<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}

export function readJws(
  text: string,
): { signer?: SpiffeId; key?: Key; notAfter?: number; claims: JsonObject } | undefined {
  const jws = orNothing(() => splitJws(text));
  const claims = jws && decodeSegment(jws.payload);
  if (!jws || !claims) return undefined;
  const signed = orNothing(() => {
    const [leaf] = headerChain(decodeSegment(jws.header) ?? {});
    return { signer: claimedId(leaf), key: new Key(leaf.x509.publicKey), notAfter: leaf.notAfter };
  });
  return { ...signed, claims };
}

function predicatesText(pairs: Iterable<readonly string[]>): string {
  return [...pairs].map(([name = "", value = ""]) => pair(name, predicateValue(name, value))).join("  ") || "none";
}

/** A token names its creators only by hash, so each hash is matched against every known SPIFFE ID. */
function readToken(token: Token, known: readonly string[]): Decoded {
  const { root, caveats } = token;
  const ids = new Map([...known, ...caveats.map(({ audience }) => audience)].map((id) => [sha256(id), id]));
  const who = (hash: string): string => ids.get(hash) ?? `the workload with hash ${hash.slice(0, 12)}`;
  const limits = orNothing(() => limitsOf(token));
  const hops = caveats.map(({ creatorHash, audience, predicates }, index) => ({
    token_id: tokenId(token, index + 1),
    creator: ids.get(creatorHash),
    creator_svid_hash: creatorHash,
    audience,
    predicates,
  }));
  const hopRows = hops.flatMap(({ creator_svid_hash: hash, audience, predicates }, index): Decoded["rows"] => [
    [`Hop ${index + 1}`, sha256(audience) === hash ? `${audience} to itself` : `${who(hash)} to ${audience}`],
    ["", predicatesText(predicates ? predicates.split(",").map((text) => text.split(/:(.*)/s)) : [])],
  ]);
  const holder = caveats.at(-1)?.audience ?? "nobody yet";
  return {
    summary: `Token: ${who(root.workloadHash)} started this authority, and it is addressed to ${holder}.`,
    rows: [
      ["Tenant", `${root.tenantId}, root key ${root.keyId} (${root.algorithm})`],
      ["Issued", utc(root.issuedAt * 1000)],
      ["Chain", tokenId(token, 0)],
      ...hopRows,
      ["In force", limits && predicatesText(limits.predicates)],
      ["By relays", [...(limits?.relayed ?? [])].join(", ") || undefined],
    ],
    claims: {
      tenant_id: root.tenantId,
      key_id: root.keyId,
      issued_at_unix_seconds: root.issuedAt,
      root_token_id: tokenId(token, 0),
      hops,
      predicates: limits && Object.fromEntries(limits.predicates),
      relay_predicates: limits && [...limits.relayed],
    },
    madeAtMs: Math.max(root.issuedAt, Number(limits?.predicates.get("valid_from") ?? 0)) * 1000,
  };
}

function readSigned(kind: Exclude<Kind, "token">, text: string): Decoded | undefined {
  const jws = readJws(text);
  if (!jws) return undefined;
  const { signer = "an unknown signer", notAfter, claims } = jws;
  const word = (name: string): string | undefined =>
    typeof claims[name] === "string" || typeof claims[name] === "number"
      ? String(claims[name]) || undefined
      : undefined;
  const ms = (name: string): number | undefined => (typeof claims[name] === "number" ? claims[name] * 1000 : undefined);
  const when = (time: number | undefined): string | undefined => (time === undefined ? undefined : utc(time));
  const words: Record<typeof kind, Pick<Decoded, "summary" | "rows">> = {
    proof: {
      summary: `Proof: ${signer} presents a token in one request.`,
      rows: [
        ["Request", `${word("htm") ?? "?"} ${word("htu") ?? "?"}`],
        ["Made", when(ms("iat"))],
        ["Expires", when(ms("exp"))],
        ["Token hash", word("ath")],
        ["Id", word("jti")],
      ],
    },
    seal: {
      summary: `Seal: ${signer} wrote hop ${word("hop") ?? "?"} of a token.`,
      rows: [["Token hash", word("ath")]],
    },
    receipt: {
      summary: `Receipt: ${signer} settled a task.`,
      rows: [
        ["Task", word("task_ref")],
        ["Settlement", word("settlement_id")],
        ["Summary", word("action_summary")],
        ["Settled", when(ms("iat"))],
        ["Tenant", word("iss")],
        ["Chain", word("root_token_id")],
      ],
    },
  };
  const { summary, rows } = words[kind];
  return {
    summary,
    rows: [...rows, ["Certificate", notAfter === undefined ? undefined : `valid until ${utc(notAfter)}`]],
    claims: { ...claims, signer: jws.signer },
    madeAtMs: ms("iat"),
  };
}

export function read(kind: Kind, text: string, knownIds: readonly string[]): Decoded {
  const decoded =
    kind === "token" ? orNothing(() => readToken(decodeToken(text).token, knownIds)) : readSigned(kind, text);
  const summary = `This looks like a ${kind}, but cannot be read. Check that it is whole, and on one line.`;
  return decoded ?? { summary, rows: [], claims: {}, madeAtMs: undefined };
}
