"""Stored trajectories: a parquet row for each rollout, with the observations of its turns."""

import hashlib
import json
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from art_hipfire.runs.files import FORMAT_VERSION, DamageError, RunError, check_version, reading
from art_hipfire.runs.plain import plain
from art_hipfire.runs.tasks import opening_messages, share_with_failures, task_id
from hipfire_adapters.history.linked_prompt import LinkedPrompt
from hipfire_adapters.history.observation import Observation


@dataclass(frozen=True)
class StoredTrajectory:
    """A rollout as it is stored. One that raised has its `exception`, and the turns before it."""

    reward: float | None = None
    advantage: float | None = None  # None if it was not offered for training, or could not be compared
    skipped: str | None = None
    messages: list[Any] = field(default_factory=list)
    tools: list[Any] | None = None
    additional_histories: list[Any] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    logs: list[str] = field(default_factory=list)
    exception: dict[str, Any] | None = None
    observations: tuple[Observation, ...] = ()
    turn_rewards: list[float | None] | None = None  # one for each observation, if any is not 0
    given_advantage: Any = None  # `Trajectory.advantage`
    # For each observation a number, or one for each token, where they differ. `advantage` is then their mean.
    turn_advantages: list[Any] | None = None
    teacher_context: str | None = None
    # The task's id. Older files lack it, so use `group_tasks` or `read_tasks`, which then derive it.
    task: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class StoredGroup:
    """A group of rollouts as it is stored."""

    members: list[StoredTrajectory]
    details: dict[str, Any] = field(default_factory=dict)  # its metadata, metrics and logs


_SCALAR_COLUMNS = {"reward": pa.float64(), "advantage": pa.float64(), "skipped": pa.string()}
_JSON_COLUMNS = ("messages", "tools", "additional_histories", "metrics", "metadata", "logs", "exception")
# These hold JSON or null. Format versions 1 and 2 lack them.
_OPTIONAL_COLUMNS = ("turn_rewards", "given_advantage", "turn_advantages", "teacher_context")
# A turn's prompt is the first `prompt_kept` tokens of the prompt of the rollout's turn number `prompt_base`,
# followed by `prompt_added`. Format version 1 has the whole prompt in `prompt_ids`.
_TURN_FIELDS = {
    "prompt_base": pa.int32(),
    "prompt_kept": pa.int32(),
    "prompt_added": pa.list_(pa.int32()),
    "ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float64()),
    "record": pa.string(),
}
_SCHEMA = pa.schema(
    {"group": pa.int32(), "member": pa.int32(), "group_details": pa.string()}
    | _SCALAR_COLUMNS
    | dict.fromkeys(_JSON_COLUMNS + _OPTIONAL_COLUMNS, pa.string())
    | {"observations": pa.list_(pa.struct(_TURN_FIELDS)), "task": pa.string()},
    metadata={"format_version": str(FORMAT_VERSION)},
)


def write_groups(
    path: Path, groups: Sequence[StoredGroup], software: dict[str, str] | None = None, digest: str = ""
) -> None:
    """Write the groups to a Parquet file.

    `software` describes what sampled them. `digest` is their `content_digest`, if the caller has it.
    """
    rows = [
        {"group": group_index, "member": index, "group_details": _json(group.details), "task": task}
        | _to_row(member)
        for group_index, group in enumerate(groups)
        for index, (member, task) in enumerate(zip(group.members, group_tasks(group), strict=True))
    ]
    metadata = {b"software": json.dumps(software), b"content_digest": digest or content_digest(groups)}
    with path.open("wb") as file:
        schema = _SCHEMA.with_metadata(_SCHEMA.metadata | metadata)
        table = pa.Table.from_pylist(rows, schema)
        pq.write_table(table, file, compression="zstd", write_page_checksum=True, write_statistics=False)


def read_groups(path: Path, *, prompts: bool = True) -> list[StoredGroup]:
    """Read a file's groups. With `prompts=False`, which is faster, every turn's `prompt_ids` is empty."""
    groups: dict[int, StoredGroup] = {}
    with _open_parquet(path) as file:
        for row in _read_table(file, prompts=prompts).to_pylist():
            group = groups.setdefault(row["group"], StoredGroup([], json.loads(row["group_details"])))
            group.members.append(_from_row(row))
    return list(groups.values())


