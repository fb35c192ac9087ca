// Pieces that several pages share.

import { fill, h } from "./dom.js";
import { count, number, stored } from "./format.js";
import { current, link } from "./route.js";

export const NAMED_COLOURS = 6;
const MOST_PROBLEMS = 3;
const NAME_TAIL = 10; // A name that does not fit keeps this many of its last characters.

// Later lines turn by the golden angle, so no hue comes twice. They are dashed, and their swatches are rings.
export function colour(index) {
  if (index < NAMED_COLOURS) return `var(--series-${index})`;
  return `oklch(0.62 0.21 ${(22 + (index - NAMED_COLOURS) * 137.508) % 360})`;
}

export function swatch(index) {
  return h(`span.swatch${index < NAMED_COLOURS ? "" : ".later"}`, { style: { "--colour": colour(index) } });
}

export const badge = (text, tone = "plain", title = null) => h(`span.badge.${tone}`, { title }, text);
export const notice = (...children) => h("div.notice", children);
export const empty = (title, ...children) => h("div.empty", h("h2", title), children);

// A notice that names damaged files and rows, or nothing if there are none.
export function damage(problems, title = "Part of the run cannot be read. The rest is shown.") {
  if (!problems.length) return null;
  const more = problems.length - MOST_PROBLEMS;
  const lines = problems.slice(0, MOST_PROBLEMS).map((line) => h("div.code.small", line));
  return h("div.notice.damage", title, lines, more > 0 && h("div.small", `and ${number(more)} more`));
}

// A name that loses its middle where there is no room, since names often differ only at the end.
export function longName(text) {
  const characters = [...text];
  const tail = characters.splice(-NAME_TAIL).join("");
  return h("span.long-name", { title: text }, h("span", characters.join("")), h("span", tail));
}

export const runLabel = ({ index, name }) => h("div.run-label", swatch(index), longName(name));

// The attributes of a link that keeps any filter which is typed after the link was drawn.
export function freshLink(changes) {
  return { href: link(changes), onclick: (event) => (event.currentTarget.href = link(changes)) };
}

export function heading(title, subtitle, ...controls) {
  return h("div.heading", h("div", h("h1", title), h("p.muted", subtitle)), h("div.controls", controls));
}

// Links that set one field of the address. `options` is a list of [value, label].
function choices(kind, field, options, chosen) {
  const at = options.findIndex(([value]) => value === chosen);
  const next = kind === "tabs" && options.length > 1 && (at + 1) % options.length;
  const links = options.map(([value, label], index) => {
    const fresh = freshLink({ [field]: value, page: undefined, near: undefined });
    const state = { "aria-current": index === at && "true", "data-key": index === next && "t" };
    return h("a", { ...fresh, id: `${field}-${index}`, ...state }, label);
  });
  return h(`nav.${kind}`, { "aria-label": field }, links);
}

export const tabs = (field, options, chosen) => choices("tabs", field, options, chosen);

// A labelled row of buttons that set one field of the address.
export function segments(label, field, options, chosen) {
  return h("div.labelled", h("span.muted", label), choices("segments", field, options, chosen));
}

// Two buttons that set a field to its previous or next value. Null disables a button.
export function pager(field, previous, next, labels = ["‹ Previous", "Next ›"]) {
  const keys = field === "page" ? [] : ["[", "]"];
  const buttons = [previous, next].map((value, side) => {
    const href = value !== null && link({ [field]: value });
    return h("a.button", { href, id: `${field}-side-${side}`, "data-key": href && keys[side] }, labels[side]);
  });
  return h("div.pager", buttons);
}

// A pager from `index` to its neighbours in `order`.
export function siblings(field, index, order) {
  const at = order.indexOf(index);
  return pager(field, order[at - 1] ?? null, order[at + 1] ?? null);
}

// The part of a long list that the address asks for, and the control that turns its pages.
// The items are numbers: of steps, groups, rollouts or pairs.
export function paged(items, size, route, labels) {
  const near = items.indexOf(Number(route.near)) / size;
  const page = Math.min(pageOf(route.page ?? near), Math.max(0, Math.ceil(items.length / size) - 1));
  return [items.slice(page * size, (page + 1) * size), paging(page, size, items.length, labels)];
}

export const pageOf = (field) => Math.min(Math.max(Math.floor(Number(field)) || 0, 0), 1e9);

// The control that turns the pages of a list of `total` items, or nothing if they fit on one.
export function paging(wanted, size, total, labels) {
  const last = Math.max(0, Math.ceil(total / size) - 1);
  const page = Math.min(wanted, last);
  const place = `${number(page * size + 1)}–${number(Math.min((page + 1) * size, total))} of ${number(total)}`;
  const turn = pager("page", page > 0 ? page - 1 : null, page < last ? page + 1 : null, labels);
  return last > 0 && h("div.paging", h("span.muted", place), turn);
}

// A column whose name starts with # holds numbers. A row with a link in it opens that link.
export function table(columns, rows) {
  const kind = (index) => (columns[index].startsWith?.("#") ? ".number" : "");
  const head = columns.map((name, index) => h(`th${kind(index)}`, kind(index) ? name.slice(1) : name));
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((cell, index) => h(`td${kind(index)}`, cell)),
    ),
  );
  const onclick = (event) => {
    if (event.target.closest("a") || !getSelection().isCollapsed) return;
    event.target.closest("tr")?.querySelector("[data-item]")?.click();
  };
  return h("div.card.scroll", h("table", h("thead", h("tr", head)), h("tbody", { onclick }, body)));
}

// A link that the j and k keys stop at.
export function item(changes, id, ...children) {
  return h("a", { href: link(changes), id, "data-item": "" }, children);
}

// A row of cards, one for each [label, value].
export function stats(entries) {
  return h(
    "div.stats",
    entries.map(([label, value]) => h("div.card", h("span.muted", label), h("b", value))),
  );
}

// A list of an object's keys and values.
export function fields(record) {
  const rows = Object.entries(record ?? {}).map(([key, value]) => [
    h("dt", key),
    h("dd", marked(stored(value))),
  ]);
  return rows.length > 0 && h("dl.fields", rows);
}

// A titled card, or nothing if it has no body.
export function panel(title, body) {
  return body && h("section.card.panel", h("h3", title), body);
}

export const logs = (lines) => lines?.length > 0 && lines.map((line) => prose(stored(line), ".code"));

// Marks the search's text on a rollout's page. As in the search, its escaped forms in JSON count too.
export function marked(text) {
  const { q, rollout } = current();
  if (!q || rollout === undefined) return [text];
  const hex = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const forms = [q, q.normalize("NFC"), q.normalize("NFD")].flatMap((form) => {
    const escaped = JSON.stringify(form).slice(1, -1);
    return [escaped.replace(/[^ -~]/g, hex), escaped, form];
  });
  const pattern = new RegExp(`(${forms.map((form) => form.replace(/\W/g, hex)).join("|")})`, "i");
  return text.split(pattern).map((piece, index) => (index % 2 ? h("mark.found", piece) : piece));
}

// A block of text. Well beyond `limit` characters, the rest is behind a button, unless it has what is sought.
export function prose(text, kind = "", limit = 3000) {
  const pieces = marked(text);
  const folded = text.length > limit * 1.2 && pieces.length === 1;
  const node = h(`div.prose${kind}`, folded ? text.slice(0, limit) : pieces);
  if (folded) {
    const label = `Show ${count(text.length - limit, "more character")}`;
    node.append(h("button.more", { onclick: () => fill(node, text) }, label));
  }
  return node;
}
