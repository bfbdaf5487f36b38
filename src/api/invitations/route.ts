import * as z from "zod";
import { failureFields, type InvitationEvent } from "../../audit/events.ts";
import { authorizationToken } from "../../http/authorization.ts";
import { readBody, slowBody } from "../../http/body.ts";
import type { HttpCall } from "../../http/call.ts";
import { jsonResponse } from "../../http/responses.ts";
import { messageOf, Refusal } from "../../lib/errors.ts";
import { type JsonObject, readJson } from "../../lib/json/admit.ts";
import {
  ACCEPTANCE_TYPE,
  acceptanceClaims,
  applyStep,
  findInvitation,
  INVITATION_PATH,
  MAX_BUNDLED_AGENTS,
  STEPS,
  type Step,
} from "../../peers/invitations.ts";
import { readPeerFiles } from "../../peers/peer-bundle.ts";
import { signedBy } from "../../peers/peer-file.ts";
import type { Configured } from "../../peers/peers.ts";
import { isFor } from "../../store/policy-agents.ts";
import type { Peer, Policy } from "../../store/policy-schema.ts";
import type { PolicyStore } from "../../store/policy-store.ts";
import { newRouter, type Router } from "../router.ts";
import type { Api } from "../routes.ts";

const LIMITS = { maxBytes: 1024 * 1024, maxDepth: 10, maxNodes: 50_000 };
const BODY = {
  maxBytes: LIMITS.maxBytes,
  limit: "the limit for a peer file",
  mediaTypeCode: "ERR_INVALID_REQUEST",
} as const;
const DEADLINE_MS = 20_000;

const requestSchema = z.strictObject({ step: z.enum(STEPS), peer_file: z.unknown(), proof: z.string() });

/** What an agent needs in order to answer for its invitations. */
export interface Inviter {
  store: PolicyStore;
  policy: Policy | undefined;
  baseUrl: string;
  configured(): Configured;
  ownPeerFile(): JsonObject;
}

export function invitationRoutes(api: Api, inviter: Inviter): Router {
  return newRouter().post(
    INVITATION_PATH,
    api.calls.handler("control", (call) => answerInvitee(api, inviter, call)),
  );
}

/** The inviter's side of `invite accept`. The secret is checked before the body is read, and who holds it afterwards. */
async function answerInvitee(
  api: Api,
  { store, policy, baseUrl, configured, ownPeerFile }: Inviter,
  call: HttpCall,
): Promise<Response> {
  const { audit, clock } = api.agent;
  const facts: Partial<InvitationEvent> = {};
  call.lifetime.endAfter(DEADLINE_MS, slowBody);
  call.report = (failure) => [
    { event_type: "invitation", result: failure ? "failure" : "success", ...facts, ...failureFields(failure) },
  ];

  call.isAnonymous = true;
  audit.assertWritable();
  if (!policy) throw new Refusal("ERR_POLICY_UNAVAILABLE");
  const secret = authorizationToken(call.request.headers, "Bearer") ?? "";
  const invitation = findInvitation(policy, secret, clock.now());
  if (!isFor(invitation, api.agent.authorizer.agent)) throw new Refusal("ERR_INVITATION_INVALID");
  facts.invitation_id = invitation.id;
  call.isAnonymous = false;
  const { step, invitee, others } = await readRequest(api, call, secret, baseUrl);
  Object.assign(facts, { step, subject: invitee.spiffe_id });

  const peerFile = ownPeerFile();
  const apply = (current: Policy): { repeated: boolean } =>
    applyStep(current, configured(), { step, secret, invitee, others, nowMs: clock.now() });
  // Only a step that changes something may cost a write of the policy.
  const changes = step === (invitation.accepted ? "withdraw" : "accept");
  const { repeated } = changes ? await store.update(apply) : apply(structuredClone(policy));
  return jsonResponse(JSON.stringify({ peer_file: peerFile, repeated, direction: invitation.direction }));
}

async function readRequest(
  { preAuthBodies, agent: { clock } }: Api,
  call: HttpCall,
  secret: string,
  baseUrl: string,
): Promise<{ step: Step; invitee: Peer; others: Peer[] }> {
  try {
    const { value } = await preAuthBodies.during(call, () =>
      readBody(call, BODY, (request) => readJson(request, LIMITS)),
    );
    const parsed = requestSchema.safeParse(value);
    if (!parsed.success) throw new Error("the body needs step, peer_file and proof");
    const { step, peer_file, proof } = parsed.data;
    const [invitee, ...others] = await readPeerFiles(peer_file, clock.now());
    if (others.length >= MAX_BUNDLED_AGENTS)
      throw new Error(`at most ${MAX_BUNDLED_AGENTS} agents can accept together`);
    const claims = await signedBy(invitee, ACCEPTANCE_TYPE, proof, clock.now());
    if (!Bun.deepEquals(claims, acceptanceClaims(step, secret, baseUrl)))
      throw new Error("the proof is for another request");
    return { step, invitee, others };
  } catch (error) {
    throw error instanceof Refusal ? error : new Refusal("ERR_INVALID_REQUEST", messageOf(error));
  }
}