def count_groups(path: Path) -> int:
    """Count a file's groups. This meets the same damage as `read_groups` without prompts, and is faster."""
    with _open_parquet(path) as file:
        return len(_read_table(file, prompts=False)["group"].unique())


def group_tasks(group: StoredGroup) -> list[str | None]:
    """List the id of each member's task. It is None only if no member of the group tells."""
    tasks = [
        member.task
        or _derived_task(member.messages, len(member.observations), member.metadata, group.details)
        for member in group.members
    ]
    # A failed rollout has lost its metadata, so the other members know its task better than its messages do.
    pairs = zip(group.members, tasks, strict=True)
    shared = share_with_failures([member.task if member.exception else task for member, task in pairs])
    return [known or task for known, task in zip(shared, tasks, strict=True)]


def read_tasks(path: Path) -> list[str | None]:
    """List the id of each row's task, as `group_tasks` would, without reading any token."""
    with _open_parquet(path) as file:
        if "task" in file.schema_arrow.names:
            return file.read(["task"], use_threads=False)["task"].to_pylist()
        records = next(column.path for column in file.schema if column.path.endswith(".record"))
        table = file.read(["group", "group_details", "messages", "metadata", records], use_threads=False)
        turns = table["observations"].combine_chunks().value_lengths()
        rows = table.drop_columns("observations").append_column("turns", turns).to_pylist()
        return [
            task
            for _, members in groupby(rows, key=lambda row: row["group"])
            for task in share_with_failures([_task_of_row(row) for row in members])
        ]


def read_columns(path: Path, names: Iterable[str]) -> pa.Table:
    """Read some columns as they are stored. One that an older file lacks is null.

    The name "records" stands for each row's list of its turns' JSON records, without their tokens.
    """
    with _open_parquet(path) as file:
        paths = {column.path.rpartition(".")[2]: column.path for column in file.schema}
        paths["records"] = paths["record"]
        wanted = list(dict.fromkeys(names))
        table = file.read([paths[name] for name in wanted if name in paths], use_threads=False)
        columns = {}
        for name in wanted:
            if name == "records":
                turns = table["observations"].combine_chunks()
                columns[name] = pa.ListArray.from_arrays(turns.offsets, turns.values.field("record"))
            else:
                columns[name] = table[name] if name in paths else pa.nulls(len(table), pa.string())
        return pa.table(columns)


def read_turn_lengths(path: Path) -> list[list[int]]:
    """List, for each row, how many tokens each of its turns sampled."""
    with _open_parquet(path) as file:
        ids = [column.path for column in file.schema if ".ids." in column.path]
        turns = file.read(ids, use_threads=False)["observations"].combine_chunks()
        return pa.ListArray.from_arrays(turns.offsets, turns.values.field("ids").value_lengths()).to_pylist()


def read_software(path: Path) -> dict[str, str] | None:
    """Return the software that sampled the file's turns, if that was recorded."""
    with _open_parquet(path) as file:
        return json.loads(file.schema_arrow.metadata.get(b"software", "null"))


def content_digest(groups: Sequence[StoredGroup]) -> str:
    """Hash the groups, so that rollouts which are logged or sampled again can be recognised.

    The digest leaves out what differs between such repeats: timings, tracebacks, the ids of sessions and
    turns, cache hits, advantages and reasons for skipping.
    """
    digest = hashlib.sha256()
    for group in groups:
        details = group.details | {"metrics": _without_durations(group.details.get("metrics", {}))}
        for value in (plain(details), *map(_digested_content, group.members)):
            digest.update(json.dumps(value, sort_keys=True).encode())
    return digest.hexdigest()


def read_content_digest(path: Path) -> str:
    """Return the `content_digest` of a file's groups."""
    with _open_parquet(path) as file:
        stored = file.schema_arrow.metadata.get(b"content_digest")
    return stored.decode() if stored else content_digest(read_groups(path))  # Version 1 stores none.


def read_member(path: Path, row: int) -> StoredTrajectory:
    """Read one rollout by its row in the file, without holding the others in memory."""
    with _open_parquet(path) as file:
        for batch in islice(file.iter_batches(batch_size=1, use_threads=False), row, None):
            return _from_row(batch.to_pylist()[0])
    raise RunError(f"{path} has no rollout {row}")


