"""Starts a new run from a step of another. The parent is only read, so it may still be training."""

import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

from art_hipfire.runs import history, recovery
from art_hipfire.runs.files import RunError, link_or_copy, safe_name, staged, sweep, write_json
from art_hipfire.runs.folder import Run
from art_hipfire.runs.lineage import family, fork_lock
from art_hipfire.runs.rewind import check_can_resume


def fork_run(parent: Run, name: str, step: int | None = None) -> Run:
    """Make the run `name` beside `parent`, with all that it holds up to `step`, by default its latest.

    The fork is built aside and then renamed, so it is whole or absent.
    """
    parent = Run(Path(os.path.abspath(parent.folder)))  # A path such as "." has no parent folder.
    fork = Run(parent.folder.parent / safe_name(name, "run name"))
    description = parent.description()
    if step is None:
        step = max(parent.steps(), default=0)
    check_can_resume(parent, step)
    state = parent.state(step)
    origin = {"run_name": description.get("run_name"), "step": step, "family": family(description)}
    # The new time of creation gives the fork a W&B run of its own.
    description |= {"run_name": name, "created_at": datetime.now(UTC).isoformat(), "forked_from": origin}
    with fork_lock(parent):
        if os.path.lexists(fork.folder):
            raise RunError(f"{fork.folder} exists already; give the fork another name")
        sweep(fork.folder.parent, depths=[""])
        with staged(fork.folder) as stage:
            copy = Run(stage)
            copy.last_step_file.parent.mkdir(parents=True)
            _copy_checkpoints(parent, copy, step)
            _copy_logs(parent, copy, step)
            write_json(copy.last_step_file, {"step": step})
            for file in (copy.description_file, copy.backup_of(copy.description_file)):
                write_json(file, description)
            if step not in parent.steps() or parent.state(step) != state:
                raise RunError(f"step {step} of {parent.folder} was deleted or rewound during the fork")
    return fork


def _copy_checkpoints(parent: Run, copy: Run, last_step: int) -> None:
    """Copy the earlier checkpoints too, since a KL reference, a teacher or an evaluation may name them."""
    for step in reversed(parent.steps()):
        if step > last_step:
            continue
        source = parent.checkpoint_folder(step)
        try:
            shutil.copytree(source, copy.checkpoint_folder(step), copy_function=_share)
        except OSError:
            if source.exists():
                raise
            shutil.rmtree(copy.checkpoint_folder(step), ignore_errors=True)  # The parent has just deleted it.


def _copy_logs(parent: Run, copy: Run, last_step: int) -> None:
    """Copy in the opposite order to that of writing, so that whatever a copied file refers to is there."""
    _copy_spare(parent, copy, last_step)
    for source in (parent.backup_of(parent.history_file), parent.history_file):
        _, kept = history.partition_lines(source, lambda step: step > last_step)
        if kept:
            (copy.folder / source.relative_to(parent.folder)).write_bytes(kept)
    for source, step in recovery.logged_files(parent).items():
        if step <= last_step:
            target = copy.folder / source.relative_to(parent.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            _share(source, target)


def _copy_spare(parent: Run, copy: Run, step: int) -> None:
    """Take the spare of `step`, from which the fork logs that step if the parent has yet to."""
    if recovery.spare_step(parent) != step:
        return
    try:
        shutil.copytree(parent.spare_folder, copy.spare_folder, copy_function=_share)
    except OSError:
        if recovery.spare_step(parent) == step:
            raise
    if recovery.spare_step(parent) != step:  # The parent has gone on, so the copy may mix two steps.
        shutil.rmtree(copy.spare_folder, ignore_errors=True)


def _share(source: str | Path, target: str | Path) -> None:
    """Link the large files, which nothing changes in place. Copy the others, which people may edit."""
    if Path(source).suffix in (".safetensors", ".parquet"):
        link_or_copy(source, target)
    else:
        shutil.copyfile(source, target)
