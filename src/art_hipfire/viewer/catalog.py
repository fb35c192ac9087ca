"""The runs under a folder. A name from the page is looked up among them, and never joined to a path."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from art_hipfire.common.numbers import finite_number
from art_hipfire.runs.files import RunError, is_staging
from art_hipfire.runs.folder import Run
from art_hipfire.runs.history import Row
from art_hipfire.viewer.damage import read_description
from art_hipfire.viewer.files import FileStamp, file_stamp

_RUN_FOLDERS = ("", "*/", "models/*/", "*/models/*/", ".art/*/models/*/")
_RUN_FILES = ("model.json", "history.jsonl")  # Either marks a run, since the other may be lost.


class NotFoundError(Exception):
    """The page asked for something that is not stored."""


class RunCatalog:
    """Finds the runs under `root` anew on each call, so that new runs appear."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def run(self, name: str) -> Run:
        """Return the run whose folder has this path relative to the root."""
        run = self._runs().get(name)
        if run is None:
            raise NotFoundError(f"There is no run {name!r} under {self._root}.")
        return run

    def summaries(self) -> list[dict[str, Any]]:
        """Return each run's entry in the sidebar."""
        return [{"id": name} | _summary(run, run_stamp(run)) for name, run in self._runs().items()]

    def _runs(self) -> dict[str, Run]:
        files = (self._root.glob(folder + name) for folder in _RUN_FOLDERS for name in _RUN_FILES)
        folders = {file.parent.relative_to(self._root): file.parent for found in files for file in found}
        return {
            name.as_posix(): Run(folders[name])
            for name in sorted(folders)
            if not is_staging(name)  # That is an unfinished fork.
        }


def run_stamp(run: Run) -> tuple[FileStamp, ...]:
    """Return a value that changes when a run logs, saves or loses a checkpoint, or is evaluated."""
    parts = (run.history_file, run.description_file, run.rewind_file)
    folders = (run.folder / "checkpoints", run.folder / "evaluations", *run.folder.glob("trajectories/*"))
    return tuple(map(file_stamp, (*parts, *sorted(folders))))


def last_kept_step(run: Run, rows: list[Row]) -> int | None:
    """Return the latest checkpoint's step, if the rows have later steps whose checkpoints were taken away."""
    latest = max(run.steps(), default=None)
    rewound = latest is not None and any(row["step"] > latest and "trained/updates" in row for row in rows)
    return latest if rewound else None


def without_superseded(rows: list[Row]) -> list[Row]:
    """Drop the rows of steps that were later trained again, which format version 1 left in the history."""
    kept: list[Row] = []
    trained = -1
    for row in rows:
        if "trained/updates" in row:
            if row["step"] < trained:
                kept = [earlier for earlier in kept if earlier["step"] < row["step"]]
            trained = row["step"]
        kept.append(row)
    return kept


@lru_cache(4096)
def _summary(run: Run, stamp: tuple[FileStamp, ...]) -> dict[str, Any]:
    summary = {
        "name": run.folder.name,
        "project": run.folder.parent.parent.name if run.folder.parent.name == "models" else "",
        "stamp": str(stamp),
        "updated": max(stamp)[0] / 1e9,
    }
    try:
        description, problem = read_description(run)
        logged = run.recent_history()
    except (RunError, OSError) as error:
        return summary | {"error": str(error)}
    kept = last_kept_step(run, logged)
    rows = [row for row in without_superseded(logged) if kept is None or row["step"] <= kept]
    rewards = [reward for row in rows if (reward := finite_number(row.get("train/reward"))) is not None]
    return summary | {
        "name": str(description.get("run_name") or summary["name"]),
        "project": str(description.get("project", summary["project"])),
        "step": max((row["step"] for row in rows), default=kept or 0),
        "reward": rewards[-1] if rewards else None,
        "problem": problem,
    }
