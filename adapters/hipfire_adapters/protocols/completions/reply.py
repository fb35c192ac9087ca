"""Samples a Completions request, and writes the reply whole or in chunks."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from hipfire_adapters.common.tasks import await_refusals
from hipfire_adapters.errors import TurnError
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.protocols.completions.choices import CompletionChoice, new_choices
from hipfire_adapters.protocols.completions.request import CompletionRequest
from hipfire_adapters.protocols.fields import Json
from hipfire_adapters.protocols.prompt_logprobs import score
from hipfire_adapters.sampling import Sampler, SamplerError


async def complete(pipeline: Pipeline, request: CompletionRequest) -> Json:
    """Samples every choice, and returns the whole completion."""
    choices = new_choices(pipeline, request)
    deltas: list[list[Json]] = [[] for _ in choices]
    async for delta in _sample_all(pipeline.sampler, request, choices):
        if delta:
            deltas[delta["index"]].append(delta)
    return _envelope(request) | {
        "choices": list(map(_join, deltas)),
        "usage": _usage(choices, request.turn.n),
    }


async def stream(pipeline: Pipeline, request: CompletionRequest) -> AsyncGenerator[Json | None, None]:
    """Yields None once the request can no longer be refused, and then the chunks without [DONE]."""
    choices = new_choices(pipeline, request)
    envelope = _envelope(request)
    async with aclosing(_sample_all(pipeline.sampler, request, choices)) as deltas:
        async for delta in deltas:
            yield envelope | {"choices": [delta]} if delta else None
    if request.include_usage:
        yield envelope | {"choices": [], "usage": _usage(choices, request.turn.n)}


async def _sample_all(
    sampler: Sampler, request: CompletionRequest, choices: list[CompletionChoice]
) -> AsyncGenerator[Json | None, None]:
    """Yields None once the sampler has accepted every choice, and then the deltas as they come."""
    queue: asyncio.Queue[Json | Exception] = asyncio.Queue()
    refusals: list[Exception] = []  # failures that came before a choice's first delta
    # Each prompt is scored once. Scoring starts first, so that the choices find the prompt in the cache.
    scoring = [
        asyncio.create_task(score(sampler, choice.sample, request.scored_top))
        for choice in choices[:: request.turn.n]
    ]

    async def open_choice(choice: CompletionChoice) -> None:
        if not choice.started and (request.echo or request.prompt_logprobs is not None):
            queue.put_nowait(choice.open(await scoring[choice.index // request.turn.n]))

    async def sample(choice: CompletionChoice) -> None:
        try:
            if not request.samples:
                return await open_choice(choice)
            async with aclosing(sampler.sample(choice.sample)) as chunks:
                async for chunk in chunks:
                    await open_choice(choice)
                    delta = choice.feed(chunk)
                    queue.put_nowait(delta)
                    if delta["finish_reason"]:
                        return
            raise SamplerError("The sampler stopped before it finished the sequence.")
        except Exception as error:
            failure = TurnError.from_sampler(error) if isinstance(error, SamplerError) else error
            queue.put_nowait(failure)
            if not choice.started:
                refusals.append(failure)

    def settled() -> bool:
        return bool(refusals) or all(choice.started for choice in choices)

    tasks = [asyncio.create_task(sample(choice)) for choice in choices]
    try:
        early_items = await await_refusals(queue, settled)
        if refusals:
            raise refusals[0]
        yield None
        running = len(choices)
        while running:
            item = early_items.popleft() if early_items else await queue.get()
            if isinstance(item, Exception):
                raise item
            if item["finish_reason"]:
                running -= 1
            yield item
    finally:
        for task in (*tasks, *scoring):
            task.cancel()
        await asyncio.gather(*tasks, *scoring, return_exceptions=True)


def _envelope(request: CompletionRequest) -> Json:
    return {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "model": request.turn.model,
        "created": int(time.time()),
    }


def _join(deltas: list[Json]) -> Json:
    whole = deltas[0] | deltas[-1]
    whole["text"] = "".join(delta["text"] for delta in deltas)
    if "token_ids" in whole:
        whole["token_ids"] = [token for delta in deltas for token in delta["token_ids"]]
    if whole["logprobs"]:
        whole["logprobs"] = {
            name: [value for delta in deltas for value in delta["logprobs"][name]]
            for name in whole["logprobs"]
        }
    return whole


def _usage(choices: list[CompletionChoice], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    by_prompt = [choices[start : start + n] for start in range(0, len(choices), n)]
    prompt_tokens = sum(len(group[0].sample.prompt) for group in by_prompt)
    completion_tokens = sum(choice.sampled_tokens for choice in choices)
    cached_tokens = sum(min(choice.cached_tokens for choice in group) for group in by_prompt)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
