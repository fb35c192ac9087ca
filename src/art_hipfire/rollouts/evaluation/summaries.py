"""From each rollout's scores to a checkpoint's summary, and to the comparison of two checkpoints."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from art_hipfire.rollouts.evaluation import statistics
from art_hipfire.runs.evaluations import (
    CheckpointResult,
    Comparison,
    Difference,
    Estimate,
    MetricSummary,
    Scores,
)

Task = TypeVar("Task")

FAILURE_RATE = "exception_rate"
LENGTH = "completion_tokens"


def is_rate(name: str, *scores: Scores) -> bool:
    """Return whether a metric is a yes or a no: each of its values is 0 or 1."""
    values = (value for table in scores for task in table for value in task)
    return name != LENGTH and all(value in (0, 1, None) for value in values)


def summarize(scores: Scores, *, rate: bool, threshold: float | None, failed: Scores) -> MetricSummary:
    """Summarize a metric that some rollout has. `failed` has a 1 for each rollout that raised.

    A rollout without a value is not in the mean. Neither it nor a failed one passes.
    """
    means = list(_task_means(range(len(scores)), scores).values())
    rollouts = sum(value is not None for task in scores for value in task)
    mean = statistics.rate_estimate(means, rollouts) if rate else statistics.mean_estimate(means)
    summary = MetricSummary(mean=mean, tasks=len(means), rollouts=rollouts, threshold=threshold)
    if threshold is not None:
        samples = len(scores[0])
        passes = [
            sum(
                value is not None and value >= threshold and not raised
                for value, raised in zip(*task, strict=True)
            )
            for task in zip(scores, failed, strict=True)
        ]
        only_passes = {count: statistics.all_drawn_from(count, samples) for count in set(passes)}
        no_passes = {count: statistics.all_drawn_from(samples - count, samples) for count in set(passes)}
        for index in range(samples):
            some = [1 - no_passes[count][index] for count in passes]
            every = [only_passes[count][index] for count in passes]
            summary.pass_at[index + 1] = statistics.rate_estimate(some, len(scores) * samples)
            summary.pass_all[index + 1] = statistics.rate_estimate(every, len(scores) * samples)
    return summary


def compare(
    before: CheckpointResult,
    after: CheckpointResult,
    tasks: tuple[Sequence[str], Sequence[str]],
    *,
    same_weights: bool = False,
) -> Comparison:
    """Compare each metric on the tasks that have it on both sides. `tasks` has the ids of each side."""
    metrics = {}
    for name in (name for name in before.scores if name in after.scores):
        old = _task_means(tasks[0], before.scores[name])
        new = _task_means(tasks[1], after.scores[name])
        changes = {task: new[task] - old[task] for task in old if task in new}
        if not changes:
            continue
        values = list(changes.values())
        if same_weights and not any(values):  # No other task could show a difference either.
            mean = Estimate(value=0, low=0, high=0)
        elif is_rate(name, before.scores[name], after.scores[name]):
            mean = statistics.rate_change_estimate(values, len(after.scores[name][0]))
        else:
            mean = statistics.mean_estimate(values)
        metrics[name] = _difference(mean, changes)
    return Comparison(before=before.label, after=after.label, metrics=metrics)


def _difference(mean: Estimate, changes: Mapping[str, float]) -> Difference:
    largest_first = sorted(changes, key=lambda task: -abs(changes[task]))
    better = [task for task in largest_first if changes[task] > 0]
    worse = [task for task in largest_first if changes[task] < 0]
    return Difference(mean=mean, tasks=len(changes), better=better, worse=worse)


def _task_means(tasks: Sequence[Task], scores: Scores) -> dict[Task, float]:
    """Return the mean of each task that has any value."""
    present = ([value for value in task if value is not None] for task in scores)
    return {task: fmean(values) for task, values in zip(tasks, present, strict=True) if values}
