"""Speculative decoding gives the same bits as plain decoding, whatever is drafted."""

import asyncio
import random
from collections import Counter
from contextlib import aclosing
from dataclasses import replace

import pytest
import torch

from art_hipfire.engine import core
from art_hipfire.engine.cache_manager import CacheManager
from art_hipfire.engine.runner import ModelRunner
from hipfire_kernels import cpu
from hipfire_kernels.layout import Segment, Segments
from tests.engine.test_invariance import Size, Workload, cramped_settings
from tests.support.drafters import use_oracle
from tests.support.engines import engine_of, paused, request, sample, together
from tests.support.networks import network_of, random_adapter, random_tokens, tokenizer_of

ACCURACY = {"perfect": 1, "random": 0.7, "wrong": 0}
drafters = pytest.mark.parametrize("runs_model", [False, True], ids=["host", "device"])
SIZE = Size(prompt=60, reply=22, groups=4, waves=2, spilled=2)


async def abandon(engine, asked, adapter, after):
    """Read at least `after` tokens, and hang up."""
    ids = []
    async with aclosing(engine.sample(asked, adapter)) as chunks:
        async for chunk in chunks:
            ids += chunk.ids
            if len(ids) >= after:
                break
    return tuple(ids)


async def compare(folder, device, dtype, seed, answers, size=SIZE, **settings):
    """The requests whose results in a cramped engine that speculates are not those of a plain one."""
    network, rng = network_of(folder, device, dtype), random.Random(seed)
    head = random_adapter(network, 3, version=2, rank=20, target_modules=("v_proj", "lm_head"))
    adapters = [None, random_adapter(network, 1, version=1), head]
    workload = Workload(seed, size, adapters, tokenizer_of(folder).eos_token_id)
    cramped = cramped_settings(network, size, seed, rng, least_chunk=size.prompt // 6)
    cramped |= {"speculate": "auto", "draft_depth": (3, 7, 1, 5)[seed % 4]}
    unlike = []
    with (
        engine_of(folder, device, dtype, context=size.context, speculate="off") as plain,
        engine_of(folder, device, dtype, context=size.context, **cramped | settings) as engine,
    ):
        for number in range(size.waves + 1):
            wave = workload.wave() if number < size.waves else workload.squeeze(cramped["chunk"])
            expected = await together(plain, *wave)
            answers.update((asked, result.ids) for (asked, _), result in zip(wave, expected, strict=True))
            async with paused(engine):
                # Twins that hang up leave their tokens in the cache, for later waves to continue from.
                twins = [asyncio.create_task(abandon(engine, *pair, rng.randint(2, 6))) for pair in wave[2:4]]
                tasks = [asyncio.create_task(sample(engine, *pair)) for pair in wave]
            results = await asyncio.gather(*tasks)
            unlike += [pair[0] for pair, a, b in zip(wave, results, expected, strict=True) if a != b]
            for (asked, _), ids in zip(wave[2:4], await asyncio.gather(*twins), strict=True):
                unlike += [asked] * (ids != answers[asked][: len(ids)])
            workload.done += [(*pair, result) for pair, result in zip(wave, expected, strict=True)]
        counts = Counter(engine.stats())
    counts["truncated"] = sum(bool(result.kept_counts) for *_, result in workload.done)
    counts["under_grammar"] = sum(bool(asked.params.grammar) for asked, *_ in workload.done)
    return unlike, counts


async def assert_same_bits(folder, device, dtype, seeds, answers, **settings):
    counts = Counter()
    for seed in seeds:
        unlike, own = await compare(folder, device, dtype, seed, answers, **settings)
        assert unlike == [], f"seed {seed}"
        counts += own
    events = ["drafted_tokens", "preemptions", "aborted", "mixed_adapter_steps", "cached_tokens"]
    events += ["truncated", "under_grammar"] + ["graph_replays"] * (device == "cuda")
    assert [event for event in events if not counts[event]] == [], "the workload never caused these"
    return counts["accepted_drafts"] / counts["drafted_tokens"]


@pytest.mark.parametrize(
    ("name", "dtype", "drafts"),
    [
        ("qwen3.5", "float32", "random"),
        pytest.param("qwen3.5", "bfloat16 kv=q8", "random", marks=pytest.mark.slow),
        pytest.param("qwen3.5", "bfloat16", "perfect", marks=pytest.mark.slow),
        pytest.param("qwen3.5", "bfloat16", "wrong", marks=pytest.mark.slow),
        pytest.param("llama", "bfloat16", "random", marks=pytest.mark.slow),
        pytest.param("llama", "float32", "perfect", marks=pytest.mark.slow),
        pytest.param("llama", "float32", "wrong", marks=pytest.mark.slow),
        pytest.param("gemma4", "bfloat16", "random", marks=pytest.mark.slow),
        pytest.param("gpt-oss", "bfloat16", "random", marks=pytest.mark.slow),
    ],
)
@drafters
async def test_no_draft_changes_a_bit(checkpoint, name, dtype, drafts, runs_model, device, monkeypatch):
    answers = {}
    use_oracle(monkeypatch, answers, ACCURACY[drafts], runs_model)
    first = 2 * list(ACCURACY).index(drafts)
    accepted = await assert_same_bits(checkpoint(name), device, dtype, (first, first + 1), answers)
    low, high = {"perfect": (0.5, 1), "random": (0.1, 0.7), "wrong": (0, 0)}[drafts]
    assert low <= accepted <= high


def use_chunked_states(monkeypatch, size=16):
    """As on a GPU, a slot serves each position of its unfinished chunk. Here it has a state for each."""
    recur, state_shape = cpu.recur, cpu.state_shape

    def chunked(qk, v, gates, states, segments, out):
        for start, length, position, _, source, target in segments.host:
            kept = states[source].clone()
            for row, at in enumerate(range(position, position + length), start):
                one = [Segment(row, 1, at, 0, at % size, (at + 1) % size)]
                recur(qk, v, gates, kept, Segments(one, None), out)
            states[target] = kept
            states[target, (position + length) % size + 1 :] = 0

    monkeypatch.setattr(cpu, "recur", chunked)
    monkeypatch.setattr(cpu, "state_shape", lambda *shape: (size, *state_shape(*shape)))
    monkeypatch.setattr(cpu, "recur_chunk", lambda: size)


@pytest.mark.slow
@drafters
async def test_nor_where_a_state_is_rewound_within_its_chunk(checkpoint, runs_model, monkeypatch):
    answers = {}
    use_oracle(monkeypatch, answers, ACCURACY["random"], runs_model)
    use_chunked_states(monkeypatch)
    await assert_same_bits(checkpoint("qwen3.5"), "cpu", "float32", (4, 5), answers)
    keep_the_state_of_rejected_drafts(monkeypatch)
    unlike, _ = await compare(checkpoint("qwen3.5"), "cpu", "float32", 4, answers, replace(SIZE, waves=1))
    assert unlike


def keep_the_state_of_rejected_drafts(monkeypatch):
    monkeypatch.setattr(CacheManager, "_rewind_limit", lambda self, end: 0)


def accept_the_first_draft_unseen(monkeypatch):
    count_accepted = core.count_accepted

    def trusting(sampled, sequences):
        counts = zip(sequences, count_accepted(sampled, sequences), strict=True)
        return [max(count, sampled.draws.sequences.count(sequence) > 1) for sequence, count in counts]

    monkeypatch.setattr(core, "count_accepted", trusting)


@pytest.mark.parametrize("fault", [keep_the_state_of_rejected_drafts, accept_the_first_draft_unseen])
@drafters
async def test_control_a_trace_of_a_rejected_draft_is_caught(
    checkpoint, fault, runs_model, device, monkeypatch
):
    answers = {}
    use_oracle(monkeypatch, answers, ACCURACY["random"], runs_model)
    fault(monkeypatch)
    for seed in (1, 2, 4):  # On a GPU, a wrong state shows only if a rejected draft crosses a chunk's end.
        unlike, _ = await compare(
            checkpoint("qwen3.5"), device, "float32", seed, answers, replace(SIZE, waves=1)
        )
        if unlike:
            break
    assert unlike


@drafters
async def test_right_drafts_save_steps(checkpoint, runs_model, device, monkeypatch):
    folder, asked = checkpoint("qwen3.5"), request(random_tokens(20), 41, seed=1)
    with engine_of(folder, device, speculate="off") as engine:
        expected = await sample(engine, asked)
        plain = engine.stats()
    use_oracle(monkeypatch, {asked: expected.ids}, 1, runs_model)
    with engine_of(folder, device, speculate="auto", draft_depth=3, overlap=True) as engine:
        assert await sample(engine, asked) == expected
        counts = engine.stats()
    assert counts["drafted_tokens"] == counts["accepted_drafts"] == 30
    assert counts["steps"] == plain["steps"] - 30
    assert counts["computed_tokens"] == plain["computed_tokens"]


@pytest.mark.parametrize("name", ["qwen3.5", "llama"])
async def test_wrong_drafts_change_no_count_of_a_conversation(checkpoint, name, device, monkeypatch):
    """The gate compares the computed tokens with the usage. The last reply ends at the context's end."""
    answers, found = {}, {}
    use_oracle(monkeypatch, answers, ACCURACY["random"])
    for speculate, depth in (("off", None), ("auto", 7)):
        settings = {"speculate": speculate, "draft_depth": depth, "overlap": False}
        with engine_of(checkpoint(name), device, context=70, kv_tokens=70, **settings) as engine:
            prompt, cached = random_tokens(9), []
            for count in (25, 15, 100):
                asked = request(prompt, count, seed=count)
                result = await sample(engine, asked)
                assert answers.setdefault(asked, result.ids) == result.ids
                prompt += (*result.ids, 5)
                cached.append(result.cached)
            counts = engine.stats()
        found[speculate] = cached, counts["computed_tokens"], counts["sampled_tokens"]
    assert found["auto"] == found["off"] == ([0, 33, 49], 69, 59)
    assert 0 < counts["accepted_drafts"] < counts["drafted_tokens"]


@drafters
async def test_a_step_with_drafts_that_runs_out_of_memory_fails_no_request(
    checkpoint, runs_model, device, monkeypatch
):
    folder, asked = checkpoint("qwen3.5"), request(random_tokens(20), 12, seed=1)
    with engine_of(folder, device, speculate="off") as engine:
        expected = await sample(engine, asked)
    use_oracle(monkeypatch, {asked: expected.ids}, 1, runs_model)
    logits, failures = ModelRunner.logits, []

    def fail_with_drafts(self, hidden, slots):
        if len(slots) > 1:
            failures.append(len(slots))
            raise torch.OutOfMemoryError("no room for the drafts' logits")
        return logits(self, hidden, slots)

    monkeypatch.setattr(ModelRunner, "logits", fail_with_drafts)
    with engine_of(folder, device, speculate="auto", draft_depth=3) as engine:
        assert await sample(engine, asked) == expected
    assert failures == [4]
