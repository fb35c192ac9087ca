"""Repairs a run after damage or lost checkpoints. Nothing is deleted: files move to `discarded/` instead.

The caller must hold the run's lock.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from art_hipfire.runs import history
from art_hipfire.runs.evaluations import evaluation_files
from art_hipfire.runs.files import DamageError, copy_file, move, read_json, staged, write_json, writing
from art_hipfire.runs.folder import Run, step_and_part, trajectory_file_name
from art_hipfire.runs.trajectories import read_content_digest, read_groups

_log = logging.getLogger("art_hipfire")
_MOST_NAMED = 3  # A warning names at most this many lines or files.
_SUMMARY_METRICS = ("reward", "reward_std_dev", "exception_rate", "completion_tokens")


def restore_description(run: Run) -> None:
    """Replace a damaged or missing `model.json` by its backup, or else bring the backup up to date."""
    file = run.description_file
    try:
        read_json(file)
    except DamageError as damage:
        if not file.exists() and not run.steps():  # The run is new.
            return
        try:
            read_json(run.backup_of(file))
        except DamageError:
            raise DamageError(f"{damage}. {_advice_without_description(run)}") from damage
        if file.exists():
            move_part(run, file, run.new_discarded_folder())
        copy_file(run.backup_of(file), file)
        _log.warning("%s. It was restored from %s.", damage, run.backup_of(file))
    else:
        _back_up(run, file)


def check_history(run: Run) -> None:
    """Warn of unreadable lines and of rows that only the backup has. If none is lost, update the backup."""
    file = run.history_file
    backup = run.backup_of(file)
    with writing(file):
        history.end_last_line(file)
    damaged: list[str] = []
    present = set(map(history.row_stamp, run.history(damaged)))
    lost = [row for row in run.backup_history() if history.row_stamp(row) not in present]
    if damaged:
        named = "; ".join(damaged[:_MOST_NAMED])
        _log.warning(
            "%d damaged lines are passed over until you mend or delete them: %s", len(damaged), named
        )
    if lost:
        _log.warning(
            "%s lacks %d logged rows, the first of step %d. To get them back, copy %s over it. "
            "If you removed them on purpose, delete that backup.",
            file,
            len(lost),
            lost[0]["step"],
            backup,
        )
    elif file.exists():
        _back_up(run, file)


def check_trajectories(run: Run) -> None:
    """Warn of the trajectory files that the history or the numbering shows to be missing. None is read."""
    present = set(run.folder.glob("trajectories/*/*.parquet"))
    expected = set()
    for (split, step), count in _least_file_counts(run).items():
        with suppress(ValueError):  # No split can have this name, so the metric is the script's own.
            expected.update(run.trajectories_file(split, step, part) for part in range(count))
    for file in present:
        step, part = step_and_part(file) or (0, 0)
        if part:
            expected.add(file.with_name(trajectory_file_name(step, part - 1)))
    missing = sorted(expected - present)
    if missing:
        named = ", ".join(map(str, missing[:_MOST_NAMED]))
        _log.warning("%d files of logged rollouts are missing: %s", len(missing), named)


def recover_spare(run: Run) -> tuple[int, dict[str, float]] | None:
    """If the latest step was never logged, put its trajectories in place, and return its step and row."""
    if not run.spare_folder.exists():
        return None
    try:
        step, metrics = _spare_row(run)
    except DamageError as damage:
        place = move_part(run, run.spare_folder, run.new_discarded_folder())
        _log.warning(
            "%s. If the latest step was never logged, it stays so. Its rollouts are in %s.", damage, place
        )
        return None
    logged = any(row["step"] == step and "trained/updates" in row for row in run.history(damaged=[]))
    if logged or run.steps()[-1:] != [step]:
        return None
    had_groups = "train/exception_rate" in metrics
    if had_groups and not run.trajectory_files(step, "train"):
        source = run.spare_folder / "groups.parquet"
        try:
            read_groups(source)
        except DamageError as damage:
            _log.warning("%s. Step %d is logged without its rollouts.", damage, step)
        else:
            if _logged_before_training(run, step, read_content_digest(source)):
                return step, {key: value for key, value in metrics.items() if not key.startswith("train/")}
            copy_file(source, run.trajectories_file("train", step))
    return step, metrics


def last_saved_step(run: Run) -> int:
    """Return the highest step that is known to have had a checkpoint, even one that is gone."""
    steps = [0]
    with suppress(DamageError, KeyError):
        steps.append(read_json(run.last_step_file)["step"])
    # Format version 1 has only the spare, which is written just before its step's checkpoint.
    step = spare_step(run)
    if step is not None:
        steps.append(step if run.trajectory_files(step, "train") else step - 1)
    return max(steps)


def spare_step(run: Run) -> int | None:
    """Return the step that the spare is for, or None if there is no readable spare."""
    with suppress(DamageError):
        return _spare_row(run)[0]
    return None


def note_last_step(run: Run, step: int) -> None:
    """Record the step that `last_saved_step` returns."""
    with staged(run.last_step_file) as stage:
        write_json(stage, {"step": step})


def logged_files(run: Run) -> dict[Path, int]:
    """Map each file of trajectories, and each evaluation's, to its step."""
    return {file: step for file, (step, _) in run.trajectory_places().items()} | evaluation_files(run)


