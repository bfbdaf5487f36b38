import { partsHash } from "../../authority/evidence.ts";
import { sha256 } from "../../identity/keys.ts";
import type { Trust } from "../../identity/trust.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { parseExact } from "../../lib/json/exact.ts";
import { oneLine } from "../../lib/printable.ts";
import { pair, predicateValue, utc } from "../wording.ts";
import { type Approval, type Chain, Findings, type Hop, type SignedHash } from "./evidence.ts";
import { type Requirement, unmetRequirements, unrelatedFiles } from "./evidence-checks.ts";

const INDENT = "  ";
const ALL_VERIFIED =
  "VERIFIED: each statement above is signed by the agent that it names. A signer may hold more records.";

function indented(lines: string[]): string[] {
  return lines.map((line) => INDENT + line);
}

/** Text that a signer chose, in quotes unless it is one word, so that it cannot pass for a statement of ours. */
function word(text: string): string {
  return /^[!#-~]+$/.test(text) ? text : JSON.stringify(text);
}

function authorization({ originator, issuedAt, person, humanIssuer, isFollowUp }: Chain): string[] {
  const started = `${originator} started it at ${utc(issuedAt * 1000)}`;
  if (isFollowUp) {
    const sender = person?.verified ? `, for ${JSON.stringify(person.sub)} of ${word(person.iss)}` : "";
    return [`${started}${sender}.`, "It only carried a later message to a task, and the receiver may have refused it."];
  }
  if (person?.verified)
    return [
      `Authorized by ${JSON.stringify(person.sub)} of ${word(person.iss)}.`,
      `${started}, and signed that it verified their token.`,
    ];
  if (person)
    return [
      `${started}. It claims to act for ${JSON.stringify(person.sub)} of ${word(person.iss)}, but verified no token.`,
    ];
  if (humanIssuer)
    return [
      `${started}, and signed that it verified a person's token from ${humanIssuer}.`,
      "Only its own evidence file can show who that is.",
    ];
  return [`${started}. No verified person is behind it.`];
}

function approval(
  { verdict, decider, decider_iss, byRequester, approval_id, task_id, iat }: Approval,
  signer: string,
): string {
  const who = `${word(decider ?? "")}${decider_iss ? ` of ${word(decider_iss)}` : ""}`;
  const what =
    verdict === "expired"
      ? "Not decided by its deadline"
      : `${verdict === "approved" ? "Approved" : "Denied"} by ${who}`;
  const source = `approval ${word(approval_id)} of task ${word(task_id)}, signed by ${signer}`;
  return `${what} at ${utc(iat * 1000)}${byRequester ? ", WHO ALSO ASKED FOR IT" : ""} (${source}).`;
}

function hopLines(hop: Hop): string[] {
  const limits = Object.entries(hop.limits)
    .filter(([name]) => name !== "task_ref")
    .sort();
  const spending = hop.receipts.map(
    ({ spent, state, at }) =>
      `Spent ${spent}, with all that it passed on (${word(state)} at ${utc(at * 1000)}, signed by ${hop.to}).`,
  );
  const isOpen = spending.length === 0 && (hop.limits.amount_max ?? "0") !== "0";
  return [
    `${hop.from} delegated to ${hop.to}`,
    ...indented([
      `Limits: ${limits.map(([name, value]) => pair(name, predicateValue(name, value))).join(" ")}`,
      ...hop.approvals.map((claims) => approval(claims, hop.to)),
      ...(isOpen ? ["No receipt for what it spent could be verified."] : spending),
      ...hop.next.flatMap(hopLines),
    ]),
  ];
}

function chainLines(chain: Chain): string[] {
  return [
    `Chain ${chain.rootTokenId.slice(0, 12)}, of tenant ${chain.tenantId}`,
    ...indented([
      ...authorization(chain),
      ...chain.approvals.map((claims) => approval(claims, chain.originator)),
      ...chain.next.flatMap(hopLines),
    ]),
  ];
}

/** Who signed the hash of a message file: a whole request, a message in JSON, or the text of a message with one part. */
function signedAs(bytes: Buffer, hashes: readonly SignedHash[]): string[] {
  const text = new TextDecoder().decode(bytes);
  const spellings = [text, text.replaceAll("\r\n", "\n").trimEnd()];
  const parts: unknown[] = spellings.map((spelling) => [{ text: spelling }]);
  try {
    const value = parseExact(text) as { parts?: unknown; params?: { message?: { parts?: unknown } } };
    parts.push(value.params?.message?.parts ?? value.parts);
  } catch {
    // It is plain text.
  }
  const given = { request: [bytes, ...spellings].map((one) => sha256(one, "base64url")), parts: parts.map(partsHash) };
  return [...new Set(hashes.filter(({ hash, covers }) => given[covers].includes(hash)).map(({ meaning }) => meaning))];
}

export interface EvidenceReport {
  ok: boolean;
  json: JsonObject;
  text: string;
}

/** Verifies evidence files together, and says in plain words what they prove. */
export async function reportEvidence(
  trust: Trust,
  files: readonly { name: string; text: string }[],
  messages: readonly { name: string; bytes: Buffer }[],
  requirements: readonly Requirement[] = [],
): Promise<EvidenceReport> {
  const findings = new Findings(trust);
  for (const { name, text } of files) await findings.add(name, text);
  const [unplaced, chains] = [findings.placeVerdicts(), [...findings.chains.values()]];
  const matches = messages.map(({ name, bytes }) => ({ file: name, is: signedAs(bytes, findings.hashes) }));
  const problems = findings.problems.concat(
    matches
      .filter(({ is }) => is.length === 0)
      .map(({ file }) => ({ file, reason: "it matches no signed hash in the evidence" })),
    unrelatedFiles(findings.files),
    unmetRequirements(chains, requirements),
  );
  const signed = findings.files.map(({ name, signer, signedAt, task }) => ({ file: name, signer, signedAt, task }));
  const paragraphs = [
    signed.map(
      ({ file, signer, signedAt, task }) =>
        `${file}: evidence of task ${word(task)}, signed by ${signer} at ${utc(signedAt * 1000)}.`,
    ),
    ...chains.map(chainLines),
    ...unplaced.map(({ signer, claims }) => [
      `Task ${word(claims.task_id)} of ${word(claims.requester)}, which these files tie to no chain`,
      INDENT + approval(claims, signer),
    ]),
    matches.flatMap(({ file, is }) => is.map((meaning) => `${file} is ${meaning}.`)),
    findings.leftOut.map(({ file, reason }) => `LEFT OUT: ${file}: ${reason}.`),
    problems.length === 0 ? [ALL_VERIFIED] : problems.map(({ file, reason }) => `NOT VERIFIED: ${file}: ${reason}.`),
  ];
  const ok = problems.length === 0;
  return {
    ok,
    json: {
      ok,
      files: signed,
      chains,
      otherApprovals: unplaced,
      messages: matches,
      leftOut: findings.leftOut,
      problems,
    },
    text: paragraphs
      .filter((lines) => lines.length > 0)
      .map((lines) => lines.map(oneLine).join("\n"))
      .join("\n\n"),
  };
}
