"""Renders a conversation with the model's own chat template, whole or in parts.

The parts are the head (everything before the first assistant turn), and then in alternation an assistant
turn and the gap after it (the messages up to the next turn). Each part is cut from the template's output
for a short stand-in history. So a turn reads as it did when it was the last, and a long conversation renders
only what is new.

This module knows no chat format. It learns a template's habits by rendering probe messages.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hipfire_adapters.common.memo import Memo
from hipfire_adapters.common.records import Message, Tool, ToolCall
from hipfire_adapters.common.tool_set import ToolSet
from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.dialects.reasoning import EFFORTS, TagPair, Thinking, ThinkTags, nearest_effort
from hipfire_adapters.dialects.template import Template, template_source
from hipfire_adapters.errors import TurnError
from hipfire_adapters.schemas.values import read_arguments

# The probe messages. Their texts are easy to find in a template's output.
QUESTION = Message("user", "probe-question")
ANSWER = Message("assistant", "probe-answer")
_EARLIER_ANSWER = Message("assistant", "probe-earlier")
_SYSTEM = Message("system", "probe-system")
_THOUGHT = "probe-thought"
_TOOL = Tool("probe", "probe-tool", {"type": "object", "properties": {"on": {"type": "boolean"}}})
CALL = Message("assistant", calls=(ToolCall("probe1234", "probe", '{"on": true}'),))
RESULT = Message("tool", "probe-result", call_id="probe1234")


@dataclass(frozen=True, slots=True)
class Frame:
    """The context in which a part is rendered.

    Tools and template arguments are held as JSON text, which is hashable and keeps the client's key order.
    """

    tools: str = "[]"
    args: str = "{}"
    # A short history that gives the same generation prompt as the real one. Some templates read a switch
    # such as `/no_think` in the conversation, so it keeps any message that changes the generation prompt.
    stand_in: tuple[Message, ...] = (QUESTION,)
    thinking: Thinking | None = None  # Set once the whole prompt is known.

    @staticmethod
    def of(tools: Sequence[Tool], args: Mapping[str, Any]) -> "Frame":
        """The frame of a request that has these tools and template arguments."""
        text = tools.text if isinstance(tools, ToolSet) else ToolSet(tools).text
        return Frame(text, json.dumps(dict(args), sort_keys=True))


class RenderedHead(NamedTuple):
    """The messages before the first assistant turn, with the tools."""

    text: str
    frame: Frame  # The frame for the parts that follow, which need no tools.
    separable: bool  # Whether the text and that frame's generation prompt add up to the template's prompt.


class RenderedGap(NamedTuple):
    """Everything between one turn's end token and the next turn's header."""

    text: str
    frame: Frame  # The frame for the parts that follow.


class ChatRenderer:
    """One tokenizer's chat template, and what probing has found out about it."""

    def __init__(
        self, tokenizer: Any, codec: Codec, think_tags: Sequence[TagPair], source: str | None = None
    ) -> None:
        """`think_tags` are the reasoning tags to look for. `source` is Jinja to run as the template."""
        self.codec = codec
        self.stock_source = template_source(tokenizer)
        self.template = Template(source or self.stock_source, tokenizer.special_tokens_map)
        self._tokenizer = tokenizer
        self._think_tags = think_tags
        self._texts: Memo[str] = Memo(len)
        self._heads: Memo[RenderedHead] = Memo(lambda head: len(head.text))
        self._gaps: Memo[RenderedGap] = Memo(lambda gap: len(gap.text))

        # The probes go through `render`, which reads these four. The first values make it adapt nothing.
        self.allows_late_system = True
        self.question_text = ""
        self._efforts: list[str] = []
        self._effort_none_stops_thinking = False

        late_system = Message("system", "probe-late")
        self.allows_late_system = late_system.content in self.probe(QUESTION, ANSWER, late_system)
        self.needs_user = not self.probe(_SYSTEM)
        if self.needs_user:
            self.question_text = self._find_question_text()
        self._find_efforts()

        reasoned = self.probe(QUESTION, replace(ANSWER, reasoning=_THOUGHT))
        self.think = ThinkTags.find(think_tags, self.stock_source, reasoned, _THOUGHT, ANSWER.content)
        self.reasons = bool(self.think.start)
        self.drops_reasoning = self.reasons and not self.think.rendered

        ending = self.probe(QUESTION, ANSWER).partition(ANSWER.content)[2]
        candidates = (token for token in codec.added if ending.startswith(token))
        self.end_token = max(candidates, key=len, default="")
        self.after_end_token = ending.removeprefix(self.end_token)

    def with_prelude(self, prelude: str) -> "ChatRenderer":
        """A renderer that runs the Jinja `prelude` before the tokenizer's template.

        A dialect adapts a template in Jinja, so that an exported model carries the template that served it.
        """
        return ChatRenderer(self._tokenizer, self.codec, self._think_tags, prelude + self.stock_source)

    def render(self, messages: Sequence[Message], frame: Frame, add_generation_prompt: bool = True) -> str:
        """The template's text for a whole conversation. Control tokens in the client's text are guarded."""
        if self.question_text and not any(message.role == "user" for message in messages):
            # The template insists on a user, so it is given a question, which is then cut out.
            at = 1 if messages[0].role == "system" else 0
            text = self.render([*messages[:at], QUESTION, *messages[at:]], frame, add_generation_prompt)
            return text.replace(self.question_text, "", 1)
        guard = self.codec.guard
        dicts = [self._as_dict(message, position) for position, message in enumerate(messages)]
        tools = [{"type": "function", "function": guard(tool)} for tool in json.loads(frame.tools)]
        return self.template.render(dicts, tools, guard(self._template_args(frame)), add_generation_prompt)

    def render_head(self, messages: tuple[Message, ...], frame: Frame) -> RenderedHead:
        """Render the messages before the first assistant turn."""

        def render() -> RenderedHead:
            text = self.render(messages, frame, add_generation_prompt=False)
            prompt = self.render(messages, frame)
            following = Frame(args=frame.args)
            # A switch in the system text may be overridden by the first user message, and return after it.
            if messages[0].role == "system":
                with_system = replace(following, stand_in=(messages[0], QUESTION))
                if self.generation_prompt(with_system) != self.generation_prompt(following):
                    following = with_system
            if prompt != text + self.generation_prompt(following):
                following = replace(following, stand_in=messages)
            return RenderedHead(text, following, prompt == text + self.generation_prompt(following))

        return self._heads.get((messages, frame), render)

    def render_turn(self, message: Message, frame: Frame) -> str:
        """Render an assistant turn, from its header to its end token."""

        def render() -> str:
            if self.drops_reasoning and message.reasoning and self.thinking(frame) != "off":
                sample = self.render_with_reasoning(message, frame, self.thinking(frame))
                return self.generation_prompt(frame) + sample
            text = self._after_stand_in([message], frame, add_generation_prompt=False)
            return text.removesuffix(self.after_end_token)

        return self._texts.get(("turn", message, frame.args, frame.stand_in), render)

    def render_with_reasoning(self, message: Message, frame: Frame, thinking: Thinking) -> str:
        """A sample with a think block, for a template that writes the message in history without one."""
        think = self.think
        start = "" if thinking == "open" else think.start + think.after_start
        reasoning = self.codec.guard(message.reasoning.strip())
        return start + reasoning + think.before_end + think.end + self.render_action(message, frame)

    def render_action(self, message: Message, frame: Frame) -> str:
        """Render the part of an assistant turn that follows its reasoning: the text, calls and end token."""
        if self.think.rendered:
            text = self.render_turn(replace(message, reasoning=_THOUGHT), frame).partition(_THOUGHT)[2]
            return text.partition(self.think.end)[2]
        marked = replace(message, reasoning="", content=ANSWER.content + message.content)
        text = self._with_stand_in([marked], frame, add_generation_prompt=False)
        action = text.partition(ANSWER.content)[2].removesuffix(self.after_end_token)
        return self.think.after_end + action.lstrip()

    def render_gap(self, messages: tuple[Message, ...], frame: Frame, turn: Message) -> RenderedGap:
        """Render the messages between the assistant's `turn` and its next. Most templates ignore `turn`."""

        def after_turn(add_generation_prompt: bool) -> str:
            text = self._with_stand_in([ANSWER, *messages], frame, add_generation_prompt)
            return text.partition(ANSWER.content + self.end_token)[2]

        def render() -> RenderedGap:
            generation_prompt = self.generation_prompt(frame)
            text = after_turn(add_generation_prompt=bool(messages))
            if not messages:
                return RenderedGap(text, frame)
            if text.endswith(generation_prompt):
                return RenderedGap(text.removesuffix(generation_prompt), frame)
            # These messages change the generation prompt, so the stand-in history keeps them.
            following = replace(frame, stand_in=(*frame.stand_in, _EARLIER_ANSWER, *messages))
            return RenderedGap(after_turn(add_generation_prompt=False), following)

        return self._gaps.get((messages, frame.args, frame.stand_in), render)

    def generation_prompt(self, frame: Frame) -> str:
        """The text with which the template opens the turn that is to be sampled."""
        key = ("generation prompt", frame.args, frame.stand_in)
        return self._texts.get(key, lambda: self._after_stand_in([], frame, add_generation_prompt=True))

    def answer_opening(self, frame: Frame) -> str:
        """The text between the generation prompt and an answer that has no reasoning."""
        before = self.render_turn(ANSWER, frame).partition(ANSWER.content)[0]
        return before.partition(self.generation_prompt(frame))[2] if self.generation_prompt(frame) else before

    def thinking(self, frame: Frame) -> Thinking:
        """How a sample starts: after the frame's prompt if that is known, else after its stand-in history."""
        if frame.thinking:
            return frame.thinking
        if not self.reasons:
            return "off"
        return self.thinking_after(self._stand_in_text(frame, add_generation_prompt=True), frame)

    def thinking_after(self, prompt: str, frame: Frame) -> Thinking:
        """How a sample starts after a text that ends as `prompt` does."""
        if not self.reasons or prompt.rstrip().endswith(self.think.end):
            return "off"
        if prompt.rstrip().endswith(self.think.start):
            return "open"
        # A generation prompt may go on after its tag, with the first words of the reasoning or the answer.
        generation_prompt = self.generation_prompt(frame)
        state = "possible"
        if prompt.endswith(generation_prompt):
            state = self.think.state_after(generation_prompt)
        has_switch = "enable_thinking" in self.template.arguments or self._effort_none_stops_thinking
        if state == "possible" and has_switch and json.loads(frame.args).get("enable_thinking") is False:
            return "off"
        return state

    def probe(self, *messages: Message, tools: Sequence[Tool] = (), **args: Any) -> str:
        """The text of a conversation without a generation prompt, or "" if the template refuses it."""
        try:
            return self.render(messages, Frame.of(tools, args), add_generation_prompt=False)
        except TurnError:
            return ""

    def probe_call(self) -> str:
        """The text of a conversation that calls the tool `probe` with the arguments `{"on": true}`.

        It is "" if the template refuses the conversation, or leaves the call's result out.
        """
        text = self.probe(QUESTION, CALL, RESULT, tools=[_TOOL])
        return text if RESULT.content in text else ""

    def lists_tools(self) -> bool:
        """Whether the template tells the model about a request's tools."""
        return str(_TOOL.description) in self.probe(QUESTION, tools=[_TOOL])

    def rewrites_history(self) -> bool:
        """Whether the template writes a turn differently once the conversation has gone on."""
        exchange = [QUESTION, replace(ANSWER, reasoning=_THOUGHT)]
        once = self.render(exchange, Frame(), add_generation_prompt=False)
        return not self.render(exchange * 2, Frame(), add_generation_prompt=False).startswith(once)

    def renders_in_parts(self, with_tools: bool) -> bool:
        """Whether the parts of a conversation add up to the template's own rendering, in text and tokens."""
        if not (self.end_token and self.codec.piecewise):
            return False
        frame = Frame.of([_TOOL] if with_tools else [], {})
        first = (_SYSTEM, QUESTION)
        # Many templates drop a turn's reasoning once a user has spoken, so only the call has reasoning.
        turn = replace(CALL, reasoning=_THOUGHT) if with_tools else ANSWER
        following = (RESULT, RESULT) if with_tools else (QUESTION,)
        try:
            head = self.render_head(first, frame)
            gap = self.render_gap(following, head.frame, turn)
            parts = [
                head.text,
                self.render_turn(turn, head.frame),
                gap.text,
                self.generation_prompt(gap.frame),
            ]
            whole = self.render([*first, turn, *following], frame)
        except TurnError:
            return False
        ids = tuple(id for part in parts for id in self.codec.encode(part))
        return head.separable and "".join(parts) == whole and ids == self.codec.encode(whole)

    def _with_stand_in(self, messages: list[Message], frame: Frame, add_generation_prompt: bool) -> str:
        return self.render([*frame.stand_in, *messages], Frame(args=frame.args), add_generation_prompt)

    def _stand_in_text(self, frame: Frame, add_generation_prompt: bool) -> str:
        key = ("stand-in", frame.args, frame.stand_in, add_generation_prompt)
        return self._texts.get(key, lambda: self._with_stand_in([], frame, add_generation_prompt))

    def _after_stand_in(self, messages: list[Message], frame: Frame, add_generation_prompt: bool) -> str:
        """What `messages` or the generation prompt add to the stand-in history."""
        text = self._with_stand_in(messages, frame, add_generation_prompt)
        return text[len(self._stand_in_text(frame, add_generation_prompt=False)) :]

    def _template_args(self, frame: Frame) -> dict[str, Any]:
        """The request's template arguments, with a reasoning effort that this template knows."""
        args = json.loads(frame.args)
        if "reasoning_effort" in args:
            args["reasoning_effort"] = nearest_effort(args["reasoning_effort"], self._efforts)
        elif self._effort_none_stops_thinking and args.get("enable_thinking") is False:
            args["reasoning_effort"] = "none"
        return args

    def _as_dict(self, message: Message, position: int) -> dict[str, Any]:
        """The message in the form that transformers gives to a template."""
        guard = self.codec.guard
        as_user = message.role == "system" and position > 0 and not self.allows_late_system
        fields: dict[str, Any] = {"role": "user" if as_user else message.role}
        fields["content"] = guard(message.content)
        if message.role == "assistant":
            fields["reasoning_content"] = guard(message.reasoning)
        if message.reasoning:
            fields["thinking"] = guard(message.reasoning)  # transformers offers reasoning under both names.
        if message.role == "tool":
            fields["tool_call_id"] = guard(message.call_id)
        for call in message.calls:
            function = {
                "name": self.codec.guard_name(call.name),
                "arguments": guard(read_arguments(call.arguments)),
            }
            fields.setdefault("tool_calls", []).append(
                {"id": guard(call.id), "type": "function", "function": function}
            )
        return fields

    def _find_question_text(self) -> str:
        """The text that the probe question adds to a conversation, or "" if it cannot be told apart."""
        other = Message("user", "probe-other")
        without = self.probe(_SYSTEM, other)
        text = self.probe(_SYSTEM, other, QUESTION).removeprefix(without)
        can_be_cut_out = self.probe(_SYSTEM, QUESTION, other).replace(text, "", 1) == without
        return text if without and can_be_cut_out else ""

    def _find_efforts(self) -> None:
        """Find the template's levels of reasoning effort. It shows them only if it refuses unknown ones."""
        if "reasoning_effort" not in self.template.arguments or self.probe(QUESTION, reasoning_effort="?"):
            return
        self._efforts = [level for level in EFFORTS if self.probe(QUESTION, reasoning_effort=level)]
        if "enable_thinking" not in self.template.arguments:
            self._effort_none_stops_thinking = bool(self.probe(QUESTION, reasoning_effort="none"))
