"""Finds what is damaged in a run, so that each page can name it and show the rest."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from art_hipfire.runs.files import FORMAT_VERSION, DamageError, RunError, load_json, read_json
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import count_groups, read_software
from art_hipfire.viewer.files import FileStamp, file_stamp

# Damage inside a file shows only when that part is read. It is noted here, for the run's page.
_noted: dict[Path, tuple[FileStamp, str]] = {}


def read_description(run: Run) -> tuple[dict[str, Any], str | None]:
    """Return `model.json`, or else its backup or nothing, with what is wrong. Refuse a later format."""
    try:
        return run.description(), None
    except RunError as error:
        if _is_later_format(run.description_file):
            raise
        with suppress(RunError):
            return read_json(run.backup_of(run.description_file)), f"{error}. Its backup is shown."
        return {}, f"{error}. The run's settings and base model are unknown."


def note_damage(path: Path, error: RunError) -> str:
    """Remember that a file of rollouts could not be read, and return the reason."""
    _noted[path] = (file_stamp(path), str(error))
    return str(error)


def file_problem(path: Path) -> str | None:
    """Return what is known to be wrong with a file of rollouts. Only its footer is read."""
    stamp = file_stamp(path)
    noted_stamp, problem = _noted.get(path, (None, None))
    return problem if noted_stamp == stamp else _footer_problem(path, stamp)


def first_groups(paths: Sequence[Path], problems: list[str]) -> dict[Path, int]:
    """Give each of a split's files at one step the number of its first group on that step's page.

    The page passes over a file that it cannot read. So does this, and adds the reason to `problems`.
    """
    if len(paths) == 1:  # No other file's group could be taken for one of these, so nothing is read.
        return {paths[0]: 0}
    numbers = {}
    total = 0
    for path in paths:
        try:
            count = _group_count(path, file_stamp(path))
        except RunError as error:
            problems.append(note_damage(path, error))
            continue
        numbers[path] = total
        total += count
    return numbers


@lru_cache(1 << 10)
def _group_count(path: Path, _: FileStamp) -> int:
    return count_groups(path)


@lru_cache(1 << 16)
def _footer_problem(path: Path, _: FileStamp) -> str | None:
    try:
        read_software(path)
    except RunError as error:
        return str(error)
    return None


def _is_later_format(path: Path) -> bool:
    try:
        version = load_json(path).get("format_version")
    except DamageError:
        return False
    return isinstance(version, int) and version > FORMAT_VERSION
