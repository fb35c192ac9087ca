"""Sampling and training at Qwen3.5's shapes, with random weights and a rank-16 adapter.

    python benchmarks/gpu.py --json ours.json [--only agent wide] [--peer peer.json] [--vllm vllm.json]

docs/performance.md describes the workloads. The one called peer needs fla-core, unless --peer has its result.
"""

import argparse
import asyncio
import gc
import importlib.util
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import client_workloads as client
import engine_workloads as engine
import pipelined
import torch
import triton
import workloads as w
from engine_workloads import Stack, made_up
from gate import describes_a_card
from random_model import ServedModel, random_network, serve
from results import Results
from workloads import Figures, RolloutWorkload

import art_hipfire as art
from art_hipfire.local import LocalBackend

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Sizes:
    """The real sizes, or ones so small that a CPU can check this script."""

    shape: str = "9b"
    device: str = "cuda"
    agent: RolloutWorkload = w.AGENT
    wide: RolloutWorkload = w.WIDE
    divisor: int = 1  # of the other workloads' token counts
    tool_seconds: tuple[float, float] = (1, 5)


TINY = Sizes(
    "tiny",
    "cpu",
    replace(w.AGENT, groups=2, members=2, shared=640, own=32, median=24, sigma=0.3, result=32, tools=2),
    replace(w.WIDE, groups=2, members=2, own=64, median=24),
    64,
    (0.01, 0.05),
)


