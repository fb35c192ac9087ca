// One message, with its reasoning and calls.

import { h } from "./dom.js";
import { marked, prose } from "./parts.js";

const ROLES = ["system", "user", "assistant", "tool"];

export function message({ role, content, reasoning, calls, name }, footer = null, limit = undefined) {
  const kind = ROLES.includes(role) ? role : "system";
  const blank = !content && !calls.length;
  return h(
    `div.message.${kind}`,
    h("div.role", role === "tool" ? "result" : role, name && h("code", name)),
    h(
      "div.body",
      reasoning && h("div.reasoning", h("span.role", "reasoning"), prose(reasoning, "", limit)),
      content && prose(content, role === "tool" ? ".code" : "", limit),
      // Arguments stay as they were written: parsing them would round large numbers and drop repeated keys.
      calls.map((call) =>
        h(
          "div.call",
          { title: call.id },
          h("b.code", marked(call.name)),
          prose(call.arguments, ".code", limit),
        ),
      ),
      blank && h("span.muted", "(no text)"),
      footer,
    ),
  );
}
