// One rollout, as a conversation or as tokens.

import { h } from "./dom.js";
import { apart, count, signed, stored } from "./format.js";
import { inOrder } from "./group.js";
import { message } from "./messages.js";
import { damage, empty, fields, heading, logs, panel, prose, siblings, stats, tabs } from "./parts.js";
import { api } from "./route.js";
import { tone } from "./step.js";
import { taskButton } from "./tasks.js";
import { tokenView } from "./tokens.js";
import { badges, rebuilt, summary } from "./turn.js";

const TABS = [
  [undefined, "Conversation"],
  ["tokens", "Tokens"],
];

export async function rolloutPage(route) {
  const tab = route.tab === "tokens" ? "tokens" : undefined;
  const [data, tokens] = await Promise.all([api("rollout", route), tab && api("tokens", route)]);
  const facts = [count(data.turn_count, "turn"), count(data.tokens, "sampled token")];
  if (data.skipped) facts.push(`left out with the ${data.skipped}`);
  const reward = apart(data.rewards);
  return [
    heading(
      `Rollout ${route.rollout}`,
      facts.join(" · "),
      taskButton(data.task),
      siblings("rollout", Number(route.rollout), inOrder(data.rewards, route.sort)),
    ),
    damage([...data.problems, ...(tokens?.problems ?? [])]),
    h("div.toolbar", tabs("tab", TABS, tab)),
    h(
      "div.split",
      h("div.stack", rolloutBody(data, tokens && tokenView(data.turns, tokens))),
      h(
        "aside.stack",
        stats([
          ["Reward", reward(data.reward)],
          ["Advantage", h(`span.${tone(data.advantage)}`, signed(data.advantage))],
        ]),
        panel("Metrics", fields(data.metrics)),
        panel("Metadata", fields(data.metadata)),
        data.teacher_context && panel("Teacher's context", prose(stored(data.teacher_context))),
        panel("Logs", logs(data.logs)),
        panel("Tools", data.tools?.length > 0 && data.tools.map(tool)),
      ),
    ),
  ];
}

// A rollout's conversations, or else the `tokens` that are given, and then its exception.
export function rolloutBody(data, tokens) {
  const sampled = !data.exception || data.turns.length > 0;
  return [sampled && (tokens || conversations(data)), data.exception && failure(data.exception)];
}

function failure({ type, message, traceback }) {
  return panel(`The rollout raised ${type}`, [prose(message, ".failure"), prose(traceback, ".code")]);
}

function tool(schema) {
  const name = stored(schema?.function?.name ?? schema?.name ?? "unnamed");
  return h("details", h("summary.code", name), prose(JSON.stringify(schema, null, 2), ".code.small"));
}

function conversations({ conversations, unlisted, turns }) {
  const draw = (one) => {
    const turn = turns[one.turn];
    const footer =
      turn &&
      h("footer", badges(turn), h("span.muted.small", `Turn ${one.turn}: ${summary(turn)}`), rebuilt(turn));
    const node = message(one, footer);
    Object.assign(node, { tabIndex: -1 }).dataset.item = "";
    return node;
  };
  return [
    conversations.map((messages, index) => [
      index > 0 && h("h2", `Additional history ${index}`),
      messages.length ? h("div.card.talk.inline.whole", messages.map(draw)) : empty("No messages are stored"),
    ]),
    unlisted.length > 0 && [
      h("h2", "Other sampled turns"),
      h("p.muted", "The messages above leave these out. The token view has their prompts."),
      h("div.card.talk.inline.whole", unlisted.map(draw)),
    ],
  ];
}
