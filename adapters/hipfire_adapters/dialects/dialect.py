"""The interface of a chat format. A dialect owns its format's markers, and no other code spells them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from string import ascii_letters
from typing import ClassVar, NamedTuple, Self

from hipfire_adapters.common.memo import Memo
from hipfire_adapters.common.records import Message, Tool, Turn
from hipfire_adapters.dialects.budget import budget_rules, thought_rule
from hipfire_adapters.dialects.grammar import AllowedActions, answer_rules, join_rules, start_rules
from hipfire_adapters.dialects.parser import Parser, TagParser
from hipfire_adapters.dialects.reasoning import TagPair, Thinking
from hipfire_adapters.dialects.renderer import ChatRenderer, Frame


class CallSpan(NamedTuple):
    """A well-formed call in a text: the tool's name, and the range of characters that spell the call."""

    name: str
    start: int
    end: int


class Dialect:
    """A chat format, bound to one tokenizer and its template.

    This class is the format of a template whose calls are unknown: it has text and reasoning, and no tools.
    A format with tools overrides `detect`, `new_parser` and `action_rules`, and is listed in `registry.py`.
    """

    name: str = "plain"  # Stored prefix entries are valid under one name only.
    has_tools: ClassVar[bool] = False
    writes_text_with_calls: ClassVar[bool] = True  # False if the template drops the text of such a message.
    end_of_calls: ClassVar[str] = ""  # The end token of a turn with calls, if such a turn has its own.
    think_tags: ClassVar[tuple[TagPair, ...]] = (
        ("[THINK]", "[/THINK]"),  # Mistral
        ("<seed:think>", "</seed:think>"),  # Seed
        ("<|channel>thought", "<channel|>"),  # Gemma 4
    )

    def __init__(
        self, renderer: ChatRenderer, call_tags: Sequence[str] = (), other_end_tokens: Sequence[str] = ()
    ) -> None:
        """`call_tags` mark calls in a sample. `other_end_tokens` end a turn as the template's own does."""
        self.renderer = renderer
        self.codec = renderer.codec
        self.reasons = renderer.reasons
        # Whether a prompt can be built in parts, and so can hold the sampled tokens of earlier turns.
        self.splices = renderer.renders_in_parts(with_tools=self.has_tools)

        added = self.codec.added
        end_tokens = (renderer.end_token, self.end_of_calls, *other_end_tokens)
        self.end_ids = tuple(added[token] for token in end_tokens if token in added)
        # The added tokens in the tags, which are read by id. A tag may be an added token and then a word.
        tags = (renderer.think.start, renderer.think.end, *call_tags)
        tokens = (tag.rstrip(ascii_letters) for tag in tags)
        self.tag_ids = {token: added[token] for token in tokens if token in added}
        self._grammars: Memo[str] = Memo(len)

    @classmethod
    def detect(cls, renderer: ChatRenderer) -> Self | None:
        """This dialect for the renderer's template, or None if the template writes another format."""
        return cls(renderer)

    def new_parser(self, thinking: Thinking, tools: Mapping[str, Tool], stop: Sequence[str] = ()) -> Parser:
        """A parser for one sample, which starts in the state `thinking` and may call `tools`."""
        return TagParser(self.codec, self.tag_ids, self.renderer.think, thinking, stop)

    def action_rules(self, allowed: AllowedActions) -> list[str]:
        """The grammar's rule `action`, for all that follows the reasoning, and the rules that it needs."""
        assert allowed.response_schema is not None, "without tools, only a response schema needs a grammar"
        return ["action: answer", *answer_rules(allowed.response_schema)]

    def turn_rules(
        self, allowed: AllowedActions, thinking: Thinking, budget: int | None, is_free: bool
    ) -> list[str]:
        """All of a turn's rules. If the turn `is_free`, only the `budget` has to be enforced."""
        think = self.renderer.think
        thought = None
        if budget is not None:
            if is_free:
                return budget_rules(self.codec, think, thinking, budget)
            thought = thought_rule(self.codec, think, budget, only_text=True)
        start = start_rules(think, thinking, allowed.free_text, self.tag_ids, thought)
        return [*start, *self.action_rules(allowed)]

    def grammar(
        self,
        turn: Turn,
        frame: Frame,
        *,
        tool_grammar: bool,
        sampler_has_grammars: bool,
        budget: int | None = None,
    ) -> str | None:
        """The turn's llguidance grammar, or None if the turn is free.

        `tool_grammar` constrains calls to tools that are not strict too. `budget` limits the reasoning's
        tokens. Raises TurnError for a schema that must be enforced and cannot be.
        """
        strict = tuple(tool.strict for tool in turn.tools)
        enforce_strict = any(strict) and sampler_has_grammars
        constrains_calls = turn.tools and (turn.tool_choice != "auto" or tool_grammar or enforce_strict)
        is_free = not constrains_calls and turn.response_schema is None and turn.response_regex is None
        if is_free and budget is None:
            return None
        thinking = self.renderer.thinking(frame)

        def write() -> str:
            return join_rules(self.turn_rules(AllowedActions.of(turn), thinking, budget, is_free))

        serial = turn.parallel_tool_calls is False
        answer = (json.dumps(turn.response_schema), turn.response_regex)
        key = (frame.tools, strict, turn.tool_choice, serial, thinking, answer, budget, is_free)
        return self._grammars.get(key, write)

    def ends_turn(self, ids: Sequence[int], has_calls: bool) -> bool:
        """Whether a sample's last token is one with which this format ends a turn of its kind."""
        if ids and self.end_of_calls:
            return ids[-1] == self.codec.added[self.end_of_calls if has_calls else self.renderer.end_token]
        return bool(ids) and ids[-1] in self.end_ids

    def is_same_turn(self, sampled: str, rendered: str, message: Message) -> bool:
        """Whether the text `sampled` says exactly what `message`, which renders as `rendered`, says."""
        if sampled == rendered:
            return True
        # Some templates give a turn without reasoning an empty think block, which the model need not sample.
        think = self.renderer.think
        empty_block = f"{think.start}\n\n{think.end}\n\n"
        if message.reasoning or empty_block in message.content or think.start in sampled:
            return False
        return sampled == rendered.replace(empty_block, "", 1)

    @staticmethod
    def unfold_calls(message: Message, tools: Sequence[Tool]) -> Message:
        """Move any calls that a message's content spells in this format into the message's `calls`.

        Datasets and clients write calls so. Raises ValueError if the calls have no clear meaning.
        """
        return message

    @staticmethod
    def call_spans(text: str, start: int) -> Iterator[CallSpan]:
        """The calls in a sample's text from `start` on. Only a format with parallel calls needs this."""
        return iter(())
