// The tokens of each turn as they were served and sampled, coloured by logprob.

import { h, hideTip, showTip } from "./dom.js";
import { capital, count, number, percent } from "./format.js";
import { empty, notice } from "./parts.js";
import { badges, rebuilt, summary } from "./turn.js";

const KINDS = {
  trained: "trained",
  sampled: "sampled, not trained",
  unknown: "sampled; whether it was trained is unknown",
  forced: "forced by the grammar, no loss",
  context: "context, no logprob",
};
const UNKNOWN = "The rollout was logged before any training step had seen it";
const FOLDS = { context: [4, 28], sample: [1500, 500] }; // tokens shown at each end of a long stretch
const DARKEST = 6; // A logprob this far below 0 has the darkest shade.

export function tokenView(facts, tokens) {
  return [tokens.turns.length > 0 && tokenNotes(tokens), turnCards(facts, tokens)];
}

// A card for each turn. `parting` is { turn, part, index }: the first token that differs in a pair.
export function turnCards(facts, { turns }, parting = null) {
  if (!turns.length)
    return empty("No tokens are stored", h("p", "This rollout has no turn that the backend sampled."));
  return turns.map((turn, index) => turnCard(index, facts[index], turn, parting?.turn === index && parting));
}

// The legend, and what cannot be shown.
export function tokenNotes({ turns, problem }) {
  return [
    problem &&
      notice(
        `${capital(problem)}, so tokens are shown as ids, and hidden calls are not marked. To see their text, start the viewer with `,
        h("code", "--model"),
        " and the base model's folder.",
      ),
    turns.some((turn) => turn.forced_is_guess) &&
      notice(
        "The grammar cannot be replayed here, so any token with a logprob of 0 under it is shown as forced.",
      ),
    legend(),
  ];
}

function legend() {
  const shade = (logprob) => ({ style: { "--surprise": surprise(logprob) } });
  return h(
    "div.legend",
    h(
      "span",
      "Logprob ",
      [0, -0.5, -2, -4, -DARKEST].map((value) => h("span.token.trained", shade(value), value)),
    ),
    h("span.token.trained", shade(0), "trained"),
    h("span.token.sampled", shade(0), "not trained"),
    h("span.token.unknown", { ...shade(0), title: UNKNOWN }, "unknown"),
    h("span.token.forced", "forced"),
    h("span.token.context", "context"),
    h("span.token.trained.hidden-call", shade(0), "hidden call"),
  );
}

// How dark a token of that logprob is drawn.
const surprise = (logprob) => `${Math.round(100 * Math.min(1, Math.abs(logprob) / DARKEST) ** 0.6)}%`;

