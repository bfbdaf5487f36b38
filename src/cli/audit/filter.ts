import type { AuditEvent } from "../../audit/events.ts";
import { type Input, type Option, UsageError } from "../command.ts";
import { timeOption } from "../time-option.ts";
import { type RecordedEvent, shortName } from "./event.ts";
import type { Filter } from "./read.ts";

const TYPES = Object.keys({
  mint: true,
  dispatch: true,
  forward: true,
  receive: true,
  respond: true,
  a2a_ingress: true,
  a2a_egress: true,
  access: true,
  invitation: true,
  push: true,
  budget: true,
  approval: true,
  admin: true,
  refusals: true,
} satisfies Record<AuditEvent["event_type"], true>);

const PARTIES = [
  "actor_spiffe_id",
  "presenter_spiffe_id",
  "caller",
  "decider",
  "caveat_audience",
  "destination",
  "subject",
];

export const FILTER_OPTIONS: Record<string, Option> = {
  task: { value: "REF", repeats: true, help: "Draw only the chains with this task_ref or A2A task id" },
  chain: { value: "ID", repeats: true, help: "Draw only the chain whose root_token_id starts with ID" },
  agent: {
    value: "NAME",
    repeats: true,
    help: "Only events of this party: a SPIFFE ID or its last segment, a destination or key:NAME",
  },
  type: { value: "TYPE", repeats: true, help: `Only ${TYPES.join(", ")}` },
  code: { value: "CODE", repeats: true, help: "Only events with this error code, ours or the peer's" },
  request: { value: "ID", repeats: true, help: "Only events with this request id or dispatch id" },
  failed: { help: "Only what was refused or failed" },
  since: {
    value: "TIME",
    help: "Only events from this time on: 2027-01-31T09:00:00Z, a date in UTC, or an age such as 2h",
  },
  until: { value: "TIME", help: "Only events before this time" },
};

/** Each passes only events that have the wanted text within a field. Those that usually pass the fewest come first. */
const MATCHERS: Record<string, (event: RecordedEvent, wanted: string) => boolean> = {
  task: (event, wanted) => event.text("task_ref") === wanted || event.text("task_id") === wanted,
  chain: (event, wanted) => event.text("root_token_id")?.startsWith(wanted) === true,
  request: (event, wanted) => event.text("request_id") === wanted || event.text("dispatch_id") === wanted,
  code: (event, wanted) => event.code === wanted || event.peerCode === wanted,
  agent: (event, wanted) =>
    PARTIES.some((field) => event.text(field) === wanted || shortName(event.text(field) ?? "") === wanted),
  type: (event, wanted) => event.type === wanted,
};

/** An event must pass every option that is given, and any one value of an option that is repeated. */
export function filterOf(input: Input): Filter {
  if (!input.options("type").every((type) => TYPES.includes(type))) {
    throw new UsageError(`--type takes ${TYPES.join(" or ")}.`);
  }
  const filters = Object.entries(MATCHERS).flatMap(([name, matches]): Filter[] => {
    const values = input.options(name);

    return values.length > 0 ? [(event) => values.some((wanted) => matches(event, wanted))] : [];
  });
  const [since, until] = [timeOption(input, "since"), timeOption(input, "until")];
  if (since !== undefined) filters.push(({ timeMs }) => timeMs >= since);
  if (until !== undefined) filters.push(({ timeMs }) => timeMs < until);
  if (input.has("failed")) filters.push(({ isTrouble }) => isTrouble);
  const texts = Object.keys(MATCHERS)
    .map((name) => input.options(name))
    .find((values) => values.length > 0);
  return Object.assign((event: RecordedEvent) => filters.every((filter) => filter(event)), { texts });
}
