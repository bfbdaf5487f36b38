import { html, raw } from "hono/html";
import { counted, meaningOf, oneLine, predicateValue, utc } from "../wording.ts";
import type { Gathered } from "./gather.ts";
import { isTrouble, type Outcome } from "./outcome.ts";
import { PAGE_STYLE } from "./page-style.ts";
import { isStart, Names, notesOf, onBehalf, reasonOf, verdictOf } from "./phrases.ts";
import { allHops, type Chain, type Hop, hasTrouble, type Limit } from "./tree.ts";

type Markup = ReturnType<typeof html>;
type Tone = "good" | "warn" | "bad";

/** With more chains than this, only those in which something went wrong start unfolded. */
const UNFOLDED_CHAINS = 10;
/** `html` escapes every value. This also keeps the page from running or fetching anything, should that ever fail. */
const POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";

/** Untrusted text, isolated so that right-to-left characters cannot reorder the text around it. */
function text(value: string): Markup {
  return html`<bdi>${oneLine(value)}</bdi>`;
}

function time(seconds: number, shown: (whole: string) => string = (whole) => whole): Markup {
  return html`<time>${shown(utc(seconds * 1000).replace(/T(.*)Z$/, " $1 UTC"))}</time>`;
}

function toneOf(outcome: Outcome): Tone {
  return outcome.state === "refused" || outcome.state === "declined" ? "bad" : isTrouble(outcome) ? "warn" : "good";
}

function badge(tone: Tone, words: string): Markup {
  return html`<span class="badge ${tone}">${{ good: "✓", warn: "!", bad: "✗" }[tone]} ${text(words)}</span>`;
}

function limitChip({ name, value, change, was }: Limit): Markup {
  const earlier = was !== undefined && html`<s>${text(predicateValue(name, was))}</s> → `;
  return html`<span class="limit ${change}">${text(name)} ${earlier}<b>${text(predicateValue(name, value))}</b></span>`;
}

function hopItem(hop: Hop, chain: Chain, names: Names): Markup {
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
${outcomes.map((one) => (one.code ?? one.detail) && html`<p class="reason"><code>${text(one.code ?? "")}</code> ${text(reasonOf(one))}</p>`)}
${remarks.length > 0 && html`<p class="notes">${text(remarks.join(" · "))}</p>`}
</div>${hop.children.length > 0 && html`<ul>${hop.children.map((child) => hopItem(child, chain, names))}</ul>`}</li>`;
}

function countOf(hops: readonly Hop[], tone: Tone): number {
  return hops.filter(({ outcome, also }) => [outcome, ...also].some((one) => toneOf(one) === tone)).length;
}

function chainCard(chain: Chain, names: Names, isUnfolded: boolean): Markup {
  const hops = allHops(chain.hops);
  const [refused, troubled] = [countOf(hops, "bad"), hops.filter(hasTrouble).length];
  const parties = new Set(hops.flatMap(({ from, to }) => [from ?? [], to ?? []].flat().map((id) => names.of(id))));
  return html`<details ${(isUnfolded || troubled > 0) && "open"}><summary><span class="row">
<b>${text(chain.task_ref ?? "No task reference")}</b>
${refused > 0 && badge("bad", `${refused} refused`)}${troubled > refused && badge("warn", counted(troubled - refused, "fault"))}
${troubled === 0 && badge("good", "no refusal")}
<span class="dim">${text([...parties].slice(0, 8).join(", "))}${parties.size > 8 && ", …"}</span>
${chain.root_token_id && html`<code class="dim" title="${oneLine(chain.root_token_id)}">chain ${text(chain.root_token_id.slice(0, 12))}</code>`}
${time(chain.time_unix_seconds)}</span></summary>
<ul>${chain.hops.map((hop) => hopItem(hop, chain, names))}</ul></details>
`;
}

function section(title: string, columns: readonly string[], rows: readonly Markup[][]): Markup | false {
  return (
    rows.length > 0 &&
    html`<h2>${title}</h2><table><tr>${columns.map((column) => html`<th>${column}</th>`)}</tr>
${rows.map((cells) => html`<tr>${cells.map((cell) => html`<td>${cell}</td>`)}</tr>`)}</table>`
  );
}

/** One page that needs no network and runs no script. */
export async function drawPage(gathered: Gathered, files: readonly string[]): Promise<string> {
  const { chains, truncated, unverified_refusals: refusals } = gathered;
  const names = new Names(gathered);
  const hops = chains.flatMap((chain) => allHops(chain.hops));
  const refused = countOf(hops, "bad");
  const totals: [number, string, boolean][] = [
    [chains.length, "Chains", false],
    [hops.filter((hop) => !isStart(hop)).length, "Hops", false],
    [refused, "Refused hops", true],
    [hops.filter(hasTrouble).length - refused, "Other faults", true],
  ];
  const refusalRows = refusals.map(({ at, caller, code = "", count, last_unix_seconds: last }) => [
    text(names.of(at)),
    text(names.of(caller)),
    html`<code>${text(code)}</code><br><span class="notes">${meaningOf(code)}</span>`,
    html`${count}`,
    time(last),
  ]);
  const agentRows = names.legend.map(([id, name]) => [html`<b>${text(name)}</b>`, html`<code>${text(id)}</code>`]);
  const page = await html`<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="${POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1"><title>Delegation report</title>
<style>${raw(PAGE_STYLE)}</style></head><body>
<h1>Delegation report</h1>
<p class="dim">Who passed which limits to whom, and where it was refused.
${truncated && html`<b>Only the newest ${counted(chains.length, "chain")} that matched are shown.</b>`}</p>
<div class="totals">${totals.map(([count, label, isBad]) => html`<div class="${isBad && count > 0 && "some"}"><b>${count}</b>${label}</div>`)}</div>
<p class="row limits notes">A limit is <span class="limit set"><b>set at this hop</b></span>
<span class="limit narrowed"><b>narrowed</b></span> <span class="limit changed"><b>replaced</b></span> or
<span class="limit kept">inherited</span></p>
${chains.length === 0 && html`<p>No chain matched.</p>`}
${chains.map((chain) => chainCard(chain, names, chains.length <= UNFOLDED_CHAINS))}
${section("Refused with no verified chain", ["At", "Caller", "Reason", "Calls", "Last"], refusalRows)}
${section("Agents", ["Name", "SPIFFE ID"], agentRows)}
<footer>Drawn from ${text(files.join(", "))}. Audit files are not signed: each is the word of whoever supplied it.</footer>
</body></html>`;
  return page.toString();
}
