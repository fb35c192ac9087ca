"""Writing a run, under a lock that the system releases when the process dies."""

import json
import math
import os
import shutil
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from art_hipfire.runs.files import FORMAT_VERSION, RunError, discard, staged, sweep, write_json, writing
from art_hipfire.runs.folder import Checkpoint, Run


class RunWriter:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._lock = FileLock(run.folder / ".lock", thread_local=False)
        self._logged: set[Path] = set()
        with writing(run.folder):
            run.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise RunError(
                    f"{run.folder} is open in another backend or process; close that, or use another run name"
                ) from None
            sweep(run.folder)
            _drop_torn_line(run.history_file)

    def close(self) -> None:
        self._lock.release()

    def describe(self, description: dict[str, Any]) -> None:
        with staged(self.run.description_file) as stage:
            write_json(stage, description | {"created_at": datetime.now(UTC).isoformat()})

    @contextmanager
    def new_checkpoint(self, step: int) -> Generator[Path]:
        """An empty folder to fill, which becomes the step's checkpoint if the block ends without an error."""
        with staged(self.run.checkpoint_folder(step)) as stage:
            stage.mkdir()
            yield stage

    def delete_checkpoints(self, metric: str) -> None:
        """Keeps the latest checkpoint and the one whose last logged `metric` is highest."""
        steps = self.run.steps()
        scores = {row["step"]: row[metric] for row in self.run.history() if row.get(metric) is not None}
        scored = [step for step in reversed(steps) if step in scores]
        keep = {*steps[-1:], max(scored, key=scores.__getitem__, default=None)}
        for step in set(steps) - keep:
            discard(self.run.checkpoint_folder(step))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {"step": step, "recorded_at": datetime.now(UTC).isoformat(), "format_version": FORMAT_VERSION}
        line = json.dumps(row | finite(metrics) | row) + "\n"
        path = self.run.history_file
        with writing(path):
            try:
                with path.open("ab") as file:
                    file.write(line.encode())
            except OSError:
                _drop_torn_line(path)
                raise

    def log_trajectories(self, split: str, step: int, groups: Sequence[Any]) -> None:
        """Adds to what this writer stored for the split and step, and replaces what an earlier one did."""
        from art_hipfire.runs.trajectories import read_groups, write_groups

        path = self.run.trajectories_file(split, step)
        earlier = read_groups(path) if path in self._logged and path.exists() else []
        with staged(path) as stage:
            write_groups(stage, [*earlier, *groups])
        self._logged.add(path)


def seal(folder: Path, step: int, version: int, position: Any, details: dict[str, Any]) -> None:
    """Writes the record that a checkpoint keeps beside its tensors."""
    write_json(folder / "state.json", {"step": step, "version": version, "position": position} | details)


def carry_over(source: Checkpoint, folder: Path) -> None:
    """Gives a step that changed nothing the tensors of the one before, at no cost in space where possible."""
    for file in source.folder.iterdir():
        if file.is_file() and file.name != "state.json":
            try:
                os.link(file, folder / file.name)
            except OSError:
                shutil.copyfile(file, folder / file.name)


def finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity, so they are stored as null."""
    return {key: float(value) if math.isfinite(value) else None for key, value in metrics.items()}


def _drop_torn_line(path: Path) -> None:
    if path.exists() and not (data := path.read_bytes()).endswith(b"\n"):
        os.truncate(path, data.rfind(b"\n") + 1)
