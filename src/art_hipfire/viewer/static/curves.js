// A run's curves and table of steps, and all of its other metrics.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import { evaluationCurve } from "./evaluations.js";
import { alone, apart, count, number } from "./format.js";
import { mainMetrics } from "./metrics.js";
import { badge, empty, item, longName, paged, runLabel, table } from "./parts.js";
import { go, note } from "./route.js";

// Returns a metric's last value in view, leaving out discarded steps.
function latest(run, key, [from, to]) {
  const [steps, values] = run.series.get(key) ?? [[], []];
  return values[steps.findLastIndex((step) => step >= from && step <= Math.min(to, run.kept_step ?? to))];
}

function card({ title, key, unit, format = number }, runs, view) {
  const [section] = key.split("/");
  const lines = runs
    .filter((run) => run.series.has(key))
    .map(({ id, index, name, series }) => {
      const split = series.has(`${section}/exception_rate`) ? section : undefined;
      const open = (step) => go({ run: id, vs: view.runs.filter((other) => other !== id), step, split });
      const [steps, values] = series.get(key);
      return { index, name, steps, values, open };
    });
  const subtitle = title && h("span.muted.small", longName(unit ?? (title === key ? " " : key)));
  return h(
    "section.card.chart",
    { "data-metric": key },
    h(
      "header",
      h("div", h("h3", longName(title ?? key)), subtitle),
      runs.length === 1 &&
        lines.length > 0 &&
        h("b", { title: "The latest value in view" }, alone(latest(runs[0], key, view.range), format)),
    ),
    lines.length ? chart(key, lines, view, format) : h("div.plot", h("p.muted", "Not logged")),
  );
}

// Returns the main metrics of these runs.
function shownMetrics(runs) {
  const own = [...new Set(runs.flatMap((run) => run.own))];
  const isNonZero = (key) => runs.some((run) => run.series.get(key)?.[1].some(Boolean));
  return mainMetrics(own).filter(({ key, unlessZero }) => !unlessZero || isNonZero(key));
}

// Whether a split's reward has no value that the card of evaluations lacks, so that it needs no card itself.
function isEvaluated(key, runs) {
  if (!key.endsWith("/reward") || !runs.some((run) => run.evaluations.length)) return false;
  return runs.every(({ evaluations, series }) => {
    const places = evaluations.flatMap((one) => one.checkpoints.map(({ logged }) => logged));
    const steps = new Set(places.filter(({ split }) => `${split}/reward` === key).map(({ step }) => step));
    return (series.get(key)?.[0] ?? []).every((step) => steps.has(step));
  });
}

// A table whose rows are [first cells, a value for each metric].
function metricTable(columns, metrics, rows) {
  const formats = metrics.map(({ format }, at) => {
    const values = rows.map(([, row]) => row[at]);
    return apart(values, format);
  });
  return table(
    [...columns, ...metrics.map(({ title }) => `#${title}`)],
    rows.map(([cells, values]) => [...cells, ...values.map((value, at) => formats[at](value))]),
  );
}

export function curves(runs, view, route) {
  const metrics = shownMetrics(runs);
  const compared = runs.map((run) => [
    [runLabel(run), run.kept_step ?? run.steps.at(-1) ?? "–"],
    metrics.map(({ key }) => latest(run, key, view.range)),
  ]);
  const [run] = runs;
  const within = run.steps.filter((step) => step >= view.range[0] && step <= view.range[1]).reverse();
  const [shown, paging] = paged(within, 20, route, ["‹ Later", "Earlier ›"]);
  const rows = shown.map((step) => [
    [
      [
        item({ step }, `step-${step}`, `Step ${step}`),
        step > (run.kept_step ?? step) && badge("discarded", "warn"),
      ],
    ],
    metrics.map(({ key }) => {
      const [steps, values] = run.series.get(key) ?? [[], []];
      return values[steps.indexOf(step)];
    }),
  ]);
  const [reward, ...others] = metrics;
  const cards = others.filter(({ key }) => !isEvaluated(key, runs)).map((one) => card(one, runs, view));
  return [
    runs.length > 1 && metricTable(["Run", "#Step"], metrics, compared),
    h("div.charts", card(reward, runs, view), evaluationCurve(runs, view), cards),
    runs.length > 1 && h("h2", `Steps of ${run.name}`),
    metricTable(["Step"], metrics, rows),
    paging,
  ];
}

export function allMetrics(runs, view, route) {
  const keys = [...new Set(runs.flatMap((run) => [...run.series.keys()]))].sort();
  const isZero = (key) => runs.every((run) => run.series.get(key)?.[1].every((value) => value === 0) ?? true);
  const rank = (key) => (key.startsWith("train/") ? 0 : key.startsWith("val/") ? 1 : 2);
  const cards = keys
    .sort((a, b) => rank(a) - rank(b))
    .filter((key) => !isZero(key))
    .map((key) => card({ key }, runs, view));
  const zeros = keys.filter(isZero).map((key) => h("code", { "data-metric": key }, key));
  const flat = h("section.zeros", h("h3", "Zero at every step"), zeros);
  const none = empty("No metric has that in its name");
  const filter = (text) => {
    for (const node of [...cards, ...zeros])
      node.hidden = !node.dataset.metric.toLowerCase().includes(text.toLowerCase());
    flat.hidden = zeros.every((node) => node.hidden);
    none.hidden = !(flat.hidden && cards.every((node) => node.hidden));
  };
  const oninput = ({ target }) => {
    note({ find: target.value || undefined });
    filter(target.value);
  };
  filter(route.find ?? "");
  const label = `Filter ${count(keys.length, "metric")}`;
  const search = h("input", {
    id: "find",
    type: "search",
    value: route.find,
    placeholder: label,
    "aria-label": label,
    oninput,
  });
  return [search, h("div.charts", cards), flat, none];
}
