// The table of a run's tasks: which were learned, lost, never solved or always solved.

import { h, svg } from "./dom.js";
import { apart, count, number, percent } from "./format.js";
import { form, input, NUMBER, select } from "./forms.js";
import { badge, damage, empty, item, notice, pageOf, paging, table } from "./parts.js";
import { api, link } from "./route.js";

// Each kind's label, tone and meaning.
const KINDS = {
  learned: [
    "Learned",
    "good",
    "Under half solved in the first third of its steps, and half or more in the last",
  ],
  lost: ["Lost", "bad", "Half or more solved in the first third of its steps, and under half in the last"],
  never: ["Never solved", "warn", "No rollout solved it"],
  always: ["Always solved", "plain", "Every rollout solved it"],
  mixed: ["Mixed", "plain", "Sometimes solved, and neither learned nor lost"],
};
const TREND = { width: 110, height: 22 };

// The changes to the address that lead to a task's page.
export const toTask = (task) => ({ task, step: undefined, group: undefined, rollout: undefined });

export function taskButton(task) {
  return task !== null && h("a.button", { href: link(toTask(task)), id: "to-task" }, "This task over time");
}

export async function taskTable([run], view, route) {
  const { by, solved, kind, find } = route;
  const page = pageOf(route.page);
  const data = await api("tasks", { run: run.id, split: route.split }, { by, solved, kind, find, page });
  if (data.split === null) {
    const advice = h("p", "Pass the groups to ", h("code", "model.log"), " to keep them.");
    return [damage(data.problems), empty("No rollouts are stored", advice)];
  }
  const options = (names) => names.map((name) => [name, name]);
  const latest = apart(data.tasks.map((task) => task.latest));
  const rows = data.tasks.map((row) => [
    h(
      "div.task-name",
      item(
        { ...toTask(row.task), split: data.split },
        `task-${row.task}`,
        h("div.task", row.title || "(no user message)"),
      ),
      h("span.muted.small.code", row.task),
    ),
    badge(...KINDS[row.kind]),
    trend(row.trend),
    percent(row.early),
    percent(row.late),
    latest(row.latest),
    number(row.steps),
    number(row.rollouts),
  ]);
  const columns = [
    "Task",
    "Kind",
    "Solved over time",
    "#Early",
    "#Late",
    `#Latest ${by ?? "reward"}`,
    "#Steps",
    "#Rollouts",
  ];
  return [
    form(
      input("Task", "find", find, { id: "find", placeholder: "Part of its text or id" }),
      select("Split", "split", options(data.splits), data.split),
      select("Solved if", "by", options(data.scores), by),
      input("is at least", "solved", solved, { ...NUMBER, placeholder: data.solved }),
      h("button", { id: "apply-button" }, "Apply"),
    ),
    damage(data.problems),
    h(
      "nav.stats.kinds",
      { "aria-label": "Kinds of task" },
      Object.entries(KINDS).map(([name, [label, tone, title]]) => {
        const href = link({ kind: name === kind ? undefined : name, page: undefined });
        const attributes = { href, title, id: `kind-${name}`, "aria-current": name === kind && "true" };
        return h("a.card", attributes, h("span.muted", label), h(`b.${tone}`, number(data.counts[name])));
      }),
    ),
    data.unknown > 0 &&
      notice(`This leaves out ${count(data.unknown, "rollout")} with no messages and no task id.`),
    rows.length ? table(columns, rows) : empty("No such task"),
    paging(page, data.page_size, data.total),
  ];
}

// A small bar for each stretch of a task's steps, as high as the share of its rollouts that solved the task.
function trend(shares) {
  const { width, height } = TREND;
  const pitch = Math.min(width / shares.length, 12);
  const bars = shares.map((share, index) => {
    const tall = Math.max(share * height, 1);
    return svg(share ? "rect" : "rect.none", {
      x: index * pitch,
      y: height - tall,
      width: pitch - 1,
      height: tall,
    });
  });
  const label = shares.map((share) => percent(share)).join(", ");
  return svg("svg.trend", { width, height, role: "img", "aria-label": label }, bars);
}
