"""The parts of a turn's llguidance grammar that all dialects share: reasoning, schemas and refusals.

A turn's grammar is optional reasoning, and then the rule `action`, which the dialect writes.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from llguidance import regex_to_lark

from hipfire_adapters.common.records import AllowedTools, NamedTool, Tool, Turn
from hipfire_adapters.dialects.reasoning import Thinking, ThinkTags
from hipfire_adapters.errors import TurnError
from hipfire_adapters.schemas import lark
from hipfire_adapters.schemas.json_rules import JsonRules
from hipfire_adapters.schemas.schema import COMBINATORS, Schema
from hipfire_adapters.schemas.shape_reader import read_shapes
from hipfire_adapters.schemas.shapes import ObjectShape

_log = logging.getLogger("hipfire_adapters")

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}

# Takes a rule's name, a tool's name and the shapes of its arguments. Gives the rules of one call.
CallRuleWriter = Callable[[str, str, list[ObjectShape]], list[str]]


@dataclass(frozen=True, slots=True)
class AllowedActions:
    """What a request lets the model do after its reasoning."""

    offered: tuple[Tool, ...]  # The tools that the prompt lists.
    tools: tuple[Tool, ...]  # The tools that `tool_choice` lets the model call.
    must_call: bool
    single_call: bool
    response_schema: Schema | str | None  # A string is a regular expression for the whole answer.

    @staticmethod
    def of(turn: Turn) -> "AllowedActions":
        """Read a request's `tool_choice`, `parallel_tool_calls` and response schema."""
        choice = turn.tool_choice if turn.tools else "none"
        match choice:
            case AllowedTools():
                allowed = choice
            case NamedTool(name):
                allowed = AllowedTools((name,), required=True)
            case "none":
                allowed = AllowedTools((), required=False)
            case _:
                allowed = AllowedTools(tuple(tool.name for tool in turn.tools), choice == "required")
        return AllowedActions(
            offered=turn.tools,
            tools=tuple(tool for tool in turn.tools if tool.name in allowed.names),
            must_call=allowed.required,
            single_call=isinstance(choice, NamedTool) or turn.parallel_tool_calls is False,
            response_schema=turn.response_schema if turn.response_regex is None else turn.response_regex,
        )

    @property
    def free_text(self) -> bool:
        """Whether the model may answer with any text."""
        return not self.must_call and self.response_schema is None


def tag_expression(tag: str, tag_ids: Mapping[str, int]) -> str:
    """The expression for a tag: by id where it is an added token, and otherwise by its text."""
    for token, id in tag_ids.items():
        if tag.startswith(token):
            rest = tag.removeprefix(token)
            return f"<[{id}]> {lark.literal(rest)}" if rest else f"<[{id}]>"
    return lark.literal(tag)


def text_until(rule: str, tag: str, tag_ids: Mapping[str, int]) -> str:
    """The rule for any text and then the tag."""
    if tag in tag_ids:  # No regular expression matches an added token, so the text stops at the tag.
        return f"{rule}: {lark.ANYTHING}? {tag_expression(tag, tag_ids)}"
    return f"{rule}[lazy]: {lark.ANYTHING} {tag_expression(tag, tag_ids)}"


def start_rules(
    think: ThinkTags, thinking: Thinking, free_text: bool, tag_ids: Mapping[str, int], thought: str | None
) -> list[str]:
    """The rule `start`: reasoning, and then `action`. Reasoning is any text unless `thought` is given."""
    if thinking == "off":
        return ["start: action"]
    # Free text may begin with any whitespace. Other actions follow the whitespace that the template writes.
    separator = "" if free_text or not think.after_end else lark.literal(think.after_end) + " "
    start = f"thought {separator}action"
    if thinking == "possible":
        start = f"{tag_expression(think.start, tag_ids)} {start} | action"
    return [f"start: {start}", thought or text_until("thought", think.end, tag_ids)]


def tool_rules(allowed: AllowedActions, write: CallRuleWriter) -> tuple[str, list[str]]:
    """An expression for one call to any of the allowed tools, and the rules that the expression needs."""
    names = [f"tool{number}" for number in range(len(allowed.tools))]
    rules = []
    for name, tool in zip(names, allowed.tools, strict=True):
        rules += _rules_of_tool(name, tool, write, may_loosen=not allowed.must_call)
    return f"({' | '.join(names)})", rules


def answer_rules(schema: Schema | str) -> list[str]:
    """The rule `answer`, for JSON that fits a response schema. Raises TurnError if it cannot be enforced."""
    if isinstance(schema, str):
        return _regex_rules(schema)
    rules = lark.LarkRules("answer")
    # A response schema often puts a field for reasoning before the answer, and relies on that order.
    writer = JsonRules(rules, keep_required_order=True)
    try:
        rules.define("answer", [writer.value(read_shapes(schema, strict=True))])
        _require_valid("answer", rules.lines)
    except ValueError as error:
        raise _unsupported_schema("the response", str(error), "response_format") from None
    return rules.lines


def join_rules(rules: list[str]) -> str:
    """The grammar that the rules make. Raises TurnError if llguidance cannot compile it."""
    grammar = "\n".join(rules)
    try:
        lark.require_valid(grammar)
    except ValueError as error:
        problem = f"The schemas are too large for one grammar: {error}"
        raise TurnError(problem, code="limit_exceeded", param="tools") from None
    return grammar


def _regex_rules(regex: str) -> list[str]:
    try:
        terminal = f"/{regex_to_lark(regex, '')}/"
        if not lark.has_match(terminal):
            raise ValueError("no text matches it")
    except ValueError as error:
        problem = f"The regular expression cannot be enforced: {error}"
        raise TurnError(problem, code="unsupported_schema", param="structured_outputs") from None
    return [f"answer: {terminal}"]


def _rules_of_tool(rule: str, tool: Tool, write: CallRuleWriter, may_loosen: bool) -> list[str]:
    """The rules of a call to one tool, which enforce as much of the tool's schema as they can.

    Agent frameworks mark tools as strict unasked. So with `may_loosen`, a strict schema that cannot be
    enforced in full is enforced in part, and the parser flags a call that breaks the rest.
    """
    schema = tool.parameters or _NO_ARGUMENTS
    if schema.get("properties") == {} and not (schema.get("required") or schema.keys() & COMBINATORS):
        schema = {**_NO_ARGUMENTS, **schema}

    def rules_for(schema: Schema, strict: bool) -> list[str]:
        rules = write(rule, tool.name, read_shapes(schema, strict, only_objects=True).objects)
        _require_valid(rule, rules)
        return rules

    try:
        return rules_for(schema, bool(tool.strict))
    except ValueError as error:
        if not tool.strict:
            return rules_for({}, strict=False)
        problem = str(error)
    if may_loosen:
        with suppress(ValueError):
            rules = rules_for(schema, strict=False)
            _log.warning("The schema of the strict tool %r is enforced only in part: %s", tool.name, problem)
            return rules
    raise _unsupported_schema(f"the strict tool {tool.name!r}", problem, "tools")


def _require_valid(rule: str, rules: list[str]) -> None:
    lark.require_valid("\n".join([f"start: {rule}", *rules]))


def _unsupported_schema(owner: str, problem: str, param: str) -> TurnError:
    return TurnError(
        f"The schema of {owner} cannot be enforced: {problem}", code="unsupported_schema", param=param
    )
