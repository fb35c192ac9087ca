"""The paired differences between two checkpoints, with intervals that allow for failed rollouts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from art_hipfire.rollouts.evaluation import statistics
from art_hipfire.rollouts.evaluation.summaries import FAILURE_RATE, is_rate, task_mean
from art_hipfire.runs.evaluations import CheckpointResult, Comparison, Difference, Estimate


@dataclass(frozen=True)
class _Pair:
    """One metric of two rollouts that had the same task and noise."""

    old: float | None
    new: float | None
    old_failed: bool  # whether the value is missing because the rollout raised or has no reward
    new_failed: bool

    def filled(self, old: float, new: float) -> "_Pair":
        """Give a value to a side that failed while the other did not."""
        if self.old_failed == self.new_failed:
            return self
        return _Pair(old if self.old_failed else self.old, new if self.new_failed else self.new, False, False)


def compare(
    before: CheckpointResult,
    after: CheckpointResult,
    tasks: tuple[Sequence[str | None], Sequence[str]],
    *,
    same_weights: bool = False,
) -> Comparison:
    """Compare each metric on the tasks that both sides have. `tasks` has the ids of each side."""
    old_places = {task: index for index, task in enumerate(tasks[0])}
    places = {task: (old_places[task], index) for index, task in enumerate(tasks[1]) if task in old_places}
    metrics = {}
    for name in (name for name in before.scores if name in after.scores):
        pairs = {task: _pairs(before, after, name, *place) for task, place in places.items()}
        rate = is_rate(name, before.scores[name], after.scores[name])
        if difference := _difference(pairs, rate=rate, same_weights=same_weights):
            metrics[name] = difference
    return Comparison(before=before.label, after=after.label, metrics=metrics)


def _pairs(before: CheckpointResult, after: CheckpointResult, name: str, old: int, new: int) -> list[_Pair]:
    """Pair the samples of one task, which is at the index `old` in `before` and `new` in `after`."""

    def failures(result: CheckpointResult, task: int) -> list[bool]:
        samples = zip(result.scores[name][task], result.scores[FAILURE_RATE][task], strict=True)
        return [value is None and (bool(raised) or name == "reward") for value, raised in samples]

    columns = before.scores[name][old], after.scores[name][new], failures(before, old), failures(after, new)
    return [_Pair(*row) for row in zip(*columns, strict=True)]


def _difference(tasks: Mapping[str, list[_Pair]], *, rate: bool, same_weights: bool) -> Difference | None:
    """Estimate the change, or return None if no task has a value on both sides.

    A failed rollout might have had any value. So the interval also covers the changes in which the failures
    on one side have the lowest value seen and those on the other the highest, and a task counts as better or
    worse only if it is so in both cases.
    """
    changes = _changes(tasks.items())
    if not changes:
        return None
    pairs = [pair for task in tasks.values() for pair in task]
    samples = len(pairs) // len(tasks)
    rises = [pair.new - pair.old for pair in pairs if pair.old is not None and pair.new is not None]

    def estimate(by_task: Mapping[str, float]) -> Estimate:
        values = list(by_task.values())
        if rate:
            return statistics.rate_change_estimate(values, samples)
        return statistics.bounded_mean_estimate(values, min(rises + values), max(rises + values))

    def changes_if(old: float, new: float) -> dict[str, float]:
        return _changes((task, [pair.filled(old, new) for pair in own]) for task, own in tasks.items())

    mean = estimate(changes)
    least = changes
    most = changes
    half_failed = sum(pair.old_failed != pair.new_failed for pair in pairs)
    if half_failed:
        seen = [0, 1] if rate else [x for pair in pairs for x in (pair.old, pair.new) if x is not None]
        least = changes_if(old=max(seen), new=min(seen))
        most = changes_if(old=min(seen), new=max(seen))
        mean = _widened(mean, [estimate(least), estimate(most)])
    elif same_weights and not any(changes.values()):  # No other task could show a difference either.
        mean = Estimate(value=0, low=0, high=0)
    largest_first = sorted(changes, key=lambda task: -abs(changes[task]))
    return Difference(
        mean=mean,
        tasks=len(changes),
        better=[task for task in largest_first if least[task] > 0],
        worse=[task for task in largest_first if most[task] < 0],
        half_failed_pairs=half_failed,
    )


def _changes(tasks: Iterable[tuple[str, list[_Pair]]]) -> dict[str, float]:
    """Return how much the mean rose, for each task that has a value on both sides."""
    changes = {}
    for task, pairs in tasks:
        old = task_mean(pair.old for pair in pairs)
        new = task_mean(pair.new for pair in pairs)
        if old is not None and new is not None:
            changes[task] = new - old
    return changes


def _widened(mean: Estimate, extremes: Sequence[Estimate]) -> Estimate:
    """Stretch an interval over the others. If none of them has bounds, neither has the result."""
    estimates = [mean, *extremes]
    if all(one.low is None for one in estimates):
        return mean
    ends = [end for one in estimates for end in (one.value, one.low, one.high) if end is not None]
    return Estimate(value=mean.value, low=min(ends), high=max(ends))
