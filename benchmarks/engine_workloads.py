"""Workloads that hand token ids straight to the engine and the trainer."""

import asyncio
import statistics
import time
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import triton
import workloads as w
from random_model import random_network, random_state
from workloads import Figures

from art_hipfire.common.train_settings import TrainSettings
from art_hipfire.engine import Engine, EngineSettings
from art_hipfire.models.decoder import Network
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.rl.device_updater import DeviceUpdater
from art_hipfire.rl.samples import TrainingSample
from art_hipfire.rl.updates import rl_updates
from art_hipfire.runtime.runtime import Runtime
from art_hipfire.train.logprob_model import LogprobModel
from art_hipfire.train.samples import TurnTokens
from hipfire_adapters.sampling import SampleChunk, SampleRequest, SamplingParams

GIB = 1 << 30
Reply = list[tuple[float, SampleChunk]]  # each chunk with its time of arrival


class Stack:
    """An engine and a trainer with a random adapter: a runtime's, or new ones for a shape or a network."""

    def __init__(self, source: str | Network | Runtime, settings: EngineSettings | None = None) -> None:
        if isinstance(source, Runtime):
            self.network = source.network
            self.state = random_state(self.network)
            self.logprob_model = source.logprob_model
            self.engine = source.engine
            return
        self.network = random_network(source) if isinstance(source, str) else source
        masks = GrammarMasks(None, self.network.config.vocab)
        self.state = random_state(self.network)
        self.logprob_model = LogprobModel(self.network, masks)
        torch.get_device_module(self.network.device).synchronize()
        self.loaded = time.perf_counter()
        settings = settings or EngineSettings()
        if not (self.network.mtp or settings.draft_depth):
            # The workloads repeat prompts and seeds, so n-grams would draft whole replies from earlier runs.
            settings = replace(settings, speculate="off")
        self.engine = Engine(self.network, masks, settings)

    def tokens(self, count: int, *seed: object) -> w.Ids:
        """Random tokens of the network's vocabulary."""
        return w.tokens(count, *seed, below=min(248000, self.network.config.vocab))

    async def sample(self, prompt: w.Ids, count: int, seed: int = 0, **params: Any) -> Reply:
        request = SampleRequest("", prompt, SamplingParams(count, seed, **params))
        return [
            (time.perf_counter(), chunk) async for chunk in self.engine.sample(request, self.state.adapter)
        ]

    async def update(self, samples: list[TrainingSample]) -> Figures:
        """Adds the time, and the peak memory without the cache pools."""
        if self.network.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        version = self.state.adapter.version
        self.state, metrics = await rl_updates(
            DeviceUpdater(self),
            self.state,
            samples,
            TrainSettings(),
            version=version,
            next_version=version + 1,
        )
        assert metrics["trained/updates"] == 1, metrics
        peak = torch.cuda.max_memory_allocated() - self.engine.plan.pool_bytes
        return metrics | {"seconds": time.perf_counter() - start, "peak_gib": peak / GIB}


@contextmanager
def running(network: Network, settings: EngineSettings) -> Generator[Stack]:
    stack = Stack(network, settings)
    try:
        yield stack
    finally:
        stack.engine.close()


