// A proxy's 503 can follow the work, whatever its Retry-After says, so it never makes the sidecar send again.
import { afterAll, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { Requester } from "../../support/hosted.ts";
import { answered, sendMessage } from "../../support/messages.ts";
import { dispatchOf, forward, obey, receive, SETTLE, withNative } from "../../support/native.ts";
import { answerOk, type Behaviour, connect, Site } from "../../support/site.ts";

afterAll(cleanUp);

const unavailable = (mark: Record<string, string> = { via: "1.1 cache" }): Response =>
  new Response("Backend fetch failed", { status: 503, headers: { "retry-after": "1", ...mark } });

/** The first call gets a 503, and a second would succeed. */
function failingOnce(then: Behaviour): Behaviour {
  const failures = [unavailable()];
  return (call) => failures.shift() ?? then(call);
}

const [buyer, shop] = await Promise.all([Site.init("buyer"), Site.init("shop")]);
await connect(withNative(buyer), withNative(shop));
const [agent] = [shop.agent(), buyer.agent(obey)];
await Promise.all([buyer.start(), shop.start()]);

test("one in front of a handler ends a dispatch, and the library does not send under a new id", async () => {
  Object.assign(agent, { behaviour: failingOnce(answerOk), calls: [] });
  await expect(buyer.client.send("shop", "once")).rejects.toMatchObject({ undelivered: false });
  expect(agent.calls).toHaveLength(1);
});

test("the mirror passes it on with its Retry-After, and the client's repeat is not delivered", async () => {
  Object.assign(agent, { behaviour: failingOnce(answerOk), calls: [] });
  const message = sendMessage();
  const [first, again] = [await answered(buyer.mirror("shop", message)), await answered(buyer.mirror("shop", message))];
  expect([first.status, first.headers.get("retry-after"), again.status]).toEqual([503, "1", 503]);
  expect(agent.calls).toHaveLength(1);
});

test("a native forward ends as uncertain", async () => {
  Object.assign(agent, { behaviour: failingOnce(obey), calls: [] });
  const credentials = shop.credentials(buyer, { path: "/v1/agent/receive" });
  const chain = await receive(buyer, { decide: forward("shop", SETTLE) }, credentials);
  expect([await dispatchOf(buyer, chain), agent.calls.length]).toMatchObject([{ delivery: "uncertain" }, 1]);
});

test("a hosted handler is not called again", async () => {
  const desk = await Site.init("desk");
  desk.edit(({ a2a }) => Object.assign(a2a, { profile: "hosted" }));
  const handler = desk.agent(failingOnce(answerOk));
  const ana = await Requester.withKey(desk, "ana");
  await desk.start();
  await ana.call(sendMessage());
  expect(handler.calls).toHaveLength(1);
});

test("a proxy's 503 is not repeated, as the peer behind it may have the message", async () => {
  let requests = 0;
  await shop.stop();
  using _proxy = Bun.serve({
    hostname: "127.0.0.1",
    port: Number(new URL(shop.made.url).port),
    tls: { cert: Bun.file(shop.path("sidecar/server.crt")), key: Bun.file(shop.path("sidecar/server.key")) },
    fetch: () =>
      ++requests === 1 ? unavailable({ "content-type": "text/html" }) : new Response(null, { status: 500 }),
  });
  await expect(buyer.client.send("shop", "once")).rejects.toMatchObject({ undelivered: false });
  expect(requests).toBe(1);
});
