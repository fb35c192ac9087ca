"""The `Sampler` protocol: token ids in, token ids and logprobs out."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to draw one sequence. A recorded logprob follows `temperature` and `grammar`, and nothing else."""

    max_tokens: int
    seed: int = 0
    temperature: float = 1.0  # 0 is greedy, and reports logprobs at temperature 1
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_ids: tuple[int, ...] = ()
    # An llguidance grammar. Any of `stop_ids` may follow a complete match. If the grammar allows nothing
    # more, only the first of them may.
    grammar: str | None = None
    top_logprobs: int = 0
    min_p: float = 0.0  # drops tokens that are less likely than this share of the likeliest one
    # For each token that the prompt or the sample has, this divides a positive logit and multiplies another.
    repetition_penalty: float = 1.0
    min_tokens: int = 0  # `stop_ids` are banned until the sample has this many tokens

    @property
    def penalized(self) -> bool:
        """Whether a penalty, a logit bias or `min_tokens` changes the logits."""
        shifts = self.presence_penalty or self.frequency_penalty or self.logit_bias or self.min_tokens
        return bool(shifts) or self.repetition_penalty != 1

    @property
    def reshaped(self) -> bool:
        """Whether tokens are drawn from another distribution than the one that logprobs describe."""
        return bool(self.top_k) or self.top_p < 1 or self.min_p > 0 or self.penalized


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """One sequence to sample. The two `diverges` fields are cache hints and change no result."""

    model: str
    prompt: tuple[int, ...]
    params: SamplingParams
    tenant: str = ""
    diverges_at: tuple[int, ...] = ()  # prompt lengths after which a later prompt may differ
    diverges_after: tuple[int, ...] = ()  # token ids after which, once sampled, a later prompt may differ
    # If this is set, the prompt is scored and `max_tokens` must be 0. The reply is one chunk without ids,
    # which lists this many of the likeliest tokens for each position.
    prompt_logprobs: int | None = None
    # False if the caller has no use for tokens before the last one. The sampler may then send one chunk.
    # If the caller's task is cancelled first, the sampler yields the tokens that it holds, and then raises.
    stream: bool = True


class PromptLogprob(NamedTuple):
    """How likely one token of a prompt is after those before it, at temperature 1."""

    logprob: float
    rank: int | None  # how many tokens are at least as likely; None if the sampler does not say
    top: tuple[tuple[int, float], ...] = ()  # the likeliest (token, logprob) pairs, best first


@dataclass(frozen=True, slots=True)
class SampleChunk:
    """Tokens that follow the previous chunk's. The last chunk has `finish`, and ends in the stop token."""

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # exactly 0.0 where the grammar left one choice
    version: int | None = None  # the adapter version; None for the base model
    cached_tokens: int = 0  # prompt tokens that were not computed; the same in every chunk
    finish: Literal["stop", "length"] | None = None
    top_logprobs: tuple[tuple[tuple[int, float], ...], ...] = ()  # per token if asked for; all finite
    prompt_logprobs: tuple[PromptLogprob, ...] = ()  # if asked for, of each prompt token but the first
    # Per token, if `params.reshaped` and the sampler can tell: its logprob under the distribution that it was
    # drawn from, and how many tokens top_k, top_p and min_p kept, which is 0 where they are all off.
    reshaped_logprobs: tuple[float, ...] = ()
    kept_counts: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a sampler can honour. The pipeline refuses a request that needs more."""

    context: int  # the most tokens of a prompt and its sample together
    grammar: bool = True
    top_logprobs: int = 20
    penalties: bool = True  # the three penalties, logit_bias and min_tokens
    tempered_logprobs: bool = True  # False if logprobs are taken before temperature
    prompt_logprobs: bool = False  # whether it honours `SampleRequest.prompt_logprobs`


class SamplerError(Exception):
    """One request failed; others may go on."""


class InvalidSampleError(SamplerError):
    """The request cannot be sampled as it stands: an unknown token id, a bad grammar, no room."""


class UnknownModelError(SamplerError):
    """No model has the requested name."""


class OverloadedError(SamplerError):
    """The queue is full. The same request may succeed later."""


class SamplerDeadError(SamplerError):
    """The sampler has stopped for good, and every request fails with this."""


class Sampler(Protocol):
    """Samples tokens: the embedded engine, or a remote service."""

    @property
    def capabilities(self) -> Capabilities:
        """What this sampler can honour."""
        ...

    def sample(self, request: SampleRequest) -> AsyncGenerator[SampleChunk, None]:
        """Samples one sequence, from the first iteration on. Closing the generator aborts the request."""
        ...
