"""The public loader: a run as it was at one moment, read without a lock and without writing anything."""

import logging
import math
import operator
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from art_hipfire.runs import tables
from art_hipfire.runs.evaluations import StoredEvaluation, evaluation_files, read_evaluation
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.history import Row, row_stamp, splits_with_rollouts
from art_hipfire.runs.trajectories import StoredTrajectory, group_tasks, read_groups

_log = logging.getLogger("art_hipfire")

Steps = int | Iterable[int] | None


@dataclass(frozen=True, kw_only=True)
class LoggedTrajectory(StoredTrajectory):
    """A stored rollout with its place in the run. One that raised has an `exception`, and no reward."""

    step: int
    split: str
    group: int  # counted through all of the split's files at this step, as in the viewer
    member: int
    group_details: dict[str, Any] = field(default_factory=dict)

    @property
    def total_reward(self) -> float | None:
        """The final reward plus the turns' own, which is what the history averages."""
        return tables.total_reward(self.reward, self.turn_rewards)


@dataclass(frozen=True)
class _LoggedFile:
    step: int
    split: str
    part: int
    path: Path


class RunSnapshot:
    """What a run had stored when it was loaded. Load it again to see later steps.

    `description` is its model.json, and `checkpoints` lists the steps that had one.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.folder = run.folder
        self.description = run.description()
        self._unchanged = math.inf
        while True:  # A rewind in the middle of this would leave rows without their rollouts.
            self._generation = _generation(run)
            self._list_contents()
            if _generation(run) == self._generation:
                break
        if self._damaged:
            _log.warning("%d damaged lines are passed over: %s", len(self._damaged), self._damaged[0])
        missing = _calls(self._rows).keys() - {(file.step, file.split) for file in self._files}
        if missing:
            step, split = min(missing)
            _log.warning(
                "%s lacks %d files of logged rollouts, the first of step %d in the split %r",
                self.folder,
                len(missing),
                step,
                split,
            )

    def __repr__(self) -> str:
        return f"<RunSnapshot of {self.folder} at step {self.step}>"

    @property
    def step(self) -> int:
        """The latest step that has been saved and logged. `checkpoints` may already list a later one."""
        saved = max(self.checkpoints, default=math.inf)  # A model that only logs has no checkpoint.
        return max((row["step"] for row in self._rows if row["step"] <= saved), default=0)

    @property
    def splits(self) -> list[str]:
        """The splits that have trajectories."""
        return sorted({file.split for file in self._files})

    def history(self) -> list[Row]:
        """Return a row for each call to `log`, in order."""
        return [dict(row) for row in self._rows]

    def history_table(self) -> pa.Table:
        """Return a row for each step and a column for each metric, with the last value that was logged."""
        return tables.history_table(self._rows)

    def trajectories(self, split: str | None = None, steps: Steps = None) -> Iterator[LoggedTrajectory]:
        """Yield the rollouts by step and split, with every turn's tokens. One file is in memory at a time."""
        return self._read_trajectories(self._select(split, steps))

    def trajectories_table(
        self, split: str | None = None, steps: Steps = None, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """Return a row for each rollout, without its tokens. If `columns` names some, only those are read."""
        parts = []
        group_counts: Counter[tuple[int, str]] = Counter()
        for file in self._select(split, steps):
            place = (file.step, file.split)
            with self._unless_rewound(file.step):
                table, groups = tables.file_table(file.path, *place, group_counts[place], columns)
            parts.append(table)
            group_counts[place] += groups
        return tables.join_files(parts, columns)

    def evaluations(self) -> list[StoredEvaluation]:
        """Return what each call to `evaluate` found, in the order of their highest steps."""
        found = []
        for file, step in self._evaluations.items():
            with self._unless_rewound(step):
                found.append(read_evaluation(file))
        return found

    def evaluations_table(self) -> pa.Table:
        """Return a row for each figure of each evaluation, with its confidence interval."""
        return tables.evaluations_table(self.evaluations())

    def _list_contents(self) -> None:
        """Read in the opposite order to that of writing, so that whatever is listed has what it refers to."""
        run = self._run
        limit = run.step_limit()
        self._evaluations = {file: step for file, step in evaluation_files(run).items() if step <= limit}
        last_row_time = max(_modified(run.history_file), _modified(run.backup_of(run.history_file)))
        self._damaged: list[str] = []
        self._rows = [row for row in run.history(self._damaged) if row["step"] <= limit]
        self._files = [file for file in _logged_files(run, self._rows, last_row_time) if file.step <= limit]
        self.checkpoints = run.steps()

    def _select(self, split: str | None, steps: Steps) -> list[_LoggedFile]:
        if split is not None and self._files and split not in self.splits:
            raise ValueError(f"{self.folder} has no split {split!r}; it has {', '.join(self.splits)}")
        files = [file for file in self._files if split in (None, file.split)]
        if steps is None:
            return files
        if not isinstance(steps, Iterable):
            steps = [steps]
        wanted = steps if isinstance(steps, range) else set(map(operator.index, steps))
        return [file for file in files if file.step in wanted]

    def _read_trajectories(self, files: list[_LoggedFile]) -> Iterator[LoggedTrajectory]:
        group_counts: Counter[tuple[int, str]] = Counter()
        for file in files:
            with self._unless_rewound(file.step):
                groups = read_groups(file.path)
            for index, group in enumerate(groups, start=group_counts[file.step, file.split]):
                for member, (stored, task) in enumerate(zip(group.members, group_tasks(group), strict=True)):
                    yield LoggedTrajectory(
                        **vars(replace(stored, task=task)),
                        step=file.step,
                        split=file.split,
                        group=index,
                        member=member,
                        group_details=group.details,
                    )
            group_counts[file.step, file.split] += len(groups)

    @contextmanager
    def _unless_rewound(self, step: int) -> Generator[None]:
        """Raise if the block has read a step that is no longer the one which was loaded."""
        try:
            yield
        finally:
            if step > self._last_unchanged_step():
                raise RunError(f"{self.folder} has been rewound since it was loaded; load it again")

    def _last_unchanged_step(self) -> float:
        """Return the last step that no rewind has touched. The history is read only after one."""
        generation = _generation(self._run)
        if generation != self._generation:
            present = set(map(row_stamp, self._run.history(damaged=[])))
            lost = [row["step"] for row in self._rows if row_stamp(row) not in present]
            self._unchanged = min(min(lost, default=math.inf) - 1, self._run.step_limit())
            self._generation = generation
        return self._unchanged


def _generation(run: Run) -> tuple[Any, ...]:
    """Return a value that changes with each rewind or repair, and not as the run trains."""
    # A rewind replaces the history's file, which shows even after the discarded steps have been deleted.
    inode = run.history_file.stat().st_ino if run.history_file.exists() else None
    return run.step_limit(), inode, sorted(run.folder.glob("discarded/*"))


def _calls(rows: Sequence[Row]) -> Counter[tuple[int, str]]:
    """Count the calls to `log` that stored rollouts, by step and split."""
    return Counter((row["step"], split) for row in rows for split in splits_with_rollouts(row))


def _logged_files(run: Run, rows: Sequence[Row], last_row_time: int) -> list[_LoggedFile]:
    """List the trajectory files, except those of a call to `log` whose row is not in `rows` yet."""
    present = [
        _LoggedFile(step, unquote(path.parent.name), part, path)
        for path, (step, part) in run.trajectory_places().items()
    ]
    unmatched_rows = _calls(rows)
    files = []
    for file in sorted(present, key=lambda file: (file.step, file.split, file.part)):
        # An older file without a row is no call under way: its row was damaged, or its script was killed.
        if unmatched_rows[file.step, file.split] > 0 or _modified(file.path) < last_row_time:
            files.append(file)
        unmatched_rows[file.step, file.split] -= 1
    return files


def _modified(path: Path) -> int:
    """Return when the file was last written, in nanoseconds, or 0 if it is not there."""
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
