import { afterAll, describe, expect, test } from "bun:test";
import { CALLERS_SCHEMA, CallerRows, type KeptCaller } from "../../src/store/callers.ts";
import { cleanUp } from "../support/binary.ts";
import { ENGINES } from "../support/engines.ts";

const [NOW, LATER] = [1000, 9000];
/** Three of the callers below reach this. */
const MAX_BYTES = 36_000;

afterAll(cleanUp);

function caller(handle: string, organization: string, more: Partial<KeptCaller> = {}): KeptCaller {
  const chain = { text: "x".repeat(12_000), seals: "", holders: [] };
  const times = { expiresAt: LATER, keepUntil: LATER };
  return { handle, id: handle, owner: handle, organization, chain, isLimited: false, ...times, ...more };
}

describe.each(ENGINES)("kept callers in %s", (_, open) => {
  test("an organization's oldest chains make room for its newest, but not open work, money or another's", async () => {
    const database = await open();
    await database.migrate(CALLERS_SCHEMA);
    const change = (work: (rows: CallerRows) => Promise<unknown>) =>
      database.commit((tx) => work(new CallerRows(tx, NOW, MAX_BYTES)));
    await change((rows) => rows.addClosed([caller("other", "quiet"), caller("old", "loud")]));
    await change((rows) => rows.put(caller("open", "loud", { isLimited: true }), LATER));
    await change((rows) => rows.put(caller("money", "loud", { budgetId: "b" }), 0));
    await change((rows) => rows.put(caller("limited", "loud", { isLimited: true }), 0));
    await change((rows) => rows.addClosed(["a", "b", "c"].map((handle) => caller(handle, "loud"))));
    await change((rows) => rows.put(caller("d", "loud", { isLimited: true }), 0));
    const kept = await database.read((tx) => tx.all<{ handle: string }>("SELECT handle FROM callers ORDER BY handle"));
    expect(kept.map((row) => row.handle)).toEqual(["b", "c", "d", "money", "open", "other"]);
  });
});
