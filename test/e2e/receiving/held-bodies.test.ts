// A sender decides when its body arrives. That gains it neither time past its credential nor room at others' cost.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { RECEIVE_PATH } from "../../../src/a2a/native.ts";
import { MAX_PRE_AUTH_BODIES } from "../../../src/limits/pre-auth-bodies.ts";
import { INVITATION_PATH, readInvitationToken } from "../../../src/peers/invitations.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { holdBody } from "../../support/held-body.ts";
import { AT_ONCE } from "../../support/hosted.ts";
import { sendMessage, verdict } from "../../support/messages.ts";
import { mintRequest, withNative } from "../../support/native.ts";
import { type MockAgent, Site } from "../../support/site.ts";

const MINT_PATH = "/v1/agent/mint-root";
let us: Site;
let peer: Site;
let agent: MockAgent;

beforeAll(async () => {
  [us, peer] = await Promise.all([Site.init("us", "--profile", "full"), Site.init("peer")]);
  await us.add(peer);
  agent = (await withNative(us).start()).agent();
});
afterAll(cleanUp);

test("a credential that expires while its body is on the way does not reach the agent", async () => {
  const key = await us.must("key", "create", "brief", "--expires", "3s");
  const validForMs = 3000;
  const a2a = (credentials: Record<string, string>, params = {}) =>
    holdBody(us, "/a2a/v1", sendMessage("late", {}, params), { "a2a-version": "1.0", ...credentials });
  const held = [
    a2a(peer.credentials(us, { validForMs })),
    a2a(peer.credentials(us, { validForMs }), AT_ONCE),
    holdBody(us, RECEIVE_PATH, {}, peer.credentials(us, { validForMs, path: RECEIVE_PATH })),
    a2a({ authorization: `Bearer ${key}` }, AT_ONCE),
  ];
  const allExpired = Date.now() + validForMs;
  await eventually(() => Date.now() > allExpired);
  const answers = await Promise.all(held.map((one) => one.finish()));
  expect(answers.map(verdict)).toEqual([...Array(3).fill("403 ERR_TOKEN_EXPIRED"), "401 ERR_API_KEY_INVALID"]);
  expect(agent.calls).toEqual([]);
});

/** Holds one body more than there are places. Once one is displaced, gives the function that finishes the others. */
async function fillLobby(path: string, headers?: Record<string, string>): Promise<() => Promise<string[]>> {
  const held = Array.from({ length: MAX_PRE_AUTH_BODIES + 1 }, () => holdBody(us, path, {}, headers));
  expect(verdict(await Promise.race(held.map((one) => one.answer)))).toBe("503 ERR_A2A_OVERLOADED");
  return async () => (await Promise.all(held.map((one) => one.finish()))).map(verdict).sort();
}

test("unsigned chain starts hold a bounded number of bodies, and the agent's own still get in", async () => {
  const finish = await fillLobby(MINT_PATH);
  const small = JSON.stringify(mintRequest());
  for (const body of [small, small.padEnd(200_000)]) expect(verdict(await us.paired(MINT_PATH, body))).toBe("200");
  expect(await finish()).toEqual([
    ...Array(MAX_PRE_AUTH_BODIES - 1).fill("401 ERR_PAIRING_AUTH_FAILED"),
    ...Array(2).fill("503 ERR_A2A_OVERLOADED"),
  ]);
});

test("an invitation's body is not awaited without its secret, and a holder's are bounded", async () => {
  expect((await holdBody(us, INVITATION_PATH, {}).answer).code).toBe("ERR_INVITATION_INVALID");
  const token = await us.must("invite", "create");
  const finish = await fillLobby(INVITATION_PATH, { authorization: `Bearer ${readInvitationToken(token).secret}` });
  await (await Site.init("guest")).must("invite", "accept", token);
  expect(await finish()).toEqual([
    ...Array(MAX_PRE_AUTH_BODIES).fill("400 ERR_INVALID_REQUEST"),
    "503 ERR_A2A_OVERLOADED",
  ]);
});
