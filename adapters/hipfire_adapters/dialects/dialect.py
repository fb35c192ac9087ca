"""One model's way of writing a conversation, found by probing its template.

A conversation is rendered in parts: the head, then in alternation an assistant turn and the messages that
follow it. Each part is cut from the template's own output beside a stand-in history, so a turn reads as it
did when it was the last, and a long conversation renders only what is new.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from hipfire_adapters.codec import Codec
from hipfire_adapters.dialects import builtin
from hipfire_adapters.dialects.json_calls import JsonCalls
from hipfire_adapters.dialects.template import Template
from hipfire_adapters.dialects.values import read_arguments
from hipfire_adapters.dialects.xml_calls import XmlCalls
from hipfire_adapters.errors import TurnError
from hipfire_adapters.memo import Memo
from hipfire_adapters.records import Message, Tool, ToolCall

THINK, END_THINK, CALL, END_CALL = TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")

# At the start of a sample, reasoning is under way, may begin, or is not to be had.
Thinking = Literal["open", "possible", "off"]

_QUESTION = Message("user", "probe-question")
_ANSWER = Message("assistant", "probe-answer")
_THOUGHT = "probe-thought"
_TOOL = Tool("probe", "probe-tool", {"type": "object", "properties": {"on": {"type": "boolean"}}})
_CALLING = Message("assistant", calls=(ToolCall("probe1234", "probe", '{"on": true}'),))
_RESULT = Message("tool", "probe-result", call_id="probe1234")
_XML = "<function=probe>\n<parameter=on>\n{}\n</parameter>\n</function>"
_CALL_FORMATS = {
    '{"name": "probe", "arguments": {"on": true}}': JsonCalls(),
    _XML.format("True"): XmlCalls(python_scalars=True),
    _XML.format("true"): XmlCalls(python_scalars=False),
}


@dataclass(frozen=True, slots=True)
class Frame:
    """A request's tools and template arguments, as JSON: hashable, and in the client's key order."""

    tools: str = "[]"
    args: str = "{}"

    @staticmethod
    def of(tools: Sequence[Tool], args: Mapping[str, Any]) -> "Frame":
        fields = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools]
        functions = [{key: value for key, value in f.items() if value is not None} for f in fields]
        return Frame(json.dumps(functions), json.dumps(dict(args), sort_keys=True))


class Dialect:
    def __init__(self, tokenizer: Any, codec: Codec) -> None:
        self.codec = codec
        self.template = Template(tokenizer)
        self._memo: Memo[str] = Memo(len)
        self.builtin = False
        self._late_system = True
        self._late_system = "probe-late" in self._probe(_QUESTION, _ANSWER, Message("system", "probe-late"))
        self.needs_user = not self._probe(Message("system", "probe-system"))
        self.reasons = f"{THINK}\n{_THOUGHT}\n{END_THINK}\n\n" in self._probe(
            _QUESTION, replace(_ANSWER, reasoning=_THOUGHT)
        )
        self.calls = self._find_calls()

        ending = self._probe(_QUESTION, _ANSWER).partition(_ANSWER.content)[2]
        self.end = max((token for token in codec.added if ending.startswith(token)), key=len, default="")
        self.end_id = codec.added.get(self.end)
        self._after_end = ending.removeprefix(self.end)
        self.splices = bool(self.end) and codec.piecewise and self._renders_in_parts()

        tags = (TAGS[:2] if self.reasons else ()) + (TAGS[2:] if self.calls else ())
        self.tag_ids = {tag: codec.added[tag] for tag in tags if tag in codec.added}

    @property
    def name(self) -> str:
        return "builtin" if self.builtin else self.calls.name if self.calls else "plain"

    def whole(self, messages: Sequence[Message], frame: Frame, generate: bool = True) -> str:
        """What the template makes of a conversation. Control tokens in the client's text are guarded."""
        guard = self.codec.guard
        shaped = [self._shape(message, position) for position, message in enumerate(messages)]
        tools = [{"type": "function", "function": guard(tool)} for tool in json.loads(frame.tools)]
        if self.builtin:
            shaped, tools = builtin.lower(shaped, tools), []
        return self.template.render(shaped, tools, guard(json.loads(frame.args)), generate)

    def head(self, messages: tuple[Message, ...], frame: Frame) -> str:
        """The messages before the first assistant turn, with the tools."""
        return self._memo.get(("head", messages, frame), lambda: self.whole(messages, frame, False))

    def turn(self, message: Message, frame: Frame) -> str:
        """An assistant turn, from its header to its end token."""

        def render() -> str:
            return self._beyond([message], frame, False).removesuffix(self._after_end)

        return self._memo.get(("turn", message, frame.args), render)

    def action(self, message: Message, frame: Frame) -> str:
        """The part of an assistant turn that follows the close of its reasoning."""
        return self.turn(replace(message, reasoning=_THOUGHT), frame).partition(END_THINK)[2]

    def gap(self, messages: tuple[Message, ...], frame: Frame) -> str:
        """Everything between one turn's end token and the next turn's header."""

        def render() -> str:
            text = self.whole([_QUESTION, _ANSWER, *messages], Frame(args=frame.args), False)
            return text.partition(_ANSWER.content + self.end)[2]

        return self._memo.get(("gap", messages, frame.args), render)

    def opening(self, frame: Frame) -> str:
        """The generation prompt."""
        return self._memo.get(("opening", frame.args), lambda: self._beyond([], frame, True))

    def thinking(self, frame: Frame) -> Thinking:
        if not self.reasons or END_THINK in (opening := self.opening(frame)):
            return "off"
        return "open" if THINK in opening else "possible"

    def _beyond(self, messages: list[Message], frame: Frame, generate: bool) -> str:
        frame = Frame(args=frame.args)
        return self.whole([_QUESTION, *messages], frame, generate)[len(self.head((_QUESTION,), frame)) :]

    def _shape(self, message: Message, position: int) -> dict[str, Any]:
        guard = self.codec.guard
        late = message.role == "system" and position and not self._late_system
        shaped: dict[str, Any] = {"role": "user" if late else message.role, "content": guard(message.content)}
        if message.role == "assistant":
            shaped["reasoning_content"] = guard(message.reasoning)
        if message.role == "tool":
            shaped["tool_call_id"] = guard(message.call_id)
        for call in message.calls:
            name, arguments = self.codec.guard_name(call.name), guard(read_arguments(call.arguments))
            function = {"name": name, "arguments": arguments}
            shaped.setdefault("tool_calls", []).append(
                {"id": guard(call.id), "type": "function", "function": function}
            )
        return shaped

    def _probe(self, *messages: Message, tools: Sequence[Tool] = ()) -> str:
        try:
            return self.whole(messages, Frame.of(tools, {}), False)
        except TurnError:
            return ""

    def _find_calls(self) -> JsonCalls | XmlCalls | None:
        if "probe-tool" not in self._probe(_QUESTION, tools=[_TOOL]):
            self.builtin = f"<|im_start|>user\n{_QUESTION.content}<|im_end|>" in self._probe(_QUESTION)
        text = self._probe(_QUESTION, _CALLING, _RESULT, tools=[_TOOL])
        found = (calls for body, calls in _CALL_FORMATS.items() if f"{CALL}\n{body}\n{END_CALL}" in text)
        return next(found, None) if _RESULT.content in text else None

    def _renders_in_parts(self) -> bool:
        """Whether the parts of a conversation add up to the template's own rendering of it."""
        frame = Frame.of([_TOOL] if self.calls else [], {})
        head = (Message("system", "probe-system"), _QUESTION)
        turn, gap = (_CALLING, (_RESULT, _RESULT)) if self.calls else (_ANSWER, (_QUESTION,))
        turn = replace(turn, reasoning=_THOUGHT)
        try:
            parts = self.head(head, frame) + self.turn(turn, frame) + self.gap(gap, frame)
            return parts + self.opening(frame) == self.whole([*head, turn, *gap], frame)
        except TurnError:
            return False
