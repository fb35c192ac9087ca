"""Writing a run, under a lock that the system releases when the process dies."""

import logging
import math
import secrets
import shlex
from collections.abc import Callable, Generator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from art_hipfire.runs import recovery, rewind_plan
from art_hipfire.runs.checksums import STATE_FILE, TINKER_FILE, checkpoint_files, checksums_of
from art_hipfire.runs.files import (
    FORMAT_VERSION,
    DamageError,
    InUseError,
    RunError,
    copy_file,
    discard,
    fsync,
    link_or_copy,
    read_json,
    staged,
    sweep,
    write_json,
    writing,
)
from art_hipfire.runs.folder import Checkpoint, Run, step_and_part
from art_hipfire.runs.history import append_row
from art_hipfire.runs.log_index import LogIndex, StepFiles
from art_hipfire.runs.retention import References, disposable_steps
from art_hipfire.runs.trajectories import StoredGroup, content_digest, read_content_digest, write_groups
from hipfire_adapters.common.digests import digest

_log = logging.getLogger("art_hipfire")


class RunWriter:
    """Holds a run's lock until `close`, and makes every change to its folder."""

    def __init__(self, run: Run, index: LogIndex | None = None) -> None:
        """Take the lock. A script that opens a writer for each `log` passes the same `index` to all."""
        self.run = run
        # Each trajectory file records the software that sampled it, since a resume may change that.
        self.software: dict[str, str] | None = None
        self._lock = FileLock(run.folder / ".lock", thread_local=False)
        self._index = index or LogIndex()
        with writing(run.folder), ExitStack() as undo:
            run.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise InUseError(
                    f"{run.folder} is open in another backend or process; close that, or use another run name"
                ) from None
            undo.callback(self.close)
            if run.folder not in self._index.checked_runs:
                recovery.restore_description(run)
                sweep(run.folder)
            rewind_plan.finish(run)
            undo.pop_all()

    def close(self) -> None:
        """Release the lock."""
        self._lock.release()

    def describe(self, description: dict[str, Any]) -> None:
        """Write `model.json` and its backup."""
        file = self.run.description_file
        created_at = description.get("created_at", datetime.now(UTC).isoformat())
        with staged(file) as stage:
            write_json(stage, description | {"created_at": created_at})
        copy_file(file, self.run.backup_of(file))

    def resume(self) -> Checkpoint | None:
        """Return the verified checkpoint that training continues from, or None for a new run."""
        steps = self.run.steps()
        reached = recovery.last_saved_step(self.run)
        if not steps:
            if reached:
                raise DamageError(
                    f"{self.run.folder / 'checkpoints'} has no checkpoint, though the run reached step "
                    f"{reached}. Restore one. To start anew, use another run name or delete the run's folder."
                )
            return None
        try:
            checkpoint = self.run.checkpoint(steps[-1], optimizer=True)
        except DamageError as damage:
            raise DamageError(f"{damage}. {self._recovery_advice(steps)}") from damage
        if reached > checkpoint.step:
            recovery.discard_logs(self.run, range(checkpoint.step + 1, reached + 1))
            recovery.note_last_step(self.run, checkpoint.step)
        return checkpoint

    def recover(self) -> tuple[int, dict[str, float]] | None:
        """Warn of damaged rows and missing rollouts. Return the latest step and row if never logged."""
        if self.run.folder in self._index.checked_runs:
            return None
        recovery.check_history(self.run)
        recovery.check_trajectories(self.run)
        unlogged = recovery.recover_spare(self.run)
        self._index.checked_runs.add(self.run.folder)
        return unlogged

    @contextmanager
    def new_checkpoint(self, step: int) -> Generator[Path]:
        """Yield an empty folder, which becomes the step's checkpoint unless the block raises."""
        with staged(self.run.checkpoint_folder(step)) as stage:
            stage.mkdir()
            yield stage
        with suppress(RunError):  # The step is saved, and must not be reported as failed.
            recovery.note_last_step(self.run, step)

    def delete_checkpoints(self, metric: str, keep: Set[int], open_runs: Mapping[Run, References]) -> None:
        """Delete the checkpoints that `disposable_steps` lists."""
        for step in disposable_steps(self.run, metric, keep, open_runs):
            folder = self.run.checkpoint_folder(step)
            if (folder / TINKER_FILE).exists():  # This is the only record of the service's copies.
                copy_file(folder / TINKER_FILE, self.run.deleted_folder / f"{secrets.token_hex(8)}.json")
            discard(folder)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append a row of metrics to the history and to its backup."""
        head = {"step": step, "recorded_at": datetime.now(UTC).isoformat(), "format_version": FORMAT_VERSION}
        row = head | finite_or_none(metrics) | head  # The head comes first, and no metric can overwrite it.
        append_row(self.run.history_file, row)
        try:
            append_row(self.run.backup_of(self.run.history_file), row)
        except RunError as error:  # The row is logged, and the next start brings the backup up to date.
            _log.warning("%s", error)

    def log_trajectories(
        self,
        split: str,
        step: int,
        groups: Sequence[StoredGroup],
        write_row: Callable[[], None] = lambda: None,
    ) -> Path:
        """Store the groups in a new file, or in the file that holds the same rollouts already, and return it.

        `write_row` then writes their history row. If that fails, a repeat of the call reuses the file.
        """
        files = self._step_files(split, step)
        content = content_digest(groups)
        ids = [turn.id for group in groups for member in group.members for turn in member.observations]
        observations = digest(ids) if ids else ""
        path = files.take_repeated(content, observations)
        if path is None or _holds_other_rollouts(path, content):
            while self.run.trajectories_file(split, step, files.next_part).exists():
                files.next_part += 1
            path = self.run.trajectories_file(split, step, files.next_part)
        try:
            with staged(path) as stage:
                write_groups(stage, groups, self.software, content)
            write_row()
        except BaseException:
            if path.exists() and files.own.get((content, observations)) != path:
                files.repeatable[content].appendleft(path)
            raise
        files.own[content, observations] = path
        return path

    def keep_spare(self, step: int, metrics: Mapping[str, float], groups: Sequence[StoredGroup]) -> None:
        """Store what the step about to be saved would log, in case the script stops before logging."""
        with staged(self.run.spare_folder) as stage:
            stage.mkdir()
            write_json(stage / "row.json", {"step": step, "metrics": finite_or_none(metrics)})
            if groups:
                write_groups(stage / "groups.parquet", groups, self.software)
            if self.run.spare_folder.exists():
                discard(self.run.spare_folder)

    def _step_files(self, split: str, step: int) -> StepFiles:
        """Return the index of a split's files at a step. Only the first call reads the folder."""
        first = self.run.trajectories_file(split, step)
        if first not in self._index.steps:
            files = StepFiles()
            for path in self.run.trajectory_files(step, split):
                _, files.next_part = step_and_part(path) or (step, 0)
                try:
                    files.repeatable[read_content_digest(path)].append(path)
                except DamageError as damage:
                    _log.warning("%s. It is left as it is.", damage)
            self._index.steps[first] = files
        return self._index.steps[first]

    def _recovery_advice(self, steps: list[int]) -> str:
        """Tell the user what to do about a damaged latest checkpoint."""
        good = next((step for step in reversed(steps[:-1]) if self.run.is_intact(step)), None)
        if good is None:
            return "No earlier checkpoint is whole. Restore that file, or start anew under another run name."
        return (
            f"Restore that file, or go on from step {good}, the last whole checkpoint: "
            f"run `art-hipfire rewind {shlex.quote(str(self.run.folder))} --step {good}`, and start again."
        )


