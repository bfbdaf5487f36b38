import { type Answer, inspectAnswer } from "../a2a/answer.ts";
import type { Message } from "../a2a/objects.ts";
import { type Operation, sentMessage } from "../a2a/operation.ts";
import { reportedTask } from "../a2a/reply.ts";
import { grantedAmount } from "../authority/amounts.ts";
import { type MessageRecord, partsHash } from "../authority/evidence.ts";
import type { Grant } from "../authority/grant.ts";
import { isPerson } from "../authority/human.ts";
import { humanClaimIn, type RootOpening } from "../authority/person.ts";
import type { BackendCall } from "../backends/backend.ts";
import { sha256 } from "../identity/keys.ts";
import { type Clock, unixSeconds } from "../lib/clock.ts";
import { messageOf, Refusal } from "../lib/errors.ts";
import type { Transaction } from "../store/database.ts";
import { type EvidenceEntry, type EvidenceStore, inTask, messageRowId, taskRefKey } from "../store/evidence.ts";
import type { Log } from "../telemetry/log.ts";
import type { Basis } from "./authority.ts";
import type { AgentContext } from "./context.ts";

// The stages that keep evidence. A message is recorded if it has a task, an amount or a verified person behind it, so an
// ordinary call that is answered at once writes nothing.

/** A message that may become evidence. */
export class MessageEvidence {
  #entry: EvidenceEntry | undefined;

  private constructor(
    private readonly store: EvidenceStore,
    private readonly log: Log,
    private readonly describe: () => EvidenceEntry,
    /** Whether it is worth keeping even if no reply ever names a task. */
    readonly matters: boolean,
    /** Told the record's size when it is first stored. Absent for what the agent sends, which is no caller's doing. */
    private onStored?: (bytes: number) => void,
  ) {}

  /** Gives nothing if there is nothing to keep, or if the record goes into `work` for a hosted task to store. */
  static received(
    { evidence, storage, self, rules, log, clock }: AgentContext,
    headers: Headers,
    work: BackendCall<Operation>,
  ): MessageEvidence | undefined {
    const { principal, caller, operation } = work;
    const message = sentMessage(operation);
    if (!evidence || !message) return undefined;
    const { grant } = principal;
    const describe = (): EvidenceEntry =>
      entryOf(self, caller.id, caller.id, message, grant, {
        ...summaryOf("received", operation, message, clock),
        ...(grant
          ? { token: grant.text, seals: grant.seals, proof: headers.get("dpop") ?? "" }
          : { caller: principal.name }),
      });
    if (rules.capabilities.hostsTasks) {
      work.evidence = describe();
      return undefined;
    }
    const matters = grant ? Boolean(grant.humanIssuer || grantedAmount(grant.limits)) : false;
    return new MessageEvidence(evidence, log, describe, matters, (bytes) => storage.charge(principal.owner, bytes));
  }

  static sent(
    { evidence, log, clock }: AgentContext,
    { caller, received }: Basis,
    grant: Grant | undefined,
    operation: Operation,
  ): MessageEvidence | undefined {
    const message = sentMessage(operation);
    if (!evidence || !message || !grant) return undefined;
    const { verified, ...person } = grant.opening ?? {};
    const describe = (): EvidenceEntry =>
      entryOf(
        grant.token.caveats.at(-1)?.audience ?? "",
        grant.tokenId,
        received?.tokenId ?? caller?.id,
        message,
        grant,
        {
          ...summaryOf("sent", operation, message, clock),
          token: grant.text,
          seals: grant.seals,
          person: grant.opening && isPerson(grant.opening) ? (person as RootOpening) : undefined,
        },
      );
    const matters = Boolean(verified || grantedAmount(grant.limits) || (received && humanClaimIn(grant.seals)));
    return new MessageEvidence(evidence, log, describe, matters);
  }

  get entry(): EvidenceEntry {
    this.#entry ??= this.describe();
    return this.#entry;
  }

  /** Runs before the message is delivered, so that there is a record even if its outcome is never known. */
  async keepAhead(): Promise<void> {
    if (this.matters) await this.#put(this.entry);
  }

  async #put(entry: EvidenceEntry, tx?: Transaction): Promise<void> {
    const bytes = await (tx ? this.store.putWithin(tx, entry) : this.store.put(entry));
    this.onStored?.(bytes);
    this.onStored = undefined;
  }

  /** Like `keepAhead`, within the transaction that reserves the message's amount. */
  async keepAheadWithin(tx: Transaction): Promise<void> {
    if (this.matters) await this.#put(this.entry, tx);
  }

  /** Files the message under the task that its answer names first. */
  async keepWithTask<Given extends Answer>(answer: Given): Promise<Given> {
    let isFiled = false;
    const inspected = await inspectAnswer(answer, async ({ result }) => {
      const taskId = isFiled ? undefined : reportedTask(result)?.id;
      isFiled ||= taskId !== undefined;
      if (taskId) await this.#put(inTask(this.entry, taskId)).catch((error: unknown) => evidenceLost(this.log, error));
    });
    return inspected as Given;
  }
}

/** Waits for the answer to a message, and files the message under its task. */
export function keepingEvidence<Given extends Answer>(
  evidence: MessageEvidence | undefined,
  answer: Promise<Given>,
): Promise<Given> {
  return evidence ? answer.then((given) => evidence.keepWithTask(given)) : answer;
}

/** Once a message has been delivered, its answer matters more than its record, so a failed write fails no call. */
export function evidenceLost(log: Log, error: unknown): void {
  log.error("a record of evidence could not be stored", { cause: messageOf(Refusal.from(error).cause ?? error) });
}

function summaryOf(kind: MessageRecord["kind"], { bytes }: Operation, message: Message, clock: Clock): MessageRecord {
  return {
    kind,
    at: unixSeconds(clock),
    task_id: message.taskId || undefined,
    request_sha256: sha256(bytes, "base64url"),
    parts_sha256: partsHash(message.parts),
  };
}

function entryOf(
  receiver: string,
  tokenId: string,
  callerId: string | undefined,
  message: Message,
  grant: Grant | undefined,
  record: MessageRecord,
): EvidenceEntry {
  return {
    // Only a receipt looks a row up by its id. A caller without a chain gets none, and has a new id for each call.
    id: grant ? messageRowId(record.kind, receiver, tokenId, record.request_sha256) : tokenId,
    taskId: message.taskId || taskRefKey(grant?.limits.predicates.get("task_ref") ?? ""),
    callerId,
    record,
  };
}
