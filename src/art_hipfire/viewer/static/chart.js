// Line charts over steps. Those on a page share a cursor and a zoom.

import { fill, h, hideTip, showTip, svg } from "./dom.js";
import { apart, extent, number } from "./format.js";
import { colour, NAMED_COLOURS, swatch } from "./parts.js";
import { go } from "./route.js";

// A chart's height and margins, in pixels.
const HEIGHT = 156;
const TOP = 8;
const RIGHT = 20;
const BOTTOM = 22;
const DOTS = 40; // A line with fewer points than this shows a dot for each.

const charts = new Map();
const sizes = new ResizeObserver((entries) => entries.forEach((entry) => charts.get(entry.target)?.draw()));
let drag = null;

// Whether the user is selecting a zoom range, which a redraw would interrupt.
export const isDragging = () => drag !== null;

// Forgets the charts that are no longer in the document.
export function dropOldCharts() {
  for (const node of [...charts.keys()].filter((node) => !node.isConnected)) {
    sizes.unobserve(node);
    charts.delete(node);
  }
}

// Each of `lines` is { index, name, steps, values, open }, where `open(step)` answers a click.
// A line may also have `bounds`, a [low, high] for each step, and `notes`, a text for each.
// `view` is { range, smooth, keptStep }.
export function chart(key, lines, view, format = number) {
  const made = new Chart(key, lines, view, format);
  charts.set(made.node, made);
  sizes.observe(made.node);
  return made.node;
}

class Chart {
  constructor(key, lines, view, format) {
    Object.assign(this, { view, format, step: null });
    this.lines = lines.map((line) => ({ ...line, points: points(line, view) }));
    this.steps = [...new Set(this.lines.flatMap((line) => line.points.map((point) => point.step)))];
    this.steps.sort((a, b) => a - b);
    this.node = h("div.plot", {
      id: `plot-${key}`,
      tabindex: 0,
      role: "img",
      "aria-label": `${key} by step. Arrow keys read the values, and Enter opens a step.`,
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.move(event),
      onpointerup: (event) => this.release(event),
      onpointercancel: () => this.endDrag(),
      onpointerleave: () => this.point(null),
      onblur: () => this.point(null),
      onkeydown: (event) => this.key(event),
    });
  }

  draw() {
    const width = this.node.clientWidth;
    if (!width) return;
    if (!this.steps.length) return fill(this.node, h("p.muted", "No value in this range"));
    const all = this.lines.flatMap((line) => line.points.flatMap(({ value, bounds }) => [value, ...bounds]));
    const levels = ticks(...padded(extent(all)), 4, true);
    const labels = levels.map(apart(levels, this.format));
    const [from, to] = this.view.range;
    const low = levels[0];
    const high = levels.at(-1);
    const floor = HEIGHT - BOTTOM;
    this.left = 12 + 6.6 * Math.max(4, ...labels.map((label) => label.length));
    this.x = (step) => this.left + ((step - from) / (to - from)) * (width - RIGHT - this.left);
    this.y = (value) => floor - ((value - low) / (high - low)) * (floor - TOP);
    const grid = levels.map((level, index) => [
      svg("line.grid", { x1: this.left, x2: width - RIGHT, y1: this.y(level), y2: this.y(level) }),
      svg("text", { x: this.left - 7, y: this.y(level) + 3.5, "text-anchor": "end" }, labels[index]),
    ]);
    const axis = ticks(from, to, width / 80, false)
      .filter(Number.isInteger)
      .map((step) => svg("text", { x: this.x(step), y: HEIGHT - 5, "text-anchor": "middle" }, step));
    this.band = svg("rect.band", { y: TOP, height: floor - TOP, width: 0 });
    this.cursor = svg("g");
    const lines = this.lines.map((line) => this.trace(line)).reverse();
    const layers = [this.discarded(), grid, axis, this.band, lines, this.cursor];
    fill(this.node, svg("svg", { width, height: HEIGHT }, layers));
  }

  // Shades the steps that a rewind has left behind.
  discarded() {
    const [from, to] = this.view.range;
    if ((this.view.keptStep ?? to) >= to) return null;
    const x = this.x(Math.max(this.view.keptStep + 0.5, from));
    return svg("rect.discarded", { x, y: TOP, width: this.x(to) - x, height: HEIGHT - BOTTOM - TOP });
  }

