// A run's evaluations: means, pass rates and paired differences, each with its 95% interval.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import { alone, apart, count, extent, number, percent, signed } from "./format.js";
import { badge, empty, paged, table } from "./parts.js";
import { go, link } from "./route.js";
import { visitKey } from "./task.js";
import { toTask } from "./tasks.js";

const PAGE_SIZE = 5;

const boundsOf = ({ low, high }) => (low === null || high === null ? [] : [low, high]);
const metricName = (name) => (name === "exception_rate" ? "failure rate" : name);

// The card with the evaluated reward by step, or nothing if no run has any.
export function evaluationCurve(runs, view) {
  const lines = [];
  for (const run of runs) {
    const bySplit = new Map();
    for (const { logged, metrics } of run.evaluations.flatMap((one) => one.checkpoints)) {
      if (!bySplit.has(logged.split)) bySplit.set(logged.split, new Map());
      if (metrics.reward) bySplit.get(logged.split).set(logged.step, metrics.reward.mean);
    }
    for (const [split, means] of [...bySplit].sort(([a], [b]) => a.localeCompare(b))) {
      const steps = [...means.keys()].sort((a, b) => a - b);
      const estimates = steps.map((step) => means.get(step));
      lines.push({
        index: runs.length > 1 ? run.index : lines.length,
        name: runs.length > 1 ? `${run.name}, ${split}` : split,
        steps,
        values: estimates.map((mean) => mean.value),
        bounds: estimates.map(boundsOf),
        notes: estimates.map((mean) => interval(mean)),
        open: (step) => go({ run: run.id, vs: view.runs.filter((id) => id !== run.id), step, split }),
      });
    }
  }
  if (!lines.length) return null;
  const [{ steps, values }] = lines;
  const latest = values[steps.findLastIndex((step) => step >= view.range[0] && step <= view.range[1])];
  return h(
    "section.card.chart",
    { "data-metric": "evaluation" },
    h(
      "header",
      h("div", h("h3", "Evaluation"), h("span.muted.small", "reward, with its 95% interval")),
      runs.length === 1 && h("b", { title: "The latest value in view" }, alone(latest)),
    ),
    chart("evaluation", lines, { ...view, smooth: 0 }),
  );
}

export function evaluations([run], view, route) {
  if (!run.evaluations.length)
    return empty("No evaluations yet", h("p", "Each call to ", h("code", "art.evaluate"), " appears here."));
  const [shown, paging] = paged([...run.evaluations.keys()].reverse(), PAGE_SIZE, route, [
    "‹ Later",
    "Earlier ›",
  ]);
  return [shown.map((index) => evaluation(run.evaluations[index])), paging];
}

function evaluation({ split, seed, samples, tasks, checkpoints, comparisons, recorded_at }) {
  const facts = [split, `${count(tasks, "task")} × ${count(samples, "sample")}`, `seed ${seed}`];
  const comparing = (label) => comparisons.find((one) => one.after === label);
  const columns = ["Mean and 95% interval"];
  for (const { label, logged } of checkpoints) {
    columns.push(h("a", { href: link(logged), "data-item": "" }, label));
    if (comparing(label)) columns.push(`Change from ${comparing(label).before}`);
  }
  const rows = figures(checkpoints, samples).map(({ name, label, pick, format, isMean }) => {
    const estimates = checkpoints.map(({ metrics }) =>
      Object.hasOwn(metrics, name) ? pick(metrics[name]) : undefined,
    );
    const values = estimates.map((one) => one?.value);
    const write = apart(values, format);
    const cells = checkpoints.flatMap(({ label }, at) => {
      const own = estimate(estimates[at], write);
      if (!comparing(label)) return [own];
      return [own, isMean && change(comparing(label).metrics[name]?.mean, name)];
    });
    return [h(isMean ? "b" : "span.muted.rate", label), ...cells];
  });
  return h(
    "section.stack.evaluation",
    h(
      "div",
      h("h2", checkpoints.map(({ label }) => label).join(" · ")),
      h("p.muted", [...facts, new Date(recorded_at).toLocaleString()].join(" · ")),
    ),
    table(columns, rows),
    h("div.badges", checkpoints.map(failures)),
    checkpoints.some(leavesOutFailures) &&
      h(
        "p.muted",
        "The means leave out rollouts that raised. A change's interval allows for any score that they might have had.",
      ),
    comparisons.map((comparison) => movers(comparison, checkpoints)),
  );
}

