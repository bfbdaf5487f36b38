import type { Answer } from "../../a2a/answer.ts";
import { CARD_PATH, JWKS_PATH, OLDER_CARD_PATH } from "../../a2a/card.ts";
import { answerDuplicate, firstReply, idempotencyKey } from "../../a2a/duplicate.ts";
import type { A2aOperation } from "../../a2a/operation.ts";
import type { Reply } from "../../a2a/reply.ts";
import { isSend } from "../../a2a/request.ts";
import { taskBusy } from "../../a2a/rpc.ts";
import { wasUndelivered } from "../../a2a/undelivered-task.ts";
import { NO_LIMITS } from "../../authority/limits.ts";
import { equalSecrets, localToken } from "../../client/pairing.ts";
import { authorizationToken } from "../../http/authorization.ts";
import { slowBody } from "../../http/body.ts";
import type { HttpCall } from "../../http/call.ts";
import { acceptedSecrets } from "../../http/pairing-secret.ts";
import { Refusal } from "../../lib/errors.ts";
import { readWhenRoom } from "../../limits/metered-bodies.ts";
import { findDestination } from "../../peers/destination.ts";
import type { AgentContext } from "../../pipeline/context.ts";
import { type Once, Outbound, type Sent } from "../../pipeline/outbound.ts";
import { a2aRoutes } from "../a2a-routes.ts";
import type { Binding } from "../binding.ts";
import { CARD_VARIES_BY, cardDocument } from "../card/published-card.ts";
import { retainedRefusalResponse } from "../responses.ts";
import { newRouter, type Router, refuseOtherHosts } from "../router.ts";
import type { A2aApi, Api } from "../routes.ts";
import { callerBehind, mirrorAuthority, mirrorPredicates } from "./mirror-authority.ts";

/** The mirror lets a stock A2A client call each destination as if it were a local agent. */
export function mirrorRoutes({ agent, calls }: Api, { secret, directory }: A2aApi): Router {
  const tokens = acceptedSecrets(secret).map(localToken);
  const serve = async (document: "card" | "keys", request: Request, name = ""): Promise<Response> =>
    Response.json(await cardDocument(await directory.card(name), document, request), {
      headers: { vary: CARD_VARIES_BY },
    });
  return newRouter()
    .on("GET", [`/:name${CARD_PATH}`, `/:name${OLDER_CARD_PATH}`], refuseOtherHosts, (c) =>
      serve("card", c.req.raw, c.req.param("name")),
    )
    .get(`/:name${JWKS_PATH}`, refuseOtherHosts, (c) => serve("keys", c.req.raw, c.req.param("name")))
    .route(
      "/:name",
      a2aRoutes(calls, "mirror", agent.rules.capabilities, (call, c, binding) =>
        mirror(agent, tokens, call, binding, c.req.param("name") ?? ""),
      ),
    );
}

async function mirror(
  agent: AgentContext,
  tokens: readonly string[],
  call: HttpCall,
  binding: Binding,
  destination: string,
): Promise<Answer | Response> {
  const outbound = new Outbound(agent, call);
  call.lifetime.endAfter(agent.timeouts.deadlineMs, slowBody);
  const given = authorizationToken(call.request.headers, "Bearer") ?? "";
  if (!tokens.some((token) => equalSecrets(given, token))) {
    throw new Refusal("ERR_PAIRING_AUTH_FAILED", "send `Authorization: Bearer` with the local token");
  }
  // These refusals come before the body is read, and hold for a duplicate too.
  const target = findDestination(agent.destinations, destination);
  outbound.authorize(destination);
  const { headers } = call.request;
  const stated = await mirrorAuthority(agent, headers, target);
  const { authority, taskRef } = stated;
  const predicates = agent.rules.capabilities.budgets ? mirrorPredicates(headers) : NO_LIMITS.predicates;
  const operation = await readWhenRoom(call, agent, () => binding.decode(call, agent.rules));

  const send = (asked: A2aOperation, once?: Once, madeFor?: string): Promise<Sent> =>
    outbound.send({ destination, authority, taskRef, predicates, operation: asked, once, madeFor });
  const read = async (asked: A2aOperation): Promise<Answer> => {
    call.endWithCaller();
    return (await send(asked)).answer as Answer;
  };
  const { request } = operation;
  if (!isSend(request)) return read(operation);

  // The first attempt goes on even if its client leaves, so that the client's retry finds the outcome.
  const madeFor = await callerBehind(agent, stated, request.params.message);
  const scope = madeFor ? [stated.scope, madeFor] : stated.scope;
  const key = idempotencyKey([destination, scope], request.params.message);
  const outcomeOf: Once["outcomeOf"] = (first, answer) =>
    answer.undelivered || isBusy(first, request.id) || (first.result.task && wasUndelivered(first.result.task))
      ? undefined
      : firstReply(first, answer);
  const { answer, outcome } = await send(operation, { key, fingerprint: key, outcomeOf }, madeFor);
  if (answer?.events) call.endWithCaller();
  if (answer) return answer;
  return outcome.status >= 400
    ? retainedRefusalResponse(call, binding, outcome)
    : answerDuplicate(outcome, request, agent.rules, read);
}

/** A sidecar that says its task is busy has not called its agent, and expects the same message again. */
function isBusy({ errorCode, bytes }: Reply, id: string | number): boolean {
  return errorCode !== undefined && Buffer.from(taskBusy().body(id)).equals(bytes);
}
