import { randomUUID } from "node:crypto";
import { setsLimits } from "../authority/amounts.ts";
import { MAX_CHAIN_SECONDS } from "../authority/limits.ts";
import type { Call } from "../http/call.ts";
import { Refusal } from "../lib/errors.ts";
import type { KeptCaller } from "../store/callers.ts";
import type { Continuations } from "../store/continuations.ts";
import type { Ledger } from "../store/ledger.ts";
import type { Principal } from "./principal.ts";

/** Starts the handle of a caller that is remembered only during its call, because it has no limits to lose. */
const TRANSIENT = "t";

function randomHex(): string {
  return randomUUID().replaceAll("-", "");
}

/** For an id that grants nothing. Ids that follow the clock keep the rows that name them together on disk. */
function orderedHex(): string {
  return Bun.randomUUIDv7("hex").replaceAll("-", "");
}

/** For a caller that the ledger keeps. Its start follows the clock, as `orderedHex` does, and its rest is random. */
export function orderedHandle(): string {
  return orderedHex().slice(0, 12) + randomHex();
}

/** The value of our member of a `tracestate` header (W3C Trace Context §3.3), if it has one. */
export function handleIn(tracestate: string | null): string | undefined {
  return /(?:^|,)[ \t]*aac=([^,]*?)[ \t]*(?:,|$)/.exec(tracestate ?? "")?.[1];
}

export function isTransient(handle: string): boolean {
  return handle.startsWith(TRANSIENT);
}

/** What to keep of a principal for one call. With `isKept` false, it is forgotten when the call ends unless it set limits. */
export function keptCaller(principal: Principal, isKept: boolean, retentionMs: number, nowMs: number): KeptCaller {
  const { grant, owner } = principal;
  const predicates = principal.kind === "workload" ? principal.grant.limits.predicates : principal.predicates;
  const isLimited = setsLimits(predicates);
  const person = isKept && principal.kind === "token" ? principal.person : undefined;
  const id = grant?.tokenId ?? (isLimited || person ? randomHex() + randomHex() : orderedHex());
  const expiresAt = Math.min(principal.expiresAt, nowMs + MAX_CHAIN_SECONDS * 1000);
  return {
    // The scratch store finds a handle by the start of its token id. The rest is random.
    handle: (isLimited || person || (isKept && grant) ? id.slice(0, 12) : TRANSIENT) + randomHex(),
    id,
    owner,
    organization: principal.organization,
    chain: grant && { text: grant.text, seals: grant.seals, holders: grant.holders },
    workloadKey: grant?.presenterKey?.fingerprint,
    predicates: !grant && predicates ? Object.fromEntries(predicates) : undefined,
    person,
    isLimited,
    expiresAt,
    keepUntil: Math.min(expiresAt, nowMs + retentionMs),
  };
}

/** For whom an onward message is made. One caller is several parties if its sidecar sends for several. */
export function partyOf({ owner, sentFor }: KeptCaller): string {
  return sentFor ? `${owner} ${sentFor}` : owner;
}

interface OpenCall {
  caller: KeptCaller;
  /** Absent for a call that carries no new message. */
  message: { id: string | undefined; isPassedOn?: boolean } | undefined;
}

/**
 * The callers that the agent may act for. Those with a call in progress are in memory. Those with money or an open task
 * are in the ledger. Any other chain is in the scratch store, which is cheaper to write and does not outlast the process.
 */
export class Callers {
  readonly #open = new Map<string, OpenCall>();

  constructor(
    private readonly ledger: Ledger,
    readonly scratch: Continuations | undefined,
  ) {}

  /** Remembers a caller for the length of its call. */
  serve(call: Call, caller: KeptCaller, message: OpenCall["message"]): void {
    this.#open.set(caller.handle, { caller, message });
    call.defer(() => this.#open.delete(caller.handle));
  }

  async byHandle(handle: string): Promise<KeptCaller | undefined> {
    return this.#open.get(handle)?.caller ?? (await this.ledger.callerByHandle(handle)) ?? this.scratch?.find(handle);
  }

  async byId(id: string): Promise<KeptCaller | undefined> {
    return (await this.ledger.callerById(id)) ?? this.scratch?.find(id);
  }

  /** Whether the agent has an open call or task whose caller set limits. */
  async hasOpenLimits(): Promise<boolean> {
    for (const { caller, message } of this.#open.values()) if (message && caller.isLimited) return true;
    return this.ledger.hasOpenLimits();
  }

  /**
   * The party behind the message being served that has this id. If several sent one, each gets one onward send, and
   * a further send is refused, since it could be a retry for any of them.
   */
  senderOf(messageId: string): string | undefined {
    const calls = [...this.#open.values()].filter(({ message }) => message?.id === messageId);
    const next = calls.find(({ message }) => !message?.isPassedOn);
    if (next?.message) next.message.isPassedOn = true;
    else if (new Set(calls.map(({ caller }) => partyOf(caller))).size > 1) {
      throw new Refusal("ERR_AUTHORITY_AMBIGUOUS", "several callers' messages have this messageId");
    }
    const served = next ?? calls[0];
    return served && partyOf(served.caller);
  }
}
