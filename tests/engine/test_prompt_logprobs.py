"""The engine's logprobs of a prompt are the sampler's and the trainer's, however the prompt was computed."""

import asyncio
from dataclasses import replace

import pytest
import torch

from art_hipfire.engine import core
from art_hipfire.train.samples import TurnTokens
from hipfire_adapters.sampling import InvalidSampleError, SamplerError
from tests.support.engines import engine_of, paused, request, sample
from tests.support.networks import masks_of, network_of, random_adapter, random_tokens, scorer_of


async def score(engine, prompt, adapter=None, top=0, **fields):
    asked = replace(request(prompt, **{"max_tokens": 0} | fields), prompt_logprobs=top)
    (chunk,) = [chunk async for chunk in engine.sample(asked, adapter)]
    assert (chunk.ids, chunk.finish, chunk.cached_tokens) == ((), "length", 0)
    return chunk.prompt_logprobs


@pytest.mark.parametrize(
    ("name", "dtype"), [("qwen3.5", "bfloat16"), ("llama", "float32"), ("gemma4-moe", "float32")]
)
async def test_they_equal_the_samplers_and_the_trainers(checkpoint, device, name, dtype, monkeypatch):
    monkeypatch.setattr(core, "PROMPT_LOGIT_ROWS", 7)
    folder = checkpoint(name)
    adapter = random_adapter(network_of(folder, device, dtype))
    scorer = scorer_of(folder, device, dtype)
    with engine_of(folder, device, dtype, chunk=16, kv_tokens=90, context=90) as engine:
        first = await sample(engine, request(random_tokens(60), 8, top_logprobs=3), adapter)
        cached = random_tokens(60) + first.ids
        # Two prompts that are in the cache, and a decoding sequence that pushes one of them out half way.
        async with paused(engine):
            beside = asyncio.create_task(sample(engine, request(random_tokens(17, 1), 30)))
            tasks = [asyncio.create_task(score(engine, cached, adapter, top)) for top in (3, 0)]
        scored, plain = await asyncio.gather(*tasks)
        await beside
        assert engine.stats()["preemptions"]
        full = await score(engine, random_tokens(90))
        assert await score(engine, [5]) == ()
    assert tuple(token.logprob for token in scored[59:]) == first.logprobs
    assert tuple(token.top for token in scored[59:]) == first.top
    assert plain == tuple(token._replace(top=()) for token in scored)
    for prompt, lora, found in ((cached, adapter, scored), (random_tokens(90), None, full)):
        (trained,) = scorer.logprobs(scorer.prepare([[TurnTokens(prompt[:1], prompt[1:])]]), lora)
        assert [token.logprob for token in found] == trained.tolist()


async def test_a_rank_counts_the_likelier_tokens_and_siblings_share_the_prompt(checkpoint, device):
    folder = checkpoint()
    prompt = random_tokens(40)
    with engine_of(folder, device) as engine:
        async with paused(engine):
            scoring = asyncio.create_task(score(engine, prompt))
            sibling = asyncio.create_task(sample(engine, request(prompt, 1)))
        ranks = [token.rank for token in await scoring]
        assert (await sibling).cached == 39 and engine.stats()["computed_tokens"] == 40
    logits = masks_of(folder, network_of(folder, device)).ban(scorer_of(folder, device).logits(prompt[:-1]))
    places = [
        row.index(token) + 1 for row, token in zip((-logits).argsort().tolist(), prompt[1:], strict=True)
    ]
    assert ranks == pytest.approx(places, abs=1)  # Two logits may round to one logprob.


async def test_what_has_no_logprob_fails_alone(checkpoint, device):
    folder = checkpoint()
    network = network_of(folder, device)
    broken = random_adapter(network, size=torch.nan)
    with engine_of(folder, device) as engine:
        with pytest.raises(InvalidSampleError, match="no token in the tokenizer"):
            await score(engine, [1, max(masks_of(folder, network).banned)])
        with pytest.raises(InvalidSampleError, match="max_tokens of 0"):
            await score(engine, [1, 2], max_tokens=1)
        with pytest.raises(SamplerError, match="not finite"):
            await score(engine, [1, 2], broken)
        assert len(await score(engine, [1, 2])) == 1
