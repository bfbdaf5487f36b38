import { agentAsHuman } from "../../authority/human.ts";
import { trustDomainOf } from "../../identity/spiffe.ts";
import { meaningOf } from "../wording.ts";
import { shortName } from "./event.ts";
import type { Gathered } from "./gather.ts";
import type { Outcome } from "./outcome.ts";
import { allHops, type Chain, type Hop } from "./tree.ts";

const UNKNOWN = "(unknown)";

/** Says what a party is called on a page or in the terminal. */
export interface Namer {
  of(party: string | undefined): string;
}

/** Short names for the parties. Two agents never share one, because anyone can copy another agent's last segment. */
export class Names implements Namer {
  readonly #names = new Map<string, string>();

  constructor({ chains, unverified_refusals: refusals }: Gathered) {
    const parties = [
      ...chains.flatMap(({ hops }) => allHops(hops)).flatMap(({ from, to }) => [from, to]),
      ...refusals.flatMap(({ at, caller }) => [at, caller]),
    ];
    const ids = new Set(parties.filter((id) => id?.startsWith("spiffe://")) as string[]);
    for (const [short, same] of Map.groupBy(ids, shortName)) {
      const byDomain = new Set(same.map(trustDomainOf)).size === same.length;
      for (const id of same)
        this.#names.set(id, same.length === 1 ? short : byDomain ? `${short}@${trustDomainOf(id)}` : id);
    }
  }

  /** Each SPIFFE ID with its short name. */
  get legend(): [id: string, name: string][] {
    return [...this.#names];
  }

  of(party: string | undefined): string {
    return party === undefined ? UNKNOWN : (this.#names.get(party) ?? party);
  }
}

export function isStart({ hop_index, outcome }: Hop): boolean {
  return hop_index === 1 || outcome.state === "started";
}

export function onBehalf({ originator_issuer: issuer, originator_subject: subject, originator_status }: Chain): string {
  if (issuer === undefined) return "";
  if (issuer === agentAsHuman("").iss) return "on its own account";
  return `for ${subject ?? "a person"} of ${issuer} (${originator_status === "verified" ? "verified" : "claimed"})`;
}

export function verdictOf({ state, at }: Outcome, hop: Hop, names: Namer): string {
  const party = names.of(at === "sender" ? hop.from : hop.to);
  if (state === "declined") return `declined by the agent at ${party}`;
  if (state === "refused") return `refused at ${party}${at === "sender" ? ", not sent" : ""}`;
  if (state === "failed") return at ? `failed at ${party}` : "failed on the way";
  if (state === "waiting") return "not delivered yet";
  return state === "uncertain" ? "uncertain, may have been delivered" : state;
}

export function reasonOf({ code, detail }: Outcome): string {
  // The detail of a denial only names the side that refused, which the verdict already says.
  return meaningOf(
    code,
    code === "ERR_ACCESS_DENIED" ? undefined : detail?.replace(/^candidate delegation refused: /, ""),
  );
}

/** What else a reader should know before relying on a hop. */
export function notesOf(hop: Hop): { text: string; isWarning: boolean }[] {
  const { receipt, custody, disputed, orphaned, recorded_by: ends, token_id: token } = hop;
  const notes: [unknown, string, boolean][] = [
    [disputed, "the files disagree about this hop", true],
    [hop.forward_pending, "the agent forwarded it, but no outcome of that is in these files", true],
    [receipt, `receipt ${receipt}`, receipt !== "verified"],
    [hop.calls, `${hop.calls} times`, false],
    [custody === "vouched", "unsealed, vouched for by a trusted relay", false],
    [custody === "sealed", "earlier hops sealed", false],
    [orphaned, "earlier hops and their limits are not in these files", false],
    [token && ends.length === 1 && !isStart(hop), `recorded by the ${ends[0]} only`, false],
  ];
  return notes.flatMap(([applies, text, isWarning]) => (applies ? [{ text, isWarning }] : []));
}
