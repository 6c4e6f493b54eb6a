// Charts of the last two minutes, by the time of each reading. A line has a gap where there was none.

import { byId, element, rowsFor, say } from "./dom.js";

const SHOWN_MS = 120_000;
const AVERAGED_MS = 5_000;
const GAP_MS = 3_000;
const MARGINS = { left: 58, right: 4, top: 10, bottom: 110 };
const COLOURS = ["first", "second"];
const points = [];
let recent = [];

const sum = (values) => values.reduce((total, value) => total + value, 0);

// What a counter has gained, on the workers or ingresses that are in both readings.
function gained(before, after, list, field) {
  const earlier = new Map(before[list].map((each) => [each.id, each[field]]));
  return sum(after[list].map((each) => Math.max(each[field] - (earlier.get(each.id) ?? each[field]), 0)));
}

const rate = (field) => (before, after) =>
  before === after ? null : 1e3 * gained(before, after, "workers", field) / (after.ms - before.ms);

const level = (field) => (_, after) => sum(after.workers.map((worker) => worker[field]));

// In milliseconds, of what a histogram has gained. Null if it gained nothing.
const quantile = (name, share) => (before, after) => {
  if (before.ingresses.length !== after.ingresses.length) return null; // the histograms are their sums
  const { bounds, [name]: totals } = after.latency;
  const counts = totals.map((count, bucket) => Math.max(count - before.latency[name][bucket], 0));
  let rank = share * sum(counts);
  for (const [bucket, count] of counts.entries()) {
    const low = bounds[bucket - 1] ?? 0;
    const high = bounds[bucket] ?? low;
    if (count && rank <= count) return 1e3 * (low + (high - low) * rank / count);
    rank -= count;
  }
  return null;
};

function hitRate(before, after) {
  const asked = gained(before, after, "ingresses", "prompt_tokens");
  return asked ? 100 * gained(before, after, "ingresses", "cached_tokens") / asked : null;
}

const latency = (name) => ({ unit: " ms", lines: { median: quantile(name, 0.5), "95th percentile": quantile(name, 0.95) } });
const CHARTS = {
  first_token: latency("first_token"),
  inter_token: latency("inter_token"),
  throughput: { unit: "", lines: { generated: rate("generated_tokens"), prefilled: rate("prefill_tokens") } },
  queue: { unit: "", lines: { running: level("running"), waiting: level("waiting") } },
  cache: { unit: "%", top: 100, lines: { "prompt tokens cached": hitRate } },
};

export function addReading(cluster) {
  const after = { ...cluster, ms: Date.now() };
  const followsGap = !recent.length || after.ms - recent.at(-1).ms > GAP_MS;
  recent = [...(followsGap ? [] : recent).filter(({ ms }) => after.ms - ms <= AVERAGED_MS), after];
  const point = { ms: after.ms, followsGap };
  for (const [name, { lines }] of Object.entries(CHARTS)) {
    point[name] = Object.values(lines).map((measure) => measure(recent[0], after));
  }
  points.push(point);
}

function roundTop(highest) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(highest, 1)));
  return 2 * unit * Math.ceil(Math.max(highest, 1) / unit / 2);
}

function draw(name, { unit, top: fixedTop, lines }, now) {
  const chart = byId(name);
  const right = chart.clientWidth - MARGINS.right; // drawn in the page's own pixels, so that no label shrinks
  const top = fixedTop ?? roundTop(Math.max(...points.flatMap((point) => point[name]), 0));
  const x = (ms) => right - (right - MARGINS.left) * (now - ms) / SHOWN_MS;
  const y = (value) => MARGINS.bottom - (MARGINS.bottom - MARGINS.top) * value / top;
  const short = (value) => value.toLocaleString("en", { notation: "compact" }) + unit;
  const path = (line) => points.map((point, at) => {
    const value = point[name][line];
    const joins = at && !point.followsGap && points[at - 1][name][line] !== null;
    return value === null ? "" : `${joins ? "L" : "M"}${x(point.ms).toFixed(1)} ${y(value).toFixed(1)}h0`;
  }).join("");
  const labels = Object.keys(lines);
  chart.replaceChildren(
    ...[0, top / 2, top].flatMap((value) => [
      element("line", { x1: MARGINS.left, x2: right, y1: y(value), y2: y(value) }),
      element("text", { x: MARGINS.left - 6, y: y(value) + 4, "text-anchor": "end" }, short(value)),
    ]),
    element("text", { x: MARGINS.left, y: 126 }, "2 minutes ago"),
    element("text", { x: right, y: 126, "text-anchor": "end" }, "now"),
    ...labels.map((_, line) => element("path", { class: COLOURS[line], d: path(line) })));

  const latest = now - points.at(-1)?.ms <= GAP_MS ? points.at(-1)[name] : [];
  const legends = rowsFor(byId(`${name}-now`), labels, (label) => element("span", { class: COLOURS[labels.indexOf(label)] }));
  legends.forEach((legend, line) => {
    const value = latest[line] ?? null;
    say(legend, `${labels[line]} ${value === null ? "–" : Math.round(value).toLocaleString("en") + unit}`);
  });
}

export function drawCharts() {
  const now = Date.now();
  while (now - points[0]?.ms > SHOWN_MS) points.shift();
  for (const [name, chart] of Object.entries(CHARTS)) draw(name, chart, now);
}
