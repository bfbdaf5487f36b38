import { html } from "hono/html";
import { oneLine } from "../../lib/printable.ts";
import { counted, predicateValue } from "../wording.ts";
import { badge, type Markup, number, type Tone, text, time } from "./markup.ts";
import { isTrouble, type Outcome } from "./outcome.ts";
import { isStart, type Namer, notesOf, onBehalf, reasonOf, verdictOf } from "./phrases.ts";
import { allHops, type Chain, type Hop, type HopBudget, hasTrouble, type Limit } from "./tree.ts";

// Draws a chain as a tree of hops, for the report and for the console.

export const LIMITS_LEGEND = html`<p class="row limits notes">A limit is <span class="limit set"><b>set at this hop</b></span>
<span class="limit narrowed"><b>narrowed</b></span> <span class="limit changed"><b>replaced</b></span> or
<span class="limit kept">inherited</span></p>`;

function toneOf(outcome: Outcome): Tone {
  return outcome.state === "refused" || outcome.state === "declined" ? "bad" : isTrouble(outcome) ? "warn" : "good";
}

function limitChip({ name, value, change, was }: Limit): Markup {
  const earlier = was !== undefined && html`<s>${text(predicateValue(name, was))}</s> → `;
  return html`<span class="limit ${change}">${text(name)} ${earlier}<b>${text(predicateValue(name, value))}</b></span>`;
}

/** What became of a hop's amount. The bar's parts are shares of what was granted. */
function budgetMeter({ granted, passed_on, spent, returned }: HopBudget): Markup {
  const parts = Object.entries({ "passed on": passed_on, spent, returned }).flatMap(([label, amount]) =>
    amount === undefined ? [] : [{ label, kind: label.replace(" ", "-"), amount: BigInt(amount) }],
  );
  let x = 0;
  const bars = parts.map(({ kind, amount }) => {
    const [start, width] = [x, amount > 0n ? (100 * Number(amount)) / (Number(granted) || 1) : 0];
    x += width;
    return html`<rect class="${kind}" x="${start}%" width="${width}%" height="100%"/>`;
  });
  const figures = parts.map(
    ({ label, kind, amount }) => html` <span><i class="${kind}"></i>${label} <b>${number(amount)}</b></span>`,
  );
  return html`<div class="budget">${parts.length > 0 && html`<svg class="meter" aria-hidden="true">${bars}</svg>`}
<p class="legend"><span>granted <b>${number(BigInt(granted))}</b></span>${parts.length > 0 ? figures : html` <span>no spending is recorded yet</span>`}</p></div>`;
}

function hopItem(hop: Hop, chain: Chain, names: Namer): Markup {
  const party = (id: string | undefined): Markup => html`<b title="${oneLine(id ?? "")}">${text(names.of(id))}</b>`;
  const outcomes = [hop.outcome, ...hop.also].filter(({ state }) => state !== "started");
  const notes = notesOf(hop);
  const remarks = notes.filter(({ isWarning }) => !isWarning).map((note) => note.text);
  const tones = [...outcomes.map(toneOf), ...(hasTrouble(hop) ? ["warn"] : [])];
  const tone = ["bad", "warn", "good"].find((one) => tones.includes(one)) ?? "";
  const who = isStart(hop)
    ? html`${party(hop.from)} starts the chain <span class="dim">${text(onBehalf(chain))}</span>`
    : html`${party(hop.from)} → ${party(hop.to)}`;
  return html`<li><div class="hop ${tone}">
<div class="row"><span>${who}</span>
${outcomes.map((one) => badge(toneOf(one), verdictOf(one, hop, names)))}
${notes.map((note) => note.isWarning && badge("warn", note.text))}
${time(hop.time_unix_seconds, (whole) => whole.split(" ")[1] ?? whole)}</div>
${hop.limits && html`<div class="row limits">${hop.limits.map(limitChip)}</div>`}
${hop.budget && (!isStart(hop) || hop.budget.spent !== undefined) && budgetMeter(hop.budget)}
${outcomes.map((one) => (one.code ?? one.detail) && html`<p class="reason"><code>${text(one.code ?? "")}</code> ${text(reasonOf(one))}</p>`)}
${remarks.length > 0 && html`<p class="notes">${text(remarks.join(" · "))}</p>`}
</div>${hop.children.length > 0 && html`<ul>${hop.children.map((child) => hopItem(child, chain, names))}</ul>`}</li>`;
}

export function countOf(hops: readonly Hop[], tone: Tone): number {
  return hops.filter(({ outcome, also }) => [outcome, ...also].some((one) => toneOf(one) === tone)).length;
}

/** `key` lets a page that is drawn again remember whether the reader has unfolded this chain. */
export function chainCard(chain: Chain, names: Namer, isUnfolded: boolean, key = ""): Markup {
  const hops = allHops(chain.hops);
  const [refused, troubled] = [countOf(hops, "bad"), hops.filter(hasTrouble).length];
  const parties = new Set(hops.flatMap(({ from, to }) => [from ?? [], to ?? []].flat().map((id) => names.of(id))));
  return html`<details ${key && html`data-key="${key}"`} ${(isUnfolded || troubled > 0) && "open"}><summary><span class="row">
<b>${text(chain.task_ref ?? "No task reference")}</b>
${refused > 0 && badge("bad", `${refused} refused`)}${troubled > refused && badge("warn", counted(troubled - refused, "fault"))}
${troubled === 0 && badge("good", "no refusal")}
<span class="dim">${text([...parties].slice(0, 8).join(", "))}${parties.size > 8 && ", …"}</span>
${chain.root_token_id && html`<code class="dim" title="${oneLine(chain.root_token_id)}">chain ${text(chain.root_token_id.slice(0, 12))}</code>`}
${time(chain.time_unix_seconds)}</span></summary>
<ul>${chain.hops.map((hop) => hopItem(hop, chain, names))}</ul></details>
`;
}
