import { sha256 } from "../identity/keys.ts";
import { providerOf } from "../identity/provider-names.ts";
import { isSpiffeId } from "../identity/spiffe.ts";
import { FIRST_AGENT } from "../store/policy-agents.ts";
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

/** Of two actions that both apply, a block wins. */
export function stricter(one: RuleAction | undefined, other: RuleAction | undefined): RuleAction | undefined {
  return one === "block" ? one : (other ?? one);
}

/** Rules by subject, so that a lookup costs the same however many there are. */
export class RuleIndex<R extends Rule = Rule> {
  readonly #rules: Record<Direction, Map<string, R[]>> = { inbound: new Map(), outbound: new Map() };
  /** A token names its caveats' creators only by hash. */
  readonly #blockedCreators = new Map<string, R[]>();
  /** The rules that admit callers from each identity provider. */
  readonly #providerRules = new Map<string, R[]>();

  /** `covers` says whether a rule holds for one of the site's agents. */
  constructor(
    rules: Iterable<R>,
    private readonly covers: (rule: R, agent: string) => boolean = () => true,
  ) {
    for (const rule of rules) {
      const provider = rule.action === "allow" && rule.direction !== "outbound" ? providerOf(rule.peer) : undefined;
      if (provider) this.#providerRules.getOrInsert(provider, []).push(rule);
      for (const way of directionsOf(rule.direction)) {
        this.#rules[way].getOrInsert(rule.peer, []).push(rule);
        if (way === "inbound" && rule.action === "block" && isSpiffeId(rule.peer))
          this.#blockedCreators.getOrInsert(sha256(rule.peer), []).push(rule);
      }
    }
  }

  /** The action for one subject, counting every pattern above a SPIFFE ID. A block wins. */
  lookup(direction: Direction, subject: string, agent: string = FIRST_AGENT): RuleAction | undefined {
    const rules = this.#rules[direction];
    let found = this.#actionOf(rules.get(subject), agent);
    if (rules.size === 0 || !subject.startsWith("spiffe://")) return found;
    for (let slash = subject.indexOf("/", 9); slash >= 0; slash = subject.indexOf("/", slash + 1))
      found = stricter(found, this.#actionOf(rules.get(`${subject.slice(0, slash)}/*`), agent));
    return found;
  }

  /** The class that the allow rule for exactly this subject names. */
  classOf(subject: string, agent: string = FIRST_AGENT): string | undefined {
    const rules = this.#rules.inbound.get(subject);
    return rules?.find((rule) => rule.action === "allow" && rule.class && this.covers(rule, agent))?.class;
  }

  /** Whether some rule admits a caller from this identity provider. */
  allowsProvider(name: string, agent: string = FIRST_AGENT): boolean {
    return this.#actionOf(this.#providerRules.get(name), agent) === "allow";
  }

  blocksCreator(creatorHash: string, agent: string = FIRST_AGENT): boolean {
    return this.#actionOf(this.#blockedCreators.get(creatorHash), agent) === "block";
  }

  #actionOf(rules: readonly R[] | undefined, agent: string): RuleAction | undefined {
    let found: RuleAction | undefined;
    for (const rule of rules ?? []) if (this.covers(rule, agent)) found = stricter(found, rule.action);
    return found;
  }
}