  // Draws a bar from each point's low bound to its high one.
  bars(points) {
    const bounded = points.filter(({ bounds }) => bounds.length);
    const cap = bounded.length < DOTS ? 3 : 0;
    const bar = ({ step, bounds }) => {
      const x = this.x(step);
      const [low, high] = bounds.map(this.y);
      return `M${x} ${low}V${high}M${x - cap} ${low}h${2 * cap}M${x - cap} ${high}h${2 * cap}`;
    };
    return bounded.length > 0 && svg(`path.bounds${cap ? "" : ".dense"}`, { d: bounded.map(bar).join("") });
  }

  // Draws one run's line, with a cross for each value that was not finite.
  trace({ points, index }) {
    const path = (field) =>
      points
        .map((point, at) => {
          if (point.value === null) return "";
          const place = `${this.x(point.step).toFixed(1)} ${this.y(point[field]).toFixed(1)}`;
          return at && points[at - 1].value !== null ? `L${place}` : `M${place}h0`; // h0 shows a lone point
        })
        .join("");
    const known = points.filter((point) => point.value !== null);
    const lost = points.filter((point) => point.value === null);
    return svg(
      index < NAMED_COLOURS ? "g" : "g.later",
      { style: { "--colour": colour(index) } },
      this.bars(known),
      this.view.smooth > 0 && svg("path.raw", { d: path("value") }),
      svg("path.line", { d: path("smooth") }),
      known.length < DOTS && known.map((point) => this.dot(point, 2.4)),
      lost.map((point) =>
        svg("text.lost", { x: this.x(point.step), y: TOP + 8, "text-anchor": "middle" }, "×"),
      ),
    );
  }

  dot(point, r, style = {}) {
    return svg("circle", { cx: this.x(point.step), cy: this.y(point.smooth), r, style });
  }

  // Returns the [line, point] pairs at a step.
  at(step) {
    const pairs = this.lines.map((line) => [line, line.points.find((point) => point.step === step)]);
    return pairs.filter(([, point]) => point);
  }

  // Draws this chart's cursor at a step, or removes the cursor for null.
  mark(step) {
    if (!this.cursor) return;
    if (step === null) return fill(this.cursor);
    const known = this.at(step).filter(([, point]) => point.value !== null);
    fill(
      this.cursor,
      svg("line.cursor", { x1: this.x(step), x2: this.x(step), y1: TOP, y2: HEIGHT - BOTTOM }),
      known.map(([line, point]) => this.dot(point, 4, { "--colour": colour(line.index) })),
    );
  }

  // Moves the cursor of every chart to a step, and shows this chart's values there.
  point(step) {
    if (step === this.step) return;
    this.step = step;
    for (const other of charts.values()) other.mark(step);
    if (step === null) return hideTip();
    const box = this.node.getBoundingClientRect();
    const x = box.left + this.x(step);
    const place = this.steps.indexOf(step);
    const around = this.steps.slice(Math.max(place - 1, 0), place + 2).flatMap((other) => this.at(other));
    const values = around.map(([, point]) => point.value);
    const format = apart(values, this.format);
    const rows = this.at(step).map(([line, { value, note }]) => [
      h(
        "div.tip-row",
        swatch(line.index),
        h("span", line.name),
        h("b", value === null ? "not finite" : format(value)),
      ),
      note && h("div.muted", note),
    ]);
    showTip({ left: x, right: x, top: box.top, bottom: box.top }, h("b", `Step ${step}`), rows);
  }

  // Returns the logged step that is closest to the pointer.
  nearest(event) {
    const x = event.clientX - this.node.getBoundingClientRect().left;
    return least(this.steps, (step) => Math.abs(this.x(step) - x));
  }

  press(event) {
    if (event.button !== 0 || !this.cursor) return;
    drag = { x: event.clientX, step: this.nearest(event) };
    this.node.setPointerCapture(event.pointerId);
  }

