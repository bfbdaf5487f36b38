import { expect, test } from "bun:test";
import { encodeSegment } from "../../src/identity/jws.ts";
import { applyStep, newInvitationToken, readInvitationToken, type Step } from "../../src/peers/invitations.ts";
import { emptyPolicy } from "../../src/store/policy-schema.ts";
import { NOW_MS } from "../support/clock.ts";
import { refusal } from "../support/failures.ts";
import { configuredAs, peerOf } from "../support/peers.ts";
import { newAgent, type Workload } from "../support/pki.ts";

const [inviter, invitee, renamed] = await Promise.all([newAgent(), newAgent(), newAgent()]);
const { text, sha256 } = newInvitationToken([peerOf(inviter, { tls_cas: inviter.organization.ca.certificate.pem })]);
const token = readInvitationToken(text);

test("a token that has lost its TLS roots does not fall back to public CAs", () => {
  expect(() => readInvitationToken(`aaci1_${encodeSegment({ ...token, tls_cas: [] })}`)).toThrow("not a whole");
});

test("a withdrawn invitation opens again only for the same invitee", async () => {
  const policy = emptyPolicy();
  const at = (ms: number): string => new Date(NOW_MS + ms).toISOString();
  policy.invitations.push({ id: "i1", sha256, created_at: at(0), expires_at: at(60_000), bundled: [] });
  const take = (step: Step, agent: Workload): unknown =>
    applyStep(policy, configuredAs(inviter), { step, secret: token.secret, invitee: peerOf(agent), nowMs: NOW_MS });
  take("accept", invitee);
  take("withdraw", invitee);
  expect(await refusal(() => take("accept", renamed))).toBe("ERR_INVITATION_INVALID");
  take("accept", invitee);
  expect(policy.peers.map(({ peer }) => peer.spiffe_id)).toEqual([invitee.id]);
});
