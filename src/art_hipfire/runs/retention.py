"""Chooses the checkpoints that `delete_checkpoints` removes. If damage leaves doubt, a checkpoint stays."""

import logging
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from art_hipfire.runs import history
from art_hipfire.runs.files import DamageError, RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.history import Row

_log = logging.getLogger("art_hipfire")
_DEFAULT_METRIC = "val/reward"


class References(TypedDict, total=False):
    """The last teacher and KL reference that a run was given. Its later steps are likely to need them."""

    teacher: str  # a name, `name@step` or a folder
    kl_step: int
    kl_lag: int  # how many steps the KL reference stays behind the latest


def references_in(state: Mapping[str, Any]) -> References:
    """Read the references in a checkpoint's state. Format version 1 has only that step's own KL reference."""
    kl_step = state.get("settings", {}).get("kl_penalty_reference_step")
    return state.get("references", References() if kl_step is None else References(kl_step=kl_step))


def missing_references(run: Run, step: int) -> list[int]:
    """List the deleted steps that training would ask for if it went on from `step` with the same settings."""
    references = references_in(run.state(step))
    needed = set(_teacher_steps(run, references["teacher"]) if "teacher" in references else ())
    if "kl_lag" in references:
        needed.update(range(max(0, step - references["kl_lag"]), step))
    elif "kl_step" in references:
        needed.add(references["kl_step"])
    return sorted(needed - set(run.steps()))


def disposable_steps(run: Run, metric: str, keep: Set[int], open_runs: Mapping[Run, References]) -> list[int]:
    """List the steps to delete: all but the latest, the best, those in `keep` and those that a run refers to.

    `open_runs` has references that may not be on the disk yet.
    """
    steps = run.steps()
    if len(steps) <= 1:
        return []
    try:
        run.checkpoint(steps[-1], optimizer=True)
    except DamageError as damage:
        _log.warning("No checkpoint is deleted while the latest is damaged: %s", damage)
        return []
    kept = {steps[-1], *keep}
    for student, references in (*open_runs.items(), *_stored_references(run)):
        if "teacher" in references:
            kept.update(_teacher_steps(run, references["teacher"]))
        if student == run:
            kept.update(step for step in steps if step == references.get("kl_step"))
            kept.update(step for step in steps if step >= steps[-1] - references.get("kl_lag", 0))

    lines = history.read_rows(run.history_file)
    rows = history.readable(lines)
    backup_rows = run.backup_history()  # These have the scores that a history which was cut short has lost.
    logged = {name for row in (*rows, *backup_rows) for name in row}
    if metric not in logged and f"val/{metric}" in logged:  # `log` puts a bare name under "val" by default.
        metric = f"val/{metric}"
    # A script that never validates still wants its disk back. Any other unknown name may be a misspelling.
    if metric not in logged and metric != _DEFAULT_METRIC:
        _log.warning("No checkpoint is deleted until %s has been logged. See %s.", metric, run.history_file)
        return []
    rankings = {_ranking(steps, rows, metric), _ranking(steps, backup_rows, metric)}
    for ranking in rankings:
        kept.update(_best(run, ranking))
    kept.update(_steps_in_doubt(steps, lines))

    disposable = [step for step in steps if step not in kept]
    if disposable and not any(rankings):
        _log.warning("No checkpoint has a logged %s, so none is kept as the best", metric)
    return disposable


def _stored_references(run: Run) -> Iterator[tuple[Run, References]]:
    """Yield the references in the latest checkpoint of each run under the same path, this one included."""
    for student in {run, *Run.find(run.folder.parents[2])}:
        with suppress(RunError):  # It has no checkpoint, or cannot resume from its latest.
            yield student, references_in(student.state(max(student.steps(), default=0)))


def _teacher_steps(run: Run, teacher: str) -> list[int]:
    """List the step of this run that `teacher` stands for, by name or by folder, if there is one."""
    name, _, step = teacher.partition("@")
    if step.isdecimal() and name == run.description().get("name"):
        return [int(step)]
    folder = Path(teacher).expanduser().resolve()
    is_own = folder.name.isdecimal() and folder == run.checkpoint_folder(int(folder.name)).resolve()
    return [int(folder.name)] if is_own else []


def _ranking(steps: Sequence[int], rows: Sequence[Row], metric: str) -> tuple[int, ...]:
    """Sort the steps that have a score from the best down. The later of two equal steps comes first."""
    scores = {row["step"]: row[metric] for row in rows if isinstance(row.get(metric), int | float)}
    scored = [step for step in steps if step in scores]
    return tuple(sorted(scored, key=lambda step: (scores[step], step), reverse=True))


def _best(run: Run, ranking: Sequence[int]) -> Sequence[int]:
    """Return the best step, and if its checkpoint is damaged, the next ones down to an intact one."""
    for count, step in enumerate(ranking, start=1):
        try:
            run.checkpoint(step)
        except DamageError as damage:
            _log.warning("The next best checkpoint is kept too: %s", damage)
        else:
            return ranking[:count]
    return ranking


def _steps_in_doubt(steps: Sequence[int], lines: Sequence[Row | RunError]) -> Sequence[int]:
    """List the steps whose score a damaged line may have held: those up to the next readable row."""
    damaged = [index for index, line in enumerate(lines) if isinstance(line, RunError)]
    if not damaged:
        return []
    rows = history.readable(lines[: damaged[-1] + 2])
    last = steps[-1] if damaged[-1] == len(lines) - 1 else max(row["step"] for row in rows)
    _log.warning(
        "The checkpoints up to step %d are kept until you mend or delete this line, which may have held "
        "the best score: %s",
        last,
        lines[damaged[-1]],
    )
    return [step for step in steps if step <= last]
