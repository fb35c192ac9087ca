"""The llguidance grammar of one turn: tool choice, strict schemas and structured output.

A call has one spelling, the template's, so that only its name and its values are left to the model.
"""

import json
from collections.abc import Callable
from contextlib import suppress

from llguidance import LLMatcher

from hipfire_adapters.dialects import lark
from hipfire_adapters.dialects.dialect import CALL, END_CALL, END_THINK, THINK, Dialect, Frame, Thinking
from hipfire_adapters.dialects.one_of import Unions, has_one_of
from hipfire_adapters.dialects.schema import COMBINATORS, Schema, closed, embedded, require_end
from hipfire_adapters.errors import TurnError
from hipfire_adapters.memo import Memo
from hipfire_adapters.records import NamedTool, Tool, Turn

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Grammars:
    def __init__(self, dialect: Dialect, tool_grammar: bool) -> None:
        self._dialect = dialect
        self._tool_grammar = tool_grammar
        self._memo: Memo[str] = Memo(len)

    def of(self, turn: Turn, frame: Frame) -> str | None:
        """None where the turn is free. Refuses a schema that must be enforced and cannot be."""
        strict = tuple(tool.strict for tool in turn.tools)
        constrained = turn.tools and (turn.tool_choice != "auto" or self._tool_grammar or any(strict))
        if not constrained and turn.response_schema is None:
            return None
        thinking = self._dialect.thinking(frame)
        serial = turn.parallel_tool_calls is False
        key = (frame.tools, strict, turn.tool_choice, serial, thinking, json.dumps(turn.response_schema))
        return self._memo.get(key, lambda: self._write(turn, thinking))

    def _write(self, turn: Turn, thinking: Thinking) -> str:
        choice = turn.tool_choice if turn.tools else "none"
        named = choice.name if isinstance(choice, NamedTool) else None
        tools = [] if choice == "none" else [tool for tool in turn.tools if named in (None, tool.name)]
        rules = self._calls(tools, single=bool(named) or turn.parallel_tool_calls is False) if tools else []
        free = choice in ("auto", "none") and turn.response_schema is None
        if free:
            rules += self._free_text(bool(tools))
        elif choice in ("auto", "none"):
            answers = f"answer | {self._tag(CALL)} calls" if tools else "answer"
            rules += [f"action: {answers}", *self._answer(turn)]
        else:
            rules.append(f"action: {self._tag(CALL)} calls")
        return "\n".join([*self._start(thinking, free), *rules])

    def _start(self, thinking: Thinking, free: bool) -> list[str]:
        if thinking == "off":
            return ["start: action"]
        thought = "thought action" if free else r'thought "\n\n" action'
        start = thought if thinking == "open" else f"{self._tag(THINK)} {thought} | action"
        return [f"start: {start}", *self._until("thought", END_THINK)]

    def _free_text(self, may_call: bool) -> list[str]:
        text = f"TEXT: {lark.without(*self._spelled(CALL))}"
        if not may_call:
            return ["action: TEXT?", text]
        return ["action: TEXT? | preamble calls", text, *self._until("preamble", CALL)]

    def _until(self, rule: str, tag: str) -> list[str]:
        """Any text, and then the tag. No regular expression matches an added token."""
        if tag in self._dialect.tag_ids:
            return [f"{rule}: {lark.ANYTHING}? {self._tag(tag)}"]
        return [f"{rule}[lazy]: {lark.ANYTHING} {self._tag(tag)}"]

    def _calls(self, tools: list[Tool], single: bool) -> list[str]:
        """The rule `calls` begins after the first opening tag."""
        names = [f"tool{number}" for number in range(len(tools))]
        rules = [
            "calls: call" if single else rf'calls: call ("\n" {self._tag(CALL)} call)*',
            f"call: ({' | '.join(names)}) {self._tag(END_CALL)}",
        ]
        return rules + [
            line for name, tool in zip(names, tools, strict=True) for line in self._tool(name, tool)
        ]

    def _tool(self, rule: str, tool: Tool) -> list[str]:
        assert self._dialect.calls is not None
        schema = tool.parameters or _NO_ARGUMENTS
        if schema.get("properties") == {} and not (schema.get("required") or schema.keys() & COMBINATORS):
            schema = {**_NO_ARGUMENTS, **schema}
        calls, banned = self._dialect.calls, self._spelled(END_CALL)

        def write(attempt: Schema) -> list[str]:
            return _compiled(rule, calls.rules(rule, tool, attempt, banned))

        try:
            return _tightest(schema, tool.strict, write)
        except ValueError as error:
            raise _refusal(f"the strict tool {tool.name!r}", str(error), "tools") from None

    def _answer(self, turn: Turn) -> list[str]:
        assert turn.response_schema is not None
        try:
            return _tightest(turn.response_schema, True, _json_rules)
        except ValueError as error:
            raise _refusal("the response", str(error), "response_format") from None

    def _tag(self, tag: str) -> str:
        id = self._dialect.tag_ids.get(tag)
        return lark.literal(tag) if id is None else f"<[{id}]>"

    def _spelled(self, tag: str) -> tuple[str, ...]:
        """The tag, if the parser reads it by text."""
        return () if tag in self._dialect.tag_ids else (tag,)


def _compiled(rule: str, rules: list[str]) -> list[str]:
    failed, messages = LLMatcher.validate_grammar_with_warnings("\n".join([f"start: {rule}", *rules]))
    if failed:
        raise ValueError(messages[0].partition("\n")[0][:300])
    return rules


def _json_rules(schema: Schema) -> list[str]:
    return _compiled("answer", [f"answer: {lark.json_value(schema, strict=True)}"])


def _tightest(schema: Schema, strict: bool, write: Callable[[Schema], list[str]]) -> list[str]:
    """The tightest rules that compile. Only under `strict` must they keep the schema."""
    if with_unions := has_one_of(schema):
        whole = embedded(schema, schema)
        schema = {**whole["allOf"][0], "$defs": whole["$defs"]}

    def attempt(closing: bool) -> list[str]:
        unions = Unions(schema, closing) if with_unions else None
        given = unions.tagged() if unions else schema
        require_end(tight := closed(given) if closing else given)
        if strict and unions and has_one_of(given):
            _json_rules(unions.relaxed())  # refuses alternatives that overlap, which tightening could hide
        return write(tight)

    if closed(schema) is not schema:
        with suppress(ValueError):
            return attempt(closing=True)
    try:
        return attempt(closing=False)
    except ValueError:
        if strict:
            raise
        return write({"type": "object"})


def _refusal(what: str, problem: str, param: str) -> TurnError:
    if "coerce_one_of" in problem:  # llguidance's advice names an option that clients do not have
        problem = "a oneOf's alternatives may overlap; give each a constant tag, or use anyOf"
    return TurnError(
        f"The schema of {what} cannot be enforced: {problem}", code="unsupported_schema", param=param
    )
