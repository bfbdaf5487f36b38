import {
  type Evidence,
  EvidenceError,
  type MessageRecord,
  openSigned,
  readEvidence,
  statedTimeMs,
  VERDICT_TYPE,
  type VerdictClaims,
  verdictClaimsSchema,
} from "../../authority/evidence.ts";
import { expiryOf, limitsOf } from "../../authority/limits.ts";
import { humanHash, ORIGINATOR_HOP, type RootOpening } from "../../authority/person.ts";
import { PROOF_TYPE, verifyProof } from "../../authority/proof.ts";
import { checkCustody, SEAL_TYPE, Seals } from "../../authority/seals.ts";
import { openSpendReceipt, SPEND_RECEIPT_TYPE } from "../../authority/spend-receipt.ts";
import { decodeToken, type Token, tokenId } from "../../authority/token.ts";
import { verifyChain } from "../../authority/verifier.ts";
import { JwsVerifier } from "../../identity/jws.ts";
import { providerCaller, providerOf } from "../../identity/provider-names.ts";
import { type SpiffeId, trustDomainOf } from "../../identity/spiffe.ts";
import { SvidError } from "../../identity/svid.ts";
import type { Trust } from "../../identity/trust.ts";
import { messageOf, Refusal } from "../../lib/errors.ts";
import { meaningOf } from "../wording.ts";
import { readJws } from "./decode.ts";

/** A verified verdict. */
export interface Approval extends VerdictClaims {
  /** Whether the decider is the task's owner, or the person behind the chain. */
  byRequester: boolean;
}

/** One delegation of a chain whose root, seals and custody have been verified. */
export interface Hop {
  tokenId: string;
  from: string;
  to: string;
  /** The limits in force at this hop that are the originator's word, or that no relay can widen. */
  limits: Record<string, string>;
  /** What the receiver of this hop signed. */
  approvals: Approval[];
  receipts: { spent: string; state: string; at: number; requestHash: string }[];
  /** The hops that the receiver made from this one. */
  next: Hop[];
}

export interface Chain {
  rootTokenId: string;
  originator: string;
  tenantId: string;
  issuedAt: number;
  /** The issuer by which the originator says that it verified the person. */
  humanIssuer?: string;
  /** Known only from a file that has the salt. */
  person?: { iss: string; sub: string; verified: boolean };
  /** It carried only later messages to tasks that another chain opened, so it did not authorize those tasks. */
  isFollowUp: boolean;
  /** What the originator signed about the task for which it started this chain. */
  approvals: Approval[];
  next: Hop[];
}

/** The hash of something that was said, and who signed that hash. */
export interface SignedHash {
  hash: string;
  covers: "request" | "parts";
  /** Completes the sentence "It is …". */
  meaning: string;
}

/** Why a file, or a part of one, proves nothing. */
export interface Problem {
  file: string;
  reason: string;
}

/** A file whose signature holds, and the chains in it that were verified. */
export interface VerifiedFile extends Evidence {
  name: string;
  chains: Set<Chain>;
}

/** A receipt is by an agent whose keys were not given. */
class UnknownReceiver extends Error {}

/** Collects what evidence files prove. Each fact is taken from the signature of the party that can know it. */
export class Findings {
  readonly files: VerifiedFile[] = [];
  readonly chains = new Map<string, Chain>();
  readonly hashes: SignedHash[] = [];
  readonly problems: Problem[] = [];
  /** The receipts of agents whose keys were not given. Nothing is taken from them. Any other unverified part is a problem. */
  readonly leftOut: Problem[] = [];
  readonly #hops = new Map<string, Hop>();
  readonly #chainOf = new Map<Hop, Chain>();
  readonly #verdicts = new Map<string, { signer: SpiffeId; claims: VerdictClaims }>();
  /** The chains that an agent says it started for one of its tasks, by that agent and task. */
  readonly #startedFor: { signer: string; taskId: string; chain: Chain }[] = [];

  constructor(private readonly trust: Trust) {}

