// Three organizations in a line, of which the middle one forwards native deliveries.
import { expect } from "bun:test";
import { eventually } from "./binary.ts";
import type { Answered, Json } from "./messages.ts";
import { dispatchOf, eventsOfChain, forward, obey, receive, SETTLE, withNative } from "./native.ts";
import { connect, type MockAgent, Site } from "./site.ts";

export const eventOf = (site: Site, chain: Answered, type: string): Promise<Json> =>
  eventually(() => eventsOfChain(site, chain).find(({ event_type }) => event_type === type));

export const tree = (site: Site, chain: Answered): Promise<string> =>
  site.must("audit", "--chain", chain.json.root_token_id);

interface Line {
  relay: Site;
  last: Site;
  atLast: MockAgent;
  /** Gives the relay 500, of which its agent forwards 300 to the last, which spends 120. */
  order(validForMs?: number): Promise<Answered>;
}

/** The last site is not started. */
export async function relayLine(engine: string): Promise<Line> {
  const [origin, relay, last] = await Promise.all([Site.init("origin"), Site.init("relay"), Site.init("last")]);
  if (engine === "PostgreSQL") await relay.usePostgres();
  await Promise.all([connect(withNative(relay), withNative(last)), connect(origin, relay)]);
  await last.add(origin);
  relay.agent(obey);
  await relay.start();
  const decide = forward("last", { ...SETTLE, spent: "120" }, { additional_predicates: { amount_max: 300 } });
  const order = async (validForMs?: number): Promise<Answered> => {
    const grant = { path: "/v1/agent/receive", predicates: { amount_max: "500" }, validForMs };
    const answer = await receive(relay, { decide }, origin.credentials(relay, grant));
    expect(answer.json.status).toBe("dispatched");
    return answer;
  };
  return { relay, last, atLast: last.agent(obey), order };
}

export const sendersBudget = (site: Site, chain: Answered): Json[] =>
  eventsOfChain(site, chain).filter(({ event_type, side }) => event_type === "budget" && side === "sender");

export async function forwardOutlastsOutageAndKill(engine: string): Promise<void> {
  const { relay, last, atLast, order } = await relayLine(engine);
  const waited = await order();
  await eventOf(relay, waited, "forward");
  expect(await tree(relay, waited)).toContain("not delivered yet");
  const justAcknowledged = await order();
  await relay.stop("SIGKILL");
  await Promise.all([last.start(), relay.start()]);

  for (const chain of [waited, justAcknowledged]) {
    expect(await dispatchOf(relay, chain)).toMatchObject({ result: "success" });
    expect(sendersBudget(relay, chain)).toMatchObject([{ amount_reserved: "300", amount_spent: "120" }]);
  }
  expect(atLast.calls.map(({ context }) => context.predicates.amount_max)).toEqual(["300", "300"]);
  expect(await tree(relay, waited)).not.toContain("not delivered yet");
}
