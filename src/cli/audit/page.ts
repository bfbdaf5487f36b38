import { html, raw } from "hono/html";
import { counted, meaningOf } from "../wording.ts";
import type { Gathered } from "./gather.ts";
import { type Markup, text, time } from "./markup.ts";
import { chainCard, countOf, LIMITS_LEGEND } from "./page-chain.ts";
import { PAGE_STYLE } from "./page-style.ts";
import { isStart, Names } from "./phrases.ts";
import { allHops, hasTrouble } from "./tree.ts";

/** With more chains than this, only those in which something went wrong start unfolded. */
const UNFOLDED_CHAINS = 10;
/** `html` escapes every value. This also keeps the page from running or fetching anything, should that ever fail. */
const POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";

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
${LIMITS_LEGEND}
${chains.length === 0 && html`<p>No chain matched.</p>`}
${chains.map((chain) => chainCard(chain, names, chains.length <= UNFOLDED_CHAINS))}
${section("Refused with no verified chain", ["At", "Caller", "Reason", "Calls", "Last"], refusalRows)}
${section("Agents", ["Name", "SPIFFE ID"], agentRows)}
<footer>Drawn from ${text(files.join(", "))}. Audit files are not signed: each is the word of whoever supplied it.</footer>
</body></html>`;
  return page.toString();
}
