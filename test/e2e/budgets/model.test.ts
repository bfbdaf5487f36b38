// Seeded runs of four real sidecars. Agents pay and delegate at random, over a network that loses receipts and replies.
import { afterAll, expect, test } from "bun:test";
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import type { Grant } from "../../../src/authority/grant.ts";
import { grantOf, type KeptCaller } from "../../../src/store/callers.ts";
import { cleanUp, eventually, onCleanUp } from "../../support/binary.ts";
import { charging, limitOf } from "../../support/companies.ts";
import { continuing, type Json, sendMessage } from "../../support/messages.ts";
import { type AgentCall, Site } from "../../support/site.ts";
import { tlsFilesOf } from "../../support/stand-in.ts";

afterAll(cleanUp);
const GRANT = 500;
const TIMEOUT_MS = 1000;
const sites = await Promise.all(["a", "b", "c", "d"].map((name) => Site.init(name)));
const [origin, dishonest] = sites as [Site, Site];

/** Each choice follows from a message's text, so a run does not depend on the order in which things happen. */
function roll(text: string, choice: string, below: number): number {
  return createHash("sha256").update(`${text} ${choice}`).digest().readUInt32BE() % below;
}
const textOf = (request: Json): string => request.params.message.parts[0].text;

const seen = { payments: new Map<string, { at: string; amount: number }[]>(), working: 0, faults: new Set<string>() };
const captured = new Map<string, Headers>();

/** Stands in front of a site, and loses some of its receipts and replies. */
function lossyProxy(site: Site): string {
  const [cert, key] = tlsFilesOf(site).map((file) => readFileSync(file));
  const server = Bun.serve({
    hostname: "127.0.0.1",
    port: 0,
    tls: { cert, key },
    async fetch(request) {
      const body = await request.text();
      const text = textOf(JSON.parse(body));
      captured.set(text, new Headers(request.headers));
      const response = await site.fetch("/a2a/v1", { method: "POST", headers: request.headers, body });
      const [reply, headers] = [await response.bytes(), new Headers(response.headers)];
      const fault = ["receipt", "receipt", "reply", "timeout"][roll(text, "network", 14)];
      if (fault) seen.faults.add(fault);
      if (fault === "receipt") headers.delete("aac-receipt");
      if (fault === "timeout") await Bun.sleep(TIMEOUT_MS + 50);
      return fault === "reply"
        ? new Response(null, { status: 502 })
        : new Response(reply, { status: response.status, headers });
    },
  });
  onCleanUp(() => server.stop(true));
  site.edit(({ a2a }) => (a2a.public_base_url = `https://127.0.0.1:${server.port}`));
  return `https://127.0.0.1:${server.port}/a2a/v1`;
}

/** Pays first, in one of three ways, and then delegates to several agents at once, retrying some of the sends. */
async function work(site: Site, call: AgentCall): Promise<Json> {
  const text = textOf(call.json);
  const [run = "", ...path] = text.split("/");
  const limit = Number(limitOf(call));
  const pay = (amount: number): unknown =>
    seen.payments.set(run, [...(seen.payments.get(run) ?? []), { at: site.name, amount }]);
  if (path.length === 3 || run.startsWith("dishonest") || (path.length > 0 && roll(text, "stops", 4) === 0)) {
    const amount = Math.min(limit, roll(text, "price", 2 * limit + 1));
    pay(amount);
    return charging(call, roll(text, "reports", 4) ? String(amount) : undefined);
  }
  const fee = roll(text, "fee", 60);
  await site.client.spend(call.context, fee).then(
    () => pay(fee),
    () => {},
  );
  const others = sites.filter((other) => other !== site);
  const branches = ["x", "y", "z"].map(async (branch) => {
    const next = `${text}/${branch}`;
    const amount_max = roll(next, "names", 4) ? roll(next, "amount", limit + 1) : undefined;
    const sent = continuing(call, `to-${others[roll(next, "to", 3)]?.name}`, {
      additional_predicates: { amount_max },
      a2a_request: sendMessage(next),
    });
    const attempts = await Promise.all(Array.from({ length: 1 + roll(next, "copies", 2) }, () => site.dispatch(sent)));
    for (const { code } of [...attempts, await site.dispatch(sent)]) seen.faults.add(String(code));
  });
  // An agent may also answer while some of its sends are still under way.
  seen.working++;
  const all = Promise.all(branches).finally(() => seen.working--);
  await (roll(text, "waits", 5) ? all : Promise.race(branches));
  return charging(call);
}

