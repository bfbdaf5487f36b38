import { html } from "hono/html";
import type { AgentStatus, Approval, Overview, Status, TaskSummary } from "../../host/admin/documents.ts";
import { isSpiffeId, trustDomainOf } from "../../identity/spiffe.ts";
import { oneLine, printable } from "../../lib/printable.ts";
import { shortName } from "../audit/event.ts";
import { badge, type Markup, number, type Tone, text } from "../audit/markup.ts";
import { chainCard, LIMITS_LEGEND } from "../audit/page-chain.ts";
import type { Namer } from "../audit/phrases.ts";
import { allHops, type Chain, hasTrouble } from "../audit/tree.ts";
import { counted, timeSpan, utc } from "../wording.ts";
import { type Activity, type Pair, PERIODS, type Period, Tally } from "./activity.ts";
import { callsChart, latencyChart, milliseconds } from "./charts.ts";

const SHOWN = { agents: 12, pairs: 10, chains: 12, warnings: 8 };
const MINUTE_MS = 60_000;

const HEALTH: Record<AgentStatus["health"], [Tone, string]> = {
  ok: ["good", "Healthy"],
  unreachable: ["bad", "Not answering"],
  failing: ["bad", "Failing"],
  suspended: ["warn", "Suspended"],
};

/** What the page is drawn from. */
export interface View {
  /** The newest that the sidecar sent. */
  overview: Overview;
  /** False while the sidecar does not answer, so that `overview` is out of date. */
  isConnected: boolean;
  activity: Activity;
  /** Whether `activity` lacks what happened before its oldest event. */
  isPartial: boolean;
  period: Period;
  search: string;
  onlyProblems: boolean;
  nowMs: number;
}

/** Any organization can issue itself any name, so every party but our own agents is shown with its trust domain. */
function namerOf({ agents }: Status): Namer {
  const own = new Map(agents.map(({ spiffe_id, name }) => [spiffe_id, name]));
  return {
    of(party) {
      if (party === undefined) return "(not identified)";
      return own.get(party) ?? (isSpiffeId(party) ? `${shortName(party)}@${trustDomainOf(party)}` : party);
    },
  };
}

function party(id: string | undefined, names: Namer): Markup {
  return html`<b title="${oneLine(id ?? "")}">${text(names.of(id))}</b>`;
}

/** Whole minutes, so that the page does not change every second. */
function span(ms: number): string {
  return ms < MINUTE_MS ? "under a minute" : timeSpan(ms - (ms % MINUTE_MS));
}

function empty(words: string): Markup {
  return html`<p class="empty">${words}</p>`;
}

function more(shown: number, total: number, command: string): Markup | false {
  return (
    total > shown &&
    html`<p class="notes more">${number(total - shown)} more. <code>aac-sidecar ${command}</code> lists them.</p>`
  );
}

function heading({ overview: { status }, isConnected }: View): Markup {
  const problems = status.warnings.length + status.agents.filter(({ health }) => health !== "ok").length;
  const [tone, words]: [Tone, string] = !isConnected
    ? ["bad", "The sidecar is not running"]
    : status.suspended
      ? ["warn", "Suspended"]
      : problems > 0
        ? ["warn", "Needs attention"]
        : ["good", "Running normally"];
  const id = status.agents[0]?.spiffe_id ?? "";
  return html`<div class="row"><h1>${text(isSpiffeId(id) ? trustDomainOf(id) : "")}</h1>${badge(tone, words)}</div>
<p class="dim">aac-sidecar ${status.version}${status.url && html` at ${text(status.url)}`}${isConnected && ` · up ${span(status.uptime_seconds * 1000)}`}</p>`;
}

function alerts({ overview: { status }, isConnected }: View): Markup {
  if (!isConnected)
    return html`<p class="alert bad"><b>The sidecar is not running.</b> This is what it last reported. The page goes on when it is back.</p>`;
  const { suspended, warnings } = status;
  return html`${suspended && html`<p class="alert warn"><b>Every call is refused since ${utc(Date.parse(suspended.at))}.</b> ${text(suspended.reason ?? "")} <code>aac-sidecar resume</code> ends the suspension.</p>`}
${warnings.slice(0, SHOWN.warnings).map(({ agent, message }) => html`<p class="alert warn">${agent && html`<b>${text(agent)}:</b> `}${text(message)}</p>`)}
${more(SHOWN.warnings, warnings.length, "status")}`;
}

