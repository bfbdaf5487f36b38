import { compare } from "./measure.ts";
import { receiverFor } from "./receiving.ts";
import { a2aShot, dispatches, inbound, siteWithAgent, startPinned } from "./stage.ts";

/** What the ledger and the receipts add, on each side. */
export async function budgets(): Promise<void> {
  const caller = await siteWithAgent("caller");
  const site = await receiverFor(caller, "receiver");
  await caller.add(site);
  await startPinned(caller);
  const amount = { amount_max: "500" };
  await compare("Verified calls, by amount", [
    inbound("No amount", site, () => a2aShot(caller.credentials(site)), 5000),
    inbound(
      "An amount, reserved and receipted",
      site,
      () => a2aShot(caller.credentials(site, { predicates: amount })),
      5000,
    ),
  ]);
  await compare("Dispatches, by amount (the sender's CPU)", [
    dispatches("No amount", caller, site, 3000),
    dispatches("An amount, reserved and settled", caller, site, 3000, amount),
  ]);
}
