"""Checks that long episodes, and many calls to `log` at one step, cost no more than their size.

uv run python -m benchmarks.run_growth
"""

import asyncio
import gc
import sys
import tempfile
import time
from pathlib import Path
from types import FunctionType, ModuleType

import art_hipfire as art
from art_hipfire.runs.folder import Run
from tests.support import errand
from tests.support.checkpoints import build_checkpoint

TURNS = (25, 50, 100, 200)
CALLS = (50, 125, 250, 500)
ALLOWED_GROWTH = 1.5  # of the cost for each turn or call, from the second size to the last

Costs = dict[str, float]


async def episode(model: art.TrainableModel, turns: int) -> art.Trajectory:
    messages = []
    with art.Trajectory() as trajectory:
        for turn in range(turns):
            messages.append({"role": "user", "content": f"Room {turn} is empty. Where do you go next?"})
            choice = await errand.ask(model, messages=messages, max_tokens=2)
            messages.append({"role": "assistant", "content": choice.message.content or ""})
    return trajectory


def stored_kib(run: Run, split: str) -> float:
    return sum(file.stat().st_size for file in run.trajectory_files(0, split)) / 1024


def reachable_kib(root: object) -> float:
    """The size of all the data that `root` keeps alive."""
    seen = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if id(value) not in seen and not isinstance(value, type | ModuleType | FunctionType):
            seen[id(value)] = value
            waiting += gc.get_referents(value)
    return sum(map(sys.getsizeof, seen.values())) / 1024


async def episode_costs(model: art.TrainableModel, run: Run, turns: int) -> Costs:
    """The times are only printed. The engine's grows with the prompts' sum, since attention reads them."""
    start = time.process_time()
    loop_start = time.thread_time()
    trajectory = await episode(model, turns)
    on_loop = time.thread_time() - loop_start
    in_engine = time.process_time() - start - on_loop
    prompt_tokens = sum(turn.prompt_length for turn in trajectory._turns() if turn)
    times = f"{on_loop:.2f} s of CPU time on the event loop and {in_engine:.2f} s in the engine"
    print(f"{turns} turns: {times}, for prompts of {prompt_tokens:,} tokens in all")
    await model.log([trajectory], f"turns{turns}")
    computed = sum(turn.prompt_length - turn.cached_tokens for turn in trajectory.sampled_turns())
    return {
        "prompt tokens computed": computed,
        "KiB in memory": reachable_kib(trajectory),
        "KiB on disk": stored_kib(run, f"turns{turns}"),
    }


async def logging_costs(model: art.TrainableModel, run: Run, calls: int) -> Costs:
    """Each call logs a group of two rollouts."""
    groups = await errand.remarks(model, *[[0, 1]] * calls, max_tokens=2)
    start = time.process_time()
    for group in groups:
        await model.log([group], f"calls{calls}")
    return {"CPU ms": 1000 * (time.process_time() - start), "KiB on disk": stored_kib(run, f"calls{calls}")}


def report(unit: str, costs: dict[int, Costs]) -> bool:
    for size, figures in costs.items():
        print(f"{size} {unit}:", ", ".join(f"{value:,.0f} {name}" for name, value in figures.items()))
    _, small, *_, large = costs
    return all(
        costs[large][name] / large < ALLOWED_GROWTH * costs[small][name] / small for name in costs[large]
    )


async def main(root: Path) -> bool:
    base_model = build_checkpoint("qwen3", root / "model", max_position_embeddings=16384)
    async with errand.new_backend(root, context=16384) as backend:
        model = await errand.new_model(backend, str(base_model))
        (run,) = Run.find(root)
        await model.log([await episode(model, 2)], "warm-up")
        episodes = report("turns", {turns: await episode_costs(model, run, turns) for turns in TURNS})
        logs = report("calls", {calls: await logging_costs(model, run, calls) for calls in CALLS})
    return episodes and logs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if asyncio.run(main(Path(folder))) else 1)