function totals({ overview: { status } }: View, all: Tally): Markup {
  const healthy = status.agents.filter(({ health }) => health === "ok").length;
  const [errors, median, slow] = [all.refused + all.failed, all.latency(0.5), all.latency(0.95)];
  const tiles: [label: string, figure: string, note: string, tone?: Tone | false][] = [
    [
      "Agents healthy",
      `${number(healthy)} of ${number(status.agents.length)}`,
      `${counted(status.calls_in_flight, "call")} in flight`,
      healthy < status.agents.length && "bad",
    ],
    ["Calls", number(all.calls), `${number(all.calls - errors)} answered`],
    [
      "Refused or failed",
      all.calls ? `${Number(((100 * errors) / all.calls).toPrecision(2))}%` : "–",
      `${number(all.refused)} refused, ${number(all.failed)} failed`,
    ],
    ["Median answer", median ? milliseconds(median) : "–", slow ? `95% within ${milliseconds(slow)}` : "no calls yet"],
    ["Open tasks", number(status.open_tasks), "of every caller"],
    ["Approvals", number(status.waiting_approvals), "awaiting a decision", status.waiting_approvals > 0 && "warn"],
  ];
  return html`${tiles.map(([label, figure, note, tone]) => html`<div class="card tile ${tone}"><span>${label}</span><b>${figure}</b><span class="notes">${note}</span></div>`)}`;
}

function approvalCard(approval: Approval, { nowMs, isConnected }: View, names: Namer): Markup {
  const { id, agent, caller, prompt, deadline, deciders, operator_decides: mayDecide } = approval;
  const button = (action: string, label: string, kind: string): Markup =>
    html`<button id="${action}-${agent}-${id}" class="${kind}" data-action="${action}" data-agent="${agent}" data-id="${id}" ${!isConnected && "disabled"}>${label}</button>`;
  const others = (deciders ?? [caller]).map((decider) => names.of(decider)).join(" or ");
  return html`<article class="card approval" data-item><div data-subject>
<p class="prompt">${prompt.split("\n").map((line) => html`<span>${text(line)}</span>`)}</p>
${approval.prompt_is_partial && html`<p class="alert warn">That is not the whole request. See <code>aac-sidecar task show ${text(approval.task_id)} --json</code>.</p>`}
<p class="notes"><b>${text(agent)}</b> asks, for ${party(caller, names)}. It is denied in ${span(Date.parse(deadline) - nowMs)} if nobody decides.</p></div>
<div class="buttons">${mayDecide ? [button("deny", "Deny", ""), button("approve", "Approve", "primary")] : html`<span class="notes">Waits for ${text(others)}</span>`}</div></article>`;
}

function approvals(view: View, names: Namer): Markup {
  const { approvals: waiting, status } = view.overview;
  if (waiting.length === 0) return html``;
  return html`<h2>Waiting for a decision</h2>${waiting.map((approval) => approvalCard(approval, view, names))}
${more(waiting.length, status.waiting_approvals, "approval list")}`;
}

function agents({ overview: { status } }: View): Markup {
  const unwellFirst = status.agents.toSorted((a, b) => Number(a.health === "ok") - Number(b.health === "ok"));
  const rows = unwellFirst.slice(0, SHOWN.agents).map(
    ({
      name,
      spiffe_id,
      health,
      detail,
      open_tasks,
    }) => html`<li><div><b title="${oneLine(spiffe_id ?? "")}">${text(name)}</b>
<p class="notes">${text(detail)}${open_tasks > 0 && ` · ${counted(open_tasks, "open task")}`}</p></div>${badge(...HEALTH[health])}</li>`,
  );
  return html`<ul class="list">${rows}</ul>${more(SHOWN.agents, status.agents.length, "status")}`;
}

