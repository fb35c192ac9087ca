// The address holds all that a page shows, so that any of them can be linked to.

const LEVELS = ["run", "task", "step", "group", "rollout"]; // An address has a task or a step, never both.
// What belongs to one level and is dropped on leaving it. The rest, such as the zoom, goes along.
const LOCAL = ["tab", "find", "page", "near", "at", "kind", "a", "b", "pair"];
const shown = new Map(); // by place, the address with which that page was last on screen

// Returns the fields of the address. `vs` lists the runs that are compared with `run`.
export function current() {
  const query = new URLSearchParams(location.hash.slice(1));
  return { ...Object.fromEntries(query), vs: query.getAll("vs") };
}

// Returns the kind of page that a route names.
export const level = (route) => LEVELS.findLast((name) => route[name] !== undefined);

// Returns a value that is the same for all addresses of one page, whatever its tab or zoom.
export function placeOf(route) {
  const split = route.group === undefined ? undefined : route.split;
  return JSON.stringify([split, ...LEVELS.map((name) => route[name])]);
}

// Notes the current page's tab, filter and page, to which `linkUp` returns.
export const remember = () => shown.set(placeOf(current()), current());

// A link to the current page with some fields changed. `undefined` removes one.
export function link(changes) {
  const from = current();
  const to = { ...from, ...changes };
  if (level(to) !== level(from)) for (const name of LOCAL) to[name] = changes[name];
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(to)) {
    for (const one of [value].flat()) if (one !== undefined && one !== null) query.append(name, one);
  }
  return `#${query.toString().replaceAll("%2F", "/")}`;
}

// A link to an enclosing level, such as the step of the current rollout, as that was last on screen.
// If it never was, `near` asks for the page of its list that has the current item.
export function linkUp(name) {
  const route = current();
  const below = LEVELS.slice(LEVELS.indexOf(name) + 1);
  const changes = Object.fromEntries(below.map((key) => [key]));
  const earlier = shown.get(placeOf({ ...route, ...changes }));
  if (name === "run") changes.split = earlier?.split;
  if (earlier) for (const key of LOCAL) changes[key] = earlier[key];
  else changes.near = route[below.find((key) => key !== "task")];
  return link(changes);
}

// Navigates, with a new entry in the browser's history.
export function go(changes) {
  location.hash = link(changes);
}

// Changes the address without a redraw or a history entry.
export function note(changes) {
  history.replaceState(null, "", link(changes));
  remember();
}

// An error that the server reported, as opposed to a lost connection.
export class Refusal extends Error {}

// Fetches one of the server's routes. It gets the place that `route` names, and any `more` fields.
export async function api(name, route = {}, more = {}) {
  const place = Object.fromEntries([...LEVELS, "split"].map((key) => [key, route[key]]));
  const given = Object.entries({ ...place, ...more }).filter(([, value]) => (value ?? null) !== null);
  const response = await fetch(`api/${name}?${new URLSearchParams(given)}`);
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Refusal(body.error ?? `The viewer failed with status ${response.status}. Its terminal says why.`);
}
