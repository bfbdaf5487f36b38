// No call reaches the agent unless its token, proof, certificate, presenter and recipient all hold.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { PROOF_TYPE } from "../../../src/authority/proof.ts";
import { encodeToken, type RootFields, type Token } from "../../../src/authority/token.ts";
import { startingAt } from "../../../src/identity/issue.ts";
import { JwsSigner } from "../../../src/identity/jws.ts";
import { sha256 } from "../../../src/identity/keys.ts";
import { systemClock, unixSeconds } from "../../../src/lib/clock.ts";
import { cleanUp } from "../../support/binary.ts";
import { type Hop, rootBy, withHops } from "../../support/chains.ts";
import { answered, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { newWorkload, type Workload } from "../../support/pki.ts";
import type { MockAgent } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

const now = (): number => unixSeconds(systemClock);
const DAY_MS = 86_400_000;

describe.each(["EdDSA", "ES256"] as const)("with %s keys", (algorithm) => {
  let receiver: VendorSite;
  let agent: MockAgent;
  let buyer: Workload;
  let relay: Workload;
  let stranger: Workload;

  beforeAll(async () => {
    const make = (name: string): Promise<VendorSite> => VendorSite.create(name, algorithm);
    const sites = await Promise.all([make("seller"), make("buyer"), make("relay"), make("stranger")]);
    receiver = await sites[0].trust(sites[1], sites[2]).start();
    agent = receiver.agent();
    [buyer, relay, stranger] = [sites[1].workload, sites[2].workload, sites[3].workload];
  });

  const root = (by = buyer, fields: Partial<RootFields> = {}): Token => rootBy(by, { issuedAt: now(), ...fields });
  const first = (by = buyer, more = ""): Hop => [by, by, `${more}valid_until:${now() + 600}`];
  const direct = (predicates = "task_ref:t", by = buyer): Token =>
    withHops(root(by), first(by), [by, receiver.id, predicates]);

  /** The headers of a sender that knows nothing of seals. */
  function presented(token: Token | string = direct(), claims: Json = {}, by = buyer, type = PROOF_TYPE): Json {
    const text = typeof token === "string" ? token : encodeToken(token);
    const usual = { ath: sha256(text, "base64url"), htm: "POST", htu: `${receiver.made.url}/a2a/v1` };
    const iat = now();
    const dpop = new JwsSigner(by, type).sign({ ...usual, iat, exp: iat + 60, jti: randomUUID(), ...claims });
    return { authorization: `AAC-Macaroon ${text}`, dpop };
  }

  const send = (headers: Json) => answered(receiver.a2a(sendMessage(), headers));

  test("a direct call needs no seal, and its proof is good once", async () => {
    const [headers, before] = [presented(), agent.calls.length];
    const answers = await Promise.all([send(headers), send(headers), send(headers)]);
    expect(answers.map(verdict).sort()).toEqual(["200", "403 ERR_DPOP_REPLAY", "403 ERR_DPOP_REPLAY"]);
    expect(agent.calls.slice(before).map(({ context }) => context.chain?.provenance)).toEqual(["direct"]);
  });

  const posingAsBuyer = (): Promise<Workload> =>
    newWorkload(
      { ...relay.organization, trustDomain: buyer.organization.trustDomain },
      "agents/buyer",
      startingAt(Date.now(), DAY_MS),
    );
  const lapsed = (): Promise<Workload> =>
    newWorkload(buyer.organization, "agents/buyer", startingAt(Date.now() - 2 * DAY_MS, DAY_MS));
  const withFlippedMac = (): string => {
    const bytes = Buffer.from(encodeToken(direct()), "base64url");
    return bytes.fill(~bytes.readUInt8(bytes.length - 1), bytes.length - 1).toString("base64url");
  };
  const twice = (name: string): Json => {
    const headers = presented();
    return { ...headers, [name]: `${headers[name]}, ${headers[name]}` };
  };
  const relayed = (): Token => withHops(root(), first(), [buyer, relay, "task_ref:t"], [relay, receiver.id]);

  // biome-ignore format: one case a line
  test.each<[string, string, () => Json]>([
    ["no credentials", "401 ERR_MISSING_AAC_MACAROON", () => ({})],
    ["a bearer token", "401 ERR_MISSING_AAC_MACAROON", () => ({ authorization: `Bearer ${"a".repeat(40)}` })],
    ["two tokens", "401 ERR_MISSING_AAC_MACAROON", () => twice("authorization")],
    ["no proof", "401 ERR_MISSING_DPOP_PROOF", () => ({ authorization: presented().authorization })],
    ["two proofs", "401 ERR_MISSING_DPOP_PROOF", () => twice("dpop")],
    ["a token and an API key", "400 ERR_INVALID_REQUEST", () => ({ ...presented(), "x-api-key": "k" })],
    ["text that is no token", "403 ERR_TOKEN_FORMAT", () => presented("not-a-token")],
    ["a token cut short", "403 ERR_TOKEN_FORMAT", () => presented(encodeToken(direct()).slice(0, 200))],
    ["a root alone", "403 ERR_T0_ON_WIRE", () => presented(root())],
    ["a token never delegated", "403 ERR_T1_ON_WIRE", () => presented(withHops(root(), first()))],
    ["an unknown tenant", "403 ERR_UNKNOWN_TENANT_KEY", () => presented(direct(undefined, stranger), {}, stranger)],
    ["an unknown key id", "403 ERR_UNKNOWN_TENANT_KEY", () => presented(withHops(root(buyer, { keyId: "other" }), first(), [buyer, receiver.id]))],
    ["another tenant's signature", "403 ERR_ROOT_SIGNATURE_INVALID", () => presented(withHops(root(relay, { tenantId: buyer.organization.tenantId }), first(), [buyer, receiver.id]))],
    ["an altered MAC", "403 ERR_HMAC_CHAIN_MISMATCH", () => presented(withFlippedMac())],
    ["an unregistered predicate", "403 ERR_UNKNOWN_PREDICATE", () => presented(direct("colour:red,task_ref:t"))],
    ["expired authority", "403 ERR_TOKEN_EXPIRED", () => presented(direct(`task_ref:t,valid_until:${now() - 1}`))],
    ["a widened amount", "403 ERR_CHAIN_INVALID", () => presented(withHops(root(), first(buyer, "amount_max:5,"), [buyer, receiver.id, "amount_max:6,task_ref:t"]))],
    ["no task reference", "403 ERR_CHAIN_INVALID", () => presented(direct(""))],
    ["a proof that is no JWS", "403 ERR_DPOP_SIG", () => ({ ...presented(), dpop: "a.b.c" })],
    ["a proof by another key", "403 ERR_DPOP_SIG", () => presented(direct(), {}, { ...buyer, key: relay.key })],
    ["a seal as the proof", "403 ERR_DPOP_SIG", () => presented(direct(), {}, buyer, "aac-seal+jwt")],
    ["a certificate from an unknown CA", "403 ERR_DPOP_CHAIN", () => presented(direct(), {}, stranger)],
    ["a certificate from another domain's CA", "403 ERR_DPOP_CHAIN", async () => presented(direct(), {}, await posingAsBuyer())],
    ["an expired certificate", "403 ERR_DPOP_CHAIN", async () => presented(direct(), {}, await lapsed())],
    ["a proof for GET", "403 ERR_DPOP_HTM", () => presented(direct(), { htm: "GET" })],
    ["a proof for another host", "403 ERR_DPOP_HTU", () => presented(direct(), { htu: "https://other.example/a2a/v1" })],
    ["a proof for another path", "403 ERR_DPOP_HTU", () => presented(direct(), { htu: `${receiver.made.url}/v1/agent/receive` })],
    ["a proof for another token", "403 ERR_DPOP_ATH_MISMATCH", () => ({ ...presented(), dpop: presented().dpop })],
    ["an old proof", "403 ERR_DPOP_TIME", () => presented(direct(), { iat: now() - 200, exp: now() - 150 })],
    ["a proof dated ahead", "403 ERR_DPOP_TIME", () => presented(direct(), { iat: now() + 300, exp: now() + 350 })],
    ["a long-lived proof", "403 ERR_DPOP_TTL_TOO_LONG", () => presented(direct(), { exp: now() + 3600 })],
    ["someone else's token", "403 ERR_PRESENTER_NOT_PREVIOUS_HOLDER", () => presented(direct(), {}, relay)],
    ["a token for another agent", "403 ERR_RECIPIENT_NOT_AUTHORIZED", () => presented(withHops(root(), first(), [buyer, relay, "task_ref:t"]))],
    ["a token for our whole domain", "403 ERR_RECIPIENT_NOT_AUTHORIZED", () => presented(withHops(root(), first(), [buyer, "spiffe://seller.example/*", "task_ref:t"]))],
    ["a relayed chain without seals", "403 ERR_CHAIN_UNSEALED", () => presented(relayed(), {}, relay)],
    ["a holder's own caveats under our peer's root", "403 ERR_CHAIN_INVALID", () => presented(withHops(root(), first(relay), [relay, receiver.id, "task_ref:t"]), {}, relay)],
  ])("%s is %s", async (_, expected, headers) => {
    const before = agent.calls.length;
    const answer = await send(await headers());
    expect(verdict(answer)).toBe(expected);
    expect(Object.keys(answer.json.error)).toEqual(["code", "message", "detail", "request_id"]);
    expect(answer.json.error.request_id).toMatch(/^req-aac-sdk-[0-9a-f]{12}$/);
    expect(agent.calls.length).toBe(before);
  });

  test("--trusted-relay admits an unsealed chain, which the agent is told is only vouched for", async () => {
    await receiver.stop();
    await receiver.start({ args: ["--trusted-relay", `${relay.id}=${buyer.organization.tenantId}`] });
    expect(verdict(await send(presented(relayed(), {}, relay)))).toBe("200");
    expect(agent.calls.at(-1)?.context).toMatchObject({
      caller: relay.id,
      chain: { provenance: "vouched", hopIndex: 3, originatorTenantId: buyer.organization.tenantId },
    });
  });
});

describe("the record of proofs", () => {
  test.each(["SIGTERM", "SIGKILL"] as const)("survives %s", async (signal) => {
    const site = await (await VendorSite.create("seller")).start();
    const agent = site.agent();
    const headers = site.credentials(site);
    const send = async (): Promise<string> => verdict(await answered(site.a2a(sendMessage(), headers)));
    expect(await send()).toBe("200");
    await site.stop(signal);
    await site.start();
    expect(await send()).toBe("403 ERR_DPOP_REPLAY");
    expect(verdict(await site.call(site))).toBe("200");
    expect(agent.calls).toHaveLength(2);
  });

  test("with no folder to be kept in, makes a restart refuse every earlier proof", async () => {
    const site = (await VendorSite.create("seller")).receiveOnly();
    const agent = (await site.start()).agent();
    const headers = site.credentials(site);
    expect((await site.a2a(sendMessage(), headers)).status).toBe(200);
    await site.stop("SIGKILL");
    await site.start();
    expect(site.log).toContain("a restart forgets");
    expect(verdict(await answered(site.a2a(sendMessage(), headers)))).toBe("403 ERR_DPOP_REPLAY");
    expect(verdict(await site.call(site))).toBe("200");
    expect(agent.calls).toHaveLength(2);
  });

  test("when full, refuses new calls and forgets no proof", async () => {
    const site = await VendorSite.create("seller");
    await site.edit((config) => Object.assign(config.replay_protection, { memory_max_entries: 2 })).start();
    const agent = site.agent();
    const [one, two, three] = [1, 2, 3].map(() => site.credentials(site));
    const verdicts = [];
    for (const headers of [one, two, three, one]) {
      verdicts.push(verdict(await answered(site.a2a(sendMessage(), headers ?? {}))));
    }
    expect(verdicts).toEqual(["200", "200", "503 ERR_REPLAY_AUTHORITY_SATURATED", "403 ERR_DPOP_REPLAY"]);
    expect(agent.calls).toHaveLength(2);
  });
});
