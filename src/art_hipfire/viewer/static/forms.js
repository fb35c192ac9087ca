// Forms whose controls set the fields of the address that they are named after.

import { h } from "./dom.js";
import { go } from "./route.js";

// A choice takes effect at once, and typed text on Enter.
export function form(...children) {
  const apply = (event) => {
    event.preventDefault();
    const given = [...new FormData(node)].map(([name, value]) => [name, value || undefined]);
    delete node.dataset.edited;
    go({ ...Object.fromEntries(given), page: undefined, at: undefined, pair: undefined });
  };
  const onchange = (event) => event.target.matches("select") && apply(event);
  const oninput = () => (node.dataset.edited = ""); // This keeps a run's new step from wiping out the typing.
  const node = h("form.filters", { onsubmit: apply, onchange, oninput }, children);
  return node;
}

// A labelled input.
export function input(label, name, value, attributes = {}) {
  const all = { id: `field-${name}`, type: "search", name, value, autocomplete: "off", ...attributes };
  return h(`label.${all.type}-field`, h("span.muted.small", label), h("input", all));
}

export const NUMBER = { type: "number", step: "any" };

// A labelled choice. `options` is a list of [value, label].
export function select(label, name, options, chosen) {
  const nodes = options.map(([value, text]) =>
    h("option", { value, selected: value === chosen && "" }, text),
  );
  return h("label", h("span.muted.small", label), h("select", { id: `field-${name}`, name }, nodes));
}
