// Shortcuts. An element with data-key is clicked by that key, and j and k walk those with data-item.

import { byId } from "./dom.js";
import { current, go, level } from "./route.js";

export function onKey(event) {
  if (event.ctrlKey || event.metaKey || (event.altKey && !"[]".includes(event.key)) || byId("help").open)
    return;
  if (event.target.matches("input:not([type=checkbox]), select")) {
    if (event.key === "Escape") byId("page").focus({ preventScroll: true });
    return;
  }
  if (event.key === "j" || event.key === "k") walk(event.key === "j" ? 1 : -1);
  else if (event.key === "/") find();
  else {
    const target = [...document.querySelectorAll("[data-key]")].find(
      (node) => node.dataset.key === event.key,
    );
    if (!target) return;
    target.click();
  }
  event.preventDefault();
}

// Focuses the page's own filter. On a run's page that has none, opens the search.
function find() {
  const route = current();
  if (!byId("find") && level(route) === "run") go({ tab: "search", page: undefined });
  else (byId("find") ?? byId("run-filter")).focus();
}

// Moves the focus to the next item, or with -1, to the previous one.
function walk(by) {
  const items = [...byId("page").querySelectorAll("[data-item]")];
  const at = items.indexOf(document.activeElement);
  items[Math.min(Math.max(at + by, 0), items.length - 1)]?.focus();
}
