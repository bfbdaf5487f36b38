import { PAGE_STYLE } from "../audit/page-style.ts";

// The parts of the console that never change. They hold no data, so they are served without a session.

export const PAGE = `<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>aac-sidecar console</title><link rel="icon" href="/icon.svg"><link rel="stylesheet" href="/console.css">
<script type="module" src="/console.js"></script></head><body class="console">
<p id="notice" class="alert bad" role="alert" hidden></p>
<main hidden>
<header><div id="heading"></div>
<div class="row"><label class="notes"><input type="checkbox" id="live" checked> Live updates</label>
<fieldset class="periods" aria-label="Period">
<label><input type="radio" name="period" value="15m">15 min</label>
<label><input type="radio" name="period" value="1h" checked>1 hour</label>
<label><input type="radio" name="period" value="24h">24 hours</label></fieldset></div></header>
<div id="alerts"></div>
<div id="totals" class="tiles"></div>
<section id="approvals"></section>
<div class="title"><h2>Traffic</h2><span id="period" class="notes"></span></div>
<div class="columns">
<section class="card"><div class="title"><h3>Calls</h3><span class="legend"><i class="answered"></i>answered
<i class="refused"></i>refused <i class="failed"></i>failed</span></div><div id="calls"></div></section>
<section class="card"><div class="title"><h3>Time to answer</h3><span class="legend"><i class="median"></i>median
<i class="slow"></i>95th percentile</span></div><div id="latency"></div></section>
<section class="card"><h3>Agents</h3><div id="agents"></div></section>
<section class="card"><h3>Who calls whom</h3><div id="pairs"></div></section></div>
<div class="title"><h2>Chains and budgets</h2><span class="row">
<label class="notes"><input type="checkbox" id="problems"> Only with problems</label>
<input type="search" id="search" placeholder="Task or agent" aria-label="Find a chain by its task or agent"></span></div>
<section id="chains"></section>
<h2>Open tasks</h2><section id="tasks" class="card"></section>
</main>
<dialog aria-labelledby="question"><form method="dialog"><h2 id="question"></h2><div id="subject"></div>
<label id="remark">Comment for the agent (optional)<input id="comment" maxlength="1000" autocomplete="off"></label>
<p id="failure" class="alert bad" role="alert" hidden></p>
<div class="buttons"><button autofocus>Back</button><button type="button" id="confirm" class="primary"></button></div>
</form></dialog>
</body></html>`;

