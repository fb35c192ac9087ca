"""A run's history, trajectories and evaluations as Arrow tables, with one schema for all format versions."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from art_hipfire.common.numbers import finite_number
from art_hipfire.runs.evaluations import Estimate, StoredEvaluation
from art_hipfire.runs.history import NOT_METRICS, Row
from art_hipfire.runs.trajectories import read_columns, read_tasks, read_turn_lengths

_METRIC_PREFIX = "metrics/"
_JSON_TEXT = (
    "messages",
    "tools",
    "additional_histories",
    "metrics",
    "metadata",
    "logs",
    "exception",
    "group_details",
    "turn_rewards",
    "given_advantage",
    "turn_advantages",
    "teacher_context",
)
_STORED_COLUMNS = {"group", "member", "reward", "advantage", "skipped", *_JSON_TEXT}
_TRAJECTORY_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "split": pa.string(),
        "group": pa.int64(),
        "member": pa.int64(),
        "task": pa.string(),
        "reward": pa.float64(),
        "total_reward": pa.float64(),
        "advantage": pa.float64(),
        "skipped": pa.string(),
        "turns": pa.int64(),
        "completion_tokens": pa.int64(),
    }
    | dict.fromkeys(_JSON_TEXT, pa.string())
)
_EVALUATION_SCHEMA = pa.schema(
    {
        "evaluation": pa.int64(),
        "split": pa.string(),
        "checkpoint": pa.string(),
        "step": pa.int64(),
        "metric": pa.string(),
        "statistic": pa.string(),
        "against": pa.string(),
        "value": pa.float64(),
        "low": pa.float64(),
        "high": pa.float64(),
        "tasks": pa.int64(),
    }
)


def total_reward(reward: float | None, turn_rewards: Sequence[float | None] | None) -> float | None:
    """Add the turns' own rewards to the final one. The sum is None if any of them was not a number."""
    rewards = [reward, *(turn_rewards or ())]
    return None if None in rewards else finite_number(sum(filter(None, rewards)))


def history_table(rows: Sequence[Row]) -> pa.Table:
    """Merge each step's rows. A metric that a step lacks is null."""
    by_step: dict[int, Row] = {}
    for row in sorted(rows, key=lambda row: row["step"]):
        by_step.setdefault(row["step"], {}).update(row)
    metrics = dict.fromkeys(key for row in rows for key in row if key not in NOT_METRICS)
    merged = by_step.values()
    columns = {name: _numbers([row.get(name) for row in merged]) for name in metrics}
    return pa.table({"step": pa.array(list(by_step), pa.int64())} | columns)


def file_table(
    path: Path, step: int, split: str, first_group: int, columns: Sequence[str] | None
) -> tuple[pa.Table, int]:
    """Return a trajectory file's rows with at least `columns`, and its number of groups."""
    wanted = {*(_TRAJECTORY_SCHEMA.names if columns is None else columns)}
    has_metrics = columns is None or any(name.startswith(_METRIC_PREFIX) for name in wanted)
    needed = wanted | {"group"}
    if "total_reward" in wanted:
        needed |= {"reward", "turn_rewards"}
    if has_metrics:
        needed.add("metrics")
    stored = read_columns(path, needed & _STORED_COLUMNS)
    groups = stored["group"].to_pylist()
    values: dict[str, Any] = {name: stored[name] for name in stored.column_names} | {
        "step": [step] * len(groups),
        "split": [split] * len(groups),
        "group": [first_group + group for group in groups],
    }
    if "task" in wanted:
        values["task"] = read_tasks(path)
    if "total_reward" in wanted:
        pairs = zip(stored["reward"].to_pylist(), _parsed(stored, "turn_rewards"), strict=True)
        values["total_reward"] = [total_reward(*pair) for pair in pairs]
    if wanted & {"turns", "completion_tokens"}:
        lengths = read_turn_lengths(path)
        values["turns"] = list(map(len, lengths))
        values["completion_tokens"] = list(map(sum, lengths))
    schema = pa.schema([field for field in _TRAJECTORY_SCHEMA if field.name in wanted | {"step"}])
    table = pa.table({name: values[name] for name in schema.names}).cast(schema)
    if has_metrics:
        metrics = _parsed(stored, "metrics")
        for name in dict.fromkeys(name for own in metrics for name in own):
            table = table.append_column(_METRIC_PREFIX + name, _numbers([own.get(name) for own in metrics]))
    return table, len(set(groups))


def join_files(tables: Sequence[pa.Table], columns: Sequence[str] | None) -> pa.Table:
    """Join the results of `file_table`. A metric that a file lacks is null in its rows."""
    table = pa.concat_tables([_TRAJECTORY_SCHEMA.empty_table(), *tables], promote_options="default")
    if columns is None:
        return table
    for name in columns:
        if name in table.column_names:
            continue
        if not name.startswith(_METRIC_PREFIX) or table.num_rows:
            known = f"{', '.join(_TRAJECTORY_SCHEMA.names)}, and {_METRIC_PREFIX}NAME for each logged metric"
            raise ValueError(f"there is no column {name!r}; there are {known}")
        table = table.append_column(name, _numbers([]))
    return table.select(list(columns))


def evaluations_table(evaluations: Sequence[StoredEvaluation]) -> pa.Table:
    """Give each mean, pass rate and paired difference a row. `evaluation` is an index into the argument."""
    rows = [
        {"evaluation": index, "split": evaluation.split} | place | estimate.model_dump()
        for index, evaluation in enumerate(evaluations)
        for place, estimate in _estimates(evaluation)
    ]
    return pa.Table.from_pylist(rows, _EVALUATION_SCHEMA)


def _estimates(evaluation: StoredEvaluation) -> Iterator[tuple[dict[str, Any], Estimate]]:
    for result in evaluation.checkpoints:
        for metric, summary in result.metrics.items():
            place = {
                "checkpoint": result.label,
                "step": result.step,
                "metric": metric,
                "tasks": summary.tasks,
            }
            yield place | {"statistic": "mean"}, summary.mean
            for sign, estimates in (("@", summary.pass_at), ("^", summary.pass_all)):
                for k, estimate in estimates.items():
                    yield place | {"statistic": f"pass{sign}{k}"}, estimate
    steps = {result.label: result.step for result in evaluation.checkpoints}
    for comparison in evaluation.comparisons:
        for metric, difference in comparison.metrics.items():
            place = {
                "checkpoint": comparison.after,
                "step": steps.get(comparison.after),
                "metric": metric,
                "statistic": "difference",
                "against": comparison.before,
                "tasks": difference.tasks,
            }
            yield place, difference.mean


def _parsed(table: pa.Table, column: str) -> list[Any]:
    return [json.loads(text or "null") for text in table[column].to_pylist()]


def _numbers(values: Sequence[Any]) -> pa.Array:
    return pa.array([finite_number(value) for value in values], pa.float64())
