// Draws the page that the address names, and draws it again when its runs change on disk.

import { dropOldCharts, isDragging } from "./chart.js";
import { byId, fill, h, hideTip, visible } from "./dom.js";
import { ago } from "./format.js";
import { groupPage } from "./group.js";
import { onKey } from "./keys.js";
import { empty, longName } from "./parts.js";
import { rolloutPage } from "./rollout.js";
import { api, current, level, linkUp, note, placeOf, Refusal, remember } from "./route.js";
import { runPage } from "./run.js";
import { drawSidebar } from "./sidebar.js";
import { stepPage } from "./step.js";
import { taskPage } from "./task.js";

const PAGES = { run: runPage, task: taskPage, step: stepPage, group: groupPage, rollout: rolloutPage };
const POLL_MS = 2000;

let listing = null;
let newest = 0; // Numbers the draws, so that a slow page cannot replace one that was asked for later.
let drawn = { place: null, stamps: null, failed: false };
const visited = new Map(); // where each page was scrolled to, and what had the focus

// Returns a value that changes when a run on the page changes on disk.
function stampsOf(route) {
  const shown = listing.runs.filter((run) => run.id === route.run || route.vs.includes(run.id));
  return JSON.stringify(route.run === undefined ? listing.runs.length : shown.map((run) => run.stamp));
}

// Loads and draws the current page, keeping its scroll position, focus and open panels.
async function draw() {
  if (!listing) return;
  if (current().run === undefined && listing.runs.length) {
    const rank = (run) => (run.error ? 0 : run.updated);
    note({ run: listing.runs.reduce((a, b) => (rank(b) > rank(a) ? b : a)).id });
  }
  const route = current();
  const ticket = ++newest;
  const page = byId("page");
  const next = { place: placeOf(route), tab: route.tab, stamps: stampsOf(route), failed: false };
  page.ariaBusy = "true";
  let content;
  try {
    content = route.run === undefined ? noRuns() : await PAGES[level(route)](route, listing.runs);
  } catch (error) {
    next.failed = error instanceof Refusal ? "refused" : "lost";
    content = failure(error, route);
  }
  if (ticket !== newest) return;
  const state = {
    top: page.scrollTop,
    focus: document.activeElement.id,
    open: [...page.querySelectorAll("details[id][open]")],
  };
  const caret = document.activeElement.selectionStart;
  const onItem = document.activeElement.matches("[data-item]");
  visited.set(drawn.place, state);
  fill(page, content);
  remember();
  drawTrail(route);
  drawSidebar(listing);
  dropOldCharts();
  hideTip();
  for (const { id } of state.open) byId(id)?.setAttribute("open", "");
  // On a page that is new, a control such as Next keeps the focus.
  const restored = visited.get(next.place) ?? { top: 0, focus: onItem ? "" : state.focus };
  const opensSearch = route.tab === "search" && drawn.tab !== "search" && next.place === drawn.place;
  const focus = byId(opensSearch && !state.focus.startsWith("tab-") ? "find" : restored.focus) ?? page;
  focus.focus({ preventScroll: true });
  if (focus.type === "search" && caret) focus.setSelectionRange(caret, caret);
  page.scrollTop = restored.top;
  if (route.rollout && !visited.has(next.place))
    page.querySelector("mark")?.scrollIntoView({ block: "center" });
  page.ariaBusy = "false";
  drawn = next;
}

// Draws the breadcrumbs and sets the window's title.
function drawTrail(route) {
  const names = {
    run: listing.runs.find((run) => run.id === route.run)?.name ?? route.run,
    task: `Task ${route.task}`,
    step: `Step ${route.step}`,
    group: `${route.split} group ${route.group}`,
    rollout: `Rollout ${route.rollout}`,
  };
  const levels = Object.keys(names).filter((name) => route[name] !== undefined);
  const links = levels.map((name, index) =>
    index === levels.length - 1
      ? h("b", { "aria-current": "page" }, longName(names[name]))
      : h("a", { href: linkUp(name), "data-key": index === levels.length - 2 && "u" }, longName(names[name])),
  );
  fill(byId("trail"), links);
  document.title = visible([...levels.map((name) => names[name]).reverse(), "art-hipfire"].join(" · "));
}

function noRuns() {
  return empty(
    "No runs here yet",
    h("p", "Watching ", h("code", listing.root), ". A run appears as soon as a script registers its model."),
    h("p", "To look elsewhere, run ", h("code", "art-hipfire view PATH"), "."),
  );
}

function failure(error, route) {
  const back = level(route) === "run" ? ["#", "Open the latest run"] : [linkUp("run"), "Back to the run"];
  const reason =
    error instanceof Refusal ? error.message : `It did not load: ${error.message}. It will be tried again.`;
  return empty(
    "This page cannot be shown",
    h("p", { role: "alert" }, reason),
    h("a.button", { href: back[0] }, back[1]),
  );
}

function setStatus(kind, text) {
  if (byId("status").className !== kind) fill(byId("status"), text).className = kind;
}

async function refresh() {
  const before = JSON.stringify(listing);
  try {
    listing = await api("runs");
  } catch {
    return setStatus("offline", "Not connected, retrying");
  }
  setStatus("live", "Live");
  for (const node of document.querySelectorAll("time")) fill(node, ago(node.dataset.at));
  const route = current();
  // A group, a rollout or a task's pair is being read, and does not change as the run goes on.
  const follows = ["run", "step", undefined].includes(level(route)) || drawn.failed;
  const moved = stampsOf(route) !== drawn.stamps && follows;
  const busy = isDragging() || document.querySelector("[aria-busy=true], [data-edited], select:focus");
  if (!busy && (drawn.place === null || drawn.failed === "lost" || moved)) await draw();
  else if (JSON.stringify(listing) !== before) {
    const focus = byId("runs").contains(document.activeElement) && document.activeElement.id;
    drawSidebar(listing);
    if (focus) byId(focus)?.focus();
  }
}

async function poll() {
  try {
    if (!document.hidden || !listing) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme);
}

addEventListener("hashchange", draw);
addEventListener("keydown", onKey);
byId("theme").onclick = switchTheme;
byId("help-button").onclick = () => byId("help").showModal();
byId("help-close").onclick = () => byId("help").close();
byId("run-filter").oninput = () => listing && drawSidebar(listing);
poll();
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
