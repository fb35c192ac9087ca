"""The checks that every remote sampler makes, on a request before it is sent and on the reply."""

import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from hipfire_adapters.sampling import (
    Capabilities,
    InvalidSampleError,
    SampleChunk,
    SampleRequest,
    SamplerError,
    SamplingParams,
)

_LOGPROB_TOLERANCE = 1e-3  # how far rounding may lift a logprob above 0


def check_request(request: SampleRequest, capabilities: Capabilities, service: str) -> None:
    """Raises InvalidSampleError if the request needs more than the service can do."""
    params = request.params
    if params.grammar and not capabilities.grammar:
        problem = "has no grammars"
    elif params.penalized and not capabilities.penalties:
        problem = "cannot apply penalties, logit_bias or min_tokens and keep them out of its logprobs"
    elif max(params.top_logprobs, request.prompt_logprobs or 0) > capabilities.top_logprobs:
        problem = f"gives at most {capabilities.top_logprobs} top_logprobs"
    elif request.prompt_logprobs is not None and params.max_tokens:
        problem = "gives prompt_logprobs only with a max_tokens of 0"
    elif params.temperature not in (0, 1) and not capabilities.tempered_logprobs:
        problem = "is not known to give logprobs after temperature, so temperature must be 0 or 1"
    elif not 0 < len(request.prompt) < capabilities.context:
        problem = f"takes prompts of 1 to {capabilities.context - 1} tokens"
    else:
        return
    raise InvalidSampleError(f"{service} {problem}.")


async def check_chunks(
    chunks: AsyncGenerator[SampleChunk, None], request: SampleRequest, service: str
) -> AsyncGenerator[SampleChunk, None]:
    """Passes the chunks on, and raises SamplerError at the first that does not fit the request."""
    total_tokens = 0
    async with aclosing(chunks):
        async for chunk in chunks:
            total_tokens += len(chunk.ids)
            if request.prompt_logprobs is None:
                problem = _chunk_problem(chunk, total_tokens, request.params)
            else:
                problem = _prompt_problem(chunk, request)
            if problem:
                raise SamplerError(f"{service} sent {problem}.")
            yield chunk
            if chunk.finish:
                return
    raise SamplerError(f"{service}'s reply broke off after {total_tokens} tokens.")


def _prompt_problem(chunk: SampleChunk, request: SampleRequest) -> str | None:
    scored = chunk.prompt_logprobs
    if len(scored) != len(request.prompt) - 1:
        return f"{len(scored)} prompt logprobs, and not {len(request.prompt) - 1}"
    if request.prompt_logprobs and not all(token.top for token in scored):
        return "no alternatives to the prompt's tokens"
    return _logprobs_problem([token.logprob for token in scored])


def _logprobs_problem(logprobs: Sequence[float]) -> str | None:
    if not all(type(logprob) in (int, float) and math.isfinite(logprob) for logprob in logprobs):
        return "a logprob that is not a finite number"
    if any(logprob > _LOGPROB_TOLERANCE for logprob in logprobs):
        return "a logprob above 0, as when it is set to give logits"
    return None


def _chunk_problem(chunk: SampleChunk, total_tokens: int, params: SamplingParams) -> str | None:
    ids = chunk.ids
    if not all(type(token) is int and token >= 0 for token in ids):
        return "something that is not a token id"
    if len(chunk.logprobs) != len(ids):
        return f"{len(chunk.logprobs)} logprobs for {len(ids)} tokens"
    if problem := _logprobs_problem(chunk.logprobs):
        return problem
    if params.top_logprobs and len(chunk.top_logprobs) != len(ids):
        return "no top_logprobs"
    if total_tokens > params.max_tokens:
        return "more tokens than were asked for"
    if any(token in params.stop_ids for token in ids[:-1]):
        return "tokens after a stop token"
    if chunk.finish == "stop" and not (ids and ids[-1] in params.stop_ids):
        return "a sample that stops without a stop token of the request"
    if chunk.finish and not total_tokens:
        return "a sample without tokens"
    if chunk.finish not in (None, "stop", "length"):
        return f"the finish reason {chunk.finish!r}"
    return None
