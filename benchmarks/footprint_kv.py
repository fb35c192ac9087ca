"""Q8 KV and spilling at Qwen3.5-9B's shapes, with random weights and a rank-16 adapter.

python benchmarks/footprint_kv.py [WORKLOAD ...]
"""

import statistics
import time
from collections.abc import Generator
from contextlib import closing, contextmanager
from dataclasses import replace

import engine_workloads as engine
import gpu
import numpy as np
import torch
import workloads as w
from engine_workloads import Stack
from random_model import random_tensor
from workloads import Figures

from art_hipfire.engine import EngineSettings
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from hipfire_kernels.q8 import Q8Pool

SLOTS = 16
CONTEXT = 32768
NEW = 128


@contextmanager
def running(kv: str, settings: EngineSettings) -> Generator[Stack]:
    gpu.release()
    torch.manual_seed(0)
    stack = Stack(Network(DecoderConfig.parse(w.SHAPES["9b"]).with_kv(kv), random_tensor), settings)
    with closing(stack.engine):
        yield stack


def pretend_prefilled(stack: Stack, prompt: w.Ids) -> None:
    """Cache random keys, values and state under `prompt`. A decode step does the same work for any values."""
    core = stack.engine._core
    attention = stack.network.config.attention_layers[0]
    cache = core.scheduler.cache
    pools = core._runner.pools
    pages = cache.pages.allocate(len(prompt))
    state = int(cache.states.allocate(1)[0])
    node = cache.insert(cache.root((stack.state.adapter.key, "")), np.array(prompt, np.int32), pages)
    cache.move_reference(None, node)
    assert cache.keep_snapshot(node, state, ())
    cache.move_reference(node, None)
    index = torch.from_numpy(pages).cuda()
    for pool in pools.kv:
        fresh = stack.network.embedding.new_empty(
            2, len(prompt), attention.kv_heads, attention.head_dim
        ).normal_()
        if isinstance(pool, Q8Pool):
            pool.write(fresh[0], fresh[1], index)
        else:
            pool[:, index] = fresh
    for pool in (*pools.conv_states, *pools.states):
        pool[state] = 0


async def long_decode(kv: str) -> Figures:
    context = CONTEXT + NEW
    settings = EngineSettings(slots=SLOTS, context=context, kv_tokens=SLOTS * (context + NEW), training=False)
    with running(kv, settings) as stack:
        prompts = [w.tokens(CONTEXT, "decode", i)[:-1] for i in range(SLOTS)]  # those of engine.decode
        await stack.engine.run(lambda: [pretend_prefilled(stack, prompt) for prompt in prompts])
        each = (await engine.decode(stack, SLOTS, CONTEXT, NEW))[f"decode_{SLOTS}_s"]
        stats = stack.engine.stats()
        assert stats["computed_tokens"] <= SLOTS * (NEW + 4) and not stats["preemptions"], stats
        return {
            f"{kv}_step_ms": 1e3 * each,
            f"{kv}_kv_gib": SLOTS * CONTEXT * stack.engine.plan.token_bytes / engine.GIB,
        }


async def decode() -> Figures:
    """16 slots of 32,768 distinct tokens."""
    figures = await long_decode("auto") | await long_decode("q8")
    return figures | {"q8_decode_speedup": figures["auto_step_ms"] / figures["q8_step_ms"]}


async def step() -> Figures:
    """Prefill, and a step of rollouts and an update, with Q8 KV."""
    with running("q8", EngineSettings(slots=SLOTS, kv_tokens=1 << 17)) as stack:
        figures = await engine.prefill(stack) | await engine.warm_step(stack)
        return {f"q8_{name}": value for name, value in figures.items()}


async def spill() -> Figures:
    """Four conversations take turns on a device that holds one. The last must equal their cold runs."""

    async def turn(prompt: w.Ids) -> tuple[float, int, list[tuple[int, float]]]:
        start = time.perf_counter()
        chunks = await stack.sample(prompt, 8)
        drawn = [pair for _, x in chunks for pair in zip(x.ids, x.logprobs, strict=True)]
        return chunks[0][0] - start, chunks[0][1].cached_tokens, drawn

    room = w.PROMPT + 512
    prompts = [w.tokens(w.PROMPT, "spill", i) for i in range(4)]
    history = []
    settings = EngineSettings(slots=1, context=room, kv_tokens=room, snapshots=2, spill_gib=2)
    with running("auto", settings) as stack:
        for number in range(5):
            history.append([(prompt, *await turn(prompt)) for prompt in prompts])
            prompts = [
                x + tuple(t for t, _ in drawn) + w.tokens(w.RESULT, number) for x, *_, drawn in history[-1]
            ]
        stats = stack.engine.stats()
        stack.engine.check_idle()
    with running("auto", replace(settings, spill_gib=0)) as stack:
        cold = [await turn(prompt) for prompt, *_ in history[-1]]
    assert stats["evicted_host_pages"], "the pool is still growing"
    assert all(cached > w.PROMPT for _, _, cached, _ in history[-1]) and not any(x[1] for x in cold)
    assert [x[-1] for x in cold] == [x[-1] for x in history[-1]], "spilling changed a bit"
    return {
        "spilled_reentry_ms": 1e3 * statistics.median(x[1] for x in history[-1]),
        "cold_reentry_ms": 1e3 * statistics.median(x[0] for x in cold),
        "growing_pool_first_turn_ms": 1e3 * statistics.median(x[1] for x in history[0]),
        "restored_pages": stats["restored_pages"],
        "restored_snapshots": stats["restored_snapshots"],
    }


WORKLOADS = {"decode": decode, "spill": spill, "step": step}

if __name__ == "__main__":
    gpu.run_named(WORKLOADS)
