// A relayed task stays tied to its chain: a block on anyone in that chain cancels it, and no other chain approves it.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import type { Grant } from "../../src/authority/grant.ts";
import { agentAsHuman } from "../../src/authority/human.ts";
import { BINARY, cleanUp, eventually } from "../support/binary.ts";
import { terms } from "../support/chains.ts";
import { Requester, reply, workerSite } from "../support/hosted.ts";
import { type Json, verdict } from "../support/messages.ts";
import { releasedBinary } from "../support/released.ts";
import { Site } from "../support/site.ts";
import { callerBy, keepsTasks } from "../support/task-agent.ts";

let [origin, middle, relay] = [] as Site[] as [Site, Site, Site];

beforeAll(async () => {
  [origin, middle, relay] = await Promise.all([Site.init("origin"), Site.init("middle"), Site.init("relay")]);
});
afterAll(cleanUp);

/** A chain that the first site starts with `predicates`, and that each site hands to the next. */
function chainAlong(predicates: string, first: Site, ...others: Site[]): Grant {
  let grant = first.issuer.mint(terms(first.id, predicates), agentAsHuman(first.id));
  for (const [index, next] of others.entries())
    grant = (others[index - 1] ?? first).issuer.delegate(grant, terms(next.id), new Map());
  return grant;
}

/** The relay, calling `site` under a chain that it holds, to which it adds `predicates`. */
function relaying(site: Site, chain: Grant, predicates = ""): Requester {
  const grant = relay.issuer.delegate(chain, terms(site.id, predicates), new Map());
  return new Requester(callerBy((body) => site.a2a(body, relay.issuer.present(grant, `${site.made.url}/a2a/v1`))));
}

test("a task that 0.1.0 left waiting takes a relayed verdict under its own root or task_ref only", async () => {
  const site = await Site.initWith(
    { binary: releasedBinary("0.1.0") },
    "old",
    "--profile",
    "hosted",
    "--handler",
    "none",
  );
  for (const peer of [origin, relay]) await site.add(peer);
  await site.start();
  const under = (predicates: string, added = ""): Requester =>
    relaying(site, chainAlong(predicates, origin, relay), added);
  const [plain, named] = [under("", "task_ref:chosen"), under("task_ref:refund")];
  const [first, second] = [(await plain.open()).id, (await named.open()).id];
  for (const id of [first, second]) await reply(site, id, "ask_caller", "9,000?", { approval: true });
  await site.stop();
  site.binary = BINARY;
  await site.start();
  const approve = async (caller: Requester, id: string): Promise<string> =>
    verdict(await caller.answer(id, { data: { approve: true } }));
  expect([await approve(under("task_ref:chosen"), first), await approve(plain, second)]).toEqual(
    Array(2).fill("403 ERR_NOT_A_DECIDER"),
  );
  expect([await approve(plain, first), await approve(under("task_ref:refund"), second)]).toEqual(["200", "200"]);
});

describe.each([
  ["hosted", "SQLite"],
  ["hosted", "PostgreSQL"],
  ["full", "SQLite"],
  ["full", "PostgreSQL"],
])("in %s on %s", (profile, engine) => {
  let site: Site;

  beforeAll(async () => {
    site = await (profile === "hosted" ? workerSite("us") : Site.init("us"));
    if (engine === "PostgreSQL") await site.usePostgres();
    if (profile === "full") site.agent(keepsTasks());
    for (const peer of [origin, middle, relay]) await site.add(peer);
    await site.start();
  });

  if (profile === "hosted")
    test("a relayed verdict needs the opening chain's root or task_ref", async () => {
      const ask = async (caller: Requester, more: Json = {}): Promise<string> => {
        const { id } = await caller.open("Refund 9,000");
        await reply(site, id, "ask_caller", "9,000?", { approval: true, ...more });
        return id;
      };
      const decide = async (caller: Requester, id: string, approve = true): Promise<string> => {
        const answer = await caller.answer(id, { data: { approve } });
        return answer.json.result?.task.status.state ?? verdict(answer);
      };
      const [refused, decided] = ["403 ERR_NOT_A_DECIDER", "TASK_STATE_WORKING"];
      const under = (predicates: string, added = ""): Requester =>
        relaying(site, chainAlong(predicates, origin, relay), added);

      const opening = chainAlong("task_ref:refund", origin, relay);
      const id = await ask(relaying(site, opening));
      // A plain message under the other chain must not make it the task's.
      const unrelated = under("task_ref:other");
      await unrelated.answer(id, { text: "hello" });
      expect([await decide(unrelated, id), await decide(unrelated, id, false)]).toEqual([refused, refused]);
      expect(await decide(under("", "task_ref:refund"), id)).toBe(refused);
      expect(await decide(relaying(site, opening), id)).toBe(decided);
      expect(await decide(under("task_ref:refund"), await ask(under("task_ref:refund")))).toBe(decided);
      expect(await decide(under("task_ref:chosen"), await ask(under("", "task_ref:chosen")))).toBe(refused);

      const forDecider = await ask(Requester.as(middle, site), { deciders: [relay.id] });
      expect(await decide(unrelated, forDecider)).toBe(refused);
      expect(await decide(Requester.as(relay, site), forDecider)).toBe(decided);
    });

  test("losing access cancels the tasks that a party started, relayed or added to, and no others", async () => {
    const through = (...sites: [Site, ...Site[]]): Requester =>
      relaying(site, chainAlong("task_ref:a", ...sites, relay));
    const open = async (caller: Requester): Promise<string> => (await caller.open("WORKING")).id;
    const canceled = (): string[] =>
      site.audit().flatMap(({ change, task_ids }) => (change === "tasks.canceled" ? task_ids : []));
    const [relayed, joined, started] = [
      await open(through(origin, middle)),
      await open(through(origin)),
      await open(through(origin)),
    ];
    const own = await open(Requester.as(relay, site));
    await through(origin, middle).answer(joined, { text: "WORKING" });
    const hasEnded = (...ids: string[]): Promise<unknown> =>
      eventually(() => ids.every((id) => canceled().includes(id)));

    await site.must("peer", "block", "middle");
    await hasEnded(relayed, joined);
    await site.must("peer", "allow", "middle");
    const afterwards = await open(through(origin, middle));
    await site.must("peer", "remove", "middle");
    await hasEnded(afterwards);
    await through(origin).reaches(relayed, "CANCELED");
    expect(canceled()).not.toContain(started);

    await site.must("peer", "block", "origin", "--agent");
    await hasEnded(started);
    expect(canceled()).not.toContain(own);
  });
});
