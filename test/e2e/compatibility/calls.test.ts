// Organizations upgrade at different times, so a sidecar of 0.1.0 and the current one must work together, either way.
import { afterAll, beforeAll, beforeEach, describe, expect, test } from "bun:test";
import { BINARY, cleanUp, eventually } from "../../support/binary.ts";
import { answered, continuing, envelope, eventsOf, sendMessage, verdict } from "../../support/messages.ts";
import { dispatchOf, forward, obey, startChain, withNative } from "../../support/native.ts";
import { releasedBinary } from "../../support/released.ts";
import { type AgentCall, answerOk, connect, type MockAgent, Site } from "../../support/site.ts";
import { EventSource, onSends, sendsTo, streaming, taskIn, updateOf } from "../../support/task-agent.ts";

const BINARIES = { "0.1.0": releasedBinary("0.1.0"), current: BINARY };

describe.each([
  ["0.1.0", "current"],
  ["current", "0.1.0"],
] as const)("from %s to %s", (from, to) => {
  // The buyer and the airline run one version, and the broker between them runs the other.
  let buyer: Site;
  let broker: Site;
  let airline: Site;
  let agents: Record<"buyer" | "broker" | "airline", MockAgent>;

  const siteOn = (version: keyof typeof BINARIES, name: string): Promise<Site> =>
    Site.initWith({ binary: BINARIES[version] }, name);

  beforeAll(async () => {
    [buyer, broker, airline] = await Promise.all([
      siteOn(from, "buyer"),
      siteOn(to, "broker"),
      siteOn(from, "airline"),
    ]);
    await connect(buyer, broker);
    await connect(broker, airline);
    await airline.add(buyer);
    agents = { buyer: buyer.agent(), broker: broker.agent(), airline: airline.agent() };
    await Promise.all([buyer, broker, airline].map((site) => withNative(site).start()));
  });
  beforeEach(() => {
    for (const agent of Object.values(agents)) Object.assign(agent, { calls: [], behaviour: answerOk });
  });
  afterAll(cleanUp);

  test("a peer file is read, and the peer passes every check", async () => {
    expect(JSON.parse(await broker.must("peer", "list", "--json")).peers).toContainEqual(
      expect.objectContaining({ name: "buyer", url: expect.stringContaining(buyer.made.url) }),
    );
    expect(await buyer.cli("doctor")).toMatchObject({ code: 0, stdout: expect.stringContaining("broker") });
  });

  test("an invitation is accepted, and then each side can call the other", async () => {
    const guest = await siteOn(to, "guest");
    const agent = guest.agent();
    await guest.start();
    await guest.must("invite", "accept", await buyer.must("invite", "create"));
    const [{ accepted }] = JSON.parse(await buyer.must("invite", "list", "--json")).invitations;
    expect([await guest.must("send", "buyer", "hi"), await buyer.must("send", accepted.peer_name, "hi")]).toEqual([
      "ok",
      "ok",
    ]);
    expect([agents.buyer, agent].map(({ calls }) => calls[0]?.context.caller)).toEqual([guest.id, buyer.id]);
  });

  test("a dispatch arrives with its caller and limits, and its retry sends nothing", async () => {
    const sent = envelope("broker", { additional_predicates: { amount_max: 500 } });
    const [first, retry] = [await buyer.dispatch(sent), await buyer.dispatch(sent)];
    expect([first.json.a2a_response.result.message.parts, retry.text]).toEqual([[{ text: "ok" }], first.text]);
    expect(agents.broker.calls).toMatchObject([
      { json: sent.a2a_request, context: { caller: buyer.id, predicates: { amount_max: "500" } } },
    ]);
  });

  test("a stream passes through the mirror, event by event", async () => {
    const [task, request] = [taskIn("WORKING"), streaming(sendMessage())];
    const source = new EventSource(request);
    agents.broker.behaviour = onSends(() => source.send({ task }).response, new Map([[task.id, task]]));
    const events = eventsOf(await buyer.mirror("broker", request));
    expect((await events.next()).value.result).toEqual({ task });
    source.send(updateOf(task, "COMPLETED")).close();
    expect(await Array.fromAsync(events)).toMatchObject([{ result: updateOf(task, "COMPLETED") }]);
  });

  test("a native delivery is settled, and its receipt is verified", async () => {
    for (const agent of Object.values(agents)) agent.behaviour = obey;
    const verified = { result: "success", terminal_attestation_verification: "verified" };
    expect(await dispatchOf(buyer, await startChain(buyer, forward("broker")))).toMatchObject(verified);
    expect(await dispatchOf(broker, await startChain(buyer, forward("broker", forward("airline"))))).toMatchObject(
      verified,
    );
  });

  test("a relayed chain arrives sealed, with the limits of both hops", async () => {
    await buyer.dispatch(envelope("broker", { additional_predicates: { amount_max: 500, currency: "EUR" } }));
    const first = agents.broker.calls[0] as AgentCall;
    const relayed = continuing(first, "airline", { additional_predicates: { amount_max: 450 } });
    expect(verdict(await broker.dispatch(relayed))).toBe("200");
    expect(agents.airline.calls[0]?.context).toMatchObject({
      caller: broker.id,
      predicates: { amount_max: "450", currency: "EUR" },
      chain: { ...first.context.chain, presenterTokenId: expect.any(String), hopIndex: 3, provenance: "sealed" },
    });
  });

  test("a message that did not reach the peer's agent is sent again", async () => {
    const request = sendMessage();
    await agents.broker.stop();
    // This release sends it again by itself, and 0.1.0 does when its client repeats it.
    const first = answered(buyer.mirror("broker", request));
    await eventually(() => broker.log.includes("ERR_AGENT_UNREACHABLE"));
    agents.broker = broker.agent();
    await first;
    const second = await answered(buyer.mirror("broker", request));
    expect([verdict(second), sendsTo(agents.broker).length]).toEqual(["200", 1]);
  });

  test("a message on which the peer's agent may have acted is not sent again", async () => {
    const request = sendMessage();
    agents.broker.behaviour = async () => {
      await agents.broker.stop();
      return null;
    };
    const first = await answered(buyer.mirror("broker", request));
    expect([first.json.error.detail, agents.broker.calls.length]).toEqual([
      expect.stringContaining("ERR_AGENT_UNREACHABLE"),
      1,
    ]);
    agents.broker = broker.agent();
    const second = await answered(buyer.mirror("broker", request));
    expect([verdict(second), agents.broker.calls]).toEqual(["502 ERR_A2A_REMOTE_REJECTED", []]);
  });

  test("the peer's refusal is reported by its code", async () => {
    await broker.must("peer", "block", "buyer");
    const refused = await buyer.dispatch(envelope("broker"));
    await broker.must("peer", "allow", "buyer");
    expect([verdict(refused), refused.json.error.detail, agents.broker.calls]).toEqual([
      "502 ERR_A2A_REMOTE_REJECTED",
      expect.stringContaining("403 ERR_ACCESS_DENIED"),
      [],
    ]);
  });
});
