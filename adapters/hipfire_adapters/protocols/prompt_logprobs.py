"""The logprobs of a prompt's own tokens, which Chat Completions and Completions give as vLLM does."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols.fields import Json
from hipfire_adapters.sampling import Capabilities, PromptLogprob, Sampler, SampleRequest, SamplingParams

_MAX_PROMPT_LOGPROBS = 1 << 20  # in one reply: the prompt tokens of all choices, and their alternatives


def check_scoring(capabilities: Capabilities, top: int, tokens: int, param: str) -> None:
    """Raises TurnError unless `tokens` tokens can be scored, with `top` alternatives each."""
    if not capabilities.prompt_logprobs:
        message = f"This sampler cannot score a prompt, as {param} needs here."
        raise TurnError(message, code="unsupported", param=param)
    if not 0 <= top <= capabilities.top_logprobs:
        raise TurnError(f"prompt_logprobs must be from 0 to {capabilities.top_logprobs}.", param=param)
    if tokens * (1 + top) > _MAX_PROMPT_LOGPROBS:
        message = f"At most {_MAX_PROMPT_LOGPROBS} prompt logprobs over all choices, alternatives included."
        raise TurnError(message, code="limit_exceeded", param=param)


async def score(sampler: Sampler, sample: SampleRequest, top: int | None) -> list[PromptLogprob]:
    """The logprobs of a sample's prompt, or none if `top` is None."""
    if top is None:
        return []
    request = replace(sample, params=SamplingParams(0), prompt_logprobs=top)
    async with aclosing(sampler.sample(request)) as chunks:
        return [token async for chunk in chunks for token in chunk.prompt_logprobs]


def vllm_prompt_logprobs(
    codec: Codec, prompt: Sequence[int], scored: Sequence[PromptLogprob], top: int
) -> list[Json | None]:
    """None for the first token. For each other one, an entry by id for itself and for the `top` likeliest."""
    positions: list[Json | None] = [None]
    for token, own in zip(prompt[1:], scored, strict=True):
        ranked = {token: (own.logprob, own.rank)}
        ranked |= {listed: (logprob, rank) for rank, (listed, logprob) in enumerate(own.top[:top], 1)}
        positions.append(
            {
                str(listed): {"logprob": logprob, "rank": rank, "decoded_token": codec.decode([listed])}
                for listed, (logprob, rank) in ranked.items()
            }
        )
    return positions
