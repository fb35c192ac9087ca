"""Recognising Gemma 4's format in a template, and its parser and grammar."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Self

from hipfire_adapters.common.records import Tool
from hipfire_adapters.dialects.dialect import CallSpan, Dialect
from hipfire_adapters.dialects.gemma.calls import CALL_END, CALL_START, QUOTE, GemmaCalls
from hipfire_adapters.dialects.grammar import AllowedActions, answer_rules, tool_rules
from hipfire_adapters.dialects.parser import Parser, TagParser
from hipfire_adapters.dialects.reasoning import Thinking
from hipfire_adapters.dialects.renderer import CALL, QUESTION, RESULT, ChatRenderer, Frame
from hipfire_adapters.dialects.turn_writer import TurnWriter
from hipfire_adapters.schemas import lark

RESULT_START = "<|tool_response>"
END_OF_TURN = "<turn|>"
THINK_START = "<|channel>thought"
THINK_END = "<channel|>"

_PROBE = f"{CALL_START}call:probe{{on:true}}{CALL_END}{RESULT_START}response:probe{{value:{QUOTE}"
_CALL_SPAN = re.compile(r"<\|tool_call>call:([\w.:/-]+)\{(?:(?!<\|tool_call>).)*?\}<tool_call\|>", re.DOTALL)

_BEFORE_TEMPLATE = """\
{#- Without preserved thinking, the model's own template writes everything. -#}
{%- set messages = messages if chat.preserve else chat.messages -%}
{%- set add_generation_prompt = chat.generate and not chat.preserve -%}
"""


class GemmaDialect(Dialect):
    """Gemma 4, with a template that takes results as messages of the role `tool`."""

    name = "gemma4"
    has_tools = True
    end_of_calls = RESULT_START

    def __init__(self, renderer: ChatRenderer) -> None:
        super().__init__(renderer, [CALL_START, CALL_END, QUOTE])
        self._calls = GemmaCalls(self.tag_ids[QUOTE])

    @classmethod
    def detect(cls, renderer: ChatRenderer) -> Self | None:
        """Recognise a template that writes Gemma's calls and results, with a token for each tag."""
        tags = {CALL_START, CALL_END, QUOTE, RESULT_START, END_OF_TURN}
        if not tags <= renderer.codec.added.keys() or _PROBE not in renderer.probe_call():
            return None
        # Some templates close the thought if thinking is off, or open it after a result if thinking is on.
        quiet = renderer.render([QUESTION], Frame())
        thinking = renderer.render([QUESTION, CALL, RESULT], Frame.of([], {"enable_thinking": True}))
        habits = {
            "closes_thought": quiet.endswith(THINK_END),
            "opens_thought": thinking.rstrip().endswith(THINK_START),
        }
        before = "".join(f"{{%- set chat.{name} = {json.dumps(on)} -%}}\n" for name, on in habits.items())
        after = files("hipfire_adapters.dialects.gemma").joinpath("turns.jinja").read_text(encoding="utf-8")
        writer = TurnWriter.around(renderer, before + _BEFORE_TEMPLATE, after)
        if _PROBE not in writer.probe_call():  # The turns are written with one of the template's macros.
            return None
        renderer.codec.allow_sentencepiece()
        return cls(writer)

    def new_parser(self, thinking: Thinking, tools: Mapping[str, Tool], stop: Sequence[str] = ()) -> Parser:
        """A parser for reasoning, text and calls. A sample may open a thought although thinking is off."""
        thinking = "possible" if thinking == "off" else thinking
        think = self.renderer.think
        return TagParser(self.codec, self.tag_ids, think, thinking, stop, self._calls, tools, QUOTE)

    def action_rules(self, allowed: AllowedActions) -> list[str]:
        """Allow text before calls only where the answer is free text."""
        options = []
        rules = []
        if allowed.tools:
            any_tool, rules = tool_rules(allowed, self._calls.rules)
            rules.append(f"call: <[{self.tag_ids[CALL_START]}]> {any_tool} <[{self.tag_ids[CALL_END]}]>")
            calls = "call" if allowed.single_call else "call+"
            calls += f" <[{self.codec.added[RESULT_START]}]>"
            options.append(f"{lark.ANYTHING}? {calls}" if allowed.free_text else calls)
        if allowed.free_text:
            options.append(f"{lark.ANYTHING}?")
        elif allowed.response_schema is not None and not allowed.must_call:
            options.append("answer")
            rules += answer_rules(allowed.response_schema)
        return [f"action: {' | '.join(options)}", *rules]

    @staticmethod
    def call_spans(text: str, start: int) -> Iterator[CallSpan]:
        """Find the calls between Gemma's tags."""
        return (CallSpan(found[1], *found.span()) for found in _CALL_SPAN.finditer(text, start))
