"""Atomic writes, versioned JSON files, and errors that name the file."""

import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FORMAT_VERSION = 3
_STAGING_PREFIX = ".staging-"
_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\\]")


class RunError(Exception):
    """A run cannot be opened, read or written. The message says why."""


class DamageError(RunError):
    """A stored file is missing, or is not as it was written."""


class InUseError(RunError):
    """Another backend or process holds the run's lock."""


def safe_name(name: str, what: str) -> str:
    """Return `name` as one folder name, or raise `ValueError`. `what` names it in the error.

    A slash, as in a model named after a Hub repository, is escaped.
    """
    folder = name.replace("%", "%25").replace("/", "%2F")
    parts = name.split("/")
    if _UNSAFE_CHARACTERS.search(name) or any(not part.strip() or part.startswith(".") for part in parts):
        raise ValueError(
            f"{what} {name!r} cannot name a folder: no part of it may be empty, start with a dot, "
            "or hold a backslash or a control character"
        )
    if len(folder.encode()) > 200:
        raise ValueError(f"{what} {name[:40]!r}... cannot name a folder: it is longer than 200 bytes")
    return folder.replace(":", "%3A") if os.name == "nt" else folder


@contextmanager
def writing(target: Path) -> Generator[None]:
    """Turn a failed write, such as on a full disk, into a `RunError` that names the file."""
    try:
        yield
    except Exception as error:
        # safetensors reports the system's error in an exception of its own.
        if not isinstance(error, OSError) and type(error).__name__ != "SafetensorError":
            raise
        raise RunError(f"could not write {target}: {error}. What was saved before is intact.") from error


@contextmanager
def reading(source: Path) -> Generator[None]:
    """Turn a failed read into a `DamageError` that names the file."""
    try:
        yield
    except FileNotFoundError as error:
        raise DamageError(f"{source} is missing") from error
    except (OSError, ValueError) as error:
        raise DamageError(f"could not read {source}: {error}") from error


@contextmanager
def staged(target: Path) -> Generator[Path]:
    """Yield a temporary path for a file or folder, then sync it and rename it to `target` atomically."""
    stage = _staging_path(target)
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield stage
            for path in (*stage.rglob("*"), stage):
                fsync(path)
            stage.replace(target)
            fsync(target.parent)
    finally:
        _remove(stage)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file atomically."""
    with staged(target) as stage:
        shutil.copyfile(source, stage)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a file a second name, or copy it where the file system has no hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def move(source: Path, target: Path) -> None:
    """Move a file or folder. It is always whole at one of the paths, and a killed move can be repeated."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            source.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # A part of a run may be a link to another disk.
                raise
            if not target.exists():
                with staged(target) as stage:
                    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, stage)
            discard(source)
        fsync(target.parent)


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that no reader finds half of it."""
    _remove(folder.rename(_staging_path(folder)))


def sweep(root: Path, depths: Iterable[str] = ("", "*/", "trajectories/*/")) -> None:
    """Remove the temporary files of killed writers. The caller must hold the lock that those writers held."""
    for depth in depths:
        for path in list(root.glob(f"{depth}{_STAGING_PREFIX}*")):
            _remove(path)


def is_staging(path: Path) -> bool:
    """Return whether this is a temporary path of `staged` or `discard`."""
    return path.name.startswith(_STAGING_PREFIX)


def write_json(path: Path, record: dict[str, Any]) -> None:
    """Write a JSON object, with the current format version."""
    text = json.dumps({"format_version": FORMAT_VERSION} | record, indent=2, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")


def load_json(path: Path) -> dict[str, Any]:
    """Read any file that holds a JSON object."""
    with reading(path):
        record = json.loads(path.read_bytes())
    if not isinstance(record, dict):
        raise DamageError(f"{path} does not hold a JSON object")
    return record


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that `write_json` wrote, and check its format version."""
    record = load_json(path)
    check_version(record.get("format_version"), path)
    return record


def check_version(version: object, place: object) -> None:
    """Raise `RunError` unless this release can read that format version. `place` names the file."""
    if not isinstance(version, int):
        raise RunError(f"{place} has no format version, so art-hipfire did not write it; use another path")
    if version > FORMAT_VERSION:
        raise RunError(f"{place} has format version {version}; upgrade art-hipfire to read it")


def _staging_path(path: Path) -> Path:
    return path.with_name(_STAGING_PREFIX + secrets.token_hex(8))


def fsync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