@contextmanager
def _open_parquet(path: Path) -> Generator[pq.ParquetFile]:
    try:
        with reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
            version = (file.schema_arrow.metadata or {}).get(b"format_version")
            check_version(int(version) if version else None, path)
            yield file
    except (KeyError, pa.ArrowException) as error:
        raise DamageError(f"could not read {path}: {error}") from error


def _read_table(file: pq.ParquetFile, *, prompts: bool) -> pa.Table:
    columns = [column.path for column in file.schema if prompts or ".prompt_" not in column.path]
    return file.read(columns, use_threads=False)


def _task_of_row(row: dict[str, Any]) -> str | None:
    messages, metadata, details = (
        json.loads(row[name]) for name in ("messages", "metadata", "group_details")
    )
    return _derived_task(messages, row["turns"], metadata, details)


def _derived_task(messages: list[Any], turns: int, metadata: Any, details: dict[str, Any]) -> str | None:
    return task_id(opening_messages(messages, turns), metadata, details.get("metadata"))


def _digested_content(member: StoredTrajectory) -> list[Any]:
    fields = {name: getattr(member, name) for name in ("reward", *_JSON_COLUMNS)}
    if member.turn_rewards:
        fields["turn_rewards"] = member.turn_rewards
    fields["metrics"] = _without_durations(member.metrics)
    fields["exception"] = member.exception and member.exception | {"traceback": None}
    turns = [(turn.version, turn.prompt_length, turn.ids, turn.logprobs) for turn in member.observations]
    return [plain(fields), turns]


def _without_durations(metrics: dict[str, Any]) -> dict[str, Any]:
    """Drop the metrics that `Trajectory.finish` and `Trajectory.track_duration` measure."""
    return {name: value for name, value in metrics.items() if not str(name).endswith("duration")}


def _to_row(member: StoredTrajectory) -> dict[str, Any]:
    fields = {name: getattr(member, name) for name in _SCALAR_COLUMNS}
    fields |= {name: _json(getattr(member, name)) for name in _JSON_COLUMNS}
    optional = {name: getattr(member, name) for name in _OPTIONAL_COLUMNS}
    fields |= {name: _json(value) for name, value in optional.items() if value is not None}
    return fields | {"observations": _turns_to_rows(member.observations)}


def _turns_to_rows(turns: Sequence[Observation]) -> list[dict[str, Any]]:
    rows = []
    prompts: list[LinkedPrompt] = []
    numbers: dict[LinkedPrompt | None, int] = {}
    for number, turn in enumerate(turns):
        prompt = turn.linked_prompt.linked_to(prompts)
        record = replace(turn, prompt_ids=(), ids=(), logprobs=()).to_dict()
        rows.append(
            {
                "prompt_base": numbers.get(prompt.base),
                "prompt_kept": prompt.kept,
                "prompt_added": prompt.added,
                "ids": turn.ids,
                "logprobs": turn.logprobs,
                "record": json.dumps(record),
            }
        )
        prompts.append(turn.linked_prompt)
        numbers[turn.linked_prompt] = number
    return rows


def _from_row(row: dict[str, Any]) -> StoredTrajectory:
    fields = {name: row[name] for name in _SCALAR_COLUMNS} | {
        name: json.loads(row[name]) for name in _JSON_COLUMNS
    }
    fields |= {name: json.loads(row[name]) for name in _OPTIONAL_COLUMNS if row.get(name)}
    return StoredTrajectory(
        **fields, observations=_turns_from_rows(row["observations"]), task=row.get("task")
    )


def _turns_from_rows(rows: list[dict[str, Any]]) -> tuple[Observation, ...]:
    turns: list[Observation] = []
    for row in rows:
        base = None if row.get("prompt_base") is None else turns[row["prompt_base"]].linked_prompt
        added = row.get("prompt_added") or row.get("prompt_ids") or ()
        prompt = LinkedPrompt(base, row.get("prompt_kept", 0), tuple(added))
        record = json.loads(row["record"]) | {"ids": row["ids"], "logprobs": row["logprobs"]}
        turns.append(replace(Observation.from_dict(record), prompt_ids=prompt))
    return tuple(turns)


def _json(value: Any) -> str:
    return json.dumps(plain(value))
