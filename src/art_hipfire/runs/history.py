"""A history file: one line of JSON for each logged row."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_hipfire.runs.files import DamageError, RunError, check_version, writing

Row = dict[str, Any]
NOT_METRICS = ("step", "recorded_at", "format_version")  # A row's other keys name its metrics.


def read_lines(path: Path, last_bytes: int | None = None) -> list[bytes]:
    """Read the lines with their ends. With `last_bytes`, the first line may lack its beginning."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        if last_bytes:
            file.seek(max(0, path.stat().st_size - last_bytes))
        return file.read().splitlines(keepends=True)


def read_rows(path: Path, last_bytes: int | None = None) -> list[Row | RunError]:
    """Read the rows in order, with an error in the place of each unreadable line.

    A last line that has no line end and is not JSON is left out, since a writer may be in the middle of it.
    """
    rows: list[Row | RunError] = []
    for number, line in enumerate(read_lines(path, last_bytes), start=1):
        try:
            row = parse_row(line, f"{path}:{number}")
            if row:
                rows.append(row)
        except RunError as error:
            if line.endswith((b"\n", b"\r")):
                rows.append(error)
    return rows


def readable(rows: Iterable[Row | RunError]) -> list[Row]:
    """Drop the errors from the result of `read_rows`."""
    return [row for row in rows if not isinstance(row, RunError)]


def parse_row(line: bytes, place: str = "") -> Row | None:
    """Parse one line, or return None if it is blank. `place` names the line in an error."""
    try:
        text = line.decode("utf-8-sig")
        if not text.strip():
            return None
        row = json.loads(text)
    except UnicodeDecodeError as error:
        raise DamageError(f"{place}: not UTF-8 text") from error
    except ValueError as error:
        raise DamageError(f"{place}: not JSON: {error}") from error
    check_version(row.get("format_version") if isinstance(row, dict) else None, place)
    if not isinstance(row.get("step"), int):
        raise DamageError(f"{place}: the row has no step")
    return row


def row_stamp(row: Row) -> tuple[int, str]:
    """Return the row's step and time, which tell it from every other row."""
    return row["step"], str(row.get("recorded_at"))


def partition_lines(path: Path, is_chosen: Callable[[int], bool]) -> tuple[bytes, bytes]:
    """Return the lines whose step is chosen, and all other lines. Each line keeps its bytes, and has an end.

    As in `read_rows`, a last line that a writer may be in the middle of is left out.
    """
    chosen = []
    others = []
    for line in read_lines(path):
        has_end = line.endswith((b"\n", b"\r"))
        try:
            row = parse_row(line)
        except RunError:
            if not has_end:
                continue
            row = None
        (chosen if row and is_chosen(row["step"]) else others).append(line if has_end else line + b"\n")
    return b"".join(chosen), b"".join(others)


def splits_with_rollouts(row: Row) -> list[str]:
    """Return the splits under which this row's call to `log` stored rollouts."""
    # Every summary of rollouts has an exception rate, even if no rollout has a reward.
    return [key.removesuffix("/exception_rate") for key in row if key.endswith("/exception_rate")]


def end_last_line(path: Path) -> None:
    """Add the line end that an editor or a killed writer left out, so that the next row starts a line."""
    if b"".join(read_lines(path, last_bytes=1)) not in (b"", b"\n"):
        _append(path, b"\n")


def append_row(path: Path, row: Row) -> None:
    """Append the whole row, or leave the file as it was."""
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        end_last_line(path)
        _append(path, json.dumps(row).encode() + b"\n")


def _append(path: Path, data: bytes) -> None:
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut could leave a hole above later rows.
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise
