export const PAGE_STYLE = `
:root { color-scheme: light dark;
  --page: light-dark(#f5f6f8, #111418); --card: light-dark(#fff, #1a1f26); --text: light-dark(#1b2230, #e4e8ee);
  --dim: light-dark(#5a6475, #9aa5b5); --line: light-dark(#d5dae2, #38414e); --chip: light-dark(#eef1f5, #262d37);
  --good: light-dark(#13703a, #62d38c); --good-bg: light-dark(#e4f5ea, #14301f);
  --bad: light-dark(#b3261e, #ff9089); --bad-bg: light-dark(#fdeeec, #381b1a);
  --warn: light-dark(#875200, #f0bb5c); --warn-bg: light-dark(#fff4dc, #352a12);
  --new: light-dark(#1a52b8, #93bbff); --new-bg: light-dark(#e7efff, #182a48);
  --accent: light-dark(#3f72dd, #5f92f5); --accent-soft: light-dark(#a9c1f2, #3a5a99);
  --refused: light-dark(#eaa22c, #e0a640); --failed: light-dark(#d23b31, #f0675e); }
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 66rem; padding: 2rem 1rem 3rem; background: var(--page); color: var(--text);
  font: 15px/1.45 system-ui, "Segoe UI", "Liberation Sans", sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.6rem; } h2 { margin: 2rem 0 .6rem; font-size: 1.05rem; } p { margin: .3rem 0; }
code, .limit { font-family: ui-monospace, Menlo, Consolas, "Liberation Mono", monospace; font-size: .85em; }
.dim, time, th { color: var(--dim); } time { font-size: .85em; white-space: nowrap; font-variant-numeric: tabular-nums; }
.totals { display: flex; flex-wrap: wrap; gap: .75rem; margin: 1.2rem 0; }
.totals div, details, table { background: var(--card); border: 1px solid var(--line); border-radius: 10px; }
.totals div { flex: 1 1 8rem; padding: .6rem 1rem; color: var(--dim); }
.totals b { display: block; font-size: 1.5rem; color: var(--text); } .totals .some b { color: var(--bad); }
details { margin: .75rem 0; } summary { display: flex; gap: .5rem; padding: .7rem 1rem; cursor: pointer; }
summary > span { flex: 1; } summary::-webkit-details-marker { display: none; }
summary::before { content: "▸"; color: var(--dim); } details[open] summary::before { content: "▾"; }
details[open] summary { border-bottom: 1px solid var(--line); }
.row { display: flex; flex-wrap: wrap; align-items: baseline; gap: .3rem .6rem; } .row time { margin-left: auto; }
ul { list-style: none; margin: 0; padding: 0; } details > ul { padding: .5rem 1rem .9rem; overflow-x: auto; }
li { position: relative; padding-top: .55rem; min-width: 14rem; } li li { margin-left: .9rem; padding-left: 1.1rem; }
li li::before, li li::after { content: ""; position: absolute; left: 0; top: 0; border: 0 solid var(--line); }
li li::before { width: 1.1rem; height: 1.85rem; border-width: 0 0 2px 2px; border-bottom-left-radius: 8px; }
li li:not(:last-child)::after { height: 100%; border-left-width: 2px; }
.hop { padding: .5rem .75rem; border: 1px solid var(--line); border-left: 4px solid var(--tone, var(--dim)); border-radius: 8px; }
.hop > * + * { margin: .35rem 0 0; } .hop.bad, .hop.warn { background: var(--tint); }
.good { --tone: var(--good); --tint: var(--good-bg); } .bad { --tone: var(--bad); --tint: var(--bad-bg); }
.warn { --tone: var(--warn); --tint: var(--warn-bg); }
.badge { padding: .05rem .6rem; border-radius: 1rem; font-size: .85em; font-weight: 600; color: var(--tone); background: var(--tint); }
.hop.bad .badge, .hop.warn .badge { background: var(--card); }
.limits { gap: .3rem; } .limit { padding: .1rem .45rem; border-radius: 5px; background: var(--chip); color: var(--dim); }
.limit b { color: var(--text); font-weight: 400; }
.limit.set b, .limit.narrowed b, .limit.changed b { font-weight: 700; color: inherit; }
.limit.set { color: var(--text); } .limit.narrowed { background: var(--new-bg); color: var(--new); }
.limit.changed { background: var(--warn-bg); color: var(--warn); }
.meter { display: block; width: 100%; height: 6px; border-radius: 3px; background: var(--chip); } rect { fill: var(--ink); }
.legend { font-size: .85em; color: var(--dim); } .legend i:not(:first-child) { margin-left: .5rem; }
.legend i { display: inline-block; width: .6rem; height: .6rem; margin-right: .3rem; border-radius: 2px; background: var(--ink); }
.budget .legend { display: flex; flex-wrap: wrap; gap: 0 1.1rem; margin: .3rem 0 0; } .budget b { color: var(--text); }
.spent { --ink: var(--accent); } .passed-on { --ink: var(--accent-soft); } .returned { --ink: light-dark(#58b982, #3f9e69); }
.reason code { color: var(--tone); font-weight: 700; } .notes { font-size: .85em; color: var(--dim); }
table { width: 100%; border-spacing: 0; } th, td { padding: .4rem 1rem; text-align: left; }
th { font-size: .8em; white-space: nowrap; } td { border-top: 1px solid var(--line); } td:first-child { min-width: 8rem; }
footer { margin-top: 2rem; font-size: .85em; color: var(--dim); }
@media print { body { background: none; } .hop { break-inside: avoid; } }
`;
