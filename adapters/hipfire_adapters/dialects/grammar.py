"""The llguidance grammar of one turn: tool choice, strict schemas and structured output.

A call has one spelling, the template's, so that only its name and its values are left to the model.
"""

import json

from llguidance import LLMatcher

from hipfire_adapters.dialects import lark
from hipfire_adapters.dialects.dialect import CALL, END_CALL, END_THINK, THINK, Dialect, Frame, Thinking
from hipfire_adapters.dialects.schema import COMBINATORS, Schema, closed, require_end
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
            rules += [f"action: {answers}", self._answer(turn)]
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
        """The tightest rules that compile. Only a strict tool must keep its schema."""
        assert self._dialect.calls is not None
        schema = tool.parameters or _NO_ARGUMENTS
        if schema.get("properties") == {} and not (schema.get("required") or schema.keys() & COMBINATORS):
            schema = {**_NO_ARGUMENTS, **schema}
        problem = ""
        for attempt in [closed(schema), schema] + ([] if tool.strict else [{"type": "object"}]):
            try:
                require_end(attempt)
                if tool.strict:
                    _require_exclusive(schema)
                rules = self._dialect.calls.rules(rule, tool, attempt, self._spelled(END_CALL))
                return _compiled(rule, rules)
            except ValueError as error:
                problem = str(error)
        raise _refusal(f"the strict tool {tool.name!r}", problem, "tools")

    def _answer(self, turn: Turn) -> str:
        assert turn.response_schema is not None
        problem = ""
        for attempt in (closed(turn.response_schema), turn.response_schema):
            try:
                require_end(attempt)
                _require_exclusive(turn.response_schema)
                return _json_rule(attempt)
            except ValueError as error:
                problem = str(error)
        raise _refusal("the response", problem, "response_format")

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


def _json_rule(schema: Schema) -> str:
    return _compiled("answer", [f"answer: {lark.json_value(schema, strict=True)}"])[0]


def _require_exclusive(schema: Schema) -> None:
    """Only llguidance can tell. It gets the schema as given, since closing it could hide an overlap."""
    if '"oneOf"' in json.dumps(schema):
        _json_rule(schema)


def _refusal(what: str, problem: str, param: str) -> TurnError:
    return TurnError(
        f"The schema of {what} cannot be enforced: {problem}", code="unsupported_schema", param=param
    )
