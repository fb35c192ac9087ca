"""Steps that mix prompt tokens with decoding rows, and attention that reads a shared span once."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest
import torch

from art_hipfire.engine import core
from art_hipfire.engine.graphs import padded_rows, padded_segments
from art_hipfire.engine.runner import ModelRunner
from hipfire_kernels import short_step
from hipfire_kernels.short_step import ItemLimits, SpanLimits, StepShape, row_positions, segments_needed
from tests.support.engines import as_sample, cold, engine_of, request, sample
from tests.support.networks import network_of, random_adapter, random_tokens, scorer_of

LIMITS = SpanLimits(8, (ItemLimits(narrow=2, wide=16), ItemLimits(narrow=1, wide=4, window=6)))


def lists_of(table, runs):
    """The padded lists of a step in which sequence i continues at `runs[i]`, a (position, length) pair."""
    starts = np.cumsum([0] + [length for _, length in runs])
    segments = np.array([(starts[i], n, at, i, 0, 0) for i, (at, n) in enumerate(runs)], np.int32)
    mixed = starts[-1] > len(runs)
    rows, positions = padded_rows(int(starts[-1]), mixed), row_positions(segments)
    count = padded_segments(segments_needed(segments, rows) if mixed else len(runs), mixed)
    shape = StepShape(rows, count, int((positions // LIMITS.keys + 1).sum()), mixed, LIMITS)
    array = shape.pack(segments, table, positions, positions)
    assert len(array) <= shape.size(shape.partials)
    return shape._split(array), positions, np.repeat(np.arange(len(runs)), segments[:, 1])


@pytest.mark.parametrize("kind", range(2))
@pytest.mark.parametrize("seed", range(20))
def test_every_token_meets_each_of_its_spans_once_through_its_own_pages(seed, kind):
    rng = np.random.default_rng(seed)
    table = np.arange(1, 30 * 60 + 1, dtype=np.int32).reshape(30, 60)
    runs = []
    for sequence in range(30):
        position = int(rng.integers(40))
        if sequence:
            other = int(rng.integers(sequence))
            shared = min(position, runs[other][0])
            table[sequence, :shared] = table[other, :shared]
        runs.append((position, int(rng.choice([1, 1, 1, 2, 20])) if seed % 2 else 1))
    lists, positions, sequences = lists_of(table, runs)
    partials = []
    narrow, wide, window = LIMITS.kinds[kind]
    first_spans = np.maximum(positions + 1 - (window or 60), 0) // LIMITS.keys
    for number in range(lists.bounds[2 * kind], lists.bounds[2 * kind + 2]):
        first, count, span, sequence = lists.items.reshape(-1, 4)[number]
        end = min((span + 1) * LIMITS.keys, lists.tokens[first + count - 1, 1] + 1)
        assert count <= (narrow if number < lists.bounds[2 * kind + 1] else wide)
        assert span >= first_spans[lists.tokens[first : first + count, 0]].min(), "no item lies out of sight"
        for row, position, offset in lists.tokens[first : first + count]:
            assert (position, offset) == (positions[row], lists.offsets[row])
            if first_spans[row] <= span <= position // LIMITS.keys:
                own = table[sequences[row], span * LIMITS.keys : position + 1][: LIMITS.keys]
                assert table[sequence, span * LIMITS.keys : min(end, position + 1)].tolist() == own.tolist()
                partials.append(offset + span)
    seen = map(range, lists.offsets[: len(positions)] + first_spans, lists.offsets[1:])
    assert sorted(partials) == [partial for own in seen for partial in own]


def test_a_span_that_a_group_shares_is_read_once():
    table = np.tile(np.arange(1, 25, dtype=np.int32), (12, 1))
    table[:, 17:] += 100 * np.arange(1, 13, dtype=np.int32)[:, None]
    lists, _, _ = lists_of(table, [(20, 1)] * 12)
    assert lists.bounds[:3].tolist() == [0, 12, 14], "each row's last span is its own, and two are shared"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU has short steps")
@pytest.mark.parametrize("name", ["qwen3.5", "llama", "gemma4", "gpt-oss"])
async def test_turns_under_a_long_shared_prompt_have_the_trainers_logprobs(checkpoint, name):
    folder = checkpoint(name)
    device, dtype, members = "cuda", "bfloat16", 40
    adapter = random_adapter(network_of(folder, device, dtype))

    async def rollout(member):
        prompt, turns = (*random_tokens(1100), *random_tokens(500, 1 + member % 2)), []
        for turn in range(3):
            asked = request(prompt, 3 + (7 * member + turn) % 11, seed=member)
            result = await sample(engine, asked, adapter)
            turns.append((as_sample(asked, result), result.logprobs))
            prompt += (*result.ids, *random_tokens(1 + 13 * member % 70, turn))
        return turns

    with engine_of(folder, device, dtype, slots=members, context=2048) as engine:
        rollouts = await asyncio.gather(*map(rollout, range(members)))
        assert engine.stats()["graph_replays"]
    scorer = scorer_of(folder, device, dtype)
    scored = scorer.logprobs(scorer.prepare([[turn for turn, _ in turns] for turns in rollouts]), adapter)
    assert [x.tolist() for x in scored] == [[p for _, own in turns for p in own] for turns in rollouts]


def test_lists_that_reuse_an_earlier_steps_plan_are_those_of_a_fresh_one():
    """Sequences advance, fill spans, leave their windows, and swap places with others that share nothing."""
    table = np.tile(np.arange(1, 61, dtype=np.int32), (4, 1))
    table[:, 17:] += 100 * np.arange(4, dtype=np.int32)[:, None]
    hits = 0
    for position in range(17, 50):
        table[2, :17] += 1000 * (position == 27)
        runs = [(position + 8 * (i > 1), 1 + i % 2) for i in range(4)]
        before = short_step._plan_items.cache_info().hits
        reused = lists_of(table, runs)[0]
        hits += short_step._plan_items.cache_info().hits - before
        short_step._plan_items.cache_clear()
        assert all(map(np.array_equal, reused, lists_of(table, runs)[0]))
    assert hits


async def test_a_tool_result_is_spread_over_the_steps_that_run_anyway(checkpoint, device, monkeypatch):
    folder, steps = checkpoint("qwen3.5"), []
    plan_memory, run = core.plan_memory, ModelRunner.run
    monkeypatch.setattr(core, "plan_memory", lambda *x: replace(plan_memory(*x), cheap_rows=16))

    def noting(self, chunks, drafts):
        steps.append(sum(chunk.end - chunk.start for chunk in chunks))
        return run(self, chunks, drafts)

    monkeypatch.setattr(ModelRunner, "run", noting)
    with engine_of(folder, device) as engine:
        async with aclosing(engine.sample(request(random_tokens(3), 500))) as running:
            await anext(running)
            result, longer = (request(random_tokens(length, length), 2) for length in (40, 60))
            spread = await sample(engine, result)
            assert [rows for rows in steps if rows > 3] == [16, 16, 10]
            await sample(engine, longer)
            assert max(steps) == 60
        assert await cold(engine, result) == spread