class Suite:
    """The workloads that share one backend. Each yields figures as soon as it has them."""

    def __init__(self, served: ServedModel, sizes: Sizes, flags: argparse.Namespace) -> None:
        self.served = served
        self.stack = Stack(served.runtime)
        self.sizes = sizes
        self._flags = flags
        self._warm: set[tuple[bool, bool]] = set()

    async def rollouts(
        self, name: str, workload: RolloutWorkload, updates: int, strict: bool = False
    ) -> AsyncIterator[Figures]:
        """Samples a batch in each repeat, and trains on the first `updates` of them."""
        updates = 0 if self._flags.no_update else updates
        await self.warm_up(strict, bool(updates))
        for repeat in range(self._flags.repeats):
            figures, groups = await client.rollouts(self.served, name, workload, strict)
            yield figures
            if repeat < updates:
                yield await client.update(self.served, name, groups)

    async def warm_up(self, strict: bool, update: bool) -> None:
        """Compiles the kernels and the grammar, on a small batch."""
        if not self._warm & {(strict, update), (strict, True)}:
            self._warm.add((strict, update))
            _, groups = await client.rollouts(self.served, "warm-up", self.sizes.agent.warm_up(), strict)
            if update:
                await client.update(self.served, "warm-up", groups)

    async def pipeline(self) -> AsyncIterator[Figures]:
        """Runs once, since its figure is already a mean over a minute. Four steps take agent's 16 groups."""
        await self.warm_up(strict=False, update=True)
        yield await pipelined.train(self.served, self.sizes.agent, self._flags.steps, self.sizes.tool_seconds)

    async def decode(
        self, workload: Callable[..., Awaitable[Figures]], *tokens: int
    ) -> AsyncIterator[Figures]:
        """Repeats a workload that takes token counts, and samples 256 tokens in each row."""
        await self.served.empty_cache()
        for _ in range(self._flags.repeats):
            yield await workload(self.stack, *(count // self.sizes.divisor for count in (*tokens, 256)))

    async def once(self, workload: Callable[[Stack], Awaitable[Figures]]) -> AsyncIterator[Figures]:
        """Runs a workload that makes its own repeats."""
        await self.served.empty_cache()
        yield await workload(self.stack)


SHARED: dict[str, Callable[[Suite], AsyncIterator[Figures]]] = {
    "variety": lambda s: s.once(engine.variety),  # first, before another workload can compile for it
    "agent": lambda s: s.rollouts("agent", s.sizes.agent, updates=sys.maxsize),
    "wide": lambda s: s.rollouts("wide", s.sizes.wide, updates=1),
    "strict": lambda s: s.rollouts("strict", s.sizes.agent, updates=0, strict=True),
    "pipeline": lambda s: s.pipeline(),
    "decode_1": lambda s: s.decode(lambda stack, *tokens: engine.decode(stack, 1, *tokens), 512),
    "decode_64": lambda s: s.decode(lambda stack, *tokens: engine.decode(stack, 64, *tokens), 2048),
    "decode_64_shared": lambda s: s.decode(engine.decode_shared, 16384, 128),
    "truncated": lambda s: s.decode(engine.truncated, 2048),
    "reshaped": lambda s: s.decode(engine.reshaped, 2048),
    "prefill": lambda s: s.once(engine.prefill),
    "train": lambda s: s.once(engine.train),
    "step": lambda s: s.once(engine.warm_step),
    "groups": lambda s: s.once(engine.groups),
    "long": lambda s: s.once(engine.long),
    "wider": lambda s: s.once(engine.wider),  # last, because the engine keeps its wider buffers
}
EVERY = ("start", *SHARED, "small_model", "capped", "formats", "peer")
ON_A_CPU = (
    *("agent", "wide", "strict", "decode_1", "decode_64", "decode_64_shared", "truncated", "reshaped"),
    *("pipeline", "small_model"),
)


async def run_shared(names: list[str], sizes: Sizes, flags: argparse.Namespace, results: Results) -> None:
    """One workload that fails does not stop the rest."""
    start = time.perf_counter()
    async with serve(random_network(sizes.shape, sizes.device), sizes.shape) as served:
        print(f"started in {time.perf_counter() - start:.1f} s: {served.runtime.engine.plan}", flush=True)
        suite = Suite(served, sizes, flags)
        for name in names:
            with results.surviving(name):
                async for figures in SHARED[name](suite):
                    results.add(figures)


@asynccontextmanager
async def serve_small_model() -> AsyncGenerator[ServedModel]:
    model = art.TrainableModel(name="small", project="benchmark", base_model=SMALL_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        async with LocalBackend(path=folder) as backend:
            await model.register(backend)
            yield ServedModel(model, backend, [])


async def small_model(sizes: Sizes, repeats: int, results: Results) -> None:
    """256 rollouts, after 32 that warm up."""
    opened = serve(random_network("tiny", "cpu"), "tiny") if sizes is TINY else serve_small_model()
    length = 128 // sizes.divisor
    async with opened as served:
        await client.stories(served, 4 // sizes.divisor or 1, length)
        for _ in range(repeats):
            results.add(await client.stories(served, 32 // sizes.divisor or 1, length))


def start_times(cache: str) -> tuple[float, float]:
    """From the weights on the device to the first token, and to the end of the first update."""

    async def start() -> tuple[float, float]:
        stack = Stack("9b")
        first = (await stack.sample(w.tokens(16), 1))[0][0] - stack.loaded
        await stack.update(made_up(w.rollouts(2)))
        stack.engine.close()
        return first, time.perf_counter() - stack.loaded

    triton.knobs.cache.dir = cache
    return asyncio.run(start())


def cold_and_warm_start(cache: str, results: Results) -> None:
    """Fills an empty cache in a process of its own, since Triton also keeps kernels in memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        first_token, first_update = pool.submit(start_times, cache).result()
    results.add({"cold_engine_s": first_token, "cold_start_s": first_update})
    results.add({"warm_start_s": start_times(cache)[0]})


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run_named(workloads: Mapping[str, Callable[[], Coroutine[Any, Any, Figures]]]) -> None:
    """Runs those that the command line names, or else all. One that fails does not stop the rest."""
    failed = False
    for name in sys.argv[1:] or workloads:
        try:
            print(name, asyncio.run(workloads[name]()), flush=True)
        except Exception:
            failed = True
            traceback.print_exc()
        release()
    sys.exit(failed)


def read_peer(path: Path | None, any_card: bool) -> dict[str, Any]:
    """A peer's result, which must be from this kind of card."""
    if path is None:
        return {}
    result = json.loads(path.read_bytes())
    if not describes_a_card(result):
        raise ValueError(f"{path} lacks the card or its ceilings")
    if not any_card and result["card"] != torch.cuda.get_device_name():
        raise ValueError(f"{path} is from {result['card']}, and this is {torch.cuda.get_device_name()}")
    return result


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument(
        "--only", nargs="+", choices=EVERY, help="those on one backend run in the order given"
    )
    parser.add_argument("--repeats", type=int, default=3, help="a figure is the median of this many runs")
    parser.add_argument("--steps", type=int, default=4, help="how many steps the pipeline trains")
    parser.add_argument("--no-update", action="store_true", help="sample agent and wide without training")
    parser.add_argument("--peer", type=Path, help="what peer.py wrote on the same kind of card")
    parser.add_argument("--vllm", type=Path, help="what vllm_peer.py wrote on the same kind of card")
    parser.add_argument("--tiny", action="store_true", help="check this script on a CPU; it measures nothing")
    flags = parser.parse_args()
    flags.only = flags.only or (ON_A_CPU if flags.tiny else EVERY)
    if min(flags.repeats, flags.steps) < 1:
        parser.error("--repeats and --steps must be at least 1")
    if flags.tiny and not set(flags.only) <= set(ON_A_CPU):
        parser.error(f"--tiny runs only {', '.join(ON_A_CPU)}")
    if not flags.tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if not flags.json.parent.is_dir():
        parser.error(f"--json: {flags.json.parent} is not a folder")
    try:
        flags.peer = read_peer(flags.peer, flags.tiny)
        flags.vllm = read_peer(flags.vllm, flags.tiny)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use a peer's result: {error}")
    if "peer" in flags.only and not flags.peer and not importlib.util.find_spec("fla"):
        parser.error("the peer needs fla-core; install it, give --peer, or leave it out with --only")
    return flags


def main() -> None:
    flags = parse_flags()
    names = flags.only
    sizes = TINY if flags.tiny else Sizes()
    machine = {"card": "none"} if flags.tiny else w.machine()
    results = Results(flags.json, machine | {"peer": flags.peer, "vllm": flags.vllm})
    release()
    with tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        if "start" in names:
            cold_and_warm_start(cache, results)
            release()
        shared = [name for name in names if name in SHARED]
        if shared:
            asyncio.run(run_shared(shared, sizes, flags, results))
            release()
        if "small_model" in names:
            with results.surviving("small_model"):
                asyncio.run(small_model(sizes, flags.repeats, results))
            release()
        if "capped" in names:
            with results.surviving("capped"):
                results.add(asyncio.run(engine.capped()))
            release()
        if "formats" in names:
            for script, workload in (("footprint_mq4", "speed"), ("footprint_kv", "decode")):
                with results.surviving(script):
                    results.add(asyncio.run(importlib.import_module(script).WORKLOADS[workload]()))
                release()
    if "peer" in names and not flags.peer:
        results.fixed["peer"] = importlib.import_module("peer").measure()
    print(json.dumps({key: value for key, value in results.save().items() if key != "runs"}, indent=2))
    sys.exit(bool(results.failed))


if __name__ == "__main__":
    main()
