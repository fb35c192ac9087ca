"""A script's own values as strict JSON. None of them may cost it a record, or be changed by being stored."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_DEEPEST = 64


def plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """NaN and infinity become None, and what JSON cannot hold becomes text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if id(value) in within or len(within) > _DEEPEST:
        return "..."
    within = (*within, id(value))
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(key): plain(one, within) for key, one in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(one, within) for one in value]
    try:
        return plain(_opened(value), within)
    except (TypeError, ValueError):
        return repr(value)


def _opened(value: Any) -> Any:
    if isinstance(value, type | Iterator):  # reading an iterator would use it up, or never end
        return repr(value)
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True, warnings=False)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        return value.tolist()
    return to_jsonable_python(value, fallback=repr, bytes_mode="hex")
