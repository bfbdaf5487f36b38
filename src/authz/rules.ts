import { sha256 } from "../identity/keys.ts";
import { providerOf, subjectsCovering } from "../identity/provider-names.ts";
import { isSpiffeId } from "../identity/spiffe.ts";
import type { Direction, RuleAction } from "../store/policy-schema.ts";

export interface Rule {
  /** Whom the rule is about; see `isSubject`. */
  peer: string;
  action: RuleAction;
  direction: Direction | "both";
  /** The class of action whose limits apply to the callers that an `idp:` rule allows. */
  class?: string;
}

export function directionsOf(direction: Rule["direction"]): Direction[] {
  return direction === "both" ? ["inbound", "outbound"] : [direction];
}

/** Rules by subject, so that a lookup costs the same however many there are. */
export class RuleIndex {
  readonly #actions: Record<Direction, Map<string, RuleAction>> = { inbound: new Map(), outbound: new Map() };
  /** A token names its caveats' creators only by hash. */
  readonly blockedCreators = new Set<string>();

  /** The identity providers that some rule admits a caller from. */
  readonly allowedProviders = new Set<string>();
  readonly #classes = new Map<string, string>();

  constructor(rules: Iterable<Rule>) {
    for (const { peer, action, direction, class: className } of rules) {
      const provider = action === "allow" && direction !== "outbound" ? providerOf(peer) : undefined;
      if (provider) this.allowedProviders.add(provider);
      if (provider && className && !this.#classes.has(peer)) this.#classes.set(peer, className);
      for (const way of directionsOf(direction)) {
        if (this.#actions[way].get(peer) !== "block") this.#actions[way].set(peer, action);
        if (way === "inbound" && action === "block" && isSpiffeId(peer)) this.blockedCreators.add(sha256(peer));
      }
    }
  }

  /** The class that a caller's own rule names, or else the one that its provider's rule names. */
  classOf(caller: string): string | undefined {
    return subjectsCovering(caller).flatMap((subject) => this.#classes.get(subject) ?? [])[0];
  }

  /** The action for one subject, counting every pattern above a SPIFFE ID. A block wins. */
  lookup(direction: Direction, subject: string): RuleAction | undefined {
    const actions = this.#actions[direction];
    let found = actions.get(subject);
    if (actions.size === 0 || !subject.startsWith("spiffe://")) return found;
    for (
      let slash = subject.indexOf("/", 9);
      slash >= 0 && found !== "block";
      slash = subject.indexOf("/", slash + 1)
    ) {
      found = actions.get(`${subject.slice(0, slash)}/*`) ?? found;
    }
    return found;
  }
}
