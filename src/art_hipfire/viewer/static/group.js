// A group: its rollouts side by side.

import { h } from "./dom.js";
import { count, extent, mean, number, signed } from "./format.js";
import { message } from "./messages.js";
import { fields, heading, item, logs, paged, panel, segments, siblings } from "./parts.js";
import { api } from "./route.js";
import { remarks, tone, whySkipped } from "./step.js";

const ORDERS = [
  [undefined, "Best first"],
  ["worst", "Worst first"],
  ["sampled", "As sampled"],
];

export async function groupPage(route) {
  const { members, opening, details, count: total } = await api("group", route);
  const score = ([, member]) => member.reward ?? -Number.MAX_VALUE;
  const ordered = [...members.entries()];
  if (route.sort !== "sampled")
    ordered.sort((a, b) => (route.sort === "worst" ? 1 : -1) * (score(a) - score(b)));
  const [, widest] = extent(members.map((member) => Math.abs(member.advantage)));
  const [shown, paging] = paged(ordered, 48, route);
  const skipped = whySkipped(members);
  const facts = [
    count(members.length, "rollout"),
    `mean reward ${number(mean(members.map((member) => member.reward)))}`,
  ];
  return [
    heading(
      `Group ${route.group}`,
      [...facts, ...(skipped ? [`left out with the ${skipped}`] : [])].join(" · "),
      segments("Order", "sort", ORDERS, route.sort),
      siblings("group", Number(route.group), total),
    ),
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
      shown.map(([index, member]) => column(index, member, widest)),
    ),
    paging,
  ];
}

function column(index, member, widest) {
  const { reward, advantage } = member;
  const width = `${widest ? (50 * Math.abs(advantage)) / widest : 0}%`;
  const metrics = Object.entries(member.metrics).map(([key, value]) => `${key} ${number(value)}`);
  return h(
    "article.card.rollout",
    h(
      "header",
      item({ rollout: index }, `rollout-${index}`, `Rollout ${index}`),
      h("div", h("span.muted.small", "Reward"), h("b.reward", number(reward))),
      advantage !== null &&
        h("div", h("span.muted.small", "Advantage"), h(`b.advantage.${tone(advantage)}`, signed(advantage))),
    ),
    h("div.meter", h(`i.${tone(advantage)}`, { style: { width } })),
    h(
      "div.talk",
      member.failure && h("div.prose.code.failure", member.failure),
      member.messages.map((one) =>
        one.left_out ? h("p.gap", count(one.left_out, "more message")) : message(one),
      ),
    ),
    h(
      "footer",
      h("div.badges", remarks([member])),
      h("span.muted.small", [count(member.tokens, "token"), ...metrics].join(" · ")),
    ),
  );
}