@contextmanager
def on_24_gb() -> Generator[None]:
    """1 GiB of the card is left for CUDA itself."""
    torch.cuda.set_per_process_memory_fraction((24e9 - GIB) / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


async def decode_together(stack: Stack, prompts: list[w.Ids], count: int, **params: Any) -> list[Reply]:
    """Caches the prompts first, so that the replies start together.

    Each has a seed of its own: under one seed, a random model gives many rows the same token, and experts.
    """
    await asyncio.gather(*(stack.sample(prompt, 2) for prompt in prompts))
    return await asyncio.gather(
        *(stack.sample(prompt, count, seed, **params) for seed, prompt in enumerate(prompts, 1))
    )


def step_seconds(replies: list[Reply]) -> float:
    """A step, from the moment when every reply has its first token to that when one has its last."""
    all_running = max(reply[0][0] for reply in replies)
    first = min(replies, key=lambda reply: reply[-1][0])
    return (first[-1][0] - all_running) / sum(len(chunk.ids) for at, chunk in first if at > all_running)


async def decode_seconds(
    stack: Stack, slots: int, context: int, count: int = 256, shared: int = 0, **params: Any
) -> float:
    """A step in which each row has `shared` tokens in common with the others, and `context` of its own."""
    start = stack.tokens(shared, "shared")
    prompts = [start + stack.tokens(context, "decode", i) for i in range(slots)]
    return step_seconds(await decode_together(stack, prompts, count, **params))


async def decode(stack: Stack, slots: int, context: int, count: int = 256) -> Figures:
    """Adds the bytes that a step must move."""
    each = await decode_seconds(stack, slots, context, count)
    network = stack.network
    weights = network.head.weight.nbytes + sum(x.weight.nbytes for x in network.projections)
    moved = weights + slots * ((context + count / 2) * stack.engine.plan.token_bytes + 2 * w.STATE_BYTES)
    return {f"decode_{slots}_s": each, f"decode_{slots}_bytes": moved}


async def decode_shared(stack: Stack, shared: int, own: int, count: int) -> Figures:
    return {"decode_64_shared_s": await decode_seconds(stack, 64, own, count, shared)}


async def truncated(stack: Stack, context: int, count: int) -> Figures:
    """A step of 64 rows with top_p and top_k, against a plain one just before it."""
    plain = await decode_seconds(stack, 64, context, count)
    each = await decode_seconds(stack, 64, context, count, top_p=0.95, top_k=20)
    return {"decode_64_truncated_s": each, "decode_64_truncated_ratio": each / plain}


async def reshaped(stack: Stack, context: int, count: int) -> Figures:
    """A step of 64 rows under Qwen's recommended settings, and under top_p alone, which needs whole rows."""
    qwen = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}
    return {
        f"decode_64_{name}_s": await decode_seconds(stack, 64, context, count, **params)
        for name, params in {"penalized": qwen, "top_p": {"top_p": 0.95}}.items()
    }


async def prefill(stack: Stack) -> Figures:
    times = []
    for i in range(5):
        prompt, start = w.tokens(w.PROMPT, "prefill", i), time.perf_counter()
        times.append((await stack.sample(prompt, 1))[0][0] - start)
    return {"prefill_s": statistics.median(times[1:])}


def made_up(pairs: list[tuple[w.Ids, w.Ids]]) -> list[TrainingSample]:
    return [
        TrainingSample.of([TurnTokens(context, own)], [-12.0] * len(own), [None], (-1) ** i)
        for i, (context, own) in enumerate(pairs)
    ]


async def train(stack: Stack) -> Figures:
    """The median of five, because a full garbage collection takes a third of an update's time."""
    runs = [await stack.update(made_up(w.rollouts())) for _ in range(6)]
    times = [x["seconds"] for x in runs[1:]]
    return {
        "train_s": statistics.median(times),
        "train_slowest_s": max(times),
        "train_peak_gib": runs[-1]["peak_gib"],
    }


async def groups(stack: Stack) -> Figures:
    """One turn and one update for each size of group, against the tokens that are distinct."""
    figures, work, costs = {}, [], []
    for size in (8, 16, 32):
        prompt = w.tokens(w.PROMPT, "group", size)
        before, start = stack.engine.stats()["computed_tokens"], time.perf_counter()
        await asyncio.gather(*(stack.sample(prompt, w.TURN, member) for member in range(size)))
        figures[f"group_{size}_sampling_s"] = time.perf_counter() - start
        work.append((stack.engine.stats()["computed_tokens"] - before) / (w.PROMPT + size * w.TURN))
        runs = [await stack.update(made_up(w.rollouts(size))) for _ in range(3)]
        seconds, tokens = statistics.median(x["seconds"] for x in runs), runs[0]["prefix_tree/tokens"]
        figures |= {f"group_{size}_s": seconds, f"group_{size}_tokens": tokens}
        work.append(tokens / (w.PROMPT + size * w.OWN))
        costs.append(seconds / tokens)
    return figures | {"group_work_ratio": max(work), "group_cost_ratio": costs[-1] / costs[0]}


