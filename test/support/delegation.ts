import { eventually } from "./binary.ts";
import { agentMessage, envelope, type Json, resultFor } from "./messages.ts";
import { connect, Site } from "./site.ts";

/** Text that would act on a terminal or in a page. A predicate can hold neither a comma nor a colon. */
export const HOSTILE = '<img src=x onerror="alert(1)">\u001b]0;owned\u0007\nFAKE LINE\u202e';

export interface Delegation {
  planner: Site;
  booking: Site;
  payments: Site;
  /** The audit files of all three. */
  files: string[];
}

async function nativeSite(name: string): Promise<Site> {
  const site = await Site.init(name);
  return site.edit((config) => {
    config.sidecar.agent_invoke_url = new URL("/invoke", site.made.handler_url).href;
  });
}

function forward(destination: string, amount_max: number): Json {
  return { action: "forward", destination, payload: {}, additional_predicates: { amount_max } };
}

/**
 * Runs four tasks from planner through booking to payments: `trip-settled` natively, to a receipt; `trip-widened`, in
 * which booking also tries to pass on more than it got; `trip-hostile`; and `trip-blocked`, which payments refuses.
 */
export async function runDelegations(): Promise<Delegation> {
  const [planner, booking, payments] = await Promise.all([
    nativeSite("planner"),
    nativeSite("booking"),
    nativeSite("payments"),
  ]);
  await Promise.all([connect(planner, booking), connect(booking, payments)]);
  await payments.add(planner);
  const sites = [planner, booking, payments];
  await Promise.all(sites.map((site) => site.start()));

  const done = (request: Json): Json => resultFor(request, { message: agentMessage("done") });
  planner.agent(() => forward("booking", 8000));
  payments.agent(({ path, json }) =>
    path === "/invoke" ? { action: "settle", settlement_id: "pay-77", action_summary: "Paid 4,200 EUR" } : done(json),
  );
  booking.agent(async ({ path, json, context: { chain } }) => {
    if (path === "/invoke") return forward("payments", 5000);
    for (const amount_max of chain?.taskRef === "trip-widened" ? [9500, 5000] : [5000]) {
      const authority = { mode: "continue", presenter_token_id: chain?.presenterTokenId };
      const more = { task_ref: chain?.taskRef, authority, additional_predicates: { amount_max } };
      await booking.dispatch(envelope("payments", more));
    }
    return done(json);
  });

  const { class_of_action, human_originator } = envelope("").authority;
  await planner.paired("/v1/agent/mint-root", {
    class_of_action,
    human_originator,
    task_ref: "trip-settled",
    obligations: [
      { predicate: "amount_max", value: "10000" },
      { predicate: "currency", value: "EUR" },
    ],
    payload: {},
  });
  await eventually(() => booking.audit().some((event) => event.event_type === "dispatch"));
  const send = (task_ref: string, purpose: string): Promise<unknown> =>
    planner.dispatch(envelope("booking", { task_ref, additional_predicates: { amount_max: 8000, purpose } }));
  await send("trip-widened", "Lisbon offsite");
  await send("trip-hostile", HOSTILE);
  await payments.must("peer", "block", "booking");
  await send("trip-blocked", "Oslo conference");
  await booking.a2a({}, {});
  return { planner, booking, payments, files: sites.map((site) => site.path("state/audit.jsonl")) };
}
