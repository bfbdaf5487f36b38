// A peer or a handler that is busy or down is waited out. If it cannot be, the sender learns that and when to try again.
import { afterAll, describe, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { Sidecar } from "../../../src/client/sidecar.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { Requester } from "../../support/hosted.ts";
import { answered, envelope, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { answerOk, type Behaviour, connect, Site } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

const busy = (status: number, retryAfter?: string): Response =>
  new Response("the agent's words", { status, headers: retryAfter ? { "retry-after": retryAfter } : {} });

/** Answers with each of `responses` once, and then as usual. */
function firstly(...responses: Response[]): Behaviour {
  return (call) => responses.shift() ?? answerOk(call);
}

describe.each(["SQLite", "PostgreSQL"])("on %s", async (engine) => {
  const [buyer, shop] = await Promise.all([Site.init("buyer"), Site.init("shop")]);
  if (engine === "PostgreSQL") await Promise.all([buyer.usePostgres(), shop.usePostgres()]);
  await connect(buyer, shop);
  const agent = shop.agent();
  await Promise.all([buyer.start(), shop.start()]);
  const script = (behaviour: Behaviour): unknown => Object.assign(agent, { behaviour, calls: [] });

  test("a handler's 503 with Retry-After is waited out, and the amount is reserved once", async () => {
    script(firstly(busy(503, "1")));
    const answer = await buyer.dispatch({ ...envelope("shop"), additional_predicates: { amount_max: 70 } });
    expect([verdict(answer), answer.json.spent]).toEqual(["200", "70"]);
    expect(agent.calls.map(({ context }) => context.predicates.amount_max)).toEqual(["70", "70"]);
  });

  test.each([429, 503])(
    "a %d that cannot be waited out reaches the mirror's client, who can repeat",
    async (status) => {
      script(firstly(busy(status, "3600")));
      const message = sendMessage();
      const refused = await answered(buyer.mirror("shop", message));
      expect([verdict(refused), refused.headers.get("retry-after")]).toEqual([
        `${status} ERR_A2A_REMOTE_REJECTED`,
        "3600",
      ]);
      expect(refused.json.error).toMatchObject({
        undelivered: true,
        detail: expect.stringContaining("ERR_AGENT_BUSY"),
      });
      expect([verdict(await answered(buyer.mirror("shop", message))), agent.calls.length]).toEqual(["200", 2]);
    },
  );

  test("a dispatch retains the failure, and says that nothing was delivered", async () => {
    script(firstly(busy(429, "3600")));
    const order = envelope("shop");
    const [first, again] = [await buyer.dispatch(order), await buyer.dispatch(order)];
    expect(verdict(first)).toBe("502 ERR_A2A_REMOTE_REJECTED");
    expect(first.json.error).toMatchObject({ undelivered: true, retry_after_seconds: 3600 });
    expect([again.json, agent.calls.length]).toEqual([first.json, 1]);
    expect([first, again].map(({ headers }) => headers.get("retry-after"))).toEqual(["3600", "3600"]);
  });

  test("any other 503 may follow the work, so it is passed on and never repeated", async () => {
    script(firstly(busy(503)));
    const message = sendMessage();
    for (let sent = 0; sent < 2; sent++) {
      const refused = await answered(buyer.mirror("shop", message));
      expect([refused.status, refused.json.error.undelivered]).toEqual([503, undefined]);
    }
    script(firstly(busy(503)));
    await expect(buyer.client.send("shop", "once")).rejects.toMatchObject({ undelivered: false });
    expect(agent.calls).toHaveLength(1);
  });

  test("a handler that has spent and then answers 429 is not called again", async () => {
    script(({ context }) => shop.client.spend(context, 5).then(() => busy(429, "1")));
    const answer = await buyer.dispatch({ ...envelope("shop"), additional_predicates: { amount_max: 70 } });
    expect([answer.json.error.undelivered, agent.calls.length]).toEqual([undefined, 1]);
  });

  test("a peer that restarts is waited out", async () => {
    script(answerOk);
    await shop.stop();
    const answers = Promise.all([buyer.dispatch(envelope("shop")), answered(buyer.mirror("shop", sendMessage()))]);
    await Bun.sleep(100);
    await shop.start();
    expect([(await answers).map(verdict), agent.calls.length]).toEqual([["200", "200"], 2]);
  });
});

test("a caller with a key gets the handler's status and Retry-After, and an agent that starts late is waited for", async () => {
  const [buyer, shop] = await Promise.all([Site.init("buyer"), Site.init("shop")]);
  await connect(buyer, shop);
  const headers = { authorization: `Bearer ${await shop.must("key", "create", "ana")}` };
  await Promise.all([buyer.start(), shop.start()]);
  const waiting = buyer.dispatch(envelope("shop"));
  await eventually(() => shop.log.includes("ERR_AGENT_UNREACHABLE"));
  const agent = shop.agent();
  expect([verdict(await waiting), agent.calls.length]).toEqual(["200", 1]);

  agent.behaviour = () => busy(429, "7");
  const refused = await answered(shop.a2a(sendMessage(), headers));
  expect([verdict(refused), refused.headers.get("retry-after")]).toEqual(["429 ERR_AGENT_BUSY", "7"]);
  expect(JSON.stringify(refused.json)).not.toContain("words");
});

test("a hosted task waits for a handler that is busy", async () => {
  const desk = await Site.init("desk");
  desk.edit(({ a2a }) => Object.assign(a2a, { profile: "hosted" }));
  const agent = desk.agent(firstly(busy(429)));
  const ana = await Requester.withKey(desk, "ana");
  await desk.start();
  const task = await ana.send("hello", {}, {});
  expect([task.status.state, agent.calls.length]).toEqual(["TASK_STATE_COMPLETED", 2]);
});

describe("in unary", async () => {
  const [buyer, shop] = await Promise.all([VendorSite.create("buyer"), VendorSite.create("shop")]);
  shop.trust(buyer);
  buyer.trust(shop);
  buyer.destination("shop", shop, { timeout_ms: 400 });
  const agent = shop.agent();
  await buyer.start();

  test("the library sends under a new id once the peer is back, and a repeat of the call sends nothing", async () => {
    const options = { dispatchId: randomUUID(), classOfAction: envelope("").authority.class_of_action };
    const impatient = new Sidecar({ url: buyer.made.loopback_url, secret: buyer.secret, retryForMs: 0 });
    const down = { code: "ERR_A2A_DISPATCH_FAILED", undelivered: true, dispatchId: options.dispatchId };
    await expect(impatient.send("shop", "hello", options)).rejects.toMatchObject(down);

    const patient = new Sidecar({ url: buyer.made.loopback_url, secret: buyer.secret });
    const sending = patient.send("shop", "hello", options);
    const failures = (): Json[] => buyer.audit().filter((event) => event.dispatch_id && event.failure_code);
    await eventually(() => failures().length > 1);
    await shop.start();
    const first = await sending;
    expect([await impatient.send("shop", "hello", options), agent.calls.length]).toEqual([first, 1]);
  });

  test("a handler's 429 stays an invalid response, as the vendor's contract has it", async () => {
    Object.assign(agent, { behaviour: () => busy(429, "7"), calls: [] });
    const refused = await buyer.call(shop);
    expect([verdict(refused), refused.headers.get("retry-after")]).toEqual(["502 ERR_INVALID_AGENT_RESPONSE", "7"]);
  });
});
