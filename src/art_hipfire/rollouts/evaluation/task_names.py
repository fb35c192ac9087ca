"""An evaluated task has a key from its value, which chooses its noise, and an id that users see."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from art_hipfire.runs.evaluations import StoredEvaluation
from hipfire_adapters.common.digests import digest

_MAX_DEPTH = 8
_ID_LENGTH = 16
# The `repr` of these types is their value.
_PLAIN_REPR = (Enum, PurePath, bytes, range, date, time, timedelta, Decimal, Fraction, UUID)


def task_keys(tasks: Sequence[Any]) -> list[str]:
    """Return a key for each task that is the same in every process and at every place in the list.

    Tasks whose values cannot be told apart are numbered in order, so that no two share their noise.
    """
    seen: Counter[str] = Counter()
    keys = []
    for task in tasks:
        content = digest(_stable_value(task))
        seen[content] += 1
        keys.append(digest(content, seen[content]))
    return keys


def unique_ids(names: Iterable[str | None], keys: Iterable[str]) -> list[str]:
    """Number the names that repeat. A task that no rollout has named goes by the start of its key."""
    seen: Counter[str] = Counter()
    ids: dict[str, None] = {}
    for given, key in zip(names, keys, strict=True):
        name = key[:_ID_LENGTH] if given is None else given
        unique = name
        while unique in ids:
            seen[name] += 1
            unique = f"{name}#{seen[name] + 1}"
        ids[unique] = None
    return list(ids)


def matching_ids(earlier: StoredEvaluation, later: StoredEvaluation) -> list[str | None]:
    """List, for each of the earlier tasks, its id in the later evaluation, or None if that lacks it.

    Tasks match by id. They match by key instead if either one's id was numbered or is only a stand-in.
    """
    old_unsure = _unsure_ids(earlier)
    new_unsure = _unsure_ids(later)
    same = (set(earlier.tasks) - old_unsure) & (set(later.tasks) - new_unsure)
    old_keys = dict(zip(earlier.tasks, earlier.task_keys, strict=False))
    by_key = {key: task for key, task in zip(later.task_keys, later.tasks, strict=False) if task not in same}

    def match(task: str) -> str | None:
        if task in same:
            return task
        other = by_key.get(old_keys.get(task))
        return other if task in old_unsure or other in new_unsure else None

    return list(map(match, earlier.tasks))


def _unsure_ids(evaluation: StoredEvaluation) -> set[str]:
    """Return the ids that depend on the order of the tasks, or on which of them failed."""
    ids = set(evaluation.tasks)
    repeated = {task for task in ids if f"{task}#2" in ids}
    return {
        task
        for task, key in zip(evaluation.tasks, evaluation.task_keys, strict=False)
        if task in repeated or task.rpartition("#")[0] in repeated or task == key[:_ID_LENGTH]
    }


def _stable_value(value: Any, depth: int = 0) -> Any:
    """Return a task's data as JSON. An object in it that is not data, such as a sandbox, counts as None.

    A `repr` would not do, since it may hold an address or a set's order, which change between processes.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, _PLAIN_REPR):
        return repr(value)
    if depth == _MAX_DEPTH or isinstance(value, type):
        return None
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif depth == 0 and not isinstance(value, Iterable):  # The task itself may be of any class.
        value = getattr(value, "__dict__", None) or value
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted((_stable_value(item, depth + 1) for item in items), key=json.dumps)
    if isinstance(value, Sequence):
        return [_stable_value(item, depth + 1) for item in value]
    return _stable_value(value.tolist(), depth + 1) if hasattr(value, "tolist") else None