// Returns the table's rows: each metric's mean, and if it has a threshold, its pass rates at the largest k.
function figures(checkpoints, samples) {
  const summaries = new Map(checkpoints.flatMap(({ metrics }) => Object.entries(metrics)));
  const rank = (name) => (name === "reward" ? 0 : name === "exception_rate" ? 2 : 1);
  return [...summaries]
    .sort(([a], [b]) => rank(a) - rank(b))
    .flatMap(([name, { threshold }]) => {
      const format = name === "exception_rate" ? percent : number;
      const mean = { name, label: metricName(name), pick: (one) => one.mean, format, isMean: true };
      if (threshold === null || name === "exception_rate") return [mean];
      const rate = (label, field, k) => {
        const pick = (one) => one[field][k];
        return { name, label: `${label}${k} of ${name} ≥ ${alone(threshold)}`, pick, format: percent };
      };
      const always = samples > 1 ? [rate("pass^", "pass_all", samples)] : [];
      return [mean, rate("pass@", "pass_at", samples), ...always];
    });
}

function interval(estimate, format = number) {
  const bounds = boundsOf(estimate);
  return bounds.length ? `${format(bounds[0])} to ${format(bounds[1])}` : "no interval";
}

function estimate(found, format) {
  return found
    ? h("div.estimate", h("b", format(found.value)), h("span.muted.small", interval(found, format)))
    : "–";
}

// A paired difference, with its interval drawn around a line at 0. Only one that excludes 0 has a colour.
function change(found, name) {
  if (!found) return "–";
  const bounds = boundsOf(found);
  const [low, high] = bounds.length ? bounds : [found.value, found.value];
  const [, reach] = extent([Math.abs(low), Math.abs(high)]);
  const place = (value) => `${reach ? 50 + (50 * value) / reach : 50}%`;
  const clear = bounds.length > 0 && (low > 0 || high < 0);
  // Whether more of one of the script's metrics is better, only the script knows.
  const better = { reward: low > 0, exception_rate: high < 0 }[name];
  const tone = !clear ? "muted" : better === true ? "good" : better === false ? "bad" : "accent";
  const format = name === "exception_rate" ? (value) => (value > 0 ? "+" : "") + percent(value) : signed;
  const span = h("i", { style: { left: place(low), right: `calc(100% - ${place(high)})` } });
  return h(
    `div.change.${tone}`,
    estimate(found, format),
    h("div.range", span, h("u", { style: { left: place(found.value) } })),
  );
}

function leavesOutFailures({ rollouts, failures, metrics }) {
  return Object.keys(failures).length > 0 && (metrics.reward?.rollouts ?? 0) < rollouts;
}

function failures({ label, rollouts, failures }) {
  return Object.entries(failures).map(([type, failed]) =>
    badge(`${label}: ${number(failed)} of ${count(rollouts, "rollout")} raised ${type}`, "bad"),
  );
}

// The tasks whose reward moved most and those that failed more often. Each links to its two steps.
function movers({ before, after, metrics }, checkpoints) {
  const [a, b] = [before, after].map((label) =>
    visitKey(checkpoints.find((one) => one.label === label).logged),
  );
  const list = ({ count: total, tasks }, verb, tone) => {
    const links = tasks.map(({ task, title }) =>
      h("a.task", { href: link({ ...toTask(task), a, b }), title: task }, title || task),
    );
    return h(
      "section.card.panel",
      h(
        total ? `h3.${tone}` : "h3",
        `${count(total, "task")} ${verb}`,
        h("span.muted", ` from ${before} to ${after}`),
      ),
      links,
      total > tasks.length &&
        h("p.muted.small", `and ${number(total - tasks.length)} more, which moved less`),
    );
  };
  const failing = metrics.exception_rate.better; // "better" lists the tasks whose value rose.
  return h(
    "div.panels",
    metrics.reward && list(metrics.reward.better, "got better", "good"),
    metrics.reward && list(metrics.reward.worse, "got worse", "bad"),
    failing.count > 0 && list(failing, "failed more often", "bad"),
  );
}
