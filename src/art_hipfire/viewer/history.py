"""A run's history as the pages show it: one value for each metric and step."""

import json
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from art_hipfire.common.numbers import finite_number
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.history import NOT_METRICS, splits_with_rollouts
from art_hipfire.runs.trajectories import read_columns
from art_hipfire.viewer.catalog import last_kept_step, run_stamp, without_superseded
from art_hipfire.viewer.damage import note_damage, read_description
from art_hipfire.viewer.files import (
    REWARD_COLUMNS,
    FileStamp,
    file_stamp,
    finite_mean,
    logged_files,
    total_rewards,
)

# A step with no tokens to measure them over stores these as null, which is no sign of a fault.
_MAY_BE_UNMEASURED = ("prefix_tree/compression_ratio", "sampled/cached_share")
Metrics = dict[str, float | None]  # None stands for a value that was not finite.


@dataclass(frozen=True)
class MetricHistory:
    """Every logged step's metrics, in the order of the steps."""

    steps: dict[int, Metrics]
    damaged: list[str]  # what is wrong with each line that cannot be read
    kept_step: int | None  # If the run was rewound by hand and has not gone on, later steps are discarded.


def read_history(run: Run) -> MetricHistory:
    """Return the run's metrics. Where a split was logged twice at a step, its means are over all rollouts."""
    return _read_history(run, run_stamp(run))


@lru_cache(16)
def _read_history(run: Run, _: tuple[FileStamp, ...]) -> MetricHistory:
    steps: dict[int, Metrics] = {}
    damaged: list[str] = []
    summaries: defaultdict[tuple[int, str], list[Metrics]] = defaultdict(list)
    previous_step_time = _timestamp(read_description(run)[0].get("created_at"))
    rows = run.history(damaged)
    for row in without_superseded(rows):
        metrics = {key: finite_number(value) for key, value in row.items() if key not in NOT_METRICS}
        if metrics.get("parity/tokens") == 0:  # Format version 1 stores a gap over no tokens as 0.
            metrics.pop("parity/logprob_gap_max", None)
        for key in _MAY_BE_UNMEASURED:
            if metrics.get(key) is None:
                metrics.pop(key, None)
        if "trained/updates" in metrics:
            now = _timestamp(row.get("recorded_at"))
            metrics |= _throughput(metrics, now - previous_step_time)
            previous_step_time = now
        steps.setdefault(row["step"], {}).update(metrics)
        for split in splits_with_rollouts(row):
            summaries[row["step"], split].append(metrics)
    repeated = {place: logged for place, logged in summaries.items() if len(logged) > 1}
    files = logged_files(run) if repeated else {}
    for (step, split), logged in repeated.items():
        steps[step] |= _pooled(split, logged, files.get(step, {}).get(split, []))
    return MetricHistory(dict(sorted(steps.items())), damaged, last_kept_step(run, rows))


def _pooled(split: str, rows: list[Metrics], paths: list[Path]) -> Metrics:
    """Combine several rows of one split and step. A mean that the rollouts cannot give is the rows' mean."""
    totals: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for path in paths:
        for name, total in _file_means(path, file_stamp(path)).items():
            totals[f"{split}/{name}"].append(total)
    pooled: Metrics = {}
    for key in {key for row in rows for key in row if key.startswith(f"{split}/")}:
        if key in totals:
            count = sum(count for _, count in totals[key])
            pooled[key] = sum(mean * own for mean, own in totals[key]) / count
        else:
            pooled[key] = finite_mean(row.get(key) for row in rows)
    return pooled


@lru_cache(1 << 16)
def _file_means(path: Path, _: FileStamp) -> dict[str, tuple[float, int]]:
    """Return the mean of each of a file's metrics, with the number of rollouts that have it."""
    try:
        table = read_columns(path, ["metrics", "exception", *REWARD_COLUMNS])
    except RunError as error:
        note_damage(path, error)
        return {}
    values: defaultdict[str, list[Any]] = defaultdict(list)
    for text in table["metrics"].to_pylist():
        for name, value in json.loads(text).items():
            values[name].append(value)
    values["reward"] = total_rewards(table).tolist()
    values["exception_rate"] = [text != "null" for text in table["exception"].to_pylist()]
    means = {}
    for name, given in values.items():
        known = [number for number in map(finite_number, given) if number is not None]
        if known:
            means[name] = (sum(known) / len(known), len(known))
    return means


def _throughput(metrics: Metrics, seconds: float) -> Metrics:
    """Derive token rates. `seconds` is all the time since the step before, with tools and validation."""
    ratios = {
        "throughput/sampled_tokens_per_second": (metrics.get("sampled/tokens"), seconds),
        "throughput/trainer_tokens_per_second": (
            metrics.get("prefix_tree/tokens"),
            metrics.get("time/train_seconds") or 0,
        ),
    }
    return {key: finite_number(count / time) for key, (count, time) in ratios.items() if count and time > 0}


def _timestamp(text: Any) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (TypeError, ValueError):
        return float("nan")
