// A group: its rollouts side by side.

import { h } from "./dom.js";
import { alone, apart, count, extent, mean, signed } from "./format.js";
import { message } from "./messages.js";
import { damage, fields, heading, item, logs, paged, panel, segments, siblings } from "./parts.js";
import { api } from "./route.js";
import { remarks, tone, whySkipped } from "./step.js";
import { taskButton } from "./tasks.js";

const ORDERS = [
  [undefined, "Best first"],
  ["worst", "Worst first"],
  ["sampled", "As sampled"],
];

// Returns the numbers of a group's rollouts in the order of its cards.
export function inOrder(rewards, sort) {
  const order = [...rewards.keys()];
  const score = (index) => rewards[index] ?? -Number.MAX_VALUE;
  return sort === "sampled"
    ? order
    : order.sort((a, b) => (sort === "worst" ? 1 : -1) * (score(a) - score(b)));
}

export async function groupPage(route) {
  const { members, opening, details, task, problems, count: total } = await api("group", route);
  const rewards = members.map((member) => member.reward);
  const advantages = members.map((member) => member.advantage);
  const formats = {
    reward: apart(rewards),
    advantage: apart(advantages, signed),
    metric: (key) => apart(members.map((member) => member.metrics[key])),
  };
  const [, widest] = extent(members.map((member) => Math.abs(member.advantage)));
  const [shown, paging] = paged(inOrder(rewards, route.sort), 48, route);
  const skipped = whySkipped(members);
  const facts = [count(members.length, "rollout"), `mean reward ${alone(mean(rewards))}`];
  return [
    heading(
      `Group ${route.group}`,
      [...facts, ...(skipped ? [`left out with the ${skipped}`] : [])].join(" · "),
      segments("Order", "sort", ORDERS, route.sort),
      taskButton(task),
      siblings("group", Number(route.group), [...Array(total).keys()]),
    ),
    damage(problems),
    h(
      "div.panels",
      panel(
        "Every rollout begins with",
        opening.length > 0 &&
          h(
            "div.talk.inline",
            opening.map((one) => message(one, null, 400)),
          ),
      ),
      panel("Metadata and metrics", fields({ ...details.metadata, ...details.metrics })),
      panel("Logs", logs(details.logs)),
    ),
    h(
      "div.rollouts",
      shown.map((index) => column(index, members[index], widest, formats)),
    ),
    paging,
  ];
}

function column(index, member, widest, formats) {
  const { reward, advantage } = member;
  const width = `${widest ? (50 * Math.abs(advantage)) / widest : 0}%`;
  const metrics = Object.entries(member.metrics).map(
    ([key, value]) => `${key} ${formats.metric(key)(value)}`,
  );
  return h(
    "article.card.rollout",
    h(
      "header",
      item({ rollout: index }, `rollout-${index}`, `Rollout ${index}`),
      h("div", h("span.muted.small", "Reward"), h("b.reward", formats.reward(reward))),
      advantage !== null &&
        h(
          "div",
          h("span.muted.small", "Advantage"),
          h(`b.advantage.${tone(advantage)}`, formats.advantage(advantage)),
        ),
    ),
    h("div.meter", h(`i.${tone(advantage)}`, { style: { width } })),
    h(
      "div.talk",
      member.messages.map((one) =>
        one.left_out ? h("p.gap", count(one.left_out, "more message")) : message(one),
      ),
      member.failure && h("div.prose.code.failure", member.failure),
    ),
    h(
      "footer",
      h("div.badges", remarks([member])),
      h("span.muted.small", [count(member.tokens, "token"), ...metrics].join(" · ")),
    ),
  );
}
