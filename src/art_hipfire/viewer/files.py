"""A run's Parquet files, read by column for the pages that span all steps."""

import json
import math
from collections.abc import Iterable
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
    places = ((step_and_part(path), path) for path in run.folder.glob("trajectories/*/*.parquet"))
    files: LoggedFiles = {}
    for (step, _), split, path in sorted((place, path.parent.name, path) for place, path in places if place):
        files.setdefault(step, {}).setdefault(unquote(split), []).append(path)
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
