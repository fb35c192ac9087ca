"""A token's logits depend on the weights, the adapter and the tokens before it, and on nothing else.

A seeded workload goes through a cramped engine. Each request must then give the same bits alone, cold and in
one piece, and the trainer must give them too, from one prefix tree.
"""

import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from hipfire_kernels import ops
from tests.support.checkpoints import ARCHITECTURES
from tests.support.engines import as_sample, cold, engine_of, gib_of, request, together
from tests.support.networks import (
    DTYPES,
    network_of,
    random_adapter,
    random_tokens,
    scorer_of,
    token_grammar,
    tokenizer_of,
)

GRAMMARS = (
    token_grammar([range(5, 6), range(6, 7), range(10, 12), *[range(7, 8)] * 18, range(30, 32), range(8, 9)]),
    'start: "The answer is " ("red" | "blue") ": " /[0-9]{1,3}/',
)


@dataclass(frozen=True)
class Size:
    prompt: int = 150  # the longest first prompt
    reply: int = 14  # twice this under a grammar
    result: int = 10  # the most that a later prompt adds
    groups: int = 5  # in each wave
    waves: int = 4
    spilled: int = 0  # conversations that fit the host pool

    @property
    def context(self):
        return self.prompt + self.waves * (2 * self.reply + self.result)


