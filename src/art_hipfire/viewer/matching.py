"""Decides which rows of a table of rollouts match a search, and says where the text was found."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, Field

from art_hipfire.viewer import patterns
from art_hipfire.viewer.conversation import Json, as_text, normalize_message, sampled_message
from art_hipfire.viewer.files import REWARD_COLUMNS, total_rewards

_AN_OBJECT = "^[{]"
_MAX_CHARS = 500
_EXCERPT_CHARS = 80  # on each side of a match

Rows = np.ndarray  # indices into a table
Texts = Iterable[tuple[str, str]]  # each with the name of its place, such as "reasoning"


class Query(BaseModel):
    """What a rollout must have. Every field that is given must hold."""

    model_config = ConfigDict(frozen=True)

    text: str = Field("", max_length=_MAX_CHARS)
    sampled: bool = False  # whether the text must be in a sampled turn
    tool: str = Field("", max_length=_MAX_CHARS)
    failed: bool | None = None
    exception: str = Field("", max_length=_MAX_CHARS)  # part of its type or message
    finish: str = Field("", max_length=_MAX_CHARS)  # any turn's finish reason
    min: float | None = None  # These two bound the total reward, inclusively.
    max: float | None = None

    def columns(self) -> list[str]:
        """List the columns that `matching_rows` and `excerpt` need."""
        names = ["exception", *REWARD_COLUMNS]
        if self.text:
            names += ["records"] if self.sampled else _TEXTS
        if self.tool:
            names += ["messages", "additional_histories", "records"]
        if self.finish:
            names.append("records")
        return list(dict.fromkeys(names))


def matching_rows(table: pa.Table, query: Query) -> Rows:
    """Return the rows that match, in order. The cheap conditions go first, and leave less to scan."""
    rows = np.arange(len(table))
    if query.min is not None:
        rows = rows[total_rewards(table)[rows] >= query.min]
    if query.max is not None:
        rows = rows[total_rewards(table)[rows] <= query.max]
    if query.failed is not None:
        rows = rows[np.isin(rows, _scan(table, "exception", rows, _AN_OBJECT)) == query.failed]
    if query.exception:
        failed = _scan(table, "exception", rows, _AN_OBJECT)
        sought = _search_text(query.exception)
        rows = _parse(table, "exception", failed, sought, lambda error: [("", failure_text(error))])
    if query.finish:
        rows = _scan(table, "records", rows, patterns.finished_with(query.finish))
    if query.tool:
        pattern = patterns.call_of(query.tool)
        names = ("messages", "records", "additional_histories")
        rows = _in_any(names, rows, lambda name, rest: _scan(table, name, rest, pattern))
    if query.text:
        sought = _search_text(query.text)
        names = ["records"] if query.sampled else _TEXTS
        rows = _in_any(names, rows, lambda name, rest: _with_text(table, name, rest, sought))
    return rows


def excerpt(row: Json, query: Query) -> Json | None:
    """Return the first place in a row that has the query's text, with the text around it."""
    if not query.text:
        return None
    sought = _search_text(query.text)
    for name in ["records"] if query.sampled else _TEXTS:
        stored = [*map(json.loads, row[name])] if name == "records" else json.loads(row[name] or "null")
        for place, text in _TEXTS[name](stored):
            match = sought.in_text.search(text)
            if match:
                start = max(0, match.start() - _EXCERPT_CHARS)
                end = match.end() + _EXCERPT_CHARS
                return {
                    "place": place,
                    "before": "…" * (start > 0) + text[start : match.start()],
                    "match": match[0],
                    "after": text[match.end() : end] + "…" * (end < len(text)),
                }
    return None


def failure_text(error: Json) -> str:
    """Return a stored exception as a traceback's last line has it."""
    return f"{error['type']}: {error['message']}"


