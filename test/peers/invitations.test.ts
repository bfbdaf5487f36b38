import { expect, test } from "bun:test";
import { encodeSegment } from "../../src/identity/jws.ts";
import {
  addInvitation,
  applyStep,
  newInvitationToken,
  readInvitationToken,
  type Step,
} from "../../src/peers/invitations.ts";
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

test("a clock that is far ahead drops no open invitation, and old ones do not pile up", () => {
  const policy = emptyPolicy();
  const invite = (id: string, day: number): void => {
    const at = (days: number): string => new Date(NOW_MS + days * 86_400_000).toISOString();
    const invitation = { id, sha256, created_at: at(day), expires_at: at(day + 7), bundled: [] };
    addInvitation(policy, invitation, Date.parse(invitation.created_at));
  };
  invite("open", 0);
  invite("ahead", 400);
  expect(policy.invitations.map(({ id }) => id)).toEqual(["open", "ahead"]);
  for (let day = 401; day < 700; day++) invite(`i${day}`, day);
  expect(policy.invitations).toHaveLength(101);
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
