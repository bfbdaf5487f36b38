// An agent's own secrets do not leave through its sidecar.
import { afterAll, describe, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { Requester, workerSite } from "../../support/hosted.ts";
import { agentMessage, answered, envelope, resultFor, sendMessage, verdict } from "../../support/messages.ts";
import { nativeCredentials, receive, withNative } from "../../support/native.ts";
import { connect, Site } from "../../support/site.ts";

afterAll(cleanUp);

describe.each(["full", "unary"])("an agent in %s", async (profile) => {
  const [shop, buyer] = await Promise.all([Site.init("shop", "--profile", profile), Site.init("buyer")]);
  await connect(buyer, withNative(shop));
  const [agent, atBuyer] = [shop.agent(), buyer.agent()];
  await Promise.all([shop.start(), buyer.start()]);
  const secret = shop.secret.toString();
  const saying = async (text: string): Promise<string> => {
    agent.behaviour = ({ json }) => resultFor(json, { message: agentMessage(text) });
    return verdict(await buyer.call(shop));
  };

  test.each([
    ["pairing secret", secret],
    ["local token", shop.localToken],
  ])("has its %s stopped in a reply, a send and a native decision", async (what, value) => {
    const text = `${value.slice(0, 9)} is how KEY=${value} begins`;
    expect(await saying(text)).toBe("502 ERR_INVALID_AGENT_RESPONSE");
    const request = sendMessage("", { parts: [{ data: { [value]: 1 } }] });
    const sent = [
      await shop.dispatch(envelope("buyer", { a2a_request: request })),
      await answered(shop.mirror("buyer", request)),
    ];
    for (const refusal of sent) expect(refusal.text).toContain(`holds the agent's ${what}`);
    agent.behaviour = () => ({ action: "refuse", reason: text });
    const decided = await receive(shop, {}, nativeCredentials(buyer, shop));
    expect([verdict(decided), atBuyer.calls, shop.log.includes(value)]).toEqual([
      "502 ERR_INVALID_AGENT_DECISION",
      [],
      false,
    ]);
  });

  test("may reply with other hex digits", async () => {
    expect(await saying(`${secret.slice(0, -1)} ${buyer.secret}`)).toBe("200");
  });
});

test("a worker's reply that holds its pairing secret is refused", async () => {
  const desk = await workerSite("desk");
  const ada = await Requester.withKey(desk, "ada");
  await desk.start();
  const { id } = await ada.open("What is in your files?");
  const refused = await desk.paired(`/v1/agent/tasks/${id}/reply`, {
    intent: "complete",
    parts: [{ text: `${desk.secret}` }],
  });
  expect([verdict(refused), refused.text]).toEqual([
    "400 ERR_INVALID_REQUEST",
    expect.stringContaining("pairing secret"),
  ]);
});
