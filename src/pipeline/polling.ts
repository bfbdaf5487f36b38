import type { Grant } from "../authority/grant.ts";
import { agentAsHuman } from "../authority/human.ts";
import { isAllByOriginator, limitsOf, NO_LIMITS } from "../authority/limits.ts";
import { decodeToken } from "../authority/token.ts";
import type { PollerContext } from "../egress/task-poller.ts";
import type { Destination } from "../peers/destination.ts";
import type { AgentContext } from "./context.ts";
import { settleReceipt } from "./outbound-budget.ts";

const READ_TOKEN_MS = 60_000;

/** What the poller of sent tasks needs of an agent. */
export function pollerContext(agent: AgentContext): PollerContext {
  const { destinations, authorizer, peers } = agent;
  return {
    destinations,
    authorizer,
    peers,
    settle: (destination, { receipt, reply }) => settleReceipt(agent, destination, receipt, reply),
    renew: (destination, expired) => readToken(agent, destination, expired),
  };
}

/** A task belongs to its sender and its originating tenant, so an originator can read it under any chain of its own. */
function readToken({ issuer, self }: AgentContext, destination: Destination, expired: string): Grant | undefined {
  const { token } = decodeToken(expired);
  if (destination.kind !== "aac" || !isAllByOriginator(token, token.caveats.length)) return undefined;
  const predicates = new Map(limitsOf(token).predicates);
  predicates.delete("valid_until");
  if (predicates.has("amount_max")) predicates.set("amount_max", "0");
  const root = issuer.mint({ audience: self, predicates, validForMs: READ_TOKEN_MS }, agentAsHuman(self));
  return issuer.delegate(
    root,
    { audience: destination.terms.audience, predicates, validForMs: READ_TOKEN_MS },
    NO_LIMITS.predicates,
  );
}
