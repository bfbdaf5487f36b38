import { CARD_PATH, JWKS_PATH, OLDER_CARD_PATH } from "../../a2a/card.ts";
import { newRouter, type Router } from "../router.ts";
import type { A2aApi, Api } from "../routes.ts";

const CARD_PATHS = [CARD_PATH, OLDER_CARD_PATH];

/** The Agent Card, and the keys that sign it. The keys are always public, because webhooks verify against them too. */
export function cardRoutes({ agent, calls }: Api, { card, cardAccess }: A2aApi): Router {
  const router = newRouter().get(JWKS_PATH, (c) => card.respond("keys", c.req.raw));
  if (cardAccess === "public") return router.on("GET", CARD_PATHS, (c) => card.respond("card", c.req.raw));
  const { authenticator, authorizer, rules } = agent;
  return router.on(
    "GET",
    CARD_PATHS,
    calls.handler("control", async ({ request }) => {
      authorizer.assertPolicyReadable();
      const acceptsBearer = rules.capabilities.bearerCallers;
      authorizer.admit(await (acceptsBearer ? authenticator.workloadOrKey(request) : authenticator.workload(request)));
      const response = await card.respond("card", request);
      response.headers.set("cache-control", "private, no-cache");
      return response;
    }),
  );
}
