import { isSpiffeId, trustDomainOf } from "../../identity/spiffe.ts";
import { oneLine } from "../../lib/printable.ts";
import { table } from "../command.ts";
import { pair, predicateValue, utc } from "../wording.ts";
import { type RecordedEvent, shortName } from "./event.ts";
import type { Gathered } from "./gather.ts";
import { isTrouble } from "./outcome.ts";
import { isStart, Names, notesOf, onBehalf, reasonOf, verdictOf } from "./phrases.ts";
import type { Chain, Hop, Limit } from "./tree.ts";

const LISTED = [
  "change",
  "subject",
  "step",
  "method",
  "approval_id",
  "verdict",
  "decider",
  "side",
  "amount_spent",
  "task_ref",
  "request_id",
];
/** These events are about one agent, and not about a call from one party to another. */
const OF_ONE_AGENT = ["mint", "admin", "approval", "budget", "push"];

/** Any organization can choose any agent name, so a name from another trust domain is shown with that domain. */
function nameAt({ actor = "" }: RecordedEvent, party = "?"): string {
  const domain = isSpiffeId(party) && trustDomainOf(party);
  return shortName(party) + (domain && !actor.startsWith(`spiffe://${domain}/`) ? `@${domain}` : "");
}

/** One event on one line. The column widths are fixed, because lines are printed as they are read. */
export function eventLine(event: RecordedEvent): string {
  const { type, timeMs, sender, receiver, code } = event;
  const [from, to] = [sender, receiver].map((party) => nameAt(event, party));
  const parties =
    (sender ?? receiver) && (OF_ONE_AGENT.includes(type) ? from : type === "respond" ? to : `${from} -> ${to}`);
  const root = event.text("root_token_id")?.slice(0, 12);
  const facts = Object.entries({
    code,
    count: type === "refusals" ? String(event.count) : undefined,
    action: event.text("action") ?? event.text("agent_decision_action"),
    ...Object.fromEntries(LISTED.map((name) => [name, event.text(name)])),
    task_id: OF_ONE_AGENT.includes(type) ? event.text("task_id") : undefined,
    chain: root,
    receipt: event.text("terminal_attestation_verification"),
    detail: event.text("failure_detail"),
  }).flatMap(([name, value]) => (value ? [pair(name, value)] : []));
  const columns = [utc(timeMs), type.padEnd(11), (event.text("result") ?? "").padEnd(8), parties, facts.join(" ")];
  return oneLine(columns.filter(Boolean).join("  "));
}

function limitText({ name, value, was }: Limit): string {
  return `${pair(name, predicateValue(name, value))}${was === undefined ? "" : ` (${pair("was", predicateValue(name, was)).replace("=", " ")})`}`;
}

function hopLines(hop: Hop, chain: Chain, names: Names): string[] {
  const outcomes = [hop.outcome, ...hop.also].filter(({ state }) => state !== "started");
  const verdicts = outcomes.map((one) => `${isTrouble(one) ? "✗" : "✓"} ${verdictOf(one, hop, names)}`);
  const who = isStart(hop)
    ? `${names.of(hop.from)} starts the chain ${onBehalf(chain)}`.trimEnd()
    : `${names.of(hop.from)} → ${names.of(hop.to)}`;
  const notes = notesOf(hop).map(({ text, isWarning }) => (isWarning ? `! ${text}` : text));
  const details = [
    hop.limits?.map(limitText).join("  "),
    hop.budget?.spent !== undefined &&
      Object.entries(hop.budget)
        .flatMap(([name, amount]) => (amount === undefined ? [] : `${name.replace("_", " ")} ${amount}`))
        .join(", "),
    ...outcomes.map((one) => [one.code, reasonOf(one)].filter(Boolean).join(": ")),
    notes.length > 0 && `(${notes.join("; ")})`,
  ];
  const rail = hop.children.length > 0 ? "│ " : "  ";
  return [
    [who, ...verdicts].join("  "),
    ...details.flatMap((line) => (line ? [rail + line] : [])),
    ...branches(hop.children, chain, names),
  ];
}

function branches(hops: readonly Hop[], chain: Chain, names: Names): string[] {
  return hops.flatMap((hop, index) => {
    const [corner, rail] = index === hops.length - 1 ? ["└─ ", "   "] : ["├─ ", "│  "];
    return hopLines(hop, chain, names).map((line, at) => (at === 0 ? corner : rail) + line);
  });
}

export function drawTrees(gathered: Gathered): string {
  const names = new Names(gathered);
  const trees = gathered.chains.map((chain) => {
    const root = chain.root_token_id ? `chain ${chain.root_token_id.slice(0, 12)}` : "no chain";
    const heading = `Task ${chain.task_ref ?? "(no reference)"}  ${root}  ${utc(chain.time_unix_seconds * 1000)}`;
    return [heading, ...branches(chain.hops, chain, names)].map(oneLine).join("\n");
  });
  const refusals = gathered.unverified_refusals.map(({ at, caller, code = "", count, last_unix_seconds: last }) => [
    names.of(at),
    names.of(caller),
    code,
    String(count),
    utc(last * 1000),
  ]);
  const agents = names.legend.map(([id, name]) => [name, id]);
  const escaped = (rows: string[][]): string[][] => rows.map((row) => row.map(oneLine));
  const tables = [
    table(["REFUSED WITH NO CHAIN AT", "CALLER", "CODE", "CALLS", "LAST"], escaped(refusals)),
    table(["AGENT", "SPIFFE ID"], escaped(agents)),
  ];
  return [...trees, ...tables].filter(Boolean).join("\n\n");
}
