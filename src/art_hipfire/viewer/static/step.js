// A step: what it trained on, and its groups.

import { h } from "./dom.js";
import { alone, apart, capital, count, extent, mean, percent } from "./format.js";
import { mainMetrics } from "./metrics.js";
import {
  badge,
  damage,
  empty,
  fields,
  heading,
  item,
  notice,
  paged,
  pager,
  stats,
  table,
  tabs,
} from "./parts.js";
import { api } from "./route.js";
import { flag } from "./turn.js";

const MOST_METRICS = 4; // columns of the script's own metrics

export async function stepPage(route) {
  const data = await api("step", route);
  const logged = mainMetrics(data.own).filter(({ key }) => key in data.metrics);
  const metrics = Object.entries(data.metrics).sort(([a], [b]) => a.localeCompare(b));
  return [
    heading(
      `Step ${route.step}`,
      data.report && capital(data.report),
      pager("step", data.previous, data.next),
    ),
    route.step > (data.kept_step ?? Infinity) &&
      notice(`This step is discarded: the run was rewound to step ${data.kept_step}.`),
    stats(logged.map(({ title, key, format }) => [title, alone(data.metrics[key], format)])),
    data.split &&
      h(
        "div.toolbar",
        tabs(
          "split",
          data.splits.map((name) => [name, name]),
          data.split,
        ),
      ),
    damage(data.problems),
    (data.groups.length > 0 || !data.problems.length) && groups(data, route),
    metrics.length > 0 &&
      h(
        "details.card.panel",
        { id: "step-metrics" },
        h("summary", count(metrics.length, "metric")),
        fields(Object.fromEntries(metrics)),
      ),
  ];
}

function groups({ groups, split }, route) {
  if (!groups.length) {
    return empty(
      "No rollouts are stored for this step",
      h("p", "Pass the groups to ", h("code", "model.log"), " to keep them."),
    );
  }
  const range = extent(groups.flatMap((group) => group.members.map((member) => member.reward)));
  const [shown, paging] = paged([...groups.keys()], 50, route);
  const names = [...new Set(groups.flatMap((group) => Object.keys(group.metrics)))]
    .filter((name) => name !== "duration")
    .slice(0, MOST_METRICS);
  const column = (value, format) => {
    const write = apart(
      shown.map((index) => value(groups[index])),
      format,
    );
    return (group) => write(value(group));
  };
  const figures = [
    column(({ members }) => mean(members.map((member) => member.reward))),
    ...names.map((name) => column(({ metrics }) => metrics[name])),
    column(({ members }) => mean(members.map((member) => (member.failure ? 1 : 0))), percent),
  ];
  const rows = shown.map((index) => {
    const { title, titles, members } = groups[index];
    return [
      item({ split, group: index }, `group-${index}`, `Group ${index}`),
      h("div.task", { title }, titles > 1 && h("span.muted", `${titles} tasks, such as: `), title),
      members.length,
      ...figures.map((figure) => figure(groups[index])),
      strip(members, range),
      h("div.badges", remarks(members)),
    ];
  });
  const scale = range[0] < range[1] ? `Rewards, ${range.map(apart(range)).join(" to ")}` : "Rewards";
  const numbers = ["Rollouts", "Reward", ...names, "Failed"].map((name) => `#${name}`);
  return [table(["Group", "Task", ...numbers, scale, ""], rows), paging];
}

// Draws a group's rewards as dots on the step's common scale.
function strip(members, [low, high]) {
  const dots = members
    .filter((member) => member.reward !== null)
    .map(({ reward, advantage }) => {
      const left = `${high > low ? (100 * (reward - low)) / (high - low) : 50}%`;
      return h(`i.${tone(advantage)}`, { style: { left }, title: alone(reward) });
    });
  return h("div.strip", dots);
}

export const tone = (advantage) => (advantage > 0 ? "good" : advantage < 0 ? "bad" : "plain");

// Why none of the rollouts was trained on, if they were offered for training.
export const whySkipped = (members) =>
  !members.some((member) => member.advantage !== null && !member.skipped) &&
  members.find((member) => member.skipped)?.skipped;

// Returns badges for whatever is unusual about these rollouts.
export function remarks(members) {
  const sum = (field) => members.reduce((total, member) => total + member[field], 0);
  const failed = members.filter((member) => member.failure).length;
  const skipped = whySkipped(members);
  return [
    skipped && badge("not trained", "plain", `Left out with the ${skipped}`),
    failed > 0 && badge(members.length > 1 ? `${failed} failed` : "failed", "bad"),
    sum("rebuilt") > 0 && badge(`${sum("rebuilt")} rebuilt`, "warn", "Turns whose history was rebuilt"),
    sum("hidden_calls") > 0 && badge(count(sum("hidden_calls"), "hidden call"), "unseen"),
    [...new Set(members.flatMap((member) => member.flags))].map(flag),
  ];
}
