import * as z from "zod";
import { type Audit, failureFields } from "../../audit/audit.ts";
import { readBody, slowBody } from "../../http/body.ts";
import { type Call, jsonResponse } from "../../http/call.ts";
import { sha256 } from "../../identity/keys.ts";
import type { Clock } from "../../lib/clock.ts";
import { messageOf, Refusal } from "../../lib/errors.ts";
import { type JsonObject, readJson } from "../../lib/json/admit.ts";
import type { PreAuthBodyLimit } from "../../limits/pre-auth-bodies.ts";
import { ACCEPTANCE_TYPE, applyStep, findInvitation, STEPS, type Step } from "../../peers/invitations.ts";
import { type Peer, readPeerFile, signedBy } from "../../peers/peer-file.ts";
import type { Configured } from "../../peers/peers.ts";
import { type Policy, updatePolicy } from "../../store/policy.ts";

const LIMITS = { maxBytes: 256 * 1024, maxDepth: 8, maxNodes: 5000 };
const BODY = {
  maxBytes: LIMITS.maxBytes,
  limit: "the limit for a peer file",
  mediaTypeCode: "ERR_INVALID_REQUEST",
} as const;
const DEADLINE_MS = 20_000;

const requestSchema = z.strictObject({ step: z.enum(STEPS), peer_file: z.unknown(), proof: z.string() });

/** What an invitee signs, so that nobody can redeem an invitation with another's public peer file. */
export function acceptanceClaims(step: Step, secret: string, inviterUrl: string): JsonObject {
  return { step, aud: inviterUrl, invitation: sha256(secret) };
}

export interface InvitationDeskOptions {
  stateDir: string;
  policy: Policy | undefined;
  baseUrl: string;
  configured(): Configured;
  ownPeerFile(): JsonObject;
  /** Makes a change to the policy file take effect. */
  onChange(): void;
  preAuthBodies: PreAuthBodyLimit;
  audit: Audit;
  clock: Clock;
}

/** The inviter's side of `invite accept`. The secret is checked before any body is read, but not yet who holds it. */
export class InvitationRoute {
  constructor(private readonly options: InvitationDeskOptions) {}

  async serve(call: Call): Promise<Response> {
    const { stateDir, policy, configured, ownPeerFile, onChange, audit, clock } = this.options;
    const facts: { invitation_id?: string; step?: Step; subject?: string } = {};
    call.lifetime.endAfter(DEADLINE_MS, slowBody);
    call.report = (failure) =>
      call.events.push({
        event_type: "invitation",
        result: failure ? "failure" : "success",
        ...facts,
        ...(failure instanceof Refusal && failureFields(failure)),
      });
    audit.assertWritable();
    if (!policy) throw new Refusal("ERR_POLICY_UNAVAILABLE");
    const secret = /^Bearer (\S+)$/.exec(call.request.headers.get("authorization") ?? "")?.[1] ?? "";
    const invitation = findInvitation(policy, secret, clock.now());
    facts.invitation_id = invitation.id;

    const { step, invitee } = await this.#readRequest(call, secret);
    Object.assign(facts, { step, subject: invitee.spiffe_id });
    const peerFile = ownPeerFile();
    const apply = (current: Policy): { repeated: boolean } =>
      applyStep(current, configured(), { step, secret, invitee, nowMs: clock.now() });
    // Only a step that changes something may cost a write of the policy.
    const changes = step === (invitation.accepted ? "withdraw" : "accept");
    const { repeated } = changes ? await updatePolicy(stateDir, apply) : apply(structuredClone(policy));
    onChange();
    return jsonResponse(JSON.stringify({ peer_file: peerFile, repeated }));
  }

  async #readRequest(call: Call, secret: string): Promise<{ step: Step; invitee: Peer }> {
    const { baseUrl, preAuthBodies, clock } = this.options;
    try {
      const { value } = await preAuthBodies.during(call, () =>
        readBody(call, BODY, (request) => readJson(request, LIMITS)),
      );
      const parsed = requestSchema.safeParse(value);
      if (!parsed.success) throw new Error("the body needs step, peer_file and proof");
      const { step, peer_file, proof } = parsed.data;
      const invitee = await readPeerFile(peer_file, clock.now());
      const claims = await signedBy(invitee, ACCEPTANCE_TYPE, proof, clock.now());
      if (!Bun.deepEquals(claims, acceptanceClaims(step, secret, baseUrl)))
        throw new Error("the proof is for another request");
      return { step, invitee };
    } catch (error) {
      throw error instanceof Refusal ? error : new Refusal("ERR_INVALID_REQUEST", messageOf(error));
    }
  }
}
