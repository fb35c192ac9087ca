"""Searches a run from its last step to its first, a slice of steps for each request."""

import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import Field

from art_hipfire.common.numbers import finite_number
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import read_columns
from art_hipfire.viewer.conversation import Json, task_title
from art_hipfire.viewer.curves import missing_files
from art_hipfire.viewer.damage import first_groups, note_damage
from art_hipfire.viewer.files import FileStamp, file_stamp, group_numbers, logged_files, total_rewards
from art_hipfire.viewer.matching import Query, excerpt, failure_text, matching_rows

_SLICE_SECONDS = 0.4  # A request starts on no further steps after this long.
_THREADS = min(4, os.cpu_count() or 1)
_FILES_PER_THREAD = 16
# Files are scanned together up to this size, since each scan compiles its pattern anew.
_BATCH_BYTES = 8 << 20
_FAILURE_CHARS = 200


class SliceRequest(Query):
    """A query, the slice to scan, and which of the slice's matches to list."""

    run: str
    split: str | None = None
    below: int | None = None  # the `below` of the answer before
    first: int | None = None  # Matches are listed from these steps only, and counted in all.
    last: int | None = None
    skip: int = Field(0, ge=0)
    limit: int = 25


@dataclass(frozen=True)
class _FileMatches:
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    rollouts: int = 0
    problem: str | None = None


def search(run: Run, request: SliceRequest) -> Json:
    """Count the matches of each step and split in the slice, and list those that were asked for.

    `below` in the result starts the next slice, and is None after the last.
    """
    query = Query(**request.model_dump(include=set(Query.model_fields)))
    files = logged_files(run)
    steps = [step for step in reversed(files) if request.below is None or step < request.below]
    deadline = time.monotonic() + _SLICE_SECONDS
    result: Json = {"counts": [], "listed": 0, "matches": [], "problems": [], "below": None}
    if request.below is None:
        result["problems"] = missing_files(run, files)
    done = 0
    while done < len(steps) and (not done or time.monotonic() < deadline):
        wave: list[tuple[int, str, list[Path]]] = []
        size = 0
        while done < len(steps) and size < _THREADS * _FILES_PER_THREAD:
            for split, paths in sorted(files[steps[done]].items()):
                if request.split in (None, split):
                    wave.append((steps[done], split, paths))
                    size += len(paths)
            done += 1
        found = _match_files([path for _, _, paths in wave for path in paths], query)
        for step, split, paths in wave:
            _add_step(result, request, step, split, {path: found[path] for path in paths})
    if done < len(steps):
        result["below"] = steps[done - 1]
    result["problems"] = list(dict.fromkeys(result["problems"]))
    splits = sorted({split for by_split in files.values() for split in by_split})
    return result | {"splits": splits, "steps_left": len(steps) - done, "steps": len(files)}


def _add_step(
    result: Json, request: SliceRequest, step: int, split: str, found: dict[Path, _FileMatches]
) -> None:
    rollouts = sum(file.rollouts for file in found.values())
    if rollouts:
        result["counts"].append([step, split, sum(len(file.rows) for file in found.values()), rollouts])
    result["problems"] += [file.problem for file in found.values() if file.problem]
    if (request.first is not None and step < request.first) or (
        request.last is not None and step > request.last
    ):
        return
    numbers = None
    for path, file in found.items():
        room = max(0, request.limit - len(result["matches"]))
        rows = file.rows[max(0, request.skip - result["listed"]) :][:room]
        result["listed"] += len(file.rows)
        if not len(rows):
            continue
        if numbers is None:
            numbers = first_groups(list(found), result["problems"])
        try:
            described = _describe(path, rows, numbers[path], request) if path in numbers else []
            result["matches"] += [{"step": step, "split": split} | match for match in described]
        except RunError as error:
            result["problems"].append(note_damage(path, error))


def _describe(path: Path, rows: np.ndarray, first_group: int, query: Query) -> list[Json]:
    table = read_columns(path, {"group", "member", "messages", *query.columns()})
    groups = group_numbers(table)[rows].tolist()
    table = table.take(rows)
    matches = []
    for row, group, reward in zip(table.to_pylist(), groups, total_rewards(table), strict=True):
        error = json.loads(row["exception"])
        matches.append(
            {
                "group": first_group + group,
                "rollout": row["member"],
                "reward": finite_number(reward),
                "title": task_title(json.loads(row["messages"])),
                "failure": error and failure_text(error)[:_FAILURE_CHARS],
                "excerpt": excerpt(row, query),
            }
        )
    return matches


def _match_files(paths: list[Path], query: Query) -> dict[Path, _FileMatches]:
    known = _known_matches(query)
    stamps = {path: file_stamp(path) for path in paths}
    new = [path for path in paths if (path, stamps[path]) not in known]
    if new:
        with ThreadPoolExecutor(_THREADS) as threads:  # Arrow releases the GIL.
            shares = [new[start::_THREADS] for start in range(_THREADS)]
            for found in threads.map(partial(_scan_files, query=query), shares):
                known.update({(path, stamps[path]): matches for path, matches in found.items()})
    return {path: known[path, stamps[path]] for path in paths}


@lru_cache(4)
def _known_matches(_: Query) -> dict[tuple[Path, FileStamp], _FileMatches]:
    """Return a recent query's results by file, so that a new page or a new step scans nothing twice."""
    return {}


def _scan_files(paths: list[Path], query: Query) -> dict[Path, _FileMatches]:
    found: dict[Path, _FileMatches] = {}
    tables: dict[Path, pa.Table] = {}
    size = 0
    for path in paths:
        try:
            tables[path] = read_columns(path, query.columns())
            size += tables[path].nbytes
        except RunError as error:
            found[path] = _FileMatches(problem=note_damage(path, error))
        if tables and (size >= _BATCH_BYTES or path == paths[-1]):
            found.update(_scan_tables(tables, query))
            tables = {}
            size = 0
    return found


def _scan_tables(tables: dict[Path, pa.Table], query: Query) -> Iterator[tuple[Path, _FileMatches]]:
    rows = matching_rows(pa.concat_tables(tables.values()), query).astype(np.int32)
    start = 0
    for path, table in tables.items():
        own = rows[(rows >= start) & (rows < start + len(table))] - start
        yield path, _FileMatches(own, len(table))
        start += len(table)