  async add(name: string, text: string): Promise<void> {
    const evidence = await readEvidence(text, this.trust).catch((error: unknown) => {
      const isUnknown = error instanceof EvidenceError && error.cause instanceof SvidError;
      const advice = isUnknown ? ". If the file is unchanged, give its signer's peer file with --peer" : "";
      this.problems.push({
        file: name,
        reason: messageOf(error) + advice,
      });
    });
    if (!evidence) return;
    const chains = new Set<Chain>();
    this.files.push({ ...evidence, name, chains });
    const tasksSeen = new Set<string>();
    for (const [index, record] of evidence.records.entries()) {
      const check = async <T>(part: string, work: () => Promise<T>): Promise<T | undefined> => {
        try {
          return await work();
        } catch (error) {
          const why = error instanceof Refusal ? meaningOf(error.code, error.detail).slice(0, -1) : messageOf(error);
          const list = error instanceof UnknownReceiver ? this.leftOut : this.problems;
          list.push({ file: name, reason: `the ${part} of record ${index + 1}: ${why}` });
          return undefined;
        }
      };
      if (record.kind === "verdict") await check("verdict", () => this.#addVerdict(record.verdict, evidence.signer));
      else if (record.token === undefined)
        this.#addHashes(record, evidence.signer, JSON.stringify(record.caller ?? ""));
      else {
        const found = await check("chain", () => this.#addChain(record, evidence.signer));
        if (!found) continue;
        const { receipt, person, task_id } = record;
        const { chain, hop, token } = found;
        chains.add(chain);
        // Records are oldest first, so the first one for a task opened it. A chain that was passed on began work too.
        const task = `${hop.to} ${task_id}`;
        chain.isFollowUp &&= task_id !== undefined && tasksSeen.has(task) && token.caveats.length === ORIGINATOR_HOP;
        tasksSeen.add(task);
        if (person) await check("person", async () => addPerson(found, person));
        if (receipt) await check("receipt", () => this.#addReceipt(receipt, hop));
      }
    }
  }

  /** Puts each verdict with the hop or the chain that it is about, and gives those that belong to none. */
  placeVerdicts(): { signer: SpiffeId; claims: Approval }[] {
    return [...this.#verdicts.values()].flatMap(({ signer, claims }) => {
      const hop = this.#hops.get(claims.token_id ?? "");
      const started = this.#startedFor.filter((one) => one.signer === signer && one.taskId === claims.task_id);
      const chains = new Set(started.map(({ chain }) => chain));
      for (const chain of chains) chain.approvals.push(approvalOf(claims, chain));
      if (hop?.to === signer) hop.approvals.push(approvalOf(claims, this.#chainOf.get(hop)));
      return hop?.to === signer || chains.size > 0 ? [] : [{ signer, claims: approvalOf(claims, undefined) }];
    });
  }

  #isUnknown(signer: string): boolean {
    return this.trust.authorities(trustDomainOf(signer)).length === 0;
  }

  async #addVerdict(jws: string, fileSigner: SpiffeId): Promise<void> {
    const verdict = await openSigned(this.trust, VERDICT_TYPE, verdictClaimsSchema, jws);
    const { signer, claims } = verdict;
    if (signer !== fileSigner) throw new Error("another agent signed it");
    this.#verdicts.set(jws, verdict);
    if (claims.prompt_sha256)
      this.hashes.push({
        hash: claims.prompt_sha256,
        covers: "parts",
        meaning: `what ${signer} asked in approval ${JSON.stringify(claims.approval_id)}`,
      });
  }

  /** Runs a receiver's checks, as of the time of the record. The last hop rests on its seal, or else on the proof. */
  async #addChain(record: MessageRecord, fileSigner: SpiffeId): Promise<{ chain: Chain; hop: Hop; token: Token }> {
    const { trust } = this;
    const { token: text = "", seals: header = "", proof } = record;
    const { token: decoded } = decodeToken(text);
    const { tenantId, keyId, issuedAt } = decoded.root;
    if (!trust.rootKey(tenantId, keyId))
      throw new Error(`its root key is not known; give the peer file of tenant ${tenantId} with --peer`);
    for (const jws of [...header.split(","), proof ?? ""]) {
      const signer = readJws(jws.trim())?.signer;
      if (signer && this.#isUnknown(signer)) throw new Error(unknownSigner(signer));
    }
    const atMs = Math.min(record.at * 1000 + 999, expiryOf(limitsOf(decoded)) * 1000 - 1);
    const { token } = await verifyChain(text, trust, atMs);

    const seals = new Seals(new JwsVerifier(trust, SEAL_TYPE), token, header);
    const target = { tokenText: text, isOurUrl: (): boolean => true };
    const proved = proof && (await verifyProof(new JwsVerifier(trust, PROOF_TYPE), proof, target, statedTimeMs(proof)));
    const sender = proved ? proved.presenter : await seals.sealer(token.caveats.length, atMs);
    if (!sender) throw new Error("its last hop has neither a seal nor a proof");
    const { holders } = await checkCustody(token, seals, { id: sender, isTrustedRelay: false }, atMs);
    const receiver = token.caveats.at(-1)?.audience ?? "";
    if (fileSigner !== (record.kind === "sent" ? sender : receiver)) throw new Error(`another agent ${record.kind} it`);
    if (proved && proved.bodyHash !== undefined && proved.bodyHash !== record.request_sha256)
      throw new Error("its proof is for another request");

    const rootTokenId = tokenId(token, 0);
    const chain = this.chains.get(rootTokenId) ?? {
      rootTokenId,
      originator: holders[0] ?? "",
      tenantId,
      issuedAt,
      isFollowUp: true,
      approvals: [],
      next: [],
    };
    this.chains.set(rootTokenId, chain);
    chain.humanIssuer ??= await seals.humanIssuer(atMs);
    const hop = this.#addHops(chain, token, holders);
    this.#addHashes(record, fileSigner, record.kind === "sent" ? receiver : sender);
    if (proved && proved.bodyHash !== undefined)
      this.hashes.push({
        hash: record.request_sha256,
        covers: "request",
        meaning: `the request that ${sender} signed for ${receiver}`,
      });
    if (record.kind === "sent" && record.for_task && token.caveats.length === ORIGINATOR_HOP)
      this.#startedFor.push({ signer: fileSigner, taskId: record.for_task, chain });
    return { chain, hop, token };
  }

  #addHops(chain: Chain, token: Token, holders: readonly string[]): Hop {
    let parent: Chain | Hop = chain;
    for (let count = ORIGINATOR_HOP; count <= token.caveats.length; count++) {
      const [id, caveats] = [tokenId(token, count), token.caveats.slice(0, count)];
      let hop = this.#hops.get(id);
      if (!hop) {
        const { predicates, relayed } = limitsOf({ root: token.root, caveats });
        const limits = Object.fromEntries([...predicates].filter(([name]) => !relayed.has(name)));
        hop = {
          tokenId: id,
          from: holders[count - 1] ?? "",
          to: caveats.at(-1)?.audience ?? "",
          limits,
          approvals: [],
          receipts: [],
          next: [],
        };
        this.#hops.set(id, hop);
        this.#chainOf.set(hop, chain);
        parent.next.push(hop);
      }
      parent = hop;
    }
    return parent as Hop;
  }

  /** These hashes are covered only by the signature of the file, so they are that agent's word about its own side. */
  #addHashes({ kind, request_sha256, parts_sha256 }: MessageRecord, signer: SpiffeId, other: string): void {
    const meaning = `what ${signer} signed that it ${kind === "sent" ? "sent to" : "received from"} ${other}`;
    this.hashes.push({ hash: request_sha256, covers: "request", meaning });
    if (parts_sha256) this.hashes.push({ hash: parts_sha256, covers: "parts", meaning });
  }

