"""A run's Parquet files, read by column for the pages that span all steps."""

import json
import math
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from art_hipfire.runs.folder import Run, step_and_part

FileStamp = tuple[int, int, int]  # modification time in nanoseconds, size and inode
LoggedFiles = dict[int, dict[str, list[Path]]]  # by step and split, in the order of logging

REWARD_COLUMNS = ("reward", "turn_rewards")


def file_stamp(path: Path) -> FileStamp:
    """Return a value that changes with the file. Cached functions take it, so that a change is a miss."""
    try:
        status = path.stat()
    except OSError:
        return 0, 0, 0
    return status.st_mtime_ns, status.st_size, status.st_ino


def logged_files(run: Run) -> LoggedFiles:
    """List all the files of logged rollouts, from the first step to the last."""
    folders = (folder for folder in run.folder.glob("trajectories/*") if folder.is_dir())
    return _by_step(tuple((folder, tuple(os.listdir(folder))) for folder in folders))


@lru_cache(8)
def _by_step(listing: tuple[tuple[Path, tuple[str, ...]], ...]) -> LoggedFiles:
    """Sort the files of each folder. A search asks for this again at each of its slices."""
    paths = (folder / name for folder, names in listing for name in names)
    places = {path: place for path in paths if (place := step_and_part(path))}
    files: LoggedFiles = {}
    for path in sorted(places, key=places.__getitem__):
        files.setdefault(places[path][0], {}).setdefault(unquote(path.parent.name), []).append(path)
    return files


def total_rewards(table: pa.Table) -> np.ndarray:
    """Return each row's final reward plus its turns' rewards, or NaN. The table needs `REWARD_COLUMNS`."""
    rewards = table["reward"].to_numpy().copy()
    if table["turn_rewards"].null_count < len(table):
        for row, text in enumerate(table["turn_rewards"].to_pylist()):
            by_turn = json.loads(text or "[]")
            rewards[row] = math.nan if None in by_turn else sum(by_turn, rewards[row])
    return rewards


def group_numbers(table: pa.Table) -> np.ndarray:
    """Number each row's group as the step's page does, where a group with no rollout has no number."""
    return np.unique(table["group"].to_numpy(), return_inverse=True)[1]


def finite_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the finite values, or None if there is none."""
    known = [value for value in values if value is not None and math.isfinite(value)]
    return math.fsum(value / len(known) for value in known) if known else None
