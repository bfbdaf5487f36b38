import { html } from "hono/html";
import { type Markup, number } from "../audit/markup.ts";
import { utc } from "../wording.ts";
import type { Tally } from "./activity.ts";

/** The drawing is stretched to its box, and the labels are HTML, so they keep their size on a narrow screen. */
const HEIGHT = 100;
const STEP_WIDTH = 10;

type Series = readonly { startMs: number; tally: Tally }[];

/** A latency for each step, or nothing for a step without calls. */
type Points = readonly (number | undefined)[];

export function milliseconds(ms: number): string {
  return ms >= 1000 ? `${Number((ms / 1000).toPrecision(2))} s` : `${Number(ms.toPrecision(2))} ms`;
}

/** The top of an axis: a round number whose half is whole too. */
function roundUp(most: number): number {
  const unit = 10 ** Math.floor(Math.log10(Math.max(most, 2)));
  return ([2, 4, 6, 8, 10].find((factor) => factor * unit >= most) ?? 10) * unit;
}

function clockTime(unixMs: number): string {
  return utc(unixMs).slice(11, 16);
}

function frame(series: Series, summary: string, labels: readonly string[], marks: readonly Markup[]): Markup {
  const times = [series[0], series[series.length / 2]].map((step) => clockTime(step?.startMs ?? 0));
  return html`<div class="chart"><div class="axis">${labels.map((label) => html`<span>${label}</span>`)}</div>
<svg viewBox="0 0 ${series.length * STEP_WIDTH} ${HEIGHT}" preserveAspectRatio="none" role="img" aria-label="${summary}">
${[0, HEIGHT / 2, HEIGHT].map((y) => html`<line class="rule" x1="0" x2="${series.length * STEP_WIDTH}" y1="${y}" y2="${y}"/>`)}
${marks}</svg>
<div class="times"><span>${times[0]} UTC</span><span>${times[1]}</span><span>now</span></div></div>`;
}

/** A transparent column that shows a step's figures when the pointer rests on it. */
function tooltip(index: number, startMs: number, words: string): Markup {
  return html`<rect class="step" x="${index * STEP_WIDTH}" y="0" width="${STEP_WIDTH}" height="${HEIGHT}"><title>${clockTime(startMs)} UTC: ${words}</title></rect>`;
}

export function callsChart(series: Series): Markup {
  const top = roundUp(Math.max(...series.map(({ tally }) => tally.calls)));
  const columns = series.map(({ startMs, tally: { calls, refused, failed } }, index) => {
    // The taller bars are drawn first, so each later one covers the foot of the one before.
    const bars = Object.entries({ answered: calls, refused: refused + failed, failed }).map(([kind, count]) => {
      const height = count && Math.max(1.5, (count / top) * HEIGHT);
      return html`<rect class="${kind}" x="${index * STEP_WIDTH + 1.5}" width="${STEP_WIDTH - 3}" y="${HEIGHT - height}" height="${height}"/>`;
    });
    return html`${bars}${tooltip(index, startMs, `${number(calls)} calls, ${number(refused)} refused, ${number(failed)} failed`)}`;
  });
  return frame(series, "Calls over time", [top, top / 2, 0].map(number), columns);
}

export function latencyChart(series: Series): Markup {
  const percentile = (share: number): Points => series.map(({ tally }) => tally.latency(share));
  const [medians, slow] = [percentile(0.5), percentile(0.95)];
  const top = roundUp(Math.max(...slow.map((ms) => ms ?? 0)));
  // A step without calls breaks the line, and a step between two such gaps is drawn as a dot.
  const line = (kind: string, points: Points): Markup => {
    const commands = points.map((ms, index) => {
      if (ms === undefined) return "";
      const point = `${(index + 0.5) * STEP_WIDTH} ${(HEIGHT - (ms / top) * HEIGHT).toFixed(1)}`;
      return points[index - 1] === undefined ? `M${point}h.01` : `L${point}`;
    });
    return html`<path class="${kind}" d="${commands.join("")}"/>`;
  };
  const tips = series.map(({ startMs }, index) => {
    const [median, most] = [medians[index], slow[index]];
    return tooltip(
      index,
      startMs,
      median && most ? `median ${milliseconds(median)}, 95% within ${milliseconds(most)}` : "no calls",
    );
  });
  const labels = [milliseconds(top), milliseconds(top / 2), "0"];
  return frame(series, "Time to answer over time", labels, [line("slow", slow), line("median", medians), ...tips]);
}