const destinations = Object.fromEntries(
  sites.map((site) => [
    `to-${site.name}`,
    {
      url: lossyProxy(site),
      ca_file: site.path("agent/ca.crt"),
      audience_pattern: site.id,
      valid_for: "1h",
      timeout_ms: TIMEOUT_MS,
    },
  ]),
);
await Promise.all(
  sites.map(async (site) => {
    for (const other of sites) if (other !== site) await site.add(other);
    site.agent((call) => {
      seen.working++;
      return work(site, call).finally(() => seen.working--);
    });
  }),
);
await Promise.all(sites.map((site) => site.edit((config) => Object.assign(config, { destinations })).start()));

const start = (run: string) =>
  origin.client.send("to-b", run, { predicates: { amount_max: GRANT } }).catch(() => undefined);
const paid = (run: string, at?: string): number =>
  (seen.payments.get(run) ?? []).reduce((total, one) => total + (at && one.at !== at ? 0 : one.amount), 0);

test("honest agents never spend more than was granted, and a receipt never understates what they spent", async () => {
  const runs = Array.from({ length: 30 }, (_, seed) => `seed ${seed}`);
  const receipts = await Promise.all(runs.map((run, index) => Bun.sleep(index * 40).then(() => start(run))));
  await eventually(() => seen.working === 0);
  for (const [index, run] of runs.entries())
    expect(paid(run)).toBeLessThanOrEqual(Number(receipts[index]?.spent ?? GRANT));
  expect(Math.max(...receipts.map((one) => Number(one?.spent ?? 0)))).toBeLessThanOrEqual(GRANT);
  // The runs must have met the faults and the limit, or they would show nothing.
  expect([...seen.faults]).toEqual(
    expect.arrayContaining(["receipt", "reply", "ERR_A2A_DISPATCH_TIMEOUT", "ERR_BUDGET_EXCEEDED"]),
  );
  expect(Math.max(...runs.map((run) => paid(run)))).toBeGreaterThan(GRANT * 0.6);
});

test("a dishonest relay that signs its own hops can offer each receiver the amount only once", async () => {
  for (let seed = 0; seed < 6; seed++) {
    const run = `dishonest ${seed}`;
    await start(run);
    const headers = captured.get(run) as Headers;
    const chain = {
      text: headers.get("authorization")?.split(" ")[1] ?? "",
      seals: headers.get("aac-seals") ?? "",
      holders: [],
    };
    const received = grantOf({ chain } as unknown as KeptCaller) as Grant;
    const offer = async (to: Site, text: string): Promise<void> => {
      const predicates = new Map(
        roll(text, "names", 2) ? [["amount_max", String(1 + roll(text, "amount", GRANT))]] : [],
      );
      const grant = dishonest.issuer.delegate(received, { audience: to.id, predicates, validForMs: 60_000 }, new Map());
      for (const use of ["first", "again"])
        expect(
          (await to.a2a(sendMessage(`${text} ${use}`), dishonest.issuer.present(grant, `${to.made.url}/a2a/v1`)))
            .status,
        ).toBe(200);
    };
    for (const to of sites.slice(2)) {
      for (const wave of [1, 2, 3])
        await Promise.all(["x", "y", "z"].map((branch) => offer(to, `${run}/${to.name}${wave}${branch}`)));
      expect(paid(run, to.name)).toBeWithin(1, GRANT + 1);
    }
  }
});
