"""Harmony, the chat format of gpt-oss, in which a turn is several messages, each on a channel.

    <|start|>assistant<|channel|>analysis<|message|>I need the weather.<|end|>
    <|start|>assistant to=functions.get_weather<|channel|>commentary json<|message|>{"city": "Paris"}<|call|>

Reasoning is on the channel `analysis`, and an answer on `final`. A message with a recipient is a call, and
one on `commentary` without a recipient is text before a call. A turn ends with `<|call|>` or `<|return|>`.
The models also put the recipient after the channel, and `<|constrain|>` before `json`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from hipfire_adapters.common.records import Message, Tool
from hipfire_adapters.dialects.budget import thought_rule
from hipfire_adapters.dialects.codec import SURROGATE
from hipfire_adapters.dialects.dialect import CallSpan, Dialect
from hipfire_adapters.dialects.grammar import AllowedActions, answer_rules, text_until, tool_rules
from hipfire_adapters.dialects.parser import Delta, DeltaKind, EmittedText, MarkedText, Parsed, Parser
from hipfire_adapters.dialects.reasoning import Thinking, ThinkTags
from hipfire_adapters.dialects.renderer import ChatRenderer
from hipfire_adapters.dialects.turn_writer import TurnWriter
from hipfire_adapters.schemas import lark
from hipfire_adapters.schemas.fitting import schema_flags
from hipfire_adapters.schemas.json_rules import JsonRules
from hipfire_adapters.schemas.shapes import AllowedValues, ObjectShape
from hipfire_adapters.schemas.values import ParsedCall, read_json, write_json

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
END_OF_CALLS = "<|call|>"
END_OF_ANSWER = "<|return|>"

_ASSISTANT = f"{START}assistant"
_FUNCTIONS = "functions."

_BEFORE_TEMPLATE = """\
{#- The template fails on a tool that has no description, and on a choice whose default is not a string. -#}
{%- set chat.tools = [] -%}
{%- for tool in tools or [] -%}
    {%- set function = dict(tool['function'], description=tool['function']['description'] or '') -%}
    {%- set parameters = function['parameters'] -%}
    {%- if parameters is mapping and parameters['properties'] is mapping -%}
        {%- set chat.fields = [] -%}
        {%- for name, field in parameters['properties'] | items -%}
            {%- if field is mapping and (field['enum'] or field['oneOf']) and 'default' in field -%}
                {%- set value = field['default'] -%}
                {%- set field = dict(field, default=value if value is string else value | tojson) -%}
            {%- endif -%}
            {%- set chat.fields = chat.fields + [(name, field)] -%}
        {%- endfor -%}
        {%- set function = dict(function, parameters=dict(parameters, properties=dict(chat.fields))) -%}
    {%- endif -%}
    {%- set chat.tools = chat.tools + [{'type': 'function', 'function': function}] -%}
{%- endfor -%}
{%- set tools = chat.tools -%}
"""

_AFTER_TEMPLATE = """
{%- set chat.last_answer = -1 -%}
{%- for message in chat.messages[1:] -%}
    {%- if message['role'] == 'assistant' and not message['tool_calls'] -%}
        {%- set chat.last_answer = loop.index0 -%}
    {%- endif -%}
{%- endfor -%}
{%- for message in chat.messages[1:] -%}
    {%- set text = message['content'] or '' -%}
    {%- if message['role'] == 'assistant' -%}
        {{- begin_turn(message) -}}
        {%- set as_sampled = chat.preserve or (loop.last and not chat.generate) -%}
        {%- set thought = message['thinking'] or message['reasoning_content'] -%}
        {%- if thought and (as_sampled or loop.index0 > chat.last_answer) -%}
            {{- '<|start|>assistant<|channel|>analysis<|message|>' + thought + '<|end|>' -}}
        {%- endif -%}
        {%- if not chat.calls -%}
            {{- '<|start|>assistant<|channel|>final<|message|>' + text -}}
            {{- '<|return|>' if as_sampled else '<|end|>' -}}
        {%- elif text -%}
            {{- '<|start|>assistant<|channel|>commentary<|message|>' + text + '<|end|>' -}}
        {%- endif -%}
        {%- for call in chat.calls -%}
            {{- '<|start|>assistant to=functions.' + call['function']['name'] -}}
            {{- '<|channel|>commentary json<|message|>' + call['function']['arguments'] | tojson -}}
            {{- '<|call|>' if loop.last else '<|end|>' -}}
        {%- endfor -%}
    {%- elif message['role'] == 'tool' -%}
        {{- '<|start|>functions.' + tool_of(message) + ' to=assistant' -}}
        {{- '<|channel|>commentary<|message|>' + text | tojson + '<|end|>' -}}
    {%- else -%}
        {{- '<|start|>user<|message|>' + text + '<|end|>' -}}
    {%- endif -%}
{%- endfor -%}
{{- '<|start|>assistant' if chat.generate else '' -}}
"""

# What stands before `<|message|>`. The prompt has written the role of a sample's first message.
_HEADER = (
    r"\s*+(?:<\|start\|>assistant)?(?: ?to=(?P<before>[\w.:/-]++) ?)?"
    r"<\|channel\|>(?P<channel>analysis|commentary|final)"
    r"(?: to=(?P<after>[\w.:/-]++)(?: ?<\|channel\|>commentary)?)?"
    r" ?(?:<\|constrain\|> ?)?(?i:json|code)? ?"
)
_OPENING = re.compile(_HEADER + re.escape(MESSAGE))


class HarmonyRenderer(TurnWriter):
    """Knows what probing cannot find: the tags of reasoning, and the models' levels of effort."""

    @classmethod
    def of(cls, stock: ChatRenderer) -> Self:
        """The renderer for the stock template of `stock`."""
        renderer = cls.around(stock, _BEFORE_TEMPLATE, _AFTER_TEMPLATE)
        final = f"{_ASSISTANT}{CHANNEL}final{MESSAGE}"
        renderer.think = ThinkTags(f"{CHANNEL}analysis{MESSAGE}", END, "", "", final, rendered=True)
        renderer.reasons = True
        renderer._efforts = ["low", "medium", "high"]
        return renderer


class HarmonyDialect(Dialect):
    """gpt-oss, with reasoning and function calls. Its built-in browser and Python are not offered."""

    name = "harmony"
    has_tools = True
    end_of_calls = END_OF_CALLS

    @classmethod
    def detect(cls, renderer: ChatRenderer) -> Self | None:
        """Recognise a template that writes a call as a message to `functions`."""
        if not {START, CHANNEL, MESSAGE, END, END_OF_CALLS, END_OF_ANSWER} <= renderer.codec.added.keys():
            return None
        if _written_call("probe", {"on": True}) not in renderer.probe_call():
            return None
        return cls(HarmonyRenderer.of(renderer), [START, CHANNEL, CONSTRAIN, MESSAGE])

    def new_parser(self, thinking: Thinking, tools: Mapping[str, Tool], stop: Sequence[str] = ()) -> Parser:
        """A parser that reads the messages of one turn."""
        return HarmonyParser(MarkedText(self.codec, self.tag_ids, stop), self.tag_ids, thinking, tools)

    def turn_rules(
        self, allowed: AllowedActions, thinking: Thinking, budget: int | None, is_free: bool
    ) -> list[str]:
        """Allow one message of reasoning at most. A free turn could open a second, and escape its budget."""
        start, channel, message, end = (f"<[{self.tag_ids[tag]}]>" for tag in (START, CHANNEL, MESSAGE, END))
        rules = [f'role: {start} "assistant"', *self.action_rules(allowed)]
        if thinking == "off":  # The prompt ends in an answer that is to be continued.
            call = f"{end} role call" if allowed.tools else ""
            rest = f"({call})?" if call and not allowed.must_call else call
            return [f"start: {lark.ANYTHING}? {rest}", *rules]
        thought = text_until("thought", END, self.tag_ids)
        if budget is not None:
            thought = thought_rule(self.codec, self.renderer.think, budget, only_text=True)
        turn = "thought role action"
        if thinking == "possible":
            turn = f'{channel} "analysis" {message} {turn} | action'
        return [f"start: {turn}", thought, *rules]

    def action_rules(self, allowed: AllowedActions) -> list[str]:
        """Allow an answer or one call. Text may come before the call only where the answer is free text."""
        channel, message, end = (f"<[{self.tag_ids[tag]}]>" for tag in (CHANNEL, MESSAGE, END))
        options = []
        rules = []
        if allowed.tools:
            call, rules = tool_rules(allowed, self._call_rules)
            rules.append(f"call: {call} <[{self.codec.added[END_OF_CALLS]}]>")
            options.append("call")
        if allowed.free_text:
            options.append(f'{channel} "final" {message} {lark.ANYTHING}?')
            if allowed.tools:
                options.append(f'{channel} "commentary" {message} {lark.ANYTHING}? {end} role call')
        elif allowed.response_schema is not None and not allowed.must_call:
            options.append(f'{channel} "final" {message} answer')
            rules += answer_rules(allowed.response_schema)
        return [f"action: {' | '.join(options)}", *rules]

    def is_same_turn(self, sampled: str, rendered: str, message: Message) -> bool:
        """A call means the same with any spelling of its header, and any spacing of its JSON."""
        at = max(sampled.rfind(_ASSISTANT), 0)
        opening = _OPENING.match(sampled, at)
        if opening and sampled.endswith(END_OF_CALLS):
            call = _read_call(_recipient(opening), sampled[opening.end() :].removesuffix(END_OF_CALLS))
            if (
                call
                and not call.flags
                and sampled[:at] + _written_call(call.name, call.arguments) == rendered
            ):
                return True
        return sampled == rendered

    @staticmethod
    def call_spans(text: str, start: int) -> Iterator[CallSpan]:
        """Find the messages that are calls."""
        body = r"<\|message\|>(?P<body>.*?)(?:<\|end\|>|<\|call\|>|\Z)"
        for found in re.compile(_HEADER.removeprefix(r"\s*+") + body, re.DOTALL).finditer(text, start):
            if call := _read_call(_recipient(found), found["body"]):
                yield CallSpan(call.name, found.start(), found.end())

    def _call_rules(self, rule: str, name: str, shapes: list[ObjectShape]) -> list[str]:
        """The rules of a call to one tool, with its header in the template's spelling or the models'."""
        channel, message = (f"<[{self.tag_ids[tag]}]>" for tag in (CHANNEL, MESSAGE))
        rules = lark.LarkRules(rule)
        recipient = lark.literal(f" to={_FUNCTIONS}{name}")
        header = rules.rule(f'{recipient} {channel} "commentary"', f'{channel} "commentary" {recipient}')
        kinds = ['" json"']
        if CONSTRAIN in self.tag_ids:
            kinds.append(f'" "? <[{self.tag_ids[CONSTRAIN]}]> "json"')
        arguments = JsonRules(rules).value(AllowedValues(objects=shapes))
        rules.define(rule, [f"{header} {rules.rule(*kinds)}? {message} {arguments}"])
        return rules.lines


class HarmonyParser:
    """Streams reasoning and text, and holds headers and calls back. What is neither becomes content."""

    def __init__(
        self, text: MarkedText, tag_ids: Mapping[str, int], thinking: Thinking, tools: Mapping[str, Tool]
    ) -> None:
        self._text = text
        self._tools = tools
        self._end_id = tag_ids[END]
        self._message_id = tag_ids[MESSAGE]
        # The state is "header", or else the kind of the message's body: "reasoning", "content" or "call".
        self._state = {"possible": "header", "open": "reasoning", "off": "content"}[thinking]
        self._held: list[str] = []  # A header, or a call with its header.
        self._in_header = False  # Whether the held text is known to begin as a header does.
        self._calls: list[tuple[ParsedCall, str]] = []  # Each with the text that spells it.
        self._emitted = EmittedText()
        self._separator = ""  # What parts the next text from an earlier message of its kind.
        self._has_content = False
        self._flags: set[str] = set()
        self._tokens = 0
        self._reasoning_tokens = 0
        self._reasoning_closed = False

    @property
    def stopped(self) -> bool:
        """See `Parser.stopped`."""
        return self._text.stop_strings.stopped

    def feed(self, *ids: int) -> list[Delta]:
        """See `Parser.feed`."""
        detokenizer = self._text.detokenizer
        for id in ids:
            self._tokens += 1
            text = detokenizer.feed(id)
            if id == self._end_id:
                self._add(text[:-1])  # Any half of a character comes out before the token's mark.
                self._end_message(closed=True)
            else:
                self._add(text)
                if id == self._message_id and self._state == "header":
                    self._begin_body()
        return self._emitted.take_deltas()

    def resume(self) -> None:
        """See `Parser.resume`. This parser keeps all whitespace anyway."""

    def finish(self, finished: bool) -> tuple[list[Delta], Parsed]:
        """See `Parser.finish`."""
        self._add(self._text.detokenizer.finish())
        if finished or self._state == "reasoning":
            self._end_message(closed=False)
        self._emit("content", self._text.stop_strings.held)
        if not finished:
            unreleased = [text for _, text in self._calls] + (self._held if self._state == "call" else [])
            self._emit("content", "".join(unreleased))
        calls = tuple(call for call, _ in self._calls) if finished else ()
        parsed = Parsed(
            reasoning=self._emitted.joined("reasoning"),
            content=self._emitted.joined("content"),
            calls=calls,
            flags=tuple(sorted(self._flags.union(*(call.flags for call in calls)))),
            reasoning_tokens=self._reasoning_tokens,
            reasoning_closed=self._reasoning_closed,
        )
        return self._emitted.take_deltas(), parsed

    def _add(self, text: str) -> None:
        if self._state in ("reasoning", "content"):
            self._stream(text)
            return
        self._held.append(text)
        if self._state == "header" and not self._in_header and text.strip():
            beginning = "".join(self._held).lstrip()
            self._in_header = bool(SURROGATE.match(beginning)) or beginning.startswith("to=")
            if not (self._in_header or "to=".startswith(beginning)):
                self._as_content()

    def _begin_body(self) -> None:
        opening = _OPENING.fullmatch(self._text.spell("".join(self._held)))
        if opening is None:
            self._as_content()
        elif _recipient(opening):
            self._state = "call"
        else:
            self._begin("reasoning" if opening["channel"] == "analysis" else "content")

    def _begin(self, kind: DeltaKind) -> None:
        self._state = kind
        self._held = []
        has_text = self._has_content if kind == "content" else self._emitted.has(kind)
        self._separator = "\n\n" if has_text else ""

    def _as_content(self, flag: str = "malformed_call") -> None:
        """Give the held text as content, with `flag` if it was meant as a call."""
        text = "".join(self._held)
        if self._tools and self._in_header and "to=" in text:
            self._flags.add(flag)
        self._begin("content")
        self._stream(text)

    def _end_message(self, closed: bool) -> None:
        """`closed` says that `<|end|>` ends the message, and not the end of the sample."""
        text = self._text.spell("".join(self._held))
        if self._state == "reasoning":
            self._reasoning_tokens = self._tokens
            # The tokens up to here can stand for the reasoning only if they say nothing else.
            self._reasoning_closed = closed and not (self._has_content or self._calls)
        elif self._state == "call":
            opening = _OPENING.match(text)
            assert opening is not None
            body = text[opening.end() :]
            call = _read_call(_recipient(opening), body)
            if call and call.name in self._tools:
                flags = call.flags | schema_flags(self._tools[call.name], call.arguments)
                self._calls.append((ParsedCall(call.name, call.arguments, frozenset(flags)), text))
            else:
                known = _recipient(opening).removeprefix(_FUNCTIONS) in self._tools
                self._as_content("malformed_call" if known else "unknown_tool")
        elif self._state == "header" and text.strip() not in ("", _ASSISTANT):
            self._as_content()
        self._state = "header"
        self._held = []
        self._in_header = False

    def _stream(self, text: str) -> None:
        if not text:
            return
        # A message cannot say that its text came after a call, or its reasoning after its text.
        if self._calls:
            self._flags.add("text_after_call")
        elif self._state == "reasoning" and self._has_content:
            self._flags.add("late_reasoning")
        text = self._separator + text
        self._separator = ""
        if self._state == "reasoning":
            self._emit("reasoning", text)
        else:
            self._has_content = True
            self._emit("content", self._text.stop_strings.feed(text))

    def _emit(self, kind: DeltaKind, text: str) -> None:
        self._emitted.add(kind, self._text.spell(text))


def _recipient(header: re.Match[str]) -> str:
    """To whom a message goes, or "". Two different recipients make a name that no tool has."""
    return " ".join(dict.fromkeys(filter(None, (header["before"], header["after"]))))


def _read_call(recipient: str, body: str) -> ParsedCall | None:
    """The call that a message to `recipient` is, or None."""
    flags: set[str] = set()
    try:
        arguments = read_json(body.strip() or "{}", flags)
    except ValueError:
        return None
    if not (recipient.startswith(_FUNCTIONS) and isinstance(arguments, dict)):
        return None
    return ParsedCall(recipient.removeprefix(_FUNCTIONS), arguments, frozenset(flags))


def _written_call(name: str, arguments: Mapping[str, object]) -> str:
    """A turn's last call, as the template writes it."""
    header = f"{_ASSISTANT} to={_FUNCTIONS}{name}{CHANNEL}commentary json"
    return f"{header}{MESSAGE}{write_json(arguments)}{END_OF_CALLS}"
