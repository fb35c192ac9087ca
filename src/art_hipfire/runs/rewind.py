"""Takes a run back to an earlier step, and brings the later steps back. Nothing is deleted."""

from collections.abc import Generator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from art_hipfire.runs import history, recovery, rewind_plan
from art_hipfire.runs.files import DamageError, InUseError, RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.rewind_plan import RECORD_FILE, RewindPlan, RewindRecord
from art_hipfire.runs.writer import RunWriter
from hipfire_adapters.common.digests import digest

_MOST_RANGES = 12  # An error names at most this many ranges of steps.


def rewind_run(run: Run, step: int) -> Path | None:
    """Move everything after `step` to a new folder in `discarded/`. Return that, or None if nothing moved."""
    with _locked(run):
        check_can_resume(run, step)
        return _cut(run, step, None, step)


def restore_run(run: Run, name: str) -> Path | None:
    """Bring back the steps in the folder `discarded/name`.

    Steps that the run has trained in their place are set aside in turn. Return their folder, if any.
    """
    with _locked(run):
        records = {file.parent.name: file for file in sorted(run.folder.glob(f"discarded/*/{RECORD_FILE}"))}
        if name not in records:
            choices = f"there are {', '.join(records)}" if records else "there are none"
            raise RunError(f"{run.folder} has no steps that a rewind set aside as {name!r}; {choices}")
        record = rewind_plan.load(records[name], RewindRecord)
        step = record.step
        if not _continues(run, record):
            raise RunError(
                f"the steps in {records[name].parent} follow a step {step} that has itself been set aside; "
                "restore that one first"
            )
        if step not in run.steps() and not Run(records[name].parent).steps():
            raise RunError(f"{records[name].parent} has no checkpoint, and that of step {step} was deleted")
        return _cut(run, step, name, record.last_step)


def check_can_resume(run: Run, step: int) -> None:
    """Raise `RunError`, with the steps that would do, unless training can go on from `step`."""
    steps = run.steps()
    if not steps:
        raise RunError(f"{run.folder} has no checkpoint, so there is no step to go on from")
    if step not in steps:
        cause = f"has not reached step {step}" if step > steps[-1] else f"no longer has step {step}"
        raise RunError(f"{run.folder} {cause}; the steps with a checkpoint are {describe_steps(steps)}")
    try:
        run.checkpoint(step, optimizer=True)
    except DamageError as damage:
        whole = next((other for other in reversed(steps) if other < step and run.is_intact(other)), None)
        advice = "No earlier checkpoint is whole." if whole is None else f"Step {whole} is whole."
        raise DamageError(f"{damage}. {advice}") from damage


def describe_steps(steps: Sequence[int]) -> str:
    """Spell out sorted steps briefly, as in "0, 4 to 9"."""
    ranges: list[list[int]] = []
    for step in steps:
        if ranges and ranges[-1][1] == step - 1:
            ranges[-1][1] = step
        else:
            ranges.append([step, step])
    texts = [str(first) if first == last else f"{first} to {last}" for first, last in ranges]
    if len(texts) > _MOST_RANGES:
        texts[_MOST_RANGES // 2 : -_MOST_RANGES // 2] = ["..."]
    return ", ".join(texts)


@contextmanager
def _locked(run: Run) -> Generator[None]:
    try:
        writer = RunWriter(run)
    except InUseError:
        raise InUseError(
            f"{run.folder} is open in a backend or another process; stop that first, or fork the run"
        ) from None
    with closing(writer):
        run.description()  # This refuses a folder that another program, or a later version, wrote.
        yield


def _cut(run: Run, step: int, restore_from: str | None, last_step: int) -> Path | None:
    """Set aside everything after `step`, and restore a folder. Return the new folder, if one was needed."""
    record = RewindRecord(
        step=step,
        last_step=max([recovery.last_saved_step(run), *run.steps()]),
        state_digest=_state_digest(run, step),
        last_row=max((row for row in _row_stamps(run) if row[0] <= step), default=None),
    )
    rows = [*run.history(damaged=[]), *run.backup_history()]
    logged = [*recovery.logged_files(run).values(), *(row["step"] for row in rows)]
    target = run.new_discarded_folder() if max([record.last_step, *logged]) > step else None
    if target or restore_from:
        move_to = target.name if target else None
        plan = RewindPlan(
            step=step, move_to=move_to, record=record, restore_from=restore_from, last_step=last_step
        )
        rewind_plan.start(run, plan)
    return target


def _continues(run: Run, record: RewindRecord) -> bool:
    """Return whether the run still has the past that the record's steps were cut from."""
    if record.step > max(run.steps(), default=0):
        return False
    state_digest = _state_digest(run, record.step)
    if state_digest and record.state_digest:
        return state_digest == record.state_digest
    # The checkpoint has been deleted, but the history keeps its rows.
    return record.last_row is None or record.last_row in _row_stamps(run)


def _state_digest(run: Run, step: int) -> str | None:
    with suppress(RunError):
        return digest(run.state(step))
    return None


def _row_stamps(run: Run) -> list[tuple[int, str]]:
    return [history.row_stamp(row) for row in run.history(damaged=[])]
