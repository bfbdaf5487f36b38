import { existsSync, readFileSync } from "node:fs";
import { looksLikeEvidence } from "../authority/evidence.ts";
import { mentionsOf, tenantResolver } from "../config/derive.ts";
import { fileProblem } from "../config/file-fields.ts";
import { TrustFolder } from "../identity/trust-folder.ts";
import { OperatorError } from "../lib/errors.ts";
import { oneLine } from "../lib/printable.ts";
import { type Command, type Input, tell, UsageError } from "./command.ts";
import { MIGRATION_OPTIONS, migrationFlags, openSite, readNamedFile } from "./context.ts";
import { findCredentials, holdsAnyCredential, holdsUnknownJws, type Kind } from "./inspect/credentials.ts";
import { type Decoded, read, readJws } from "./inspect/decode.ts";
import { REQUIREMENTS } from "./inspect/evidence-checks.ts";
import { reportEvidence } from "./inspect/evidence-report.ts";
import { trustOfPeerFiles } from "./inspect/peer-trust.ts";
import { OfflineVerifier, type TrustContext, type Verification } from "./inspect/verify.ts";
import { timeOption } from "./time-option.ts";

const MAX_INPUT_BYTES = 1024 * 1024;
const MAX_EVIDENCE_BYTES = 64 * MAX_INPUT_BYTES;

const HEADLINES: Record<Verification["verdict"], string> = {
  verified: "VERIFIED",
  partial: "PARTLY VERIFIED",
  expired: "EXPIRED",
  untrusted: "NOT VERIFIED",
  invalid: "INVALID",
};

/** An argument is a file if there is one. It is never repeated in an error, as it may be a secret. */
async function textOf(argument: string): Promise<string> {
  if (argument !== "-" && !existsSync(argument)) {
    if (holdsAnyCredential(argument) && !looksLikeEvidence(argument)) return argument;
    throw new OperatorError("An argument is neither a file nor a token, a proof or a receipt. Check the path.");
  }
  const chunks: Uint8Array[] = [];
  let [size, isEvidence] = [0, false];
  try {
    for await (const chunk of (argument === "-" ? Bun.stdin : Bun.file(argument)).stream()) {
      size += chunk.length;
      chunks.push(chunk);
      if (size <= MAX_INPUT_BYTES) continue;
      isEvidence ||= looksLikeEvidence(Buffer.concat(chunks).toString());
      if (!isEvidence) throw new Error("it is over 1 MiB; cut out the lines that matter");
      if (size > MAX_EVIDENCE_BYTES) throw new Error("it is over 64 MiB, which no evidence file is");
    }
  } catch (error) {
    throw new OperatorError(`${fileProblem(argument === "-" ? "Standard input" : argument, error)}.`);
  }
  return new TextDecoder().decode(Buffer.concat(chunks));
}

/** A reader takes the verdict to cover all the input, so input that cannot be verified is an error. */
async function textsOf(input: Input): Promise<{ name: string; text: string }[]> {
  if (input.args.length === 0 && process.stdin.isTTY) tell("Paste a token, a proof or a receipt, then press Ctrl-D.");
  const given = input.args.length > 0 ? input.args : ["-"];
  const read = async (argument: string): Promise<string> => {
    const text = await textOf(argument);
    if (looksLikeEvidence(text)) return text;
    const place = given.length > 1 ? `argument ${given.indexOf(argument) + 1}` : "that";
    if (!holdsAnyCredential(text))
      throw new OperatorError(
        `There is no token, proof or receipt in ${place}. Give each whole, on one line of UTF-8 text.`,
      );
    if (holdsUnknownJws(text))
      throw new OperatorError(
        `There is a JWS in ${place} that is no proof, seal or receipt, so it cannot be verified. Take it out.`,
      );
    return text;
  };
  const texts: { name: string; text: string }[] = [];
  for (const name of new Set(given)) texts.push({ name, text: await read(name) });
  return texts;
}

/** Trusts only what an option names. The default configuration is not used, since it may have come with the input. */
async function trustContextOf(input: Input, nowMs: number): Promise<TrustContext & { ids: string[] }> {
  const { trustedRelays } = migrationFlags(input);
  const folder = input.option("trust");
  if (input.has("config")) {
    const { config, policy, trust } = await openSite(input.configPath, { offline: true });
    if ([config.trust_anchors, config.spiffe_bundles].some((source) => source?.source === "control_plane")) {
      tell("warning: polled trust is not fetched. Put those keys and CAs in a folder, and name it with --trust.");
    }
    return {
      trust,
      tenantOf: tenantResolver(config, trust),
      trustedRelays: [...trustedRelays, ...config.authority.trusted_relays],
      ids: [...mentionsOf(config), ...policy.peers.map(({ peer }) => peer.spiffe_id)],
    };
  }
  const trust = await trustOfPeerFiles(input.options("peer"), nowMs);
  for (const kind of ["trust_anchors", "spiffe_bundles"] as const) {
    if (folder === undefined) break;
    const source = new TrustFolder(kind, folder);
    const [problem] = source.scan().problems;
    if (problem) throw new OperatorError(`${problem}.`);
    trust.set(kind, source.material);
  }
  return { trust, tenantOf: () => undefined, trustedRelays, ids: [] };
}

