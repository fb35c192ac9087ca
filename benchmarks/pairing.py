"""How much pairing narrows the interval of the difference between neighbouring quickstart checkpoints.

    uv run benchmarks/pairing.py [the flags of examples/shop.py]

It trains the quickstart as the run "pairing-SEED", and keeps every checkpoint, about 0.5 GB. It evaluates
each under two seeds, and stores that under the split "pairing". For each two neighbours it prints the width
of three 95% intervals:

    apart   the checkpoints' own standard errors combined, as if they had met different tasks
    tasks   paired by task, with independent noise: one checkpoint under each seed, both ways round
    noise   paired by task and by noise, which is what `evaluate` reports
"""

import asyncio
import itertools
import math
import random
import sys
from pathlib import Path
from statistics import fmean, variance
from unittest.mock import patch

import art_hipfire as art
from art_hipfire.rollouts.evaluation.comparisons import compare
from art_hipfire.rollouts.evaluation.statistics import t_quantile
from art_hipfire.runs.evaluations import CheckpointResult, Estimate

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples import shop

METRICS = ("reward", "success")


def width(estimate: Estimate) -> float:
    return 0.0 if estimate.low is None else estimate.high - estimate.low


def width_apart(before: CheckpointResult, after: CheckpointResult, metric: str) -> float:
    means = [[fmean(task) for task in result.scores[metric]] for result in (before, after)]
    tasks = len(means[0])
    return 2 * t_quantile(2 * tasks - 2) * math.sqrt(sum(map(variance, means)) / tasks)


def widths(evaluations: list[art.Evaluation], step: int, metric: str) -> list[float]:
    """The three widths from `step` to the next, each a mean over both seeds."""
    ids = (evaluations[0].tasks, evaluations[1].tasks)
    crossed = [compare(one[step], other[step + 1], ids) for one, other in itertools.permutations(evaluations)]
    return [
        fmean(width_apart(one[step], one[step + 1], metric) for one in evaluations),
        fmean(width(comparison.metrics[metric].mean) for comparison in crossed),
        fmean(width(one.compare(step, step + 1).metrics[metric].mean) for one in evaluations),
    ]


def report(evaluations: list[art.Evaluation], metric: str) -> None:
    """Steps that changed nothing are left out of the means, since they would flatter pairing."""
    print(f"\n{metric}\n steps    change  apart  tasks  noise")
    changed = []
    for step in range(len(evaluations[0].checkpoints) - 1):
        row = widths(evaluations, step, metric)
        change = fmean(one.compare(step, step + 1).metrics[metric].mean.value for one in evaluations)
        print(f"{step:2} to {step + 1:2} {change:+.3f} ", "  ".join(f"{value:.3f}" for value in row))
        if change:
            changed.append(row)
    if changed:
        apart, tasks, noise = map(fmean, zip(*changed, strict=True))
        print(f"mean of {len(changed):2}       {apart:.3f}  {tasks:.3f}  {noise:.3f}")


async def main(flags: shop.Flags) -> None:
    name = flags.run_name or f"pairing-{flags.seed}"
    with patch.object(art.TrainableModel, "delete_checkpoints"):
        await shop.main(flags.model_copy(update={"run_name": name}))

    lora = {"rank": 8, "alpha": 32}
    model = art.TrainableModel(name=name, project="demo", base_model=flags.model, lora_config=lora)
    rng = random.Random("validation")
    unseen = [task for tool in shop.ABOUT for task in shop.tasks(tool, rng, held_out=True)]
    async with flags.open_backend() as backend:
        await model.register(backend)
        steps = range(await model.get_step() + 1)
        options = {"checkpoints": steps, "split": "pairing", "verbose": False}
        evaluations = [await art.evaluate(model, shop.rollout, unseen, seed=n, **options) for n in (0, 1)]

    for metric in METRICS:
        report(evaluations, metric)


if __name__ == "__main__":
    asyncio.run(main(shop.Flags.parse()))