def write_state(folder: Path, step: int, version: int, position: Any, details: dict[str, Any]) -> None:
    """Write a checkpoint's `state.json`. Call this last, since it records the other files' checksums."""
    state = {"step": step, "version": version, "position": position}
    with ThreadPoolExecutor() as threads:  # The disk takes the files while they are hashed.
        syncs = [threads.submit(fsync, file) for file in folder.iterdir()]
        checksums = checksums_of(folder)
        for sync in syncs:
            sync.result()
    write_json(folder / STATE_FILE, state | details | {"checksums": checksums})


def link_unchanged(source: Checkpoint, folder: Path) -> None:
    """Give a step that changed no weight the files of the step before, as hard links where possible.

    `source` must be intact, or else the new checkpoint's checksums would vouch for its damage.
    """
    recorded = read_json(source.folder / STATE_FILE).get("checksums")
    for file in checkpoint_files(source.folder, recorded):
        link_or_copy(file, folder / file.name)


def finite_or_none(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity by None, since JSON has neither."""
    return {key: float(value) if math.isfinite(value) else None for key, value in metrics.items()}


def _holds_other_rollouts(path: Path, content: str) -> bool:
    """Return whether another process has put other rollouts at `path` since this script looked."""
    try:
        return read_content_digest(path) != content
    except DamageError:
        return False