function turnCard(index, facts, turn, parting) {
  const [sampledKind, outcome] =
    turn.trained === null
      ? ["unknown", "with training unknown"]
      : turn.trained
        ? ["trained", "trained"]
        : ["sampled", "not trained"];
  const partsAt = {
    context: parting?.part === "prompt" ? parting.index - turn.kept : -1,
    sample: parting?.part === "sample" ? parting.index : -1,
  };
  // Where this rollout has no token of its own at that place, a label stands for it.
  const ending = (name, total) => partsAt[name] === total && h("span.kept.parting", "ends here");
  const records = new WeakMap();
  const token = (part, at, kind, start) => {
    const id = part.ids[at];
    const text = part.texts?.[at];
    const logprob = part.logprobs?.[at];
    const node = h(`span.token.${kind}`, part.texts ? text.replaceAll("\n", "↵\n") : id);
    if (logprob !== undefined) node.style.setProperty("--surprise", surprise(logprob));
    if (at === partsAt[part === turn.sample ? "sample" : "context"]) node.classList.add("parting");
    records.set(node, { id, text, logprob, kind, position: start + at });
    return node;
  };
  const context = (at) => token(turn.context, at, "context", turn.kept);
  const sampled = (at) => {
    const kind = turn.forced[at] ? "forced" : sampledKind;
    const node = token(turn.sample, at, kind, facts.prompt_tokens);
    const call = turn.hidden.find(([start, end]) => at >= start && at < end);
    if (call) node.classList.add("hidden-call", ...(at === call[0] ? ["opens"] : []));
    return node;
  };
  const forced = turn.forced.filter(Boolean).length;
  const tally = `${number(facts.tokens - forced)} ${outcome}, ${number(forced)} forced`;
  const kept = `It shares ${count(turn.kept, "token")} with the turn above, and drops the other ${number(turn.dropped)}.`;
  const stream = h(
    `div.tokens${turn.sample.texts ? "" : ".ids"}`,
    { tabindex: 0, "data-item": "", "aria-label": `Tokens of turn ${index}. Arrow keys move through them.` },
    turn.kept > 0 &&
      h(
        `span.kept${parting?.part === "prompt" && parting.index < turn.kept ? ".parting" : ""}`,
        `${count(turn.kept, "token")} as above`,
      ),
    folded(turn.context.ids.length, FOLDS.context, context, partsAt.context),
    ending("context", turn.context.ids.length),
    folded(turn.sample.ids.length, FOLDS.sample, sampled, partsAt.sample),
    ending("sample", turn.sample.ids.length),
  );
  inspect(stream, records);
  return h(
    `section.card.turn${parting?.part === "turn" ? ".parting" : ""}`,
    h("header", h("h3", `Turn ${index}`), badges(facts)),
    rebuilt(facts, index > 0 && kept) ||
      (turn.dropped > 0 && h("p.muted", `This turn branches off. ${kept}`)),
    turn.left_out && h("p.muted", `Left out with the ${turn.left_out}.`),
    stream,
    h("footer.small", h("span.muted", summary(facts)), h("b", tally)),
  );
}

// Draws `total` tokens, with the middle of a long stretch behind a button. The token at `shown` never is.
function folded(total, [least, tail], draw, shown) {
  const head = shown >= 0 && shown < total - tail ? Math.max(least, shown + tail) : least;
  const span = (from, to) => Array.from({ length: to - from }, (_, at) => draw(from + at));
  if (total <= (head + tail) * 1.5) return span(0, total);
  const onclick = () => {
    button.parentNode.focus({ preventScroll: true });
    for (const node of span(head, total - tail)) button.before(node);
    button.remove();
  };
  const button = h("button.more", { onclick }, `Show ${count(total - head - tail, "more token")}`);
  return [span(0, head), button, span(total - tail, total)];
}

// The pointer and the arrow keys both pick a token to describe.
function inspect(stream, records) {
  let picked = null;
  const pick = (node) => {
    picked?.classList.remove("picked");
    picked = records.has(node) ? node : null;
    if (!picked) return hideTip();
    picked.classList.add("picked");
    showTip(picked.getClientRects()[0], describe(records.get(picked), picked.matches(".hidden-call")));
  };
  stream.onpointermove = (event) => event.target !== picked && pick(event.target);
  stream.onpointerleave = stream.onblur = () => pick(null);
  stream.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    const all = [...stream.querySelectorAll(".token")];
    const node = picked
      ? (all[all.indexOf(picked) + move] ?? picked)
      : (all.find((one) => !one.matches(".context")) ?? all[0]);
    node?.scrollIntoView({ block: "nearest" });
    pick(node);
  };
}

function describe({ id, text, logprob, kind, position }, hidden) {
  const row = (label, value) => h("div.tip-row", h("span.muted", label), h("b", value));
  return [
    h("b.code", text === undefined ? `id ${id}` : text ? JSON.stringify(text) : "(no whole character)"),
    h("div.muted", KINDS[kind], hidden && "; hidden from the client"),
    logprob !== undefined && [
      row("logprob", Number(logprob.toPrecision(7))),
      row("probability", percent(Math.exp(logprob))),
    ],
    row("id", id),
    row("position", position),
  ];
}
