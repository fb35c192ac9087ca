"""Writing a run, under a lock that the system releases when the process dies."""

import json
import logging
import math
import os
import shutil
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from art_hipfire.runs.files import (
    FORMAT_VERSION,
    RunError,
    discard,
    read_json,
    staged,
    sweep,
    write_json,
    writing,
)
from art_hipfire.runs.folder import Checkpoint, Run
from art_hipfire.runs.trajectories import StoredGroup, read_groups, write_groups

_log = logging.getLogger("art_hipfire")


class RunWriter:
    def __init__(self, run: Run, logged: set[Path] | None = None) -> None:
        """`logged` carries on from an earlier writer: the trajectory files to add to, and not to replace."""
        self.run = run
        self.software: dict[str, str] | None = None  # that samples what is logged; a resume may change it
        self._lock = FileLock(run.folder / ".lock", thread_local=False)
        self._logged = set() if logged is None else logged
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

    def delete_checkpoints(self, metric: str, recent: int = 1) -> None:
        """Keeps the `recent` latest, the KL reference, and the one whose last logged `metric` is highest."""
        if not (steps := self.run.steps()):
            return
        settings = read_json(self.run.checkpoint_folder(steps[-1]) / "state.json").get("settings", {})
        scores = {row["step"]: row[metric] for row in self.run.history() if row.get(metric) is not None}
        scored = [step for step in reversed(steps) if step in scores]
        best = max(scored, key=scores.__getitem__, default=None)
        doomed = set(steps[:-recent]) - {best, settings.get("kl_penalty_reference_step")}
        if doomed and best is None:
            _log.warning("No checkpoint has a logged %s, so none is kept as the best", metric)
        for step in doomed:
            discard(self.run.checkpoint_folder(step))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {"step": step, "recorded_at": datetime.now(UTC).isoformat(), "format_version": FORMAT_VERSION}
        line = json.dumps(row | finite(metrics) | row) + "\n"
        path = self.run.history_file
        with writing(path):
            try:
                with path.open("ab") as file:
                    file.write(line.encode())
                    file.flush()
                    os.fsync(file.fileno())  # or a power cut could leave a hole above later rows
            except OSError:
                _drop_torn_line(path)
                raise

    def log_trajectories(self, split: str, step: int, groups: Sequence[StoredGroup]) -> None:
        """Adds to what this writer stored for the split and step, and replaces what an earlier one did."""
        path = self.run.trajectories_file(split, step)
        earlier = read_groups(path) if path in self._logged and path.exists() else []
        with staged(path) as stage:
            write_groups(stage, [*earlier, *groups], self.software)
        self._logged.add(path)

    def keep_spare(self, step: int, metrics: Mapping[str, float], groups: Sequence[StoredGroup]) -> None:
        """Holds what the step about to be saved would log, in case the script never gets to that."""
        with staged(self.run.spare_folder) as stage:
            stage.mkdir()
            write_json(stage / "row.json", {"step": step, "metrics": finite(metrics)})
            if groups:
                write_groups(stage / "groups.parquet", groups, self.software)
            if self.run.spare_folder.exists():
                discard(self.run.spare_folder)

    def recover_spare(self) -> tuple[int, dict[str, float]] | None:
        """If the latest step was never logged, puts its trajectories in place and gives its row to log."""
        if not self.run.spare_folder.exists():
            return None
        spare = read_json(self.run.spare_folder / "row.json")
        step, rows = spare["step"], self.run.history()
        if self.run.steps()[-1:] != [step] or any(r["step"] == step and "trained/updates" in r for r in rows):
            return None
        source, target = self.run.spare_folder / "groups.parquet", self.run.trajectories_file("train", step)
        if source.exists() and not target.exists():
            with staged(target) as stage:
                shutil.copyfile(source, stage)
        return step, {key: math.nan if value is None else value for key, value in spare["metrics"].items()}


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
