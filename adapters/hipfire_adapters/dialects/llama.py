"""The chat format of Llama 3.1 and 3.2, in which a call is a whole message of JSON with no tags around it.

    {"name": "get_weather", "parameters": {"city": "Paris"}}<|eot_id|>

The template writes one call in a message and no text beside it, and gives results the role `ipython`. The
models also put `<|python_tag|>` before a call, `"type": "function"` before its name, and `<|eom_id|>` in
place of `<|eot_id|>`. All of these spellings mean the same, and stay in the history as they were sampled.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from hipfire_adapters.common.records import Message, Tool, ToolCall
from hipfire_adapters.dialects.dialect import Dialect
from hipfire_adapters.dialects.grammar import AllowedActions, answer_rules, tag_expression, tool_rules
from hipfire_adapters.dialects.parser import Delta, MarkedText, Parsed, Parser
from hipfire_adapters.dialects.reasoning import Thinking
from hipfire_adapters.dialects.renderer import ChatRenderer
from hipfire_adapters.schemas import lark
from hipfire_adapters.schemas.fitting import schema_flags
from hipfire_adapters.schemas.json_rules import JsonRules
from hipfire_adapters.schemas.shapes import AllowedValues, ObjectShape
from hipfire_adapters.schemas.values import ParsedCall, read_json, write_json

PYTHON_TAG = "<|python_tag|>"
END_OF_TURN = "<|eot_id|>"
END_OF_MESSAGE = "<|eom_id|>"

_PRELUDE = """\
{#- Llama 3.2 prints today's date, which would change every prompt at midnight. This is Llama 3.1's date. -#}
{%- if date_string is not defined -%}
    {%- set date_string = "26 Jul 2024" -%}
{%- endif -%}
{#- The tools go into the first user message. Unless the user speaks first, the system text has them. -#}
{%- if tools_in_user_message is not defined -%}
    {%- set first = 1 if messages[0]['role'] == 'system' else 0 -%}
    {%- set tools_in_user_message = messages | length > first and messages[first]['role'] == 'user' -%}
{%- endif %}
"""

_JSON_WHITESPACE = " \t\n\r"
# A call up to its tool's name. The parser and the grammar share this pattern, so that no text which the
# grammar leaves free is read as a call. Each space stands for any of JSON's whitespace.
_BEFORE_NAME = r' \{ ("type" : "function" , )?"name" : '.replace(" ", r"[ \t\n\r]*")
_CALL_START = re.compile(_BEFORE_NAME + r'"(?P<name>[^"\\]*)"')


class LlamaDialect(Dialect):
    """Llama 3.1 and 3.2, with the JSON calls that their templates ask for."""

    name = "llama"
    has_tools = True
    writes_text_with_calls = False

    @classmethod
    def detect(cls, renderer: ChatRenderer) -> Self | None:
        """Recognise a template that writes a call as bare JSON, and has no reasoning to put before it."""
        call = '<|end_header_id|>\n\n{"name": "probe", "parameters": {"on": true}}' + END_OF_TURN
        if renderer.reasons or call not in renderer.probe_call():
            return None
        return cls(renderer.with_prelude(_PRELUDE), [PYTHON_TAG], other_end_tokens=[END_OF_MESSAGE])

    def new_parser(self, thinking: Thinking, tools: Mapping[str, Tool], stop: Sequence[str] = ()) -> Parser:
        """Without tools, every sample is an ordinary answer."""
        if not tools:
            return super().new_parser(thinking, tools, stop)
        return LlamaParser(MarkedText(self.codec, self.tag_ids, stop), tools)

    def action_rules(self, allowed: AllowedActions) -> list[str]:
        """Allow one call or an answer, and never both."""
        options = []
        rules = []
        if allowed.tools:
            call, rules = tool_rules(allowed, partial(_call_rules, beside_free_text=allowed.free_text))
            options.append(call)
            if PYTHON_TAG in self.tag_ids:
                options.append(f"{tag_expression(PYTHON_TAG, self.tag_ids)} {call}")
        if allowed.free_text:
            names = " | ".join(lark.literal(write_json(tool.name)) for tool in allowed.offered)
            options.append("TEXT?")
            rules.append(f"TEXT: {lark.not_starting(f'/{_BEFORE_NAME}/ ({names})')} & {lark.ANYTHING}")
        elif allowed.response_schema is not None and not allowed.must_call:
            options.append("answer")
            rules += answer_rules(allowed.response_schema)
        return [f"action: {' | '.join(options)}", *rules]

    def is_same_turn(self, sampled: str, rendered: str, message: Message) -> bool:
        """A call means the same with `<|python_tag|>` before it, and with either end token."""
        if message.calls:
            before_call, brace, rest = sampled.partition("{")
            sampled = before_call.removesuffix(PYTHON_TAG) + brace + rest
            if sampled.endswith(END_OF_MESSAGE) and rendered.endswith(END_OF_TURN):
                sampled = sampled.removesuffix(END_OF_MESSAGE) + END_OF_TURN
        return sampled == rendered

    @staticmethod
    def unfold_calls(message: Message, tools: Sequence[Tool]) -> Message:
        """Read content that is `<|python_tag|>` and a call. Bare JSON renders the same as text or a call."""
        text = message.content.strip()
        if message.calls or not text.startswith(PYTHON_TAG):
            return message
        call = _read_call(text.removeprefix(PYTHON_TAG).removesuffix(END_OF_MESSAGE))
        if call is None or call.flags:
            return message
        return replace(message, content="", calls=(ToolCall("", call.name, write_json(call.arguments)),))


class LlamaParser:
    """Holds a sample back for as long as it may be a call. Any other answer streams, JSON included."""

    def __init__(self, text: MarkedText, tools: Mapping[str, Tool]) -> None:
        self._text = text
        self._tools = tools
        self._python_tag = text.mark(PYTHON_TAG)
        self._pieces: list[str] = []
        self._streamed = 0  # The number of pieces that have been given out.
        # The beginnings of a call that the sample still agrees with, both without their whitespace.
        self._beginning = ""
        self._call_beginnings = [self._python_tag] + [
            f'{{{kind}"name":"{name}"' for name in tools for kind in ("", '"type":"function",')
        ]

    @property
    def stopped(self) -> bool:
        """See `Parser.stopped`."""
        return self._text.stop_strings.stopped

    def feed(self, *ids: int) -> list[Delta]:
        """See `Parser.feed`."""
        piece = self._text.stop_strings.feed(self._text.detokenizer.feed(*ids))
        self._pieces.append(piece)
        return [] if self._may_be_call(piece) else self._stream()

    def resume(self) -> None:
        """See `Parser.resume`. This parser keeps all whitespace anyway."""

    def finish(self, finished: bool) -> tuple[list[Delta], Parsed]:
        """See `Parser.finish`."""
        stop_strings = self._text.stop_strings
        self._pieces.append(stop_strings.feed(self._text.detokenizer.finish()) + stop_strings.held)
        text = "".join(self._pieces)
        flags: tuple[str, ...] = ()
        if finished:
            body = text.lstrip(_JSON_WHITESPACE).removeprefix(self._python_tag)
            start = _CALL_START.match(body)
            names_a_tool = start is not None and start["name"] in self._tools
            call = _read_call(body)
            if call and names_a_tool and call.name in self._tools:
                call = replace(call, flags=call.flags | schema_flags(self._tools[call.name], call.arguments))
                return [], Parsed("", "", (call,), tuple(sorted(call.flags)))
            if call:
                flags = ("unknown_tool",)
            elif names_a_tool or self._python_tag in text:
                flags = ("malformed_call",)
        return self._stream(), Parsed("", self._text.spell(text), (), flags)

    def _may_be_call(self, piece: str) -> bool:
        """Take the next piece into account. Once a call has begun or is ruled out, no piece changes that."""
        if self._call_beginnings and not self._beginning.startswith(tuple(self._call_beginnings)):
            self._beginning += "".join(piece.split())
            self._call_beginnings = [
                call
                for call in self._call_beginnings
                if call.startswith(self._beginning) or self._beginning.startswith(call)
            ]
        return bool(self._call_beginnings)

    def _stream(self) -> list[Delta]:
        text = self._text.spell("".join(self._pieces[self._streamed :]))
        self._streamed = len(self._pieces)
        return [("content", text)] if text else []


def _read_call(text: str) -> ParsedCall | None:
    """The call that `text` is, or None. An object with any other key is an ordinary JSON answer."""
    if not _CALL_START.match(text):
        return None
    flags: set[str] = set()
    try:
        fields = read_json(text, flags)
    except ValueError:
        return None
    name = fields.pop("name")
    # The prompt asks for "parameters", and models tuned on other formats' data write "arguments".
    arguments = fields.pop("parameters" if "parameters" in fields else "arguments", None)
    if (
        not isinstance(name, str)
        or not isinstance(arguments, dict)
        or fields not in ({}, {"type": "function"})
    ):
        return None
    return ParsedCall(name, arguments, frozenset(flags))


def _call_rules(rule: str, name: str, shapes: list[ObjectShape], beside_free_text: bool) -> list[str]:
    """The rules of a call to one tool.

    llguidance's lexer follows the longest terminal and never goes back, so a call must be cut into terminals
    as its alternative is. Free text is one terminal, and a JSON answer has one for each key and value.
    """
    rules = lark.LarkRules(rule)
    quoted_name = lark.literal(write_json(name))
    opening = rf'{quoted_name} ", " "\"parameters\": "'
    if beside_free_text:
        opening = rules.terminal(f"/{_BEFORE_NAME}/ {opening}")
    else:
        opening = rf'"{{" "\"name\": " {opening}'
    arguments = JsonRules(rules).value(AllowedValues(objects=shapes))
    rules.define(rule, [f'{opening} {arguments} "}}"'])
    return rules.lines