  async #addReceipt(jws: string, hop: Hop): Promise<void> {
    // The verified chain says who must have signed, so a forger gains nothing by signing under an unknown name.
    if (readJws(jws)?.signer !== hop.to) throw new Error("its signer did not receive that hop");
    if (this.#isUnknown(hop.to)) throw new UnknownReceiver(unknownSigner(hop.to));
    const { signer, claims } = await openSpendReceipt(
      new JwsVerifier(this.trust, SPEND_RECEIPT_TYPE),
      jws,
      statedTimeMs(jws) + 999,
    );
    if (signer !== hop.to) throw new Error("its signer did not receive that hop");
    const entries = claims.hops.filter(({ token_id }) => token_id === hop.tokenId);
    if (entries.length === 0) throw new Error("it is for another chain");
    for (const { spent, request_sha256: requestHash } of entries) {
      // Each side may hold its own copy of a receipt, since one is signed for every reply that shows the work's end.
      if (!hop.receipts.some((one) => one.requestHash === requestHash && one.spent === spent))
        hop.receipts.push({ spent, state: claims.state, at: claims.iat, requestHash });
    }
  }
}

function unknownSigner(signer: string): string {
  return `it names ${signer} as its signer; give that agent's peer file with --peer`;
}

function approvalOf(claims: VerdictClaims, chain: Chain | undefined): Approval {
  const [{ decider = "", decider_iss, requester }, person] = [claims, chain?.person];
  const isPersonBehind =
    person !== undefined &&
    person.iss === decider_iss &&
    decider === providerCaller(providerOf(decider) ?? "", person.sub);
  return { ...claims, byRequester: decider === requester || isPersonBehind };
}

/** The root's signature covers the hash, so whoever shows the salt, the name is the originator's word. */
function addPerson({ chain, token }: { chain: Chain; token: Token }, opening: RootOpening): void {
  if (humanHash(opening) !== token.root.humanHash) throw new Error("it does not match the hash in the chain's root");
  chain.person = { iss: opening.iss, sub: opening.sub, verified: chain.humanIssuer === opening.iss };
}
