"""A run's folder. Anyone may read it at any time; `writer` is for the one process that holds its lock."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from art_hipfire.runs.files import RunError, check_version, read_json, safe_name

_RECENT_BYTES = 1 << 16


@dataclass(frozen=True)
class Checkpoint:
    """`step` counts calls to train. `version` is the step at which the weights last changed."""

    folder: Path
    step: int
    version: int
    position: Any = None  # whatever the script gave to `train` to find its place in the data


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def at(cls, path: str | Path, project: str, name: str) -> Self:
        root = Path(path).expanduser().absolute()
        return cls(root / safe_name(project, "project") / "models" / safe_name(name, "run name"))

    @classmethod
    def find(cls, path: str | Path) -> list[Self]:
        """The runs under a backend's path or a project's folder, or the one run that `path` is."""
        depths = ("model.json", "*/model.json", "models/*/model.json", "*/models/*/model.json")
        return [cls(file.parent) for depth in depths for file in sorted(Path(path).glob(depth))]

    @property
    def description_file(self) -> Path:
        return self.folder / "model.json"

    @property
    def history_file(self) -> Path:
        return self.folder / "history.jsonl"

    @property
    def spare_folder(self) -> Path:
        return self.folder / ".spare"

    def checkpoint_folder(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"{step:04d}"

    def trajectories_file(self, split: str, step: int) -> Path:
        return self.folder / "trajectories" / safe_name(split, "split") / f"{step:04d}.parquet"

    def description(self) -> dict[str, Any]:
        return read_json(self.description_file)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        names = (path.name for path in self.folder.glob("checkpoints/*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def checkpoint(self, step: int) -> Checkpoint:
        folder = self.checkpoint_folder(step)
        if not folder.is_dir():
            raise RunError(f"{self.folder} has no checkpoint of step {step}")
        state = read_json(folder / "state.json")
        return Checkpoint(folder, step, state["version"], state["position"])

    def checkpoint_of(self, version: int) -> Checkpoint:
        """A checkpoint with that version's weights: its own, or that of a later step that changed nothing."""
        step = next((step for step in self.steps() if step >= version), None)
        if step is None or (found := self.checkpoint(step)).version != version:
            raise RunError(f"{self.folder} no longer has the weights of step {version}")
        return found

    def trajectory_files(self, step: int) -> list[Path]:
        return sorted(self.folder.glob(f"trajectories/*/{step:04d}.parquet"))

    def logged_steps(self) -> set[int]:
        """The steps that have trajectories, in any split."""
        names = (path.stem for path in self.folder.glob("trajectories/*/*.parquet"))
        return {int(name) for name in names if name.isdecimal()}

    def history(self, damaged: list[str] | None = None) -> list[dict[str, Any]]:
        """The logged rows in order. A last line without its end is still being written, or never was.

        A line that cannot be read is an error, unless there is a list `damaged` to note it in.
        """
        rows = []
        for number, line in enumerate(self._history_lines(), start=1):
            try:
                if line.strip():
                    rows.append(_row(line, f"{self.history_file}:{number}"))
            except RunError as error:
                if damaged is None:
                    raise
                damaged.append(str(error))
        return rows

    def recent_history(self) -> list[dict[str, Any]]:
        """The last rows that can be read, at a cost that does not grow with the run."""
        rows = []
        for line in self._history_lines(_RECENT_BYTES):
            with suppress(RunError):
                rows.append(_row(line, ""))
        return rows

    def _history_lines(self, last_bytes: int | None = None) -> list[bytes]:
        if not self.history_file.exists():
            return []
        with self.history_file.open("rb") as file:
            if last_bytes:
                file.seek(max(0, self.history_file.stat().st_size - last_bytes))
            return file.read().split(b"\n")[:-1]


def _row(line: bytes, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise RunError(f"{place}: not JSON: {error}") from error
    check_version(row.get("format_version") if isinstance(row, dict) else None, place)
    return row