export const ICON = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16"><rect width="16" height="16" rx="4" fill="#2f62d4"/>
<path d="M4 8.5l2.8 2.8L12 5.5" fill="none" stroke="#fff" stroke-width="2"/></svg>`;

export const STYLE = `${PAGE_STYLE}
[hidden] { display: none !important; }
.console { max-width: 76rem; padding-top: 1.5rem; }
header, .title { display: flex; flex-wrap: wrap; align-items: center; justify-content: space-between; gap: .4rem 1rem; }
header { margin-bottom: 1rem; } header .row { align-items: center; } header p { margin: 0; }
.title:has(h2) { margin: 1.7rem 0 .6rem; } .title h2 { margin: 0; } .title .row { align-items: center; }
section > h2 { margin-top: 1.7rem; } h3 { margin: 0; font-size: .95rem; }
.card { padding: .9rem 1rem; min-width: 0; background: var(--card); border: 1px solid var(--line); border-radius: 10px; }
.alert { margin: 0 0 .6rem; padding: .6rem 1rem; border-left: 4px solid var(--tone); border-radius: 8px; background: var(--tint); }
.tiles { display: grid; grid-template-columns: repeat(6, 1fr); gap: .75rem; }
.tile { display: grid; align-content: start; } .tile > :first-child { color: var(--dim); font-size: .9em; }
.tile b { font-size: 1.7rem; line-height: 1.3; color: var(--tone, inherit); font-variant-numeric: tabular-nums; }
.columns { display: grid; grid-template-columns: 1fr 1fr; gap: .75rem; }
button, input { font: inherit; color: inherit; }
button, input:not([type=radio], [type=checkbox]) { padding: .35rem .9rem; background: var(--card); border: 1px solid var(--line); border-radius: 8px; }
button { font-weight: 600; cursor: pointer; } button:hover { background: var(--chip); } button:disabled { opacity: .5; cursor: default; }
button.primary { color: var(--card); background: var(--new); border-color: var(--new); }
:focus-visible, .periods label:has(:focus-visible) { outline: 2px solid var(--new); outline-offset: 2px; }
.buttons { display: flex; flex: none; align-items: center; justify-content: flex-end; gap: .5rem; margin-left: auto; max-width: 100%; }
.periods { display: flex; margin: 0; padding: 3px; background: var(--card); border: 1px solid var(--line); border-radius: 9px; }
.periods label { position: relative; padding: .25rem .8rem; border-radius: 6px; color: var(--dim); cursor: pointer; }
.periods label:has(:checked) { color: var(--new); background: var(--new-bg); font-weight: 600; }
.periods input { position: absolute; inset: 0; width: 100%; height: 100%; margin: 0; opacity: 0; cursor: pointer; }
.approval { display: flex; flex-wrap: wrap; align-items: center; gap: .5rem 1.5rem; margin: .6rem 0; border-left: 4px solid var(--refused); }
[data-subject] { flex: 1 1 18rem; min-width: 0; }
.prompt { display: grid; margin: 0; max-height: 12rem; overflow: auto; font-size: 1.05rem; font-weight: 600; }
.notes b { color: var(--text); font-weight: 600; }
.list { margin-top: .4rem; } #tasks { padding-block: .2rem; } #tasks .list { margin: 0; } .list p { margin: 0; }
.list li { display: flex; align-items: center; justify-content: space-between; gap: .25rem .75rem; min-width: 0; padding: .55rem 0; }
.list li + li { border-top: 1px solid var(--chip); } .list .badge { flex: none; } #tasks li, .list .pair { flex-wrap: wrap; }
.list .pair { padding: .35rem 0; border: 0 !important; } .pair > span > b[title] { font-weight: 500; } .pair .meter { background: none; }
.state { padding: .05rem .6rem; border-radius: 1rem; font-size: .85em; color: var(--new); background: var(--new-bg); }
.state.input_required, .state.auth_required { color: var(--warn); background: var(--warn-bg); }
.empty { margin: 1rem 0; color: var(--dim); text-align: center; } .more { margin: .5rem 0; }
.chart { display: grid; grid-template-columns: auto 1fr; gap: .4rem .6rem; margin-top: 1.1rem; font-size: .75em; color: var(--dim); }
.chart svg { width: 100%; height: 8.5rem; overflow: visible; } .chart svg * { vector-effect: non-scaling-stroke; }
.axis { display: flex; flex-direction: column; justify-content: space-between; margin: -.7em 0; text-align: right; white-space: nowrap; }
.times { grid-column: 2; display: flex; justify-content: space-between; } .rule { stroke: var(--line); stroke-dasharray: 2 3; }
.step { fill: transparent; } .step:hover { fill: color-mix(in srgb, var(--dim) 15%, transparent); }
.chart path { fill: none; stroke: var(--ink); stroke-width: 2.5; stroke-linecap: round; stroke-linejoin: round; }
.answered, .median { --ink: var(--accent); } .refused { --ink: var(--refused); } .failed { --ink: var(--failed); }
.slow { --ink: var(--accent-soft); }
dialog { width: min(32rem, 92vw); padding: 1.2rem; color: inherit; background: var(--card); border: 1px solid var(--line); border-radius: 12px; }
dialog::backdrop { background: #0008; } dialog h2 { margin: 0; } dialog form, dialog label { display: grid; gap: .9rem; }
dialog label { gap: .3rem; font-size: .9em; }
@media (max-width: 62rem) { .tiles { grid-template-columns: repeat(3, 1fr); } }
@media (max-width: 46rem) { .tiles { grid-template-columns: 1fr 1fr; } .columns { grid-template-columns: 1fr; } }
`;
