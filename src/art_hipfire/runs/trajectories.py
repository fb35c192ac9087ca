"""Stored trajectories: a parquet row for each rollout, with the observations of its turns."""

import json
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from art_hipfire.runs.files import FORMAT_VERSION, RunError, check_version
from art_hipfire.runs.plain import plain
from hipfire_adapters.history.observation import Observation


@dataclass(frozen=True)
class StoredTrajectory:
    """A rollout. One that raised has only its `exception`."""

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


@dataclass(frozen=True)
class StoredGroup:
    members: list[StoredTrajectory]
    details: dict[str, Any] = field(default_factory=dict)  # its metadata, metrics and logs


_PLAIN = {"reward": pa.float64(), "advantage": pa.float64(), "skipped": pa.string()}
_JSON = ("messages", "tools", "additional_histories", "metrics", "metadata", "logs", "exception")
_ARRAYS = {
    "prompt_ids": pa.list_(pa.int32()),
    "ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float64()),
}
_SCHEMA = pa.schema(
    {"group": pa.int32(), "member": pa.int32(), "group_details": pa.string()}
    | _PLAIN
    | dict.fromkeys(_JSON, pa.string())
    | {"observations": pa.list_(pa.struct(_ARRAYS | {"record": pa.string()}))},
    metadata={"format_version": str(FORMAT_VERSION)},
)


def write_groups(path: Path, groups: Sequence[StoredGroup], software: dict[str, str] | None = None) -> None:
    rows = [
        {"group": index, "member": place, "group_details": _json(group.details)} | _row(member)
        for index, group in enumerate(groups)
        for place, member in enumerate(group.members)
    ]
    with path.open("wb") as file:
        schema = _SCHEMA.with_metadata(_SCHEMA.metadata | {b"software": json.dumps(software)})
        table = pa.Table.from_pylist(rows, schema)
        pq.write_table(table, file, compression="zstd", write_page_checksum=True)


def read_groups(path: Path, *, prompts: bool = True) -> list[StoredGroup]:
    """Without `prompts`, every turn's `prompt_ids` is empty. They are most of a file."""
    groups: dict[int, StoredGroup] = {}
    with _reading(path) as file:
        columns = [column.path for column in file.schema if prompts or ".prompt_ids." not in column.path]
        for row in file.read(columns, use_threads=False).to_pylist():
            group = groups.setdefault(row["group"], StoredGroup([], json.loads(row["group_details"])))
            group.members.append(_member(row))
    return list(groups.values())


def read_software(path: Path) -> dict[str, str] | None:
    """What sampled the file's turns, if that was recorded."""
    with _reading(path) as file:
        return json.loads(file.schema_arrow.metadata.get(b"software", "null"))


def read_member(path: Path, row: int) -> StoredTrajectory:
    """One whole rollout, counted through all the groups, without holding the others in memory."""
    with _reading(path) as file:
        for batch in islice(file.iter_batches(batch_size=1, use_threads=False), row, None):
            return _member(batch.to_pylist()[0])
    raise RunError(f"{path} has no rollout {row}")


@contextmanager
def _reading(path: Path) -> Generator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            version = (file.schema_arrow.metadata or {}).get(b"format_version")
            check_version(int(version) if version else None, path)
            yield file
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise RunError(f"could not read {path}: {error}") from error


def _row(member: StoredTrajectory) -> dict[str, Any]:
    turns = [
        {name: getattr(turn, name) for name in _ARRAYS}
        | {"record": json.dumps(replace(turn, prompt_ids=(), ids=(), logprobs=()).to_dict())}
        for turn in member.observations
    ]
    fields = {name: getattr(member, name) for name in _PLAIN}
    return fields | {name: _json(getattr(member, name)) for name in _JSON} | {"observations": turns}


def _member(row: dict[str, Any]) -> StoredTrajectory:
    turns = tuple(
        Observation.from_dict(json.loads(turn["record"]) | {name: turn.get(name, ()) for name in _ARRAYS})
        for turn in row["observations"]
    )
    fields = {name: row[name] for name in _PLAIN} | {name: json.loads(row[name]) for name in _JSON}
    return StoredTrajectory(**fields, observations=turns)


def _json(value: Any) -> str:
    return json.dumps(plain(value))
