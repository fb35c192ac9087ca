// The list of runs. A name opens a run, and its box adds it to the comparison.

import { byId, fill, h } from "./dom.js";
import { ago, alone } from "./format.js";
import { colour, freshLink } from "./parts.js";
import { current, go } from "./route.js";

const RUN_PAGE = Object.fromEntries(
  ["task", "step", "split", "group", "rollout", "page", "near", "at"].map((field) => [field, undefined]),
);

export function drawSidebar({ root, runs }) {
  const route = current();
  const chosen = [...new Set([route.run, ...route.vs])];
  const wanted = byId("run-filter").value.toLowerCase();
  const shown = runs.filter((run) => `${run.project}/${run.name}`.toLowerCase().includes(wanted));
  const projects = [...new Set(shown.map((run) => run.project))];
  const lists = projects.map((project) => [
    h("h3.role", project),
    shown.filter((run) => run.project === project).map((run) => entry(run, chosen, runs.length > 1)),
  ]);
  fill(byId("runs"), lists, !shown.length && h("p.muted", runs.length ? "No run matches" : "No runs yet"));
  fill(byId("root"), `Folder: ${root.split(/[\\/]/).at(-1)}`).title = root;
}

function entry(run, chosen, comparable) {
  const place = chosen.indexOf(run.id);
  const onchange = () => {
    const [first, ...vs] = place < 0 ? [...chosen, run.id] : chosen.filter((id) => id !== run.id);
    go({ ...RUN_PAGE, run: first, vs });
  };
  const box = h("input", {
    type: "checkbox",
    id: `compare-${run.id}`,
    title: "Compare",
    "aria-label": `Compare ${run.name}`,
    checked: place >= 0 && "",
    style: { "accent-color": colour(Math.max(place, 0)) },
    onclick: (event) => place === 0 && chosen.length === 1 && event.preventDefault(), // One run stays chosen.
    onchange,
  });
  const facts = run.error
    ? "cannot be read"
    : `step ${run.step}${run.reward === null ? "" : ` · reward ${alone(run.reward)}`}`;
  const attributes = {
    ...freshLink({ ...RUN_PAGE, run: run.id, vs: [], from: undefined, to: undefined }),
    id: `run-${run.id}`,
    title: `${run.id}, updated ${ago(run.updated)}`,
  };
  const damaged = run.problem && h("span.small.bad", { title: run.problem }, "model.json is damaged");
  return h(
    "div.run",
    { "aria-current": place === 0 && "true" },
    comparable && box,
    h("a", attributes, h("b", run.name), h(`span.small.${run.error ? "bad" : "muted"}`, facts), damaged),
  );
}