def _with_text(table: pa.Table, name: str, rows: Rows, sought: patterns.SearchText) -> Rows:
    """Return the rows with the text in one column. Only those that no pattern can settle are parsed."""
    if name == "records":
        return _scan(table, name, rows, sought.under(*patterns.TEXT_KEYS, "name"))
    doubtful = _scan(table, name, rows, sought.anywhere)
    certain = doubtful[:0]
    if name == "messages":
        certain = _scan(table, name, doubtful, sought.under(*patterns.TEXT_KEYS, "name"))
        doubtful = np.setdiff1d(doubtful, certain)
        doubtful = np.setdiff1d(doubtful, _scan(table, name, doubtful, patterns.USUAL_MESSAGES))
    elif name == "additional_histories":  # Here "name" may be that of a tool that was only offered.
        certain = _scan(table, name, doubtful, sought.under(*patterns.TEXT_KEYS))
        doubtful = np.setdiff1d(doubtful, certain)
    return np.union1d(certain, _parse(table, name, doubtful, sought, _TEXTS[name]))


def _in_any(names: Iterable[str], rows: Rows, find: Callable[[str, Rows], Rows]) -> Rows:
    """Return the rows that `find` gives for any column. A row that is found is not looked at again."""
    rest = rows
    for name in names:
        rest = np.setdiff1d(rest, find(name, rest))
    return np.setdiff1d(rows, rest)


def _scan(table: pa.Table, name: str, rows: Rows, pattern: str) -> Rows:
    """Return the rows whose stored JSON matches an RE2 pattern. Under "records", any turn's may."""
    if not len(rows):
        return rows
    values = _take(table, name, rows)
    texts = values.flatten() if name == "records" else values
    found = pc.call_function("match_substring_regex", [texts], pc.MatchSubstringOptions(pattern))
    if name == "records":
        return rows[np.unique(values.value_parent_indices().filter(found).to_numpy())]
    return rows[found.fill_null(False).to_numpy(zero_copy_only=False)]


def _parse(
    table: pa.Table, name: str, rows: Rows, sought: patterns.SearchText, texts: Callable[[Any], Texts]
) -> Rows:
    """Return the rows in whose parsed JSON `texts` finds the text. Equal values are parsed once."""
    values = _take(table, name, rows).to_pylist()
    found = {
        value
        for value in set(values)
        if any(sought.in_text.search(text) for _, text in texts(json.loads(value)))
    }
    return rows[np.array([value in found for value in values], bool)]


def _take(table: pa.Table, name: str, rows: Rows) -> pa.Array:
    column = table[name] if len(rows) == len(table) else table[name].take(rows)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _message_texts(messages: Iterable[Any]) -> Iterator[tuple[str, str]]:
    for message in map(normalize_message, messages):
        place = "result" if message["role"] == "tool" else message["role"]
        yield "reasoning", message["reasoning"]
        yield place, message["content"]
        yield place, message["name"]
        for call in message["calls"]:
            yield "call", call["name"]
            yield "call", call["arguments"]


def _field_texts(place: str, fields: Any) -> Texts:
    return [(place, as_text(value)) for value in (fields.values() if isinstance(fields, dict) else [fields])]


def _log_texts(place: str, logs: Any) -> Texts:
    return [(place, as_text(line)) for line in (logs if isinstance(logs, list) else [logs])]


# For each column with text, how to list the texts in its parsed JSON.
_TEXTS: dict[str, Callable[[Any], Texts]] = {
    "messages": _message_texts,
    "records": lambda records: _message_texts(map(sampled_message, records)),
    "additional_histories": lambda histories: _message_texts(
        message for history in histories for message in history["messages"]
    ),
    "exception": lambda error: (
        [("exception", failure_text(error)), ("traceback", error["traceback"])] if error else []
    ),
    "logs": lambda logs: _log_texts("log", logs),
    "metadata": lambda metadata: _field_texts("metadata", metadata),
    "teacher_context": lambda context: [("teacher's context", as_text(context))],
    "group_details": lambda details: [
        *_log_texts("group's log", details.get("logs")),
        *_field_texts("group's metadata", details.get("metadata")),
    ],
}

_search_text = lru_cache(8)(patterns.SearchText)