class Workload:
    """Waves of groups of requests. A later prompt repeats, extends, cuts or edits an earlier conversation."""

    def __init__(self, seed, size, adapters, end):
        self.rng, self.size, self.adapters, self.end = random.Random(seed), size, adapters, end
        self.done = []  # (request, adapter, result)

    def wave(self):
        pairs = [pair for index in range(self.size.groups) for pair in self._group(index)]
        self.rng.shuffle(pairs)
        return pairs

    def squeeze(self, chunk):
        """Two that cannot both fit, since the random waves preempt only by luck, which follows the bits."""
        context = self.size.context
        # The first outlives the second's prefill, and then uses up the chunk that was left free.
        lasting = request(self._tokens(3), context // chunk + chunk + 8, seed=self.rng.getrandbits(62))
        return [(lasting, self.adapters[1]), (request(self._tokens(context - 8), 7), self.adapters[1])]

    def _tokens(self, count):
        return random_tokens(count, self.rng.random())

    def _group(self, index):
        rng = self.rng
        if self.done and index:
            earlier, adapter, result = rng.choice(self.done[-2 * self.size.groups :])
            whole = earlier.prompt + result.ids
            cut = rng.randint(1, len(whole))
            extended, edited = (
                stem + self._tokens(rng.randint(1, self.size.result)) for stem in (whole, whole[:cut])
            )
            prompt = rng.choice((extended, extended, earlier.prompt, whole[:cut], edited))
            adapter = adapter if rng.random() < 0.8 else rng.choice(self.adapters)
        else:
            prompt = self._tokens(rng.choice((rng.randint(1, 5), *rng.sample(range(9, self.size.prompt), 3))))
            adapter = self.adapters[(len(self.done) + index) % len(self.adapters)]
        shared = {
            "grammar": rng.choice((None, None, None, *GRAMMARS)),
            "diverges_at": tuple(rng.sample(range(len(prompt) + 1), rng.randint(0, 2))),
            "diverges_after": (7, *range(0, 1000, 9)) if rng.random() < 0.3 else (),
        }
        return [(self._request(prompt, shared), adapter) for _ in range(rng.choice((1, 1, 2, 3)))]

    def _request(self, prompt, shared):
        rng = self.rng
        params = {
            "seed": rng.getrandbits(62),
            "temperature": rng.choice((1.0, 1.0, 0.7, 1.9, 0.0)),
            "stop_ids": (self.end,) if shared["grammar"] else (self.end, *range(100, 130)),
            **rng.choice(({}, {}, {"top_logprobs": 3}, {"top_k": 20}, {"top_p": 0.8, "presence_penalty": 1})),
        }
        most = self.size.reply * (2 if shared["grammar"] else 1)
        return request(prompt, rng.randint(most // 3, most), **params, **shared)


@dataclass(frozen=True)
class Report:
    unlike_alone: list  # requests whose result differs from the one that they get alone
    unlike_trainer: list  # requests whose logprobs differ from the trainer's
    counts: Counter  # what happened in the cramped engine


def trainer_disagreements(scorer, done, counts):
    found = []
    for adapter in dict.fromkeys(adapter for _, adapter, _ in done):
        own = [(asked, result) for asked, used, result in done if used is adapter]
        batch = scorer.prepare([[as_sample(*pair)] for pair in own])
        scored = [scorer.logprobs(batch, adapter)]
        if adapter:
            scores = scorer.backward(batch, adapter.trainable(), lambda _, logprobs, *__: logprobs.sum())
            scored.append([own.untruncated_logprobs for own in scores])
            for (asked, result), drawn in zip(own, scores, strict=True):
                if tuple(drawn.logprobs.tolist()) != (result.reshaped_logprobs or result.logprobs):
                    found.append(asked)
        for (asked, result), *values in zip(own, *scored, strict=True):
            if any(tuple(logprobs.tolist()) != result.logprobs for logprobs in values):
                found.append(asked)
        counts["forced_tokens"] += sum(int((~free).sum()) for free in batch.free)
        counts["shared_in_tree"] += batch.flat_tokens - batch.packed_tokens
    return found


def cramped_settings(network, size, seed, rng, least_chunk):
    return {
        "slots": rng.randint(4, 7),
        "chunk": rng.randint(least_chunk, size.prompt // 2),
        "kv_tokens": size.context,
        "snapshots": rng.randint(2, 6),
        "spill_gib": gib_of(network, size.spilled * size.context, 3 * size.spilled),
        "adapters": 2,
        "overlap": seed % 2 == 0,
    }


async def examine(folder, device, dtype, seed, size):
    network = network_of(folder, device, dtype)
    last = "down_proj" if any(layer.mlp for layer in network.layers) else "o_proj"
    adapters = [
        None,
        random_adapter(network, 1, version=1),
        random_adapter(network, 2, version=1),  # another adapter may have the same version number
        random_adapter(network, 3, version=2, rank=20, target_modules=("v_proj", last, "lm_head")),
    ]
    workload = Workload(seed, size, adapters, tokenizer_of(folder).eos_token_id)
    cramped = cramped_settings(network, size, seed, random.Random(seed), least_chunk=size.prompt // 12)
    with engine_of(folder, device, dtype, context=size.context, **cramped) as engine:
        for number in range(size.waves + 1):
            wave = workload.wave() if number < size.waves else workload.squeeze(cramped["chunk"])
            results = await together(engine, *wave)
            workload.done += [(*pair, result) for pair, result in zip(wave, results, strict=True)]
        counts = Counter(engine.stats())
    with engine_of(folder, device, dtype, context=size.context, slots=1, snapshots=0, graphs=False) as engine:
        unlike = [x for x, adapter, result in workload.done if await cold(engine, x, adapter) != result]
        assert not any(engine.stats()[name] for name in ("prefill_cuts", "preemptions", "graph_replays"))
    scorer = scorer_of(folder, device, dtype)
    return Report(unlike, trainer_disagreements(scorer, workload.done, counts), counts)


def alternating(names, dtypes):
    """Every pair. CI runs each name in one of the two dtypes, in turn, and the other pairs are exhaustive."""
    return [
        pytest.param(name, dtype, marks=[pytest.mark.exhaustive] * ((row + column) % 2))
        for row, name in enumerate(names)
        for column, dtype in enumerate(dtypes)
    ]


async def assert_invariant(folder, device, dtype, seeds, size=Size()):
    counts = Counter()
    for seed in seeds:
        report = await examine(folder, device, dtype, seed, size)
        assert report.unlike_alone == [], f"seed {seed}"
        assert report.unlike_trainer == [], f"seed {seed}"
        counts += report.counts
    events = ["prefill_cuts", "cached_tokens", "evicted_pages", "preemptions", "mixed_adapter_steps"]
    events += ["forced_tokens", "shared_in_tree"]
    recurrent = bool(network_of(folder, device, dtype).config.delta_net_layers)
    events += ["evicted_snapshots"] * recurrent
    if size.spilled:
        events += ["restored_pages", "evicted_host_pages"] + ["restored_snapshots"] * recurrent
    events += ["graph_replays"] * (device == "cuda")
    assert [event for event in events if not counts[event]] == [], "the workload never caused these"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["qwen3.5", "llama"])
async def test_nothing_but_the_tokens_changes_a_bit(checkpoint, name, dtype, device):
    await assert_invariant(checkpoint(name), device, dtype, seeds=(0, 1))


@pytest.mark.slow
async def test_nor_with_q8_kv_and_spilling(checkpoint, device):
    await assert_invariant(
        checkpoint("qwen3.5"), device, "bfloat16 kv=q8", seeds=(0, 1), size=Size(spilled=3)
    )


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "spilled"), [("bfloat16 kv=q8", 0), ("bfloat16", 3)], ids=["q8", "spill"]
)
async def test_nor_with_either_alone(checkpoint, options, spilled, device):
    await assert_invariant(checkpoint("qwen3.5"), device, options, seeds=(0, 1), size=Size(spilled=spilled))


@pytest.mark.slow
async def test_nor_at_a_pretrained_models_shapes(smollm2, device):
    await assert_invariant(
        smollm2, device, None, seeds=(0,), size=Size(prompt=30, reply=7, result=3, waves=2)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), alternating(ARCHITECTURES, DTYPES))
async def test_nor_on_more_seeds_and_architectures(checkpoint, name, dtype, device):
    first = 10 * (1 + ARCHITECTURES.index(name)) + 5 * DTYPES.index(dtype)
    await assert_invariant(checkpoint(name), device, dtype, seeds=(first, first + 1))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), alternating(["llama", "qwen3.5"], ["float32", "bfloat16 kv=q8"]))
