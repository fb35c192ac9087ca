"""One choice of a turn while it is being sampled."""

from itertools import groupby
from math import isfinite
from operator import itemgetter

from hipfire_adapters.common.records import Turn
from hipfire_adapters.dialects.codec import silenced
from hipfire_adapters.dialects.dialect import Dialect
from hipfire_adapters.dialects.parser import Delta, Parsed, Parser
from hipfire_adapters.dialects.renderer import Frame
from hipfire_adapters.history.splice import opted_out
from hipfire_adapters.pipeline.events import Event, ReasoningDelta, TextDelta, Tokens
from hipfire_adapters.sampling import SampleChunk, SampleRequest, SamplerError, SamplingParams


class Draft:
    """Records a choice's tokens as the sampler gives them, and parses them into events."""

    def __init__(
        self,
        index: int,
        request: SampleRequest,
        parser: Parser,
        has_stop_strings: bool,
        silent: frozenset[int],
    ) -> None:
        """The tokens in `silent` add no text to the reply."""
        self.index = index
        self.request = request
        self._parser = parser
        self._has_stop_strings = has_stop_strings
        self._silent = silent
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[tuple[tuple[int, float], ...]] = []
        self.reshaped_logprobs: list[float] = []
        self.kept_counts: list[int] = []
        self.version: int | None = None
        self.cached_tokens = 0
        self.finish: str | None = None

    def feed(self, chunk: SampleChunk) -> list[Event]:
        """Take a chunk, and set `finish` if the sample ends in it. Tokens after a stop string are dropped."""
        _check_logprobs(chunk, self.request.params)
        self.version = chunk.version
        self.cached_tokens = chunk.cached_tokens
        stop_tokens = (chunk.ids.index(id) for id in self.request.params.stop_ids if id in chunk.ids)
        text_length = min(stop_tokens, default=len(chunk.ids))
        deltas, taken = self._parse(silenced(chunk.ids[:text_length], self._silent))
        if self._parser.stopped:
            self.finish = "stop"
        elif text_length < len(chunk.ids):
            self.finish = "stop"
            taken += 1
        self.finish = self.finish or chunk.finish
        tokens = Tokens(self.index, chunk.ids[:taken], chunk.logprobs[:taken], chunk.top_logprobs[:taken])
        self.ids += tokens.ids
        self.logprobs += tokens.logprobs
        self.top_logprobs += tokens.top_logprobs
        self.reshaped_logprobs += chunk.reshaped_logprobs[:taken]
        self.kept_counts += chunk.kept_counts[:taken]
        return [tokens, *self._events(deltas)] if taken else []

    def close(self, aborted: bool) -> tuple[list[Event], Parsed]:
        """End the sample. Gives the events of any text that was held back, and what the sample says."""
        deltas, parsed = self._parser.finish(self.finish == "stop" and not aborted)
        return self._events(deltas), parsed

    def _parse(self, ids: tuple[int, ...]) -> tuple[list[Delta], int]:
        """Parse tokens up to any stop string. Gives their deltas, and how many tokens those were."""
        if not self._has_stop_strings:
            return self._parser.feed(*ids), len(ids)
        deltas: list[Delta] = []
        for taken, id in enumerate(ids, 1):
            deltas += self._parser.feed(id)
            if self._parser.stopped:
                return deltas, taken
        return deltas, len(ids)

    def _events(self, deltas: list[Delta]) -> list[Event]:
        """One event for each run of deltas of one kind."""
        events: list[Event] = []
        for kind, run in groupby(deltas, itemgetter(0)):
            event_type = TextDelta if kind == "content" else ReasoningDelta
            events.append(event_type(self.index, "".join(text for _, text in run)))
        return events


def new_draft(
    dialect: Dialect,
    turn: Turn,
    frame: Frame,
    prompt_ids: tuple[int, ...],
    params: SamplingParams,
    index: int,
) -> Draft:
    """The draft of choice `index`. `frame.thinking` is the prompt's, and `params` has the choice's seed."""
    thinking = dialect.renderer.thinking(frame)
    # These hints tell a sampler whose state cannot be rewound where the next prompt may leave this sequence.
    diverges_at: tuple[int, ...] = ()
    diverges_after: tuple[int, ...] = ()
    think_end = dialect.tag_ids.get(dialect.renderer.think.end)
    if dialect.reasons and opted_out(turn):
        # The template will write this turn without its reasoning, from the generation prompt on.
        generation_prompt = dialect.codec.piece(dialect.renderer.generation_prompt(frame))
        diverges_at = (len(prompt_ids) - len(generation_prompt.ids),)
    elif thinking != "off" and turn.tools and turn.parallel_tool_calls is False and think_end is not None:
        # If serial projection hides a call, the next prompt keeps only the sampled reasoning.
        diverges_after = (think_end,)
    request = SampleRequest(
        turn.model,
        prompt_ids,
        params,
        turn.caller.tenant,
        diverges_at,
        diverges_after,
        stream=turn.needs_tokens_early,
    )
    tools = {} if turn.tool_choice == "none" else {tool.name: tool for tool in turn.tools}
    parser = dialect.new_parser(thinking, tools, turn.stop)
    if turn.prefill and turn.prefill.reasoning:
        parser.resume()
    # The tags of reasoning and calls may be special tokens, and the parser still needs them.
    silent = dialect.codec.special.difference(dialect.tag_ids.values()) if turn.skip_special_tokens else ()
    return Draft(index, request, parser, bool(turn.stop), frozenset(silent))


def _check_logprobs(chunk: SampleChunk, params: SamplingParams) -> None:
    alternatives = len(chunk.ids) if params.top_logprobs else 0
    if len(chunk.logprobs) != len(chunk.ids) or len(chunk.top_logprobs) < alternatives:
        raise SamplerError("The sampler did not give every token its logprobs.")
    if not all(map(isfinite, (*chunk.logprobs, *chunk.reshaped_logprobs))):
        raise SamplerError("The sampler gave a logprob that is not finite.")
