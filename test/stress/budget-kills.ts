// kill -9 of a relay that pays, passes money on and collects receipts.
import { expect } from "bun:test";
import { randomUUID } from "node:crypto";
import { agentAsHuman } from "../../src/authority/human.ts";
import { charging, limitOf, threeCompanies } from "../support/companies.ts";
import { inParallel } from "../support/load.ts";
import { answered, continuing, type Json, sendMessage } from "../support/messages.ts";
import type { AgentCall } from "../support/site.ts";
import { figure } from "../support/table.ts";
import { Mutator } from "./mutator.ts";
import type { Run } from "./scenario.ts";

const GRANT = 500;
const PRICE = 70;
const FEE = 15;

/** One grant, and what has really been paid under it. */
interface Purse {
  id: string;
  paid: number;
  /** Presents the grant's one token again, so that every life of the relay meets what the last one reserved. */
  present(): Promise<unknown>;
  /** What the relay's agent tried and heard no answer to. It repeats these after the restart. */
  unanswered: Set<() => Promise<void>>;
  call?: AgentCall;
}

export async function budgetKills({ seed, isShort }: Run): Promise<string> {
  const [random, count] = [new Mutator(seed), isShort ? 8 : 1000];
  const { buyer, relay, shop } = await threeCompanies();
  const purses = new Map<string, Purse>();
  const purseOf = (request: Json): Purse => purses.get(request.params.message.parts[0].text) as Purse;
  let [cutOff, working] = [0, 0];

  const attempt = async (purse: Purse, step: () => Promise<void>): Promise<void> => {
    purse.unanswered.add(step);
    await step().then(
      () => purse.unanswered.delete(step),
      () => cutOff++,
    );
  };
  const pay = (purse: Purse, call: AgentCall, amount: number): (() => Promise<void>) => {
    const payment = { presenter_token_id: call.context.chain?.presenterTokenId, id: randomUUID(), amount };
    return async () => {
      if ((await relay.paired("/v1/agent/spend", payment)).status === 200) purse.paid += amount;
    };
  };
  shop.agent((call) => {
    const price = Number(limitOf(call)) >= PRICE ? PRICE : 0;
    purseOf(call.json).paid += price;
    return charging(call, String(price));
  });
  relay.agent(async (call) => {
    const purse = purseOf(call.json);
    purse.call = call;
    working++;
    await attempt(purse, pay(purse, call, FEE));
    const orders = [100, 150].map((amount_max) =>
      continuing(call, "shop", { additional_predicates: { amount_max }, a2a_request: sendMessage(purse.id) }),
    );
    await Promise.all(orders.map((order) => attempt(purse, async () => void (await relay.dispatch(order)))));
    working--;
    return charging(call);
  });
  const newPurse = (): Purse => {
    const predicates = new Map([
      ["task_ref", "t"],
      ["amount_max", String(GRANT)],
    ]);
    const root = buyer.issuer.mint({ audience: buyer.id, predicates, validForMs: 7_200_000 }, agentAsHuman(buyer.id));
    const grant = buyer.issuer.delegate(root, { audience: relay.id, predicates, validForMs: 7_200_000 }, new Map());
    const id = randomUUID();
    const present = () => answered(relay.a2a(sendMessage(id), buyer.issuer.present(grant, `${relay.made.url}/a2a/v1`)));
    return purses.getOrInsert(id, { id, paid: 0, present, unanswered: new Set() });
  };

  for (let kill = 0; kill < count; kill++) {
    const open = Array.from({ length: 4 }, newPurse);
    let isAlive = true;
    const killed = Bun.sleep(20 + random.below(100)).then(() => {
      isAlive = false;
      return relay.stop("SIGKILL");
    });
    await Promise.all(
      open.map((purse) =>
        inParallel(
          1,
          () => isAlive,
          () => purse.present().catch(() => {}),
        ),
      ),
    );
    await killed;
    while (working > 0) await Bun.sleep(5);
    await relay.start();
    // Every lost answer is asked for again, and the agent then takes all that the ledger still gives it.
    await Promise.all(
      open.map(async (purse) => {
        for (const step of [...purse.unanswered]) await step();
        for (let tries = 0; tries < 3; tries++) await purse.present();
        for (const amount of [256, 128, 64, 32, 16, 8, 4, 2, 1]) if (purse.call) await pay(purse, purse.call, amount)();
      }),
    );
  }

  const payments = [...purses.values()].map(({ paid }) => paid);
  const releases = relay
    .audit()
    .filter((event) => event.event_type === "budget" && event.side === "sender")
    .map((event) => event.token_id);
  expect(Math.max(...payments)).toBeWithin(GRANT / 2, GRANT + 1);
  expect([new Set(releases).size, cutOff > 0]).toEqual([releases.length, true]);
  return `${figure(count)} kills cut off ${figure(cutOff)} payments and sends under ${figure(purses.size)} grants of ${GRANT}. The most paid under one was ${Math.max(...payments)}, and none of ${figure(releases.length)} receipts was applied twice`;
}
