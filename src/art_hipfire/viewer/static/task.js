// One task: its reward over time, and its rollouts at two steps side by side.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import { apart, count, extent, number } from "./format.js";
import { form, select } from "./forms.js";
import {
  badge,
  damage,
  freshLink,
  heading,
  item,
  notice,
  paged,
  pageOf,
  swatch,
  table,
  tabs,
} from "./parts.js";
import { rolloutBody } from "./rollout.js";
import { api, go, link } from "./route.js";
import { viewOf } from "./run.js";
import { tokenNotes, turnCards } from "./tokens.js";

const TABS = [
  [undefined, "Tokens"],
  ["conversation", "Conversation"],
];
const PAIRS_SHOWN = 8;

// A step and split, as the address's `a` and `b` have it.
export const visitKey = ({ step, split }) => `${step}:${split}`;
const visitName = ({ step, split }) => `Step ${step} · ${split}`;

export async function taskPage(route) {
  const { title, visits, problems } = await api("task", route);
  const [left, right] = chosenVisits(visits, route);
  const places = { a: left.step, a_split: left.split, b: right.step, b_split: right.split };
  const paired = await api("pairs", route, places);
  const index = Math.min(pageOf(route.pair), paired.pairs.length - 1);
  const rollouts = visits.reduce((sum, visit) => sum + visit.rollouts, 0);
  const steps = new Set(visits.map((visit) => visit.step)).size;
  const options = visits.map((visit) => [visitKey(visit), visitName(visit)]);
  return [
    heading(
      h("span.task", title || route.task),
      `Task ${route.task} · ${count(rollouts, "rollout")} at ${count(steps, "step")}`,
    ),
    damage([...new Set([...problems, ...paired.problems])]),
    rewardCurve(visits, left, route),
    form(select("Left", "a", options, visitKey(left)), select("Right", "b", options, visitKey(right))),
    index >= 0 && [
      pairTable(paired.pairs, index, [left, right], route),
      await sideBySide(paired.pairs[index], [left, right], route),
    ],
  ];
}

// Returns the visits that the address names. By default they are the first and the last of one split.
function chosenVisits(visits, { split, a, b }) {
  const bySplit = [split, ...visits.map((visit) => visit.split)];
  const own = [...new Set(bySplit)].map((name) => visits.filter((visit) => visit.split === name));
  const usual = own.find((found) => found.length > 1) ?? visits;
  const named = (key) => visits.find((visit) => visitKey(visit) === key);
  return [named(a) ?? usual[0], named(b) ?? usual.at(-1)];
}

function rewardCurve(visits, left, route) {
  const view = viewOf(route, [{ steps: extent(visits.map((visit) => visit.step)) }]);
  const lines = [...new Set(visits.map((visit) => visit.split))].map((split, index) => {
    const own = visits.filter((visit) => visit.split === split);
    return {
      index,
      name: split,
      steps: own.map((visit) => visit.step),
      values: own.map((visit) => visit.mean),
      bounds: own.map(({ low, high }) => [low, high]),
      notes: own.map(
        ({ rollouts, failed }) => count(rollouts, "rollout") + (failed ? `, ${failed} failed` : ""),
      ),
      open: (step) =>
        go({ a: visitKey(left), b: visitKey({ step, split }), pair: undefined, page: undefined }),
    };
  });
  const unzoom = { id: "unzoom", ...freshLink({ from: undefined, to: undefined }) };
  const help =
    "The mean, with a bar from the worst rollout to the best. Click a step to put it on the right.";
  return h(
    "section.card.chart",
    h(
      "header",
      h("div", h("h3", "Reward"), h("span.muted.small", help)),
      view.zoomed && h("a.button", unzoom, `Steps ${view.range.join("–")} ×`),
      h(
        "p.keys",
        lines.map(({ index, name }) => h("span", swatch(index), name)),
      ),
    ),
    chart("reward", lines, { ...view, smooth: 0 }),
  );
}

function pairTable(pairs, chosen, visits, route) {
  const [shown, paging] = paged([...pairs.keys()], PAIRS_SHOWN, { near: chosen, page: route.page });
  const reward = apart(pairs.flatMap(({ sides }) => sides.map((side) => side?.reward)));
  const rows = shown.map((index) => {
    const pair = pairs[index];
    const name = item({ pair: index }, `pair-${index}`, `Pair ${index}`);
    if (index === chosen) name.ariaCurrent = "true";
    return [
      name,
      ...pair.sides.map((side) =>
        side?.failure ? badge("failed", "bad", side.failure) : reward(side?.reward),
      ),
      pair.sides.every(Boolean) && badge(...(pair.same_seed ? ["same", "good"] : ["different", "plain"])),
      h("div.task", whereTheyPart(pair)),
    ];
  });
  const columns = ["Rewards", ...visits.map(({ step }) => `#Step ${step}`), "Noise", "First difference"];
  return [table(columns, rows), paging];
}

function whereTheyPart({ sides, parting }) {
  if (!sides.every(Boolean)) return "The other step has no rollout left to pair";
  if (sides.every((side) => !side.turn_count)) return "No tokens are stored";
  if (!parting) return "None: every token is the same";
  if (parting.part === "turn") return `Only one has turn ${parting.turn}`;
  const part = parting.part === "prompt" ? "prompt" : "sampled";
  return `Turn ${parting.turn}, ${part} token ${number(parting.index)}`;
}

async function sideBySide(pair, visits, route) {
  const hasTokens = pair.sides.some((side) => side?.turn_count);
  const tab = route.tab === "conversation" || !hasTokens ? "conversation" : undefined;
  const loadSide = async (side, at) => {
    if (!side) return null;
    const { step, split } = visits[at];
    const place = { run: route.run, step, split, group: side.group, rollout: side.rollout };
    const [data, tokens] = await Promise.all([api("rollout", place), !tab && api("tokens", place)]);
    return { place, data, tokens };
  };
  const sides = await Promise.all(pair.sides.map(loadSide));
  const reward = apart(sides.map((side) => side?.data.reward));
  const columns = sides.map((side, at) => {
    if (!side) return h("div.stack", h("h2", visitName(visits[at])), h("p.muted", "No rollout"));
    const { place, data, tokens } = side;
    const own = h(
      "a",
      { href: link({ ...place, task: undefined }) },
      `group ${place.group}, rollout ${place.rollout}`,
    );
    return h(
      "div.stack",
      h("h2", visitName(place), " · ", own, ` · reward ${reward(data.reward)}`),
      rolloutBody(data, tokens && turnCards(data.turns, tokens, pair.parting)),
    );
  });
  const both = h("div.pair", columns);
  const onclick = () => both.querySelector(".parting")?.scrollIntoView({ block: "center" });
  const withTokens = sides.find((side) => side?.tokens?.turns?.length);
  return [
    h(
      "div.toolbar",
      tabs("tab", hasTokens ? TABS : TABS.slice(1), tab),
      !tab && pair.parting && h("button", { onclick, id: "to-parting" }, "Go to the first difference"),
    ),
    pair.parting &&
      !pair.same_seed &&
      notice(
        "These two were sampled with different noise, so they may part by chance. ",
        h("code", "art.evaluate"),
        " gives checkpoints the same noise.",
      ),
    withTokens && tokenNotes(withTokens.tokens),
    both,
  ];
}