  move(event) {
    if (!this.cursor) return;
    this.point(this.nearest(event));
    if (!drag) return;
    const [from, to] = extent([this.x(drag.step), this.x(this.step)]);
    this.band.setAttribute("x", from);
    this.band.setAttribute("width", to - from);
  }

  release(event) {
    if (!drag) return;
    const start = drag;
    const step = this.nearest(event);
    this.endDrag();
    if (Math.abs(event.clientX - start.x) < 5) this.open(step, event);
    else if (step !== start.step)
      go({
        from: Math.min(step, start.step),
        to: Math.max(step, start.step),
        page: undefined,
        at: undefined,
      });
  }

  endDrag() {
    drag = null;
    this.band?.setAttribute("width", 0);
  }

  key(event) {
    if (!this.cursor || event.altKey || event.metaKey) return;
    const at = this.steps.indexOf(this.step);
    const last = this.steps.length - 1;
    const stride = event.shiftKey ? 10 : 1;
    const to = { ArrowLeft: at < 0 ? last : at - stride, ArrowRight: at + stride, Home: 0, End: last }[
      event.key
    ];
    if (to !== undefined) {
      event.preventDefault();
      this.point(this.steps[Math.min(Math.max(to, 0), last)]);
    } else if (event.key === "Enter" && this.step !== null) this.open(this.step);
  }

  // Opens the step of the line that was clicked. From the keyboard, that is the first line with the step.
  open(step, click) {
    if (!click) return this.at(step)[0][0].open(step);
    const box = this.node.getBoundingClientRect();
    const x = click.clientX - box.left;
    const lines = this.lines.filter((line) => line.points.length);
    const line = least(lines, (one) => this.distance(one, x, click.clientY - box.top));
    line.open(least(line.points, (point) => Math.abs(this.x(point.step) - x)).step);
  }

  // Returns how many pixels lie between a place and the nearest stretch of a line.
  distance({ points }, x, y) {
    const places = points.map(({ step, value, smooth }) => [
      this.x(step),
      value === null ? TOP : this.y(smooth),
    ]);
    const gaps = places.map(([x1, y1], at) => {
      const [x0, y0] = places[at - 1] ?? [x1, y1];
      const along = ((x - x0) * (x1 - x0) + (y - y0) * (y1 - y0)) / ((x1 - x0) ** 2 + (y1 - y0) ** 2 || 1);
      const share = Math.min(Math.max(along, 0), 1);
      return Math.hypot(x0 + share * (x1 - x0) - x, y0 + share * (y1 - y0) - y);
    });
    return extent(gaps)[0];
  }
}

// Returns the first of the items whose score is least.
function least(items, score) {
  const scores = items.map(score);
  return items[scores.indexOf(extent(scores)[0])];
}

// An exponential mean, corrected for its empty start. It runs from the first step, whatever the zoom.
function points({ steps, values, bounds, notes }, { range, smooth }) {
  let sum = 0;
  let weight = 0;
  let last = steps[0];
  const all = steps.map((step, index) => {
    const value = values[index];
    const point = { step, value, bounds: bounds?.[index] ?? [], note: notes?.[index] };
    if (value === null) return point;
    // The decay is per step and not per point, so that a rare validation is hardly smoothed.
    const decay = smooth ** (step - last);
    sum = sum * decay + value;
    weight = weight * decay + 1;
    last = step;
    return { ...point, smooth: sum / weight };
  });
  return all.filter((point) => point.step >= range[0] && point.step <= range[1]);
}

// Widens an empty or flat range of values, so that the axis has a height.
function padded([low, high]) {
  if (low > high) return [0, 1];
  if (high - low > 1e-9 * Math.abs(high)) return [low, high];
  if (high === 0 || high === 1) return [0, 1]; // A share gets no axis beyond 100%.
  const margin = Math.abs(high) / 2;
  return [high - margin, high + margin];
}

// Round numbers within the range, or with `cover`, around it.
function ticks(low, high, wanted, cover) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const first = cover ? Math.floor(low / gap + 1e-9) : Math.ceil(low / gap);
  const last = cover ? Math.ceil(high / gap - 1e-9) : Math.floor(high / gap);
  return Array.from({ length: last - first + 1 }, (_, index) =>
    Number(((first + index) * gap).toPrecision(12)),
  );
}
