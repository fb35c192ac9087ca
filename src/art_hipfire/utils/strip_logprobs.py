"""Makes replies and trajectories small enough for a tracing service to store."""

from typing import Any

from pydantic import BaseModel

__all__ = ["strip_logprobs"]


def strip_logprobs(obj: Any) -> Any:
    """A copy of nested dicts, lists, tuples and pydantic models without any `logprobs`.

    A dict loses the key, and a model's field becomes None. The original is unchanged, and still trains.
    """
    if isinstance(obj, BaseModel):
        fields = vars(obj) | dict(obj.model_extra or {})
        cleared = {"logprobs": None} if "logprobs" in fields else {}
        return obj.model_copy(update=strip_logprobs(fields) | cleared)
    if isinstance(obj, dict):
        return {key: strip_logprobs(value) for key, value in obj.items() if key != "logprobs"}
    if type(obj) in (list, tuple):
        return type(obj)(map(strip_logprobs, obj))
    return obj
