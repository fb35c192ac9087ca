"""Reading a run's folder, which needs no lock. `writer` is for the one process that holds the lock."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from art_hipfire.runs.checksums import STATE_FILE, verify
from art_hipfire.runs.files import DamageError, RunError, is_staging, read_json, safe_name
from art_hipfire.runs.history import Row, read_rows, readable

_RECENT_BYTES = 1 << 16
_TRAJECTORY_FILE = re.compile(r"([0-9]+)(?:_([0-9]+))?\.parquet")


@dataclass(frozen=True)
class Checkpoint:
    """A saved step. `step` counts calls to train, and `version` is the last step that changed weights."""

    folder: Path
    step: int
    version: int
    position: Any = None  # whatever the script gave to `train` to find its place in the data


@dataclass(frozen=True)
class Run:
    """The folder of one model's run: where each file lies, and what it holds."""

    folder: Path

    @classmethod
    def at(cls, path: str | Path, project: str, name: str) -> Self:
        """Return the run of that project and name under a backend's path. It need not exist."""
        root = Path(path).expanduser().absolute()
        return cls(root / safe_name(project, "project") / "models" / safe_name(name, "run name"))

    @classmethod
    def find(cls, path: str | Path) -> list[Self]:
        """List the runs under a backend's path or a project's folder, or the one run at `path`."""
        depths = ("model.json", "*/model.json", "models/*/model.json", "*/models/*/model.json")
        folders = (file.parent for depth in depths for file in sorted(Path(path).glob(depth)))
        return [cls(folder) for folder in folders if not is_staging(folder)]  # That is an unfinished fork.

    @classmethod
    def one(cls, path: str | Path) -> Self:
        """Return the only run at or under `path`. If there are several, the error lists them."""
        folder = Path(path).expanduser()
        found = cls.find(folder) or cls.find(folder / ".art")
        if not found:
            raise RunError(
                f"{path} holds 0 runs; a run's folder is like .art/PROJECT/models/NAME, with a model.json"
            )
        if len(found) > 1:
            choices = "".join(f"\n  {run.folder}" for run in found)
            raise RunError(f"{path} holds {len(found)} runs; name one{choices}")
        return found[0]

    @property
    def description_file(self) -> Path:
        """The file that names the run, its base model and its config."""
        return self.folder / "model.json"

    @property
    def history_file(self) -> Path:
        """The file that has a row of metrics for each call to `log`."""
        return self.folder / "history.jsonl"

    @property
    def spare_folder(self) -> Path:
        """The folder with the latest step's row and rollouts, in case the script never logs them."""
        return self.folder / ".spare"

    @property
    def deleted_folder(self) -> Path:
        """The folder that keeps a deleted checkpoint's `tinker.json` until the service's copies go too."""
        return self.folder / ".deleted"

    @property
    def last_step_file(self) -> Path:
        """The file that names the last saved step, from which a resume learns of removed checkpoints."""
        return self.folder / ".backup" / "last_step.json"

    @property
    def rewind_file(self) -> Path:
        """The plan of a rewind. It exists only while the rewind is under way, or after it was killed."""
        return self.folder / ".rewind.json"

    def new_discarded_folder(self) -> Path:
        """Return a new path for what a rewind or a repair moves away."""
        return self.folder / "discarded" / datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")

    def backup_of(self, file: Path) -> Path:
        """Return the path of the backup of `description_file` or `history_file`."""
        return self.folder / ".backup" / f"{file.name}.bak"

    def checkpoint_folder(self, step: int) -> Path:
        """Return the path of a step's checkpoint, which need not exist."""
        return self.folder / "checkpoints" / f"{step:04d}"

    def trajectories_file(self, split: str, step: int, part: int = 0) -> Path:
        """Return the path of one `log` call's rollouts. `part` counts the calls at a split and step."""
        return self.folder / "trajectories" / safe_name(split, "split") / trajectory_file_name(step, part)

    def description(self) -> dict[str, Any]:
        """Read `model.json`."""
        return read_json(self.description_file)

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint, in order, without those that a rewind is moving."""
        limit = self.step_limit()
        names = (path.name for path in self.folder.glob("checkpoints/*"))
        return sorted(int(name) for name in names if name.isdecimal() and int(name) <= limit)

    def step_limit(self) -> float:
        """Return the step that an unfinished rewind goes back to, or infinity if there is none."""
        with suppress(DamageError, KeyError):
            return read_json(self.rewind_file)["step"]
        return math.inf

    def state(self, step: int) -> dict[str, Any]:
        """Read a checkpoint's `state.json`, without verifying its other files."""
        folder = self.checkpoint_folder(step)
        if not folder.is_dir():
            raise RunError(f"{self.folder} has no checkpoint of step {step}")
        state = read_json(folder / STATE_FILE)
        missing = {"version", "position", "software"} - state.keys()
        if missing:
            raise DamageError(f"{folder / STATE_FILE} is damaged: it lacks {min(missing)!r}")
        return state

    def checkpoint(self, step: int, *, optimizer: bool = False) -> Checkpoint:
        """Return a step's checkpoint after verifying its adapter, and if asked, its optimizer state."""
        folder = self.checkpoint_folder(step)
        state = self.state(step)
        verify(folder, state.get("checksums"), optimizer=optimizer)
        return Checkpoint(folder, step, state["version"], state["position"])

    def is_intact(self, step: int) -> bool:
        """Return whether training could resume from this step's checkpoint."""
        try:
            self.checkpoint(step, optimizer=True)
        except RunError:
            return False
        return True

    def checkpoint_of(self, version: int) -> Checkpoint:
        """Return a checkpoint with that version's weights: its own, or a later unchanged one."""
        step = next((step for step in self.steps() if step >= version), None)
        checkpoint = None if step is None else self.checkpoint(step)
        if checkpoint is None or checkpoint.version != version:
            raise RunError(f"{self.folder} no longer has the weights of step {version}")
        return checkpoint

    def trajectory_files(self, step: int, split: str | None = None) -> list[Path]:
        """List the step's files in one split or in all, each split in the order of logging."""
        folder = self.folder / "trajectories"
        if split is None:
            files = folder.glob(f"*/{step:04d}*.parquet")
        else:
            files = (folder / safe_name(split, "split")).glob(f"{step:04d}*.parquet")
        places = {file: place for file in files if (place := step_and_part(file)) and place[0] == step}
        return sorted(places, key=lambda file: (file.parent, places[file]))

    def logged_steps(self) -> set[int]:
        """Return the steps that have trajectories in any split."""
        return {step for step, _ in self.trajectory_places().values()}

    def trajectory_places(self) -> dict[Path, tuple[int, int]]:
        """Map every file of trajectories to its step and part."""
        files = self.folder.glob("trajectories/*/*.parquet")
        return {file: place for file in files if (place := step_and_part(file))}

    def history(self, damaged: list[str] | None = None) -> list[Row]:
        """Read the logged rows in order.

        An unreadable line raises `RunError`. If the list `damaged` is given, the error's text is appended to
        it instead.
        """
        rows = []
        for row in read_rows(self.history_file):
            if not isinstance(row, RunError):
                rows.append(row)
            elif damaged is None:
                raise row
            else:
                damaged.append(str(row))
        return rows

    def backup_history(self) -> list[Row]:
        """Read the history's backup, skipping unreadable lines."""
        return readable(read_rows(self.backup_of(self.history_file)))

    def recent_history(self) -> list[Row]:
        """Read the last rows, skipping unreadable lines, at a cost that does not grow with the run."""
        return readable(read_rows(self.history_file, _RECENT_BYTES))


def trajectory_file_name(step: int, part: int) -> str:
    """Return the name that `step_and_part` parses."""
    return f"{step:04d}_{part:04d}.parquet" if part else f"{step:04d}.parquet"


def step_and_part(file: Path) -> tuple[int, int] | None:
    """Parse a trajectory file's name. Return None for a file that someone else put there."""
    match = _TRAJECTORY_FILE.fullmatch(file.name)
    return (int(match[1]), int(match[2] or 0)) if match else None