async def long(stack: Stack) -> Figures:
    run = await stack.update(made_up([(w.tokens(16384), w.tokens(16384, "own"))]))
    return {"train_32k_s": run["seconds"], "train_32k_peak_gib": run["peak_gib"]}


async def step(stack: Stack, name: str = "step", divisor: int = 1) -> Figures:
    """Samples groups of rollouts and trains on them. `divisor` shortens every prompt, turn and result."""
    prompt_size, turn_size, result_size = (size // divisor for size in (w.PROMPT, w.TURN, w.RESULT))
    computed = needed = 0

    async def rollout(group: int, member: int) -> TrainingSample:
        nonlocal computed, needed
        prompt, samples, logprobs = prompts[group], [], []
        for turn in range(w.TURNS):
            chunks = [chunk for _, chunk in await stack.sample(prompt, turn_size, group * w.GROUP + member)]
            if turn:
                computed, needed = computed + len(prompt) - chunks[0].cached_tokens, needed + result_size + 1
            samples.append(TurnTokens(prompt, tuple(token for chunk in chunks for token in chunk.ids)))
            logprobs += [logprob for chunk in chunks for logprob in chunk.logprobs]
            prompt += samples[-1].ids + stack.tokens(result_size, turn, member)
        return TrainingSample.of(samples, logprobs, [chunks[0].version] * len(samples), (-1) ** member, group)

    prompts, start = [stack.tokens(prompt_size, group) for group in range(w.GROUPS)], time.perf_counter()
    rollouts = await asyncio.gather(*(rollout(g, m) for g in range(w.GROUPS) for m in range(w.GROUP)))
    sampled = time.perf_counter()
    run = await stack.update(rollouts)
    assert run["parity/tokens"] == w.GROUPS * w.GROUP * w.TURNS * turn_size
    figures = {f"{name}_s": time.perf_counter() - start, f"{name}_sampling_s": sampled - start}
    gap = run["parity/logprob_gap_max"]
    if name != "step":
        return figures | {f"{name}_gap": gap, f"{name}_reserved_gib": torch.cuda.max_memory_reserved() / GIB}
    return figures | {
        "step_peak_gib": run["peak_gib"],
        "logprob_gap_max": gap,
        "work_ratio": computed / needed,
    }


async def warm_step(stack: Stack) -> Figures:
    """The middle one of three steps, after one that warms up. The gap is the largest of all."""
    runs = [await step(stack) for _ in range(4)]
    gap = max(x["logprob_gap_max"] for x in runs)
    return sorted(runs[1:], key=lambda x: x["step_s"])[1] | {"logprob_gap_max": gap}


async def variety(stack: Stack) -> Figures:
    """Counts the kernels that are compiled as lengths and batch sizes change."""
    compiled: list[object] = []
    await stack.update(made_up([(w.tokens(70), w.tokens(9, i)) for i in range(2)]))
    triton.knobs.runtime.jit_post_compile_hook = lambda **event: compiled.append(event["repr"])
    for count, length in ((1, 1), (3, 7), (5, 16), (17, 33), (1, 100), (37, 129), (2, 1000), (64, 3)):
        await asyncio.gather(*(stack.sample(w.tokens(length, count, i), 3) for i in range(count)))
        await stack.update(made_up([(w.tokens(length), w.tokens(length + 1, i)) for i in range(count)]))
    triton.knobs.runtime.jit_post_compile_hook = None
    print(*compiled, sep="\n")
    return {"recompilations": len(compiled)}


async def wider(stack: Stack) -> Figures:
    """The same for a rank that the engine did not start with, after that adapter's first token."""
    stack.state, start = random_state(stack.network, 2 * w.RANK), time.perf_counter()
    first = (await stack.sample(w.tokens(16), 1))[0][0] - start
    return {"rank_32_start_s": first, "rank_32_recompilations": (await variety(stack))["recompilations"]}


async def capped() -> Figures:
    """The step at Qwen3.5-4B's shapes, on a 24 GB card."""
    with on_24_gb(), running(random_network("4b"), EngineSettings()) as stack:
        await step(stack)
        return await step(stack, "step_4b_24gb")
