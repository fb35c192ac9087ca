"""A task's stable identity: the id that the script gave it, or else a digest of its opening messages."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from art_hipfire.runs.plain import plain

_ID_KEYS = ("task_id", "scenario_id")  # The second is what ART's scripts write.
_DIGEST_LENGTH = 16


def task_id(opening: Sequence[Any], *metadata: Any) -> str | None:
    """Return the id in the first `metadata` that has one, or a digest of `opening`, or None if it is empty.

    `metadata` is a trajectory's and then its group's.
    """
    for given in metadata:
        for key in _ID_KEYS:
            if isinstance(given, Mapping) and given.get(key) is not None:
                return _encodable(str(plain(given[key])))
    if not opening:
        return None
    content = json.dumps([_content(message) for message in plain(opening)], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:_DIGEST_LENGTH]


def opening_messages(messages: Sequence[Any], turns: int) -> Sequence[Any]:
    """Return the messages before the first sampled one, in a conversation that has `turns` sampled turns.

    Assistant messages beyond that number are taken to be examples in the prompt.
    """
    replies = [
        index
        for index, message in enumerate(messages)
        if isinstance(message, Mapping) and message.get("role") == "assistant"
    ]
    if not replies:
        return messages
    examples = max(0, len(replies) - turns) if turns else 0
    return messages[: replies[examples]]


def share_with_failures(tasks: Sequence[str | None]) -> list[str | None]:
    """Give the members of one group that have no task the others' task, if the others agree on it."""
    known = set(tasks) - {None}
    return [*known] * len(tasks) if len(known) == 1 else list(tasks)


def _content(message: Any) -> Any:
    """Return what a message says, without call ids and the other fields that vary between clients."""
    if not isinstance(message, dict):
        return message
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    calls = [call.get("function") for call in message.get("tool_calls") or () if isinstance(call, dict)]
    return [message.get("role"), content, calls]


def _encodable(text: str) -> str:
    """Escape lone surrogates, which a Parquet string cannot hold."""
    return text.encode(errors="backslashreplace").decode()
