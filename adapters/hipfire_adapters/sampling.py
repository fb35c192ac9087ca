"""The token-level boundary between the adapters and whatever samples."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal, Protocol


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
    # An llguidance grammar. Where it accepts, any of `stop_ids` may follow; where it is
    # exhausted, only the first of them may.
    grammar: str | None = None
    top_logprobs: int = 0

    @property
    def reshaped(self) -> bool:
        """Whether tokens are drawn from another distribution than the one that logprobs describe."""
        penalised = self.presence_penalty or self.frequency_penalty or self.logit_bias
        return bool(self.top_k or self.top_p < 1 or penalised)


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """One sequence to sample. The two `diverges` fields are cache hints and change no result."""

    model: str
    prompt: tuple[int, ...]
    params: SamplingParams
    tenant: str = ""
    diverges_at: tuple[int, ...] = ()  # prompt lengths after which a later prompt may differ
    diverges_after: tuple[int, ...] = ()  # token ids: the same, after such a token is sampled


@dataclass(frozen=True, slots=True)
class SampleChunk:
    """Tokens that follow the previous chunk's. The last chunk has `finish`, and ends in the stop token."""

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # exactly 0.0 where the grammar left one choice
    version: int | None = None  # the adapter version; None for the base model
    cached_tokens: int = 0  # prompt tokens that were not computed; the same in every chunk
    finish: Literal["stop", "length"] | None = None
    top_logprobs: tuple[tuple[tuple[int, float], ...], ...] = ()  # per token if asked for; all finite


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a sampler can honour. The adapters refuse a request that needs more."""

    context: int
    grammar: bool = True
    top_logprobs: int = 20
    penalties: bool = True  # and logit_bias
    tempered_logprobs: bool = True  # False if logprobs are taken before temperature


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
    @property
    def capabilities(self) -> Capabilities: ...

    def sample(self, request: SampleRequest) -> AsyncGenerator[SampleChunk, None]:
        """Start on the first iteration. Closing or cancelling the generator aborts and frees the slot."""
        ...
