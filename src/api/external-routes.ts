import { A2A_PATH, CARD_PATH, JWKS_PATH } from "../a2a/card.ts";
import type { Calls } from "../http/call.ts";
import { INVITATION_PATH } from "../peers/invitations.ts";
import type { Ingress } from "../pipeline/inbound.ts";
import type { PublishedCard } from "./card/published-card.ts";
import type { InvitationRoute } from "./invitations/route.ts";
import { CHAIN_START_PATHS, type ChainStart } from "./native/chain-start.ts";
import { RECEIVE_PATH, type Receiver } from "./native/receive.ts";
import { newRouter, type Router } from "./router.ts";

export interface ExternalParts {
  calls: Calls;
  chainStart: ChainStart;
  receiver: Receiver;
  /** These two need an `a2a` block. */
  ingress: Ingress | undefined;
  card: PublishedCard | undefined;
  /** This one also needs `sidecar.state_dir`. */
  invitations: InvitationRoute | undefined;
}

/** What other organizations can reach. */
export function externalRoutes({ calls, chainStart, receiver, ingress, card, invitations }: ExternalParts): Router {
  const router = newRouter();
  router.get("/healthz", (c) => c.json({ status: "ok" }));
  router.post(RECEIVE_PATH, (c) => calls.serve("receive", c.req.raw, c.env, (call) => receiver.serve(call)));
  for (const path of CHAIN_START_PATHS) {
    router.post(path, (c) => calls.serve("chain_start", c.req.raw, c.env, (call) => chainStart.serve(call)));
  }
  if (ingress) router.post(A2A_PATH, (c) => calls.serve("a2a", c.req.raw, c.env, (call) => ingress.serve(call)));
  if (card) {
    router.get(CARD_PATH, (c) => card.respond("card", c.req.raw));
    router.get(JWKS_PATH, (c) => card.respond("keys", c.req.raw));
  }
  if (invitations) {
    router.post(INVITATION_PATH, (c) => calls.serve("control", c.req.raw, c.env, (call) => invitations.serve(call)));
  }
  return router;
}