function explanation({ summary, rows }: Decoded, { verdict, code, reason }: Verification): string {
  const facts = rows.flatMap(([label, value]) => (value ? [`  ${label.padEnd(11)}  ${value}`] : []));
  return [summary, ...facts, `${HEADLINES[verdict]}${code ? ` (${code})` : ""}: ${reason}`].map(oneLine).join("\n");
}

async function inspectEvidence(input: Input, files: { name: string; text: string }[], nowMs: number): Promise<number> {
  if (!files.every(({ text }) => looksLikeEvidence(text)))
    throw new OperatorError("Some of this is not an evidence file. Inspect evidence files on their own.");
  const messages = input
    .options("message")
    .map((name) => ({ name, bytes: readNamedFile(name, (path) => readFileSync(path)) }));
  const requirements = input.options("require").map((given) => {
    const requirement = REQUIREMENTS.find((name) => name === given);
    if (!requirement) throw new UsageError(`--require takes ${REQUIREMENTS.join(" or ")}.`);
    return requirement;
  });
  const { trust } = await trustContextOf(input, nowMs);
  const { ok, json, text } = await reportEvidence(trust, files, messages, requirements);
  input.result(json, text);
  return ok ? 0 : 1;
}

export const inspect: Command = {
  arguments: ["[TEXT|FILE...]"],
  options: {
    at: { value: "TIME", help: "Verify as of this time: 2027-01-31T09:00:00Z, Unix seconds, or an age such as 2h" },
    trust: { value: "DIR", help: "Trust this folder's root keys and CAs instead of those of --config" },
    "trusted-relay": MIGRATION_OPTIONS["trusted-relay"],
    peer: { value: "FILE", repeats: true, help: "Trust the agents in this peer file instead" },
    message: { value: "FILE", repeats: true, help: "Check that evidence has the signed hash of this message" },
    require: { value: "WHAT", repeats: true, help: "Fail unless evidence proves a person, or an approval" },
  },
  async run(input) {
    const nowMs = timeOption(input, "at") ?? Date.now();
    input.refuseTogether("trust", "config", "peer");
    const texts = await textsOf(input);
    if (input.has("message") || input.has("require") || texts.some(({ text }) => looksLikeEvidence(text)))
      return inspectEvidence(input, texts, nowMs);
    const trusted = await trustContextOf(input, nowMs);
    const credentials = findCredentials(texts.map(({ text }) => text).join("\n"));
    const { token, proof, seal, receipt } = credentials;
    const named = [...trusted.ids, ...[...proof, ...seal, ...receipt].flatMap((jws) => readJws(jws)?.signer ?? [])];
    const ids = [...new Set(named)];
    const offline = new OfflineVerifier(trusted, credentials);
    if (token.length > 1 && seal.length > 0) {
      throw new OperatorError("There are seals and several tokens. Give the headers of one request at a time.");
    }
    // With its token and proof, a seal is checked as part of the chain.
    const kinds: Kind[] = [
      "token",
      "proof",
      ...(token[0] && offline.proofFor(token[0]) ? [] : ["seal" as const]),
      "receipt",
    ];
    const items = [];
    for (const kind of kinds) {
      for (const text of credentials[kind]) {
        const decoded = read(kind, text, ids);
        const presented = kind === "token" ? offline.proofFor(text) : undefined;
        const madeAtMs = (presented && read("proof", presented, []).madeAtMs) || decoded.madeAtMs;
        items.push({ kind, decoded, verification: await offline.verify(kind, text, nowMs, madeAtMs) });
      }
    }
    // Any holder may have rewritten a token that has no proof, so a partial check does not count as success.
    const ok = items.every(({ verification: { verdict } }) => verdict === "verified");
    input.result(
      {
        ok,
        items: items.map(({ kind, decoded, verification }) => ({ kind, ...verification, claims: decoded.claims })),
      },
      items.map(({ decoded, verification }) => explanation(decoded, verification)).join("\n\n"),
    );
    return ok ? 0 : 1;
  },
};
