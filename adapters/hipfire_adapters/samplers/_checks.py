"""What every outside sampler checks: a request before it goes, and a reply before it is believed."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing

from hipfire_adapters.sampling import (
    Capabilities,
    InvalidSampleError,
    SampleChunk,
    SampleRequest,
    SamplerError,
)

_ROUNDING = 1e-3


def check_request(request: SampleRequest, can: Capabilities, service: str) -> None:
    params = request.params
    penalised = params.presence_penalty or params.frequency_penalty or params.logit_bias
    faults = {
        "has no grammars": params.grammar and not can.grammar,
        "cannot apply penalties or logit_bias and keep them out of its logprobs": (
            penalised and not can.penalties
        ),
        f"gives at most {can.top_logprobs} top_logprobs": params.top_logprobs > can.top_logprobs,
        "is not known to give logprobs after temperature, so temperature must be 0 or 1": (
            params.temperature not in (0, 1) and not can.tempered_logprobs
        ),
        f"takes prompts of 1 to {can.context - 1} tokens": not 0 < len(request.prompt) < can.context,
    }
    if fault := next((text for text, found in faults.items() if found), None):
        raise InvalidSampleError(f"{service} {fault}.")


async def checked(
    chunks: AsyncGenerator[SampleChunk, None], request: SampleRequest, service: str
) -> AsyncGenerator[SampleChunk, None]:
    """The chunks, for as long as they can be the sample that was asked for."""
    count = 0
    async with aclosing(chunks):
        async for chunk in chunks:
            count += len(chunk.ids)
            if fault := _fault(chunk, count, request):
                raise SamplerError(f"{service} sent {fault}.")
            yield chunk
            if chunk.finish:
                return
    raise SamplerError(f"{service}'s reply broke off after {count} tokens.")


def _fault(chunk: SampleChunk, count: int, request: SampleRequest) -> str | None:
    params, ids = request.params, chunk.ids
    faults = {
        "something that is not a token id": not all(type(id) is int and id >= 0 for id in ids),
        f"{len(chunk.logprobs)} logprobs for {len(ids)} tokens": len(chunk.logprobs) != len(ids),
        "a logprob that is not a finite number": not all(
            type(value) in (int, float) and math.isfinite(value) for value in chunk.logprobs
        ),
        "a logprob above 0, as when it is set to give logits": any(
            isinstance(value, int | float) and value > _ROUNDING for value in chunk.logprobs
        ),
        "no top_logprobs": params.top_logprobs and len(chunk.top_logprobs) != len(ids),
        "more tokens than were asked for": count > params.max_tokens,
        "tokens after a stop token": any(id in params.stop_ids for id in ids[:-1]),
        "a sample that stops without a stop token of the request": (
            chunk.finish == "stop" and not (ids and ids[-1] in params.stop_ids)
        ),
        "a sample without tokens": chunk.finish and not count,
        f"the finish reason {chunk.finish!r}": chunk.finish not in (None, "stop", "length"),
    }
    return next((text for text, found in faults.items() if found), None)
