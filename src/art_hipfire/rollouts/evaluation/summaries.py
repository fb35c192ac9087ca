"""From each rollout's scores to a checkpoint's summary."""

from collections.abc import Iterable
from statistics import fmean

from art_hipfire.rollouts.evaluation import statistics
from art_hipfire.runs.evaluations import MetricSummary, Scores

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
    means = [mean for mean in map(task_mean, scores) if mean is not None]
    known = [value for task in scores for value in task if value is not None]
    if rate:
        mean = statistics.rate_estimate(means, len(known))
    else:
        mean = statistics.bounded_mean_estimate(means, min(known), max(known))
    summary = MetricSummary(mean=mean, tasks=len(means), rollouts=len(known), threshold=threshold)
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


def task_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that a task has, or None if it has none."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