function pairRow({ from, to, calls, refused, failed }: Pair, most: number, names: Namer): Markup {
  const bar = (kind: string, count: number): Markup =>
    html`<rect class="${kind}" height="100%" width="${count && Math.max(0.6, (100 * count) / most)}%"/>`;
  const errors = Object.entries({ refused, failed }).filter(([, count]) => count > 0);
  return html`<li class="pair"><span>${party(from, names)} <span class="dim">→</span> ${party(to, names)}</span>
<span class="notes">${errors.map(([kind, count]) => `${number(count)} ${kind} · `)}<b>${number(calls)}</b></span>
<svg class="meter" aria-hidden="true">${bar("answered", calls)}${bar("refused", refused + failed)}${bar("failed", failed)}</svg></li>`;
}

function pairs(all: Tally, names: Namer): Markup {
  const busiest = [...all.pairs.values()].sort((a, b) => b.calls - a.calls);
  if (!busiest[0]) return empty("No calls in this period.");
  const most = busiest[0].calls;
  return html`<ul class="list">${busiest.slice(0, SHOWN.pairs).map((pair) => pairRow(pair, most, names))}</ul>${more(SHOWN.pairs, busiest.length, "audit")}`;
}

function taskRow(
  { id, agent, caller, state, updated_at }: TaskSummary,
  { nowMs, isConnected }: View,
  names: Namer,
): Markup {
  return html`<li data-item><div data-subject>${party(caller, names)} <span class="dim">→</span> <b>${text(agent)}</b>
<p class="notes"><code>${text(id)}</code> · changed ${span(nowMs - Date.parse(updated_at))} ago</p></div>
<div class="buttons"><span class="state ${state}">${state.replace("_", " ")}</span>
<button id="cancel-${agent}-${id}" data-action="cancel" data-agent="${agent}" data-id="${id}" ${!isConnected && "disabled"}>Cancel</button></div></li>`;
}

function tasks(view: View, names: Namer): Markup {
  const { tasks: open, status } = view.overview;
  if (open.length === 0) return empty("No task is open.");
  return html`<ul class="list">${open.map((task) => taskRow(task, view, names))}</ul>${more(open.length, status.open_tasks, "task list")}`;
}

function matches(chain: Chain, { search, onlyProblems }: View, names: Namer): boolean {
  const hops = allHops(chain.hops);
  const words = [
    chain.task_ref,
    chain.root_token_id,
    ...hops.flatMap(({ from, to }) => [names.of(from), names.of(to)]),
  ];
  const wanted = search.trim().toLowerCase();
  return (!onlyProblems || hops.some(hasTrouble)) && words.some((word) => word?.toLowerCase().includes(wanted));
}

function chains(view: View, names: Namer): Markup {
  const all = view.activity.chains();
  const found = all.filter(([, chain]) => matches(chain, view, names));
  if (found.length === 0)
    return html`<div class="card">${empty(all.length > 0 ? `None of the newest ${counted(all.length, "chain")} matches.` : "No chain yet.")}</div>`;
  return html`${found.slice(0, SHOWN.chains).map(([key, chain], index) => chainCard(chain, names, index === 0, key))}
${more(SHOWN.chains, found.length, "audit --tree")}${LIMITS_LEGEND}`;
}

/** The parts of the page that change, as HTML, by the id of the element that holds each. */
export async function drawSections(view: View): Promise<Record<string, string>> {
  const { activity, period, nowMs, isPartial, overview } = view;
  const names = namerOf(overview.status);
  const series = activity.series(period, nowMs);
  const all = series.reduce((total, { tally }) => total.include(tally), new Tally());
  const since = Math.min(activity.oldest, nowMs);
  const sections = {
    heading: heading(view),
    alerts: alerts(view),
    totals: totals(view, all),
    approvals: approvals(view, names),
    period: html`${isPartial && since > (series[0]?.startMs ?? 0) ? `Since ${utc(since).slice(11, 16)} UTC, as earlier calls are not known here` : `In the last ${PERIODS[period].label}`}`,
    calls: callsChart(series),
    latency: latencyChart(series),
    agents: agents(view),
    pairs: pairs(all, names),
    tasks: tasks(view, names),
    chains: chains(view, names),
  };
  const drawn = Object.entries(sections).map(async ([id, markup]) => [id, printable(String(await markup))]);
  return Object.fromEntries(await Promise.all(drawn));
}
