// How repeated messages meet budgets and relays.
import { afterAll, expect, test } from "bun:test";
import { cleanUp } from "../../support/binary.ts";
import { charging, threeCompanies } from "../../support/companies.ts";
import { answered, envelope, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { answerOk } from "../../support/site.ts";

afterAll(cleanUp);
const { buyer, relay, shop } = await threeCompanies(async ({ buyer }) => {
  buyer.edit(({ classes_of_action: classes }) => (classes.capped = { valid_for: "1h", budget: "1000/3650d" }));
});
const [atRelay, atShop] = [relay.agent(), shop.agent()];

function sendFor(sub: string, a2a_request: Json, className = "default", amount_max?: number): Promise<Json> {
  const { authority, ...sent } = envelope("relay", { a2a_request, additional_predicates: { amount_max } });
  const human_originator = { ...authority.human_originator, sub };
  return buyer.dispatch({ ...sent, authority: { ...authority, class_of_action: className, human_originator } });
}

test.each(["its tracestate", "its messageId alone"])(
  "a relay that passes a message on with %s keeps two people's equal messages apart",
  async (way) => {
    atShop.calls = [];
    atRelay.behaviour = async ({ headers, json }) => {
      const stated = way === "its tracestate" ? { tracestate: headers.get("tracestate") ?? "" } : undefined;
      return (await answered(relay.mirror("shop", json, stated))).json;
    };
    const request = sendMessage();
    const replies = [await sendFor("ada", request), await sendFor("bob", request), await sendFor("ada", request)];
    const [hers, his, hersAgain] = replies.map(({ json }) => json.a2a_response.result.message.messageId);
    expect([atShop.calls.length, hers === his, hers === hersAgain]).toEqual([2, false, true]);
  },
);

test("a repeat under a new token gives its whole amount back, also if the first copy's outcome is unknown", async () => {
  const [paid, broken] = [sendMessage(), sendMessage()];
  const order = async (request: Json, amount: number): Promise<string> =>
    verdict(await sendFor("ada", request, "capped", amount));
  atRelay.calls = [];
  atRelay.behaviour = (call) => charging(call, "100");
  expect([await order(paid, 900), await order(paid, 900), await order(paid, 900)]).toEqual(["200", "200", "200"]);
  atRelay.behaviour = () => new Response("It fell over", { status: 500 });
  for (const amount of [200, 700, 700]) expect(await order(broken, amount)).toBe("502 ERR_A2A_REMOTE_REJECTED");
  expect([await order(sendMessage(), 701), atRelay.calls.length]).toEqual(["409 ERR_BUDGET_EXCEEDED", 2]);
});

test("a repeat under the token of its first copy gives nothing back", async () => {
  atRelay.behaviour = (call) => charging(call, "100");
  const [request, url] = [sendMessage(), `${relay.made.url}/a2a/v1`];
  const credentials = (): Record<string, string> => buyer.credentials(relay, { predicates: { amount_max: "500" } });
  const first = credentials();
  const text = Object.values(first).flatMap((value) => /\bAQAA[\w-]+$/.exec(value) ?? [])[0] ?? "";
  const stated: string[] = [];
  for (const headers of [first, buyer.issuer.present({ text, seals: "" }, url), credentials()]) {
    const answer = await buyer.call(relay, request, headers);
    stated.push(`${answer.status} ${answer.headers.get("aac-repeat")}`);
  }
  expect(stated).toEqual(["200 null", "200 null", "200 true"]);
});

test("`send` does not call an amount spent that the agent may only have left unreported", async () => {
  const send = async (): Promise<string> =>
    (await buyer.cli("send", "relay", "hi", "--predicate", "amount_max=500")).stderr;
  atRelay.behaviour = answerOk;
  expect(await send()).toStartWith("Counted as spent: 500,");
  atRelay.behaviour = (call) => charging(call, "499");
  expect(await send()).toStartWith("Spent: 499,");
});