async def test_nor_with_host_pools_of_other_sizes(checkpoint, name, dtype, device):
    for spilled in (1, 2):
        seeds = range(3 * spilled, 3 * spilled + 2)
        await assert_invariant(checkpoint(name), device, dtype, seeds, Size(spilled=spilled))


@pytest.mark.parametrize("dtype", [*DTYPES, "bfloat16 kv=q8"])
async def test_nor_far_into_a_long_prompt(checkpoint, dtype, device):
    """Attention cuts long contexts into tiles and splits, which short workloads never reach."""
    folder, prompt = checkpoint("qwen3.5"), random_tokens(2400)
    adapter = random_adapter(network_of(folder, device, dtype))
    requests = [request(prompt[:length], 8, seed=length) for length in (2400, 2044, 1020, 509, 3)]
    with engine_of(folder, device, dtype, context=2500, chunk=333) as engine:
        results = await together(engine, *((asked, adapter) for asked in requests))
    done = [(asked, adapter, result) for asked, result in zip(requests, results, strict=True)]
    assert trainer_disagreements(scorer_of(folder, device, dtype), done, Counter()) == []


def split_sums_in_batches(monkeypatch):
    """What a BLAS library does: the same product, summed in an order that follows the number of rows."""
    logits = ops.logits

    def split(x, weight, lora):
        if len(x) == 1:
            return logits(x, weight, lora)
        first = x * (torch.arange(x.shape[1], device=x.device) % 2)
        return logits(first, weight, lora) + logits(x - first, weight, lora)

    monkeypatch.setattr(ops, "logits", split)


def round_the_state_between_steps(monkeypatch):
    """What an engine does that keeps the recurrent state in bfloat16."""
    recur = ops.recur

    def rounding(qk, v, gates, states, *rest):
        states.copy_(states.bfloat16())
        return recur(qk, v, gates, states, *rest)

    monkeypatch.setattr(ops, "recur", rounding)


@pytest.mark.parametrize("fault", [split_sums_in_batches, round_the_state_between_steps])
async def test_control_a_fault_in_the_last_bits_is_caught(checkpoint, fault, device, monkeypatch):
    arguments = (checkpoint("qwen3.5"), device, "float32", 0, Size(waves=1))
    sound = await examine(*arguments)
    assert not sound.unlike_alone and not sound.unlike_trainer
    fault(monkeypatch)
    faulty = await examine(*arguments)
    assert faulty.unlike_alone and faulty.unlike_trainer
