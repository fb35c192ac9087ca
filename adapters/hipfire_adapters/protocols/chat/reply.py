"""Writes a turn as a Chat completion, whole or in chunks."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from hipfire_adapters.common.records import Turn
from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.pipeline.events import Called, Event, ReasoningDelta, Reply, Started, TextDelta, Tokens
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.protocols.chat.messages import write_call, write_message
from hipfire_adapters.protocols.chat.request import ChatRequest
from hipfire_adapters.protocols.fields import Json
from hipfire_adapters.protocols.logprobs import logprob_entries
from hipfire_adapters.protocols.prompt_logprobs import check_scoring, score, vllm_prompt_logprobs
from hipfire_adapters.sampling import SampleRequest, SamplerError, SamplingParams


async def complete(pipeline: Pipeline, request: ChatRequest) -> Json:
    """Runs the request's turn, and returns the whole completion."""
    if request.prompt_logprobs is None:
        return write_completion(pipeline.codec, request, await pipeline.complete(request.turn))
    # The prompt is scored before the turn commits, so that a refusal leaves no turn behind.
    async with aclosing(pipeline.stream(request.turn)) as events:
        async for event in events:
            if isinstance(event, Started):
                scored = await _prompt_logprobs(
                    pipeline, request.turn, event.prompt_ids, request.prompt_logprobs
                )
    assert isinstance(event, Reply)
    return write_completion(pipeline.codec, request, event) | {"prompt_logprobs": scored}


def write_completion(codec: Codec, request: ChatRequest, reply: Reply) -> Json:
    """The whole completion of a committed turn."""
    body = _envelope("chat.completion", reply.id, request)
    if request.token_ids:
        body["prompt_token_ids"] = list(reply.choices[0].prompt_ids)
    body["choices"] = [_whole_choice(codec, request, choice) for choice in reply.choices]
    body["usage"] = _usage(reply)
    return body


async def stream(pipeline: Pipeline, request: ChatRequest) -> AsyncGenerator[Json, None]:
    """Runs the request's turn, and yields its chunks without [DONE]. A refusal is raised before the first."""
    envelope: Json = {}
    first_chunk_only: Json = {}
    async with aclosing(pipeline.stream(replace(request.turn, streamed=True))) as events:
        async for event in events:
            if isinstance(event, Started):
                envelope = _envelope("chat.completion.chunk", event.id, request)
                if request.token_ids:
                    first_chunk_only = {"prompt_token_ids": list(event.prompt_ids)}
            for choice in _choice_deltas(pipeline.codec, request, event):
                defaults = {"delta": {}, "logprobs": None, "finish_reason": None}
                yield envelope | first_chunk_only | {"choices": [defaults | choice]}
                first_chunk_only = {}
            if isinstance(event, Reply) and request.include_usage:
                yield envelope | {"choices": [], "usage": _usage(event)}


async def _prompt_logprobs(
    pipeline: Pipeline, turn: Turn, prompt: tuple[int, ...], top: int
) -> list[Json | None]:
    check_scoring(pipeline.sampler.capabilities, top, len(prompt), "prompt_logprobs")
    sample = SampleRequest(turn.model, prompt, SamplingParams(0), turn.caller.tenant)
    try:
        return vllm_prompt_logprobs(pipeline.codec, prompt, await score(pipeline.sampler, sample, top), top)
    except SamplerError as error:
        raise TurnError.from_sampler(error) from error


def _envelope(object_type: str, turn_id: str, request: ChatRequest) -> Json:
    return {
        "id": f"chatcmpl-{turn_id}",
        "object": object_type,
        "created": int(time.time()),
        "model": request.turn.model,
    }


def _token_fields(codec: Codec, request: ChatRequest, sample: Observation | Tokens) -> Json:
    fields: Json = {}
    if request.token_ids:
        fields["token_ids"] = list(sample.ids)
    if request.logprobs:
        fields["logprobs"] = {"content": logprob_entries(codec, sample, request.tokens_as_ids)}
    return fields


def _whole_choice(codec: Codec, request: ChatRequest, observation: Observation) -> Json:
    choice = {
        "index": observation.index,
        "message": write_message(observation.message.after(request.echoed)),
        "finish_reason": observation.finish_reason,
        "logprobs": None,
        **_token_fields(codec, request, observation),
    }
    if request.token_ids:
        choice["prompt_token_ids"] = list(observation.prompt_ids)
        choice["hipfire"] = observation.extension()
    return choice


def _choice_deltas(codec: Codec, request: ChatRequest, event: Event) -> list[Json]:
    match event:
        case Started():
            return [_first_delta(request, event, index) for index in range(len(event.observations))]
        case Tokens():
            fields = _token_fields(codec, request, event)
            return [{"index": event.index} | fields] if fields else []
        case ReasoningDelta():
            return [{"index": event.index, "delta": {"reasoning_content": event.text}}]
        case TextDelta():
            return [{"index": event.index, "delta": {"content": event.text}}]
        case Called():
            call = {"index": event.position} | write_call(event.call)
            return [{"index": event.index, "delta": {"tool_calls": [call]}}]
        case Reply():
            return [_last_delta(request, observation) for observation in event.choices]


def _first_delta(request: ChatRequest, started: Started, index: int) -> Json:
    choice: Json = {"index": index, "delta": {"role": "assistant"}}
    if request.echoed:
        choice["delta"] = write_message(request.echoed)
    if request.token_ids:
        # The SDK's accumulator keeps only a choice's first extension fields, so name the observation now.
        choice["prompt_token_ids"] = list(started.prompt_ids)
        choice["hipfire"] = {
            "session": started.session,
            "observation": started.observations[index],
            "history": started.history,
            "history_reason": started.history_reason,
        }
    return choice


def _last_delta(request: ChatRequest, observation: Observation) -> Json:
    # An empty message has the content "" in a whole reply, so the deltas must not add up to null.
    is_empty = not observation.message.content and not observation.message.calls
    choice: Json = {
        "index": observation.index,
        "delta": {"content": ""} if is_empty else {},
        "finish_reason": observation.finish_reason,
    }
    if request.token_ids:
        choice["hipfire"] = observation.extension()
    return choice


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
