"""One request's tokens: what has been sampled or forced, what may come next, and when it ends."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from art_hipfire.models.lora import Lora
from art_hipfire.models.masks import GrammarMasks, GrammarMatcher, Mask
from art_hipfire.models.tokens import Tokens
from hipfire_adapters.sampling import PromptLogprob, SampleChunk, SampleRequest

TopLogprobs = tuple[tuple[int, float], ...]
Deliver = Callable[[SampleChunk | Exception], None]
# A token's entries in a `SampleChunk`: its id, logprob, reshaped logprob, kept count and top logprobs.
# One is made for every row of every step, and a named tuple would take several times as long.
SampledToken = tuple[int, float, float, int, TopLogprobs]


class Sequence:
    """A request inside the engine. `deliver` sends output, or an error, to the request's caller."""

    def __init__(self, request: SampleRequest, adapter: Lora | None, context: int, deliver: Deliver) -> None:
        self.request = request
        self.params = request.params
        self.adapter = adapter
        self.deliver = deliver
        # The text after a "/" is a cache salt. It separates cached prefixes, but not queues or limits.
        self.tenant = request.tenant.partition("/")[0]
        self.prompt_length = self.length = len(request.prompt)
        self.capacity = min(context, self.length + self.params.max_tokens)  # of prompt and output together
        self.buffer = np.empty(self.capacity, np.int32)
        self.buffer[: self.length] = request.prompt
        self.snapshot_points = set(request.diverges_at)  # lengths at which a later sequence may branch off
        self.special_tokens = {*self.params.stop_ids, *request.diverges_after}  # end the turn, or branch
        self.mask: Mask | None = None  # the tokens that the grammar allows next
        self.finish: Literal["stop", "length"] | None = None if self.params.max_tokens else "length"
        self.scores_prompt = request.prompt_logprobs is not None
        self.prompt_logprobs: list[PromptLogprob] = []  # entry i is that of token i + 1
        self.placeholders = 0  # how many of the last tokens stand for ones that are yet to be delivered
        self.prefilled = 0  # the prompt tokens that were computed, and not found in the cache
        self.matcher: GrammarMatcher | None = None
        self.noise_keys: list[int] = []  # those derived so far, from the first output token on
        self.needs_all_logprobs = self.params.reshaped or self.params.top_logprobs > 0
        self._unsent: list[SampledToken] = []
        self._cached_tokens: int | None = 0 if self.scores_prompt else None

    @property
    def tokens(self) -> Tokens:
        """The prompt and the output so far."""
        return self.buffer[: self.length]

    @property
    def last_token(self) -> int:
        """The newest token."""
        return int(self.buffer[self.length - 1])

    @property
    def tokens_to_compute(self) -> int:
        """How many tokens must go through the model. Nothing is predicted from a final token."""
        return self.length - bool(self.finish)

    @property
    def cacheable(self) -> Tokens:
        """The tokens that may come from the cache, because their logits are not needed, or no longer."""
        return self.buffer[: len(self.prompt_logprobs) if self.scores_prompt else self.length - 1]

    def start_grammar(self, masks: GrammarMasks) -> None:
        """Start the request's grammar, if it has one, and append the tokens that the grammar forces."""
        if self.params.grammar:
            self.matcher = masks.start(self.params.grammar, self.params.stop_ids)
            while not self.finish and self.follow(self.matcher.choices()):
                self.matcher.take(self.last_token)

    def follow(self, choices: Mask | int) -> bool:
        """Keep the grammar's mask, or append the token that it forces. Returns whether it must advance again.

        A forced token needs no logits, so a stretch of them goes through the model in one step.
        """
        if not isinstance(choices, int):
            self.mask = choices
            return False
        self._append((choices, 0.0, 0.0, 1, ((choices, 0.0),)))
        return not self.finish

    def append_placeholder(self, placeholder: int, count: int = 1) -> None:
        """Stand in for tokens that are still on the device, so that the next step can be scheduled.

        `placeholder` is for the last of them. The others are right drafts, which stay as the buffer has them.
        """
        self.length += count
        self.buffer[self.length - 1] = placeholder
        self.placeholders += count
        self.finish = "length" if self.length == self.capacity else None

    def append_sampled(self, token: SampledToken) -> None:
        """Add a token, in place of any placeholders. The caller advances the grammar past it."""
        self.length -= self.placeholders
        self.placeholders = 0
        self._append(token)
        self._count_cached_tokens()

    def take_output(self, last: bool) -> SampleChunk:
        """Return the tokens that have been added since the previous call."""
        self._count_cached_tokens()
        output = self._output(last)
        if self.request.stream:  # Otherwise `held_output` may be asked while this chunk is on its way.
            self._unsent = []
        return output

    def held_output(self) -> SampleChunk | None:
        """Return what a request that does not stream has sampled so far. Any thread may call this."""
        return (
            None
            if self.request.stream or self._cached_tokens is None or not self._unsent
            else self._output(False)
        )

    def _count_cached_tokens(self) -> None:
        """Only the first prefill counts, and not one that follows a preemption."""
        if self._cached_tokens is None:
            self._cached_tokens = max(0, self.prompt_length - self.prefilled)

    def _output(self, last: bool) -> SampleChunk:
        unsent = list(self._unsent)
        ids, logprobs, reshaped, kept, tops = zip(*unsent, strict=True) if unsent else [()] * 5
        is_reshaped = self.params.reshaped
        return SampleChunk(
            ids,
            logprobs,
            version=self.adapter.version if self.adapter else None,
            cached_tokens=self._cached_tokens or 0,
            finish=self.finish if last else None,
            top_logprobs=tops if self.params.top_logprobs else (),
            reshaped_logprobs=reshaped if is_reshaped else (),
            kept_counts=kept if is_reshaped else (),
            prompt_logprobs=tuple(self.prompt_logprobs),
        )

    def _append(self, sampled: SampledToken) -> None:
        token = sampled[0]
        self.buffer[self.length] = token
        self.length += 1
        self._unsent.append(sampled)
        if token in self.request.diverges_after:
            self.snapshot_points.add(self.length)
        if token in self.params.stop_ids:
            self.finish = "stop"
        elif self.length == self.capacity:
            self.finish = "length"