def move_logs(run: Run, is_chosen: Callable[[int], bool], target: Path) -> None:
    """Move the chosen steps' rows, rollouts and evaluations to the folder `target`.

    The spare goes too if its step has no checkpoint. A call that was killed can be repeated.
    """
    for file, step in logged_files(run).items():
        if is_chosen(step):
            move_part(run, file, target)
    for file in (run.history_file, run.backup_of(run.history_file)):
        with writing(file):
            history.end_last_line(file)
        moved, kept = history.partition_lines(file, is_chosen)
        if moved:
            with staged(target / file.relative_to(run.folder)) as stage:
                stage.write_bytes(moved)
            with staged(file) as stage:
                stage.write_bytes(kept)
    if run.spare_folder.exists() and spare_step(run) not in run.steps():
        move_part(run, run.spare_folder, target)


def move_part(run: Run, path: Path, folder: Path) -> Path:
    """Move a part of the run to the same relative path in `folder`."""
    target = folder / path.relative_to(run.folder)
    move(path, target)
    return target


def discard_logs(run: Run, steps: range) -> None:
    """Move away what was logged under steps whose checkpoints are gone, since they will be trained again."""
    target = run.new_discarded_folder()
    move_logs(run, lambda step: step in steps, target)
    _log.warning(
        "%s had reached step %d, and its latest checkpoint is %d. It goes on from there.%s",
        run.folder,
        steps[-1],
        steps[0] - 1,
        f" What was logged under the later steps is in {target}." if target.exists() else "",
    )


def _least_file_counts(run: Run) -> dict[tuple[str, int], int]:
    """Return, by split and step, how many trajectory files the history proves that there were.

    A repeated call to `log` adds a row but no file, so only rows with different summaries count.
    """
    summaries: dict[tuple[str, int], set[str]] = {}
    for row in run.history(damaged=[]):
        for split in history.splits_with_rollouts(row):
            distinct = summaries.setdefault((split, row["step"]), set())
            # Format version 1 kept one file for all of a step's calls. A training step's row may have
            # been recovered from the spare, without a file of its own.
            if row["format_version"] > 1 and "trained/updates" not in row:
                distinct.add(str([row.get(f"{split}/{name}") for name in _SUMMARY_METRICS]))
    return {place: max(1, len(distinct)) for place, distinct in summaries.items()}


def _advice_without_description(run: Run) -> str:
    if not run.steps():
        return "The run has no checkpoint, so delete that file to go on."
    latest = run.checkpoint_folder(run.steps()[-1])
    return f"Restore that file, or go on under another run name with initial_adapter={str(latest)!r}."


def _spare_row(run: Run) -> tuple[int, dict[str, float]]:
    file = run.spare_folder / "row.json"
    spare = read_json(file)
    if not (isinstance(spare.get("step"), int) and isinstance(spare.get("metrics"), dict)):
        raise DamageError(f"{file} is damaged: it lacks its step or its metrics")
    metrics = {key: math.nan if value is None else value for key, value in spare["metrics"].items()}
    return spare["step"], metrics


def _logged_before_training(run: Run, step: int, content: str) -> bool:
    """Return whether the script logged these rollouts before training, and so under the step before."""
    for file in run.trajectory_files(step - 1):
        with suppress(DamageError):
            if read_content_digest(file) == content:
                return True
    return False


def _back_up(run: Run, file: Path) -> None:
    backup = run.backup_of(file)
    if not backup.exists() or backup.read_bytes() != file.read_bytes():
        copy_file(file, backup)
