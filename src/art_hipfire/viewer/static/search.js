// The search across all of a run's steps. Its results fill in as the server works back from the last step.

import { chart, dropOldCharts } from "./chart.js";
import { fill, h } from "./dom.js";
import { apart, count, number, percent } from "./format.js";
import { form, input, NUMBER, select } from "./forms.js";
import { badge, damage, empty, item, notice, pageOf, paging, swatch, table } from "./parts.js";
import { api, go, link } from "./route.js";

const PAGE_SIZE = 25;
const FIELDS = ["q", "sampled", "tool", "failed", "exception", "finish", "min", "max", "within"];
const ANY = ["", "Any"];
const PLACES = [
  ["", "Anywhere"],
  ["1", "Sampled turns"],
];
const OUTCOMES = [ANY, ["1", "Raised"], ["0", "Finished"]];
const FINISH_REASONS = [ANY, ...["stop", "tool_calls", "length", "aborted"].map((name) => [name, name])];

export async function search([run], view, route) {
  const page = pageOf(route.page);
  const [first, last] = route.at ? [route.at, route.at] : view.zoomed ? view.range : [];
  const found = { counts: [], matches: [], problems: [], listed: 0, below: undefined };

  const fetchSlice = async () => {
    const { q: text, sampled, tool, failed, exception, finish, min, max, within: split } = route;
    const query = { text, sampled, tool, failed, exception, finish, min, max, split, first, last };
    const slice = await api(
      "search",
      { run: run.id },
      {
        ...query,
        below: found.below,
        skip: Math.max(page * PAGE_SIZE - found.listed, 0),
        limit: PAGE_SIZE - found.matches.length,
      },
    );
    for (const name of ["counts", "matches", "problems"]) slice[name] = found[name].concat(slice[name]);
    Object.assign(found, slice, { listed: found.listed + slice.listed });
  };

  const [summary, list, pages] = [h("div.stack"), h("div"), h("div")];
  const results = h("div.stack", { id: "results" }, summary, list, pages);
  let drawnMatches = -1;
  const draw = () => {
    results.ariaBusy = String(found.below !== null);
    fill(summary, damage(found.problems), frequency(found, view, route));
    // The list is left alone while it is the same, since a click or the focus may be on it.
    if (found.matches.length !== drawnMatches || !drawnMatches) fill(list, matches(found, route));
    drawnMatches = found.matches.length;
    fill(pages, paging(page, PAGE_SIZE, found.listed, ["‹ Later", "Earlier ›"]));
  };

  const fetchRest = async () => {
    // The results join the document only after this function's caller has returned.
    await new Promise((resume) => setTimeout(resume));
    while (found.below !== null && results.isConnected) {
      await fetchSlice();
      draw();
      if (results.isConnected) dropOldCharts();
    }
  };

  await fetchSlice();
  draw();
  fetchRest().catch((error) => {
    results.ariaBusy = "false";
    summary.prepend(notice(`The search stopped before its end: ${error.message}`));
  });
  return [filters(found.splits, route), results];
}

function filters(splits, route) {
  const cleared = Object.fromEntries([...FIELDS, "at", "page"].map((name) => [name, undefined]));
  const text = {
    id: "find",
    maxlength: 500,
    placeholder: "In messages, calls, results, logs and exceptions",
  };
  return form(
    h("div.wide", input("Text", "q", route.q, text), select("Where", "sampled", PLACES, route.sampled)),
    input("Tool called", "tool", route.tool, { maxlength: 500 }),
    input("Exception", "exception", route.exception, { maxlength: 500 }),
    select("Outcome", "failed", OUTCOMES, route.failed),
    select("Finish reason", "finish", FINISH_REASONS, route.finish),
    input("Reward from", "min", route.min, NUMBER),
    input("Reward to", "max", route.max, NUMBER),
    select("Split", "within", [ANY, ...splits.map((name) => [name, name])], route.within),
    h("button.primary", { id: "search-button" }, "Search"),
    FIELDS.some((name) => route[name]) && h("a.button", { href: link(cleared) }, "Clear"),
  );
}

// The card with the share of each step's rollouts that match.
function frequency({ counts, splits, steps, steps_left }, view, route) {
  const sum = (column) => counts.reduce((total, row) => total + row[column], 0);
  const lines = splits
    .toSorted((a, b) => (b === "train") - (a === "train"))
    .map((name, index) => {
      const own = counts.filter(([, split]) => split === name).reverse();
      return {
        index,
        name,
        steps: own.map(([step]) => step),
        values: own.map(([, , matched, total]) => matched / total),
        notes: own.map(([, , matched, total]) => `${number(matched)} of ${count(total, "rollout")}`),
        open: (at) => go({ at, page: undefined }),
      };
    })
    .filter((line) => line.steps.length);
  const progress = steps_left
    ? `Searching: ${number(steps - steps_left)} of ${count(steps, "step")} so far`
    : "The share of each step's rollouts. Click a step to list only its matches.";
  const allSteps = link({ at: undefined, page: undefined });
  return h(
    "section.card.chart",
    h(
      "header",
      h(
        "div",
        h("h3", `${number(sum(2))} of ${count(sum(3), "rollout")} match`),
        h("span.muted.small", progress),
      ),
      route.at && h("a.button", { href: allSteps, id: "all-steps" }, `Step ${route.at} ×`),
      h(
        "p.keys",
        lines.map(({ index, name }) => h("span", swatch(index), name)),
      ),
    ),
    chart("matches", lines, view, percent),
  );
}

function matches({ matches, below }, route) {
  if (!matches.length) {
    const narrowed = route.at || route.from || route.page;
    return below === null && empty(narrowed ? "No rollout matches here" : "No rollout matches");
  }
  const reward = apart(matches.map((match) => match.reward));
  const rows = matches.map((match) => {
    const { step, split, group, rollout, title, failure, excerpt } = match;
    const place = { step, split, group, rollout };
    return [
      [
        item(place, `match-${Object.values(place).join("-")}`, `Step ${step}`),
        h("div.muted.small", `${split} group ${group}, rollout ${rollout}`),
      ],
      reward(match.reward),
      [
        h(`div.task${excerpt ? ".muted.small" : ""}`, { title }, title),
        excerpt &&
          h(
            "div.excerpt",
            badge(excerpt.place),
            excerpt.before,
            h("mark.found", excerpt.match),
            excerpt.after,
          ),
        failure && excerpt?.place !== "exception" && h("div.excerpt.failure", failure),
      ],
    ];
  });
  return h("div.matches", table(["Rollout", "#Reward", route.q ? "Task and match" : "Task"], rows));
}
