"""Carries out a rewind so that a kill at any point does no harm.

The plan is stored before anything moves. From then on readers leave out the later steps, and whoever takes
the run's lock next finishes the plan. Each part of it can be repeated. The caller must hold that lock.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from art_hipfire.runs import history, recovery
from art_hipfire.runs.files import DamageError, read_json, staged, sweep, write_json, writing
from art_hipfire.runs.folder import Run

RECORD_FILE = "rewind.json"  # In a folder of `discarded/`, this says which step the folder continues.

Stored = TypeVar("Stored", bound=BaseModel)


class RewindRecord(BaseModel):
    """Where a run was cut. It is stored with the steps that were set aside."""

    step: int
    last_step: int  # the last saved step before the cut
    # These two identify the past that the steps follow: its checkpoint's state, and its last row.
    state_digest: str | None
    last_row: tuple[int, str] | None


class RewindPlan(BaseModel):
    """What is left to do. The folders are names in `discarded/`."""

    step: int
    move_to: str | None  # the folder that gets everything after `step`
    record: RewindRecord  # for that folder
    restore_from: str | None  # the folder whose steps then come back
    last_step: int  # the last saved step at the end


def start(run: Run, plan: RewindPlan) -> None:
    """Store the plan, and carry it out."""
    _store(run.rewind_file, plan)
    finish(run)


def finish(run: Run) -> None:
    """Carry out the stored plan, if there is one."""
    if not run.rewind_file.exists():
        return
    plan = load(run.rewind_file, RewindPlan)
    if plan.move_to:
        target = run.folder / "discarded" / plan.move_to
        sweep(target)
        _store(target / RECORD_FILE, plan.record)
        for folder in later_checkpoints(run, plan.step):
            recovery.move_part(run, folder, target)
        recovery.move_logs(run, lambda step: step > plan.step, target)
        # Otherwise a repeat would move the restored steps too.
        _store(run.rewind_file, plan.model_copy(update={"move_to": None}))
    if plan.restore_from:
        _restore(run, Run(run.folder / "discarded" / plan.restore_from), plan.step)
    recovery.note_last_step(run, plan.last_step)
    with writing(run.rewind_file):
        run.rewind_file.unlink()


def later_checkpoints(run: Run, step: int) -> list[Path]:
    """List the folders of the checkpoints after `step`, from the latest down."""
    folders = [path for path in run.folder.glob("checkpoints/*") if path.name.isdecimal()]
    later = [folder for folder in folders if int(folder.name) > step]
    return sorted(later, key=lambda folder: int(folder.name), reverse=True)


def _restore(run: Run, discarded: Run, step: int) -> None:
    parts = [*reversed(later_checkpoints(discarded, step)), *recovery.logged_files(discarded)]
    if discarded.spare_folder.exists():
        parts.append(discarded.spare_folder)
        if run.spare_folder.exists():
            recovery.move_part(run, run.spare_folder, run.new_discarded_folder())
    for part in parts:
        recovery.move_part(discarded, part, run.folder)
    for file in (run.history_file, run.backup_of(run.history_file)):
        source = discarded.folder / file.relative_to(run.folder)
        if source.exists():
            _, earlier = history.partition_lines(file, lambda other: other > step)
            with staged(file) as stage:
                stage.write_bytes(earlier + source.read_bytes())
            with writing(source):
                source.unlink()
    with writing(discarded.folder):
        (discarded.folder / RECORD_FILE).unlink(missing_ok=True)
    for folder, _, _ in os.walk(discarded.folder, topdown=False):
        with suppress(OSError):  # The folder holds something that the rewind did not put there.
            os.rmdir(folder)


def _store(file: Path, record: BaseModel) -> None:
    with staged(file) as stage:
        write_json(stage, record.model_dump())


def load(file: Path, kind: type[Stored]) -> Stored:
    """Read a plan or a record, or raise a `RunError` that names the file."""
    try:
        return kind.model_validate(read_json(file))
    except ValidationError as error:
        raise DamageError(f"{file} is damaged: {error.errors()[0]['loc'][0]} is missing or wrong") from error
