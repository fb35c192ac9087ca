"""What `model.log` writes: a row of means, and the trajectories behind it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from art_hipfire.common.numbers import finite_number
from art_hipfire.rollouts.groups import PydanticException, TrajectoryGroup
from art_hipfire.rollouts.trajectories import Trajectory
from art_hipfire.runs.tasks import task_id
from art_hipfire.runs.trackers import Tracker, open_tracker
from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory
from art_hipfire.runs.writer import RunWriter


class Journal:
    """Logs one run to its folder, and to trackers such as W&B."""

    def __init__(self, writer: RunWriter) -> None:
        self.writer = writer
        self._trackers: list[Tracker] = []

    def start(self, description: dict[str, Any], trackers: Iterable[str], entity: str | None) -> None:
        """Describes a new run, opens the trackers, and logs a step that was saved but never logged."""
        run = self.writer.run
        if not run.description_file.exists():
            self.writer.describe(description)
        run.description()  # refuses a folder that another program, or a later version, wrote
        for name in trackers:
            self._trackers.append(open_tracker(name, run, entity))
        if unlogged := self.writer.recover():
            self._write(*unlogged)

    def log(
        self, groups: Sequence[TrajectoryGroup], split: str, step: int, metrics: Mapping[str, Any]
    ) -> None:
        """Writes one row of the history, and the groups' trajectories."""
        row = _row(groups, split, metrics)
        if not groups:
            self._write(step, row)
            return
        stored = [_stored_group(group) for group in groups]
        self.writer.log_trajectories(split, step, stored, lambda: self._write(step, row))

    def log_samples(
        self,
        tasks: Mapping[str, Sequence[Trajectory | Exception]],
        split: str,
        step: int,
        metrics: Mapping[str, float],
    ) -> Path:
        """Like `log`, with a group for each task id in which failures keep their place. Returns the file."""
        row = _row([TrajectoryGroup(samples) for samples in tasks.values()], split, metrics)
        stored = [
            StoredGroup(
                [
                    replace(_stored_group(TrajectoryGroup([sample])).members[0], task=task)
                    for sample in samples
                ],
                _stored_group(TrajectoryGroup()).details,
            )
            for task, samples in tasks.items()
        ]
        return self.writer.log_trajectories(split, step, stored, lambda: self._write(step, row))

    def keep_spare(self, groups: Sequence[TrajectoryGroup], step: int, metrics: Mapping[str, float]) -> None:
        """Keeps what `log` would write for a step, in case the script stops between training and logging."""
        stored = [_stored_group(group) for group in groups]
        self.writer.keep_spare(step, _row(groups, "train", metrics), stored)

    def close(self) -> None:
        """Ends the trackers' runs, and frees the run's lock."""
        try:
            for tracker in self._trackers:
                tracker.close()
        finally:
            self.writer.close()

    def _write(self, step: int, row: Mapping[str, float]) -> None:
        self.writer.log(step, row)
        measured = {key: value for key, value in row.items() if math.isfinite(value)}
        for tracker in self._trackers:
            tracker.log(step, measured)


def as_groups(items: Iterable[Any] | None) -> list[TrajectoryGroup]:
    """Each group or list in `items` is one group. Loose trajectories and exceptions make one more."""
    given = [items] if isinstance(items, Trajectory | TrajectoryGroup) else list(items or ())
    groups = [item for item in given if isinstance(item, TrajectoryGroup | list)]
    loose = [item for item in given if not isinstance(item, TrajectoryGroup | list)]
    if loose:
        groups.append(loose)
    return [TrajectoryGroup(group) if isinstance(group, list) else group for group in groups]


def _row(groups: Sequence[TrajectoryGroup], split: str, metrics: Mapping[str, Any]) -> dict[str, float]:
    """A key of `metrics` goes under the split unless it has a slash of its own."""
    row = {f"{split}/{key}": value for key, value in _summary(groups).items()}
    for key, value in metrics.items():
        try:
            row[key if "/" in key else f"{split}/{key}"] = float(value)
        except (TypeError, ValueError):
            raise TypeError(f"the metric {key!r} must be a number, not {value!r}") from None
    return row


def _summary(groups: Sequence[TrajectoryGroup]) -> dict[str, float]:
    """Means of the values that are finite numbers."""
    values: defaultdict[str, list[Any]] = defaultdict(list)
    for group in groups:
        for key, value in group.metrics.items():
            values[key].append(value)
        for trajectory in group:
            length = sum(len(turn.ids) for turn in trajectory._turns() if turn) or None
            own = {"completion_tokens": length} | trajectory.metrics | {"reward": trajectory._total_reward()}
            for key, value in own.items():
                values[key].append(value)
        if rewards := _finite(trajectory._total_reward() for trajectory in group):
            values["reward_std_dev"].append(pstdev(rewards))
        values["exception_rate"] += [0] * len(group) + [1] * len(group.exceptions)
    finite = {key: _finite(given) for key, given in values.items()}
    return {key: fmean(numbers) for key, numbers in finite.items() if numbers}


def _finite(values: Iterable[Any]) -> list[float]:
    return [number for number in map(finite_number, values) if number is not None]


def _stored_group(group: TrajectoryGroup) -> StoredGroup:
    failures = [_stored_failure(error) for error in group.exceptions]
    details = {"metadata": group.metadata, "metrics": group.metrics, "logs": group.logs}
    return StoredGroup([*(_stored_trajectory(trajectory, group) for trajectory in group), *failures], details)


def _stored_failure(error: PydanticException) -> StoredTrajectory:
    """The exception, with the conversation as far as it was sampled."""
    partial = error._partial_trajectory()
    return StoredTrajectory(
        messages=partial.messages(),
        tools=partial._tools(),
        exception=error.model_dump(),
        observations=tuple(partial._recorded_turns()),
    )


def _stored_trajectory(trajectory: Trajectory, group: TrajectoryGroup) -> StoredTrajectory:
    try:
        turn_rewards = trajectory._rewards_by_turn()
    except TypeError:  # `turn_rewards` is no list, which training reports
        turn_rewards = []
    return StoredTrajectory(
        reward=finite_number(trajectory.reward),
        advantage=trajectory._advantage,
        skipped=trajectory._skipped,
        messages=trajectory.messages(),
        tools=trajectory._tools(),
        additional_histories=[
            {"messages": history.messages(), "tools": history.tools}
            for history in trajectory.additional_histories
        ],
        metrics={key: finite_number(value) for key, value in trajectory.metrics.items()},
        metadata=trajectory.metadata,
        logs=trajectory.logs,
        observations=tuple(trajectory._recorded_turns()),
        turn_rewards=list(map(finite_number, turn_rewards)) if any(turn_rewards) else None,
        given_advantage=trajectory.advantage,
        turn_advantages=trajectory._turn_advantages,
        teacher_context=trajectory.teacher_context,
        task=task_id(trajectory._opening(), trajectory.metadata, group.metadata),
    )
