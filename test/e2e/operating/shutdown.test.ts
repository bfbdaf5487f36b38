// A signal to stop lets the calls in flight finish, takes no new ones, and exits 0.
import { afterAll, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import { continuing, envelope, verdict } from "../../support/messages.ts";
import { type AgentCall, connect, holdAnswers } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

async function pair(): Promise<[VendorSite, VendorSite]> {
  const [buyer, seller] = await Promise.all([VendorSite.create("buyer"), VendorSite.create("seller")]);
  await connect(buyer, seller);
  return Promise.all([buyer.start(), seller.start()]);
}

test.each(["SIGTERM", "SIGINT"] as const)("%s drains a dispatch and the call that it makes", async (signal) => {
  const [buyer, seller] = await pair();
  const agent = seller.agent();
  const [release, sent] = [holdAnswers(agent), envelope("seller")];
  const inFlight = buyer.dispatch(sent);
  await eventually(() => agent.calls.length);
  const exits = [buyer.stop(signal), seller.stop(signal)];
  await eventually(() => [buyer, seller].every(({ log }) => log.includes("stopping")));
  await eventually(() =>
    seller.fetch("/healthz").then(
      () => false,
      () => true,
    ),
  );
  release();
  const answer = await inFlight;
  expect([verdict(answer), ...(await Promise.all(exits))]).toEqual(["200", 0, 0]);
  expect(seller.audit().at(-1)).toMatchObject({ event_type: "a2a_ingress", result: "accepted" });
  expect((await (await buyer.start()).dispatch(sent)).text).toBe(answer.text);
});

test("an agent that is finishing a call can still send through its stopping sidecar", async () => {
  const [buyer, seller] = await pair();
  const [agent, onward] = [seller.agent(), buyer.agent()];
  const release = holdAnswers(agent);
  const inFlight = buyer.dispatch(envelope("seller"));
  const call: AgentCall = await eventually(() => agent.calls[0]);
  const exit = seller.stop();
  await eventually(() => seller.log.includes("stopping"));
  expect(verdict(await seller.dispatch(continuing(call, "buyer")))).toBe("200");
  release();
  expect([verdict(await inFlight), await exit, onward.calls.length]).toEqual(["200", 0, 1]);
});
