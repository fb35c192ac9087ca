"""A renderer for formats whose stock templates cannot be cut into turns.

Harmony's and Gemma 4's templates rewrite earlier turns, and name a result after the call that it answers.
So the stock template writes only the first message, with the system text and the tools. The dialect writes
the others in Jinja, which an exported model carries with it.
"""

from dataclasses import replace
from typing import Self

from hipfire_adapters.common.records import Message
from hipfire_adapters.dialects.renderer import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    ChatRenderer,
    Frame,
    RenderedGap,
)
from hipfire_adapters.dialects.template import embeddable

_BEFORE_STOCK = """\
{#- The model's own template writes the first message. The others are written after it. -#}
{%- set chat = namespace(messages=messages, generate=add_generation_prompt, calls=[], results=0) -%}
{%- set chat.preserve = preserve_thinking is not false -%}
{%- set messages = messages[:1] -%}
{%- set add_generation_prompt = false -%}
{#- The tool that a result comes from: by its call's ID, or else by its place after the calls. -#}
{%- macro tool_of(result) -%}
    {%- set same = chat.calls | selectattr('id', 'equalto', result['tool_call_id']) | list -%}
    {%- set found = same if same | length == 1 else chat.calls[chat.results:] or chat.calls[-1:] -%}
    {{- found[0]['function']['name'] if found else 'unknown' -}}
    {%- set chat.results = chat.results + 1 -%}
{%- endmacro -%}
{%- macro begin_turn(message) -%}
    {%- set chat.calls = message['tool_calls'] or [] -%}
    {%- set chat.results = 0 -%}
{%- endmacro -%}
{{- begin_turn(messages[0]) -}}
"""


class TurnWriter(ChatRenderer):
    """Renders with a template whose turns a dialect writes."""

    @classmethod
    def around(cls, stock: ChatRenderer, before: str, after: str) -> Self:
        """A renderer that runs the Jinja `before`, the stock template, and the Jinja `after`.

        Both may use `chat`, `tool_of` and `begin_turn`, which are defined above.
        """
        source = stock.stock_source
        if not source.startswith(_BEFORE_STOCK):  # An exported model's template has all three parts.
            source = _BEFORE_STOCK + before.rstrip() + embeddable(source) + after
        return cls(stock._tokenizer, stock.codec, stock._think_tags, source)

    def render_gap(self, messages: tuple[Message, ...], frame: Frame, turn: Message) -> RenderedGap:
        """Render the messages after `turn`, of which only the calls' names and IDs matter."""
        calls = tuple(replace(call, arguments="{}") for call in turn.calls)

        def render() -> RenderedGap:
            history = (QUESTION, replace(ANSWER, calls=calls))
            bare = Frame(args=frame.args)
            before = self.render(history, bare, add_generation_prompt=False)
            text = self.render((*history, *messages), bare, add_generation_prompt=False)
            # The next turn may open differently after a result.
            after_result = messages and messages[-1].role == "tool"
            following = replace(bare, stand_in=(QUESTION, CALL, RESULT)) if after_result else bare
            return RenderedGap(text[len(before.removesuffix(self.after_end_token)) :], following)

        return self._gaps.get((messages, calls, frame.args), render)
