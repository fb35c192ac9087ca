// A run, or several compared: its heading, its tabs and its settings.

import { allMetrics, curves } from "./curves.js";
import { fill, h } from "./dom.js";
import { evaluations } from "./evaluations.js";
import { ago, extent, stored } from "./format.js";
import { mainMetrics } from "./metrics.js";
import { damage, empty, freshLink, heading, notice, runLabel, segments, table, tabs } from "./parts.js";
import { api } from "./route.js";
import { search } from "./search.js";
import { taskTable } from "./tasks.js";

// Each tab's field in the address, its label, what draws it, and whether it has curves to zoom and smooth.
const TABS = [
  [undefined, "Curves", curves, true],
  ["search", "Search", search, true],
  ["tasks", "Tasks", taskTable, false],
  ["evaluations", "Evaluations", evaluations, false],
  ["metrics", "All metrics", allMetrics, true],
  ["settings", "Settings", settings, false],
];
const SMOOTHING = [
  [undefined, "Off"],
  ["0.6", "Light"],
  ["0.9", "Medium"],
  ["0.98", "Heavy"],
];
const MAIN_KEYS = mainMetrics().map(({ key }) => key);

const fetched = new Map();

// Returns a run's curves, from the cache unless the run has changed or more curves are wanted.
async function load(id, listed, only) {
  const summary = listed.find((run) => run.id === id);
  const known = fetched.get(id);
  if (!summary || known?.stamp !== summary.stamp || (known.only && !only)) {
    const [data, evaluated] = await Promise.all([
      api("curves", { run: id }, { only }),
      api("evaluations", { run: id }),
    ]);
    fetched.set(id, {
      name: id,
      ...summary,
      ...data,
      id,
      only,
      series: new Map(Object.entries(data.series)),
      evaluations: evaluated.evaluations,
      problems: [...data.problems, ...evaluated.problems],
    });
  }
  return fetched.get(id);
}

export async function runPage(route, listed) {
  const ids = [...new Set([route.run, ...route.vs])];
  const [tab, , draw, hasCurves] = TABS.find(([name]) => name === route.tab) ?? TABS[0];
  const only = tab === "metrics" ? undefined : MAIN_KEYS.join(" ");
  const loaded = await Promise.allSettled(ids.map((id) => load(id, listed, only)));
  if (loaded[0].reason) throw loaded[0].reason;
  const runs = loaded.flatMap(({ value }, index) => (value ? [{ ...value, index }] : []));
  const [run] = runs;
  const names = runs.map((one) => one.name);
  for (const one of runs) if (names.indexOf(one.name) !== names.lastIndexOf(one.name)) one.name = one.id;
  const view = viewOf(route, runs);
  const body = tab === "settings" || runs.some((one) => one.steps.length) ? draw : waiting;
  const parent = run.about.forked_from;
  const origin = parent && `forked from ${parent.run_name} at step ${parent.step}`;
  const facts = [run.about.base_model, origin, `step ${run.kept_step ?? run.steps.at(-1) ?? 0}`];
  const unzoom = { id: "unzoom", ...freshLink({ from: undefined, to: undefined, page: undefined }) };
  return [
    heading(run.name, [
      facts.filter(Boolean).join(" · "),
      " · updated ",
      h("time", { "data-at": run.updated }, ago(run.updated)),
    ]),
    loaded.map(({ reason }) => reason && notice(`A run is left out of the comparison. ${reason.message}`)),
    runs.map((one) => [
      damage(one.problems, `Part of ${one.name} cannot be read. The rest is shown.`),
      rewound(one),
    ]),
    tab === undefined && runs.map(damagedFiles),
    h(
      "div.toolbar",
      tabs("tab", TABS, tab),
      hasCurves && [
        view.zoomed && h("a.button", unzoom, `Steps ${view.range.join("–")} ×`),
        segments("Smoothing", "smooth", SMOOTHING, route.smooth),
      ],
    ),
    await body(runs, view, route),
  ];
}

// Returns the zoom and smoothing that all of the page's charts share.
export function viewOf(route, runs) {
  const [first, last] = extent(runs.flatMap((run) => [run.steps[0], run.steps.at(-1)]));
  const asked = [Number(route.from), Number(route.to)];
  const zoomed = asked.every(Number.isSafeInteger) && asked[0] < asked[1];
  return {
    zoomed,
    range: zoomed ? asked : first < last ? [first, last] : [first - 1, first + 1],
    smooth: Math.min(Math.max(Number(route.smooth) || 0, 0), 0.999),
    runs: runs.map((run) => run.id),
    keptStep: runs.length === 1 ? runs[0].kept_step : null,
  };
}

const damagedBefore = new Map(); // by run, so that the notice does not blink at each redraw

// A notice of a run's damaged files of rollouts. It fills in later, so that the curves need not wait for it.
function damagedFiles({ id, name }) {
  const draw = () => damage(damagedBefore.get(id) ?? [], `Some rollouts of ${name} cannot be read.`);
  const node = h("div", draw());
  const show = ({ problems }) => {
    damagedBefore.set(id, problems);
    fill(node, draw());
  };
  api("damage", { run: id }).then(show, () => {}); // The status in the bar reports a lost connection.
  return node;
}

function rewound({ name, kept_step }) {
  if (kept_step === null) return null;
  return notice(
    `${name} was rewound to step ${kept_step}, its latest checkpoint. The later steps are discarded.`,
  );
}

function waiting() {
  return empty(
    "Nothing is logged yet",
    h("p", "Curves appear here as soon as the script calls ", h("code", "model.log"), "."),
  );
}

function settings(runs) {
  const records = runs.map((run) => new Map(flatten(run.about)));
  const keys = [...new Set(records.flatMap((record) => [...record.keys()]))];
  const rows = keys.map((key) => {
    const values = records.map((record) => (record.has(key) ? stored(record.get(key)) : "–"));
    const differs = new Set(values).size > 1;
    return {
      differs,
      cells: [h("span.muted", key), ...values.map((value) => h(differs ? "mark" : "span", value))],
    };
  });
  rows.sort((a, b) => b.differs - a.differs);
  return table(
    ["Setting", ...runs.map(runLabel)],
    rows.map((row) => row.cells),
  );
}

function flatten(record, prefix = "") {
  return Object.entries(record).flatMap(([key, value]) =>
    value && typeof value === "object" && !Array.isArray(value)
      ? flatten(value, `${prefix}${key}.`)
      : [[prefix + key, value]],
  );
}
