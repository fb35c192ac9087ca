"""Pairs a task's rollouts at two steps, and finds the first token at which each pair parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path

import numpy as np

from art_hipfire.models.tokens import common_prefix
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import StoredTrajectory, group_tasks, read_groups
from art_hipfire.viewer.conversation import Json
from art_hipfire.viewer.damage import first_groups, note_damage
from art_hipfire.viewer.files import FileStamp, file_stamp
from art_hipfire.viewer.rollouts import files_by_split, outcome
from hipfire_adapters.history.observation import Observation


@dataclass(frozen=True)
class _PlacedRollout:
    """One rollout of the task, with its place on its step's page."""

    group: int
    rollout: int
    member: StoredTrajectory

    @property
    def seed(self) -> int | None:
        """The seed of its first turn, which decides that turn's noise."""
        return self.member.observations[0].params.seed if self.member.observations else None


def pair_rollouts(run: Run, task: str, left: tuple[int, str], right: tuple[int, str]) -> Json:
    """Pair the task's rollouts at two places, each a step and a split.

    Rollouts that began with the same seed are a pair. The others are paired in their order.
    """
    problems: list[str] = []
    unpaired = _attempts(run, task, *right, problems)
    pairs: list[tuple[_PlacedRollout | None, _PlacedRollout | None]] = []
    rest = []
    for attempt in _attempts(run, task, *left, problems):
        twin = next((at for at, other in enumerate(unpaired) if _same_seed(attempt, other)), None)
        if twin is None:
            rest.append(attempt)
        else:
            pairs.append((attempt, unpaired.pop(twin)))
    pairs += zip_longest(rest, unpaired)
    return {"pairs": [_describe(*pair) for pair in pairs], "problems": list(dict.fromkeys(problems))}


def first_difference(left: Sequence[Observation], right: Sequence[Observation]) -> Json | None:
    """Return the turn, the part and the index in that part of the first token that differs, if any.

    The part is "prompt", "sample", or "turn" if one rollout has no such turn.
    """
    for index, (ours, theirs) in enumerate(zip(left, right, strict=False)):
        parts = {"prompt": (ours.prompt_ids, theirs.prompt_ids), "sample": (ours.ids, theirs.ids)}
        for part, (first, second) in parts.items():
            if first != second:
                shared = common_prefix(np.array(first, np.int32), np.array(second, np.int32))
                return {"turn": index, "part": part, "index": shared}
    if len(left) != len(right):
        return {"turn": min(len(left), len(right)), "part": "turn", "index": 0}
    return None


def _describe(left: _PlacedRollout | None, right: _PlacedRollout | None) -> Json:
    sides = [
        side and {"group": side.group, "rollout": side.rollout} | outcome(side.member)
        for side in (left, right)
    ]
    if left is None or right is None:
        return {"sides": sides, "same_seed": False, "parting": None}
    parting = first_difference(left.member.observations, right.member.observations)
    return {"sides": sides, "same_seed": _same_seed(left, right), "parting": parting}


def _same_seed(left: _PlacedRollout, right: _PlacedRollout) -> bool:
    return left.seed is not None and left.seed == right.seed


def _attempts(run: Run, task: str, step: int, split: str, problems: list[str]) -> list[_PlacedRollout]:
    attempts = []
    for path, first_group in first_groups(files_by_split(run, step).get(split, ()), problems).items():
        try:
            own = _in_file(path, file_stamp(path), task)
        except RunError as error:
            problems.append(note_damage(path, error))
            continue
        attempts += [_PlacedRollout(first_group + one.group, one.rollout, one.member) for one in own]
    return attempts


@lru_cache(16)
def _in_file(path: Path, _: FileStamp, task: str) -> list[_PlacedRollout]:
    """Return a file's rollouts of the task."""
    return [
        _PlacedRollout(index, place, group.members[place])
        for index, group in enumerate(read_groups(path))
        for place, own in enumerate(group_tasks(group))
        if own == task
    ]
