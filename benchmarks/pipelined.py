"""`PipelineTrainer` with its defaults and slow tools, and the share of the time in which the GPU is busy."""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable

import torch
from client_workloads import Batch
from random_model import ServedModel
from workloads import Figures, RolloutWorkload

from art_hipfire.pipeline_trainer import PipelineTrainer

_SAMPLE_SECONDS = 0.05
_IDLE_PERCENT = 2
_SETTLING_SECONDS = 3  # A reading is the mean over up to a second, so it lags behind the earlier workload.


async def train(
    served: ServedModel, workload: RolloutWorkload, steps: int, tool_seconds: tuple[float, float]
) -> Figures:
    """The time runs from the first request to the last step's log, so it includes filling and draining.

    The busy share is NVML's: the part of the time in which a kernel was running, whatever its size. NVML
    counts every process, so the card must read as idle before the run.
    """
    await served.empty_cache()
    batch = Batch(served, workload)
    trainer = PipelineTrainer(
        served.model,
        served.backend,
        lambda model, group, config: batch.group(group, tool_seconds),
        itertools.count(),
        None,
        max_steps=steps,
        resume=False,
        verbose=False,
    )
    first_step = await served.model.get_step()
    before = served.runtime.stats()["sampled_tokens"]
    done = threading.Event()
    busy = None
    if served.runtime.network.device.type == "cuda":
        await _wait_until_idle(torch.cuda.utilization)
        busy = asyncio.create_task(asyncio.to_thread(_mean, torch.cuda.utilization, done))
    start = time.perf_counter()
    try:
        await trainer.train()
    finally:
        done.set()
    seconds = time.perf_counter() - start

    sampled = served.runtime.stats()["sampled_tokens"] - before
    groups = range(steps * trainer._batch_size)
    lengths = (workload.lengths(group, member) for group in groups for member in range(workload.members))
    assert sampled == sum(map(sum, lengths)), f"{sampled} tokens were sampled, so a rollout failed"
    assert await served.model.get_step() == first_step + steps
    figures = {"pipeline_s": seconds, "pipeline_steps": steps, "pipeline_tok_s": sampled / seconds}
    return figures | ({"pipeline_busy_share": await busy / 100} if busy else {})


async def _wait_until_idle(read: Callable[[], float]) -> None:
    deadline = time.monotonic() + _SETTLING_SECONDS
    while (percent := read()) > _IDLE_PERCENT:
        assert time.monotonic() < deadline, f"another process keeps the card busy {percent}% of the time"
        await asyncio.sleep(_SAMPLE_SECONDS)


def _mean(read: Callable[[], float], done: threading.Event) -> float:
    """The mean over time until `done`. A reading counts for the time since the one before it."""
    start = time.perf_counter()
    last = start
    total = 0.0
    while not done.wait(_SAMPLE_SECONDS):
        value = read()
        now = time.perf_counter()
        total += value * (now - last)
        last = now
    return total / (last - start)
