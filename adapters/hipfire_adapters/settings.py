"""The pipeline's settings and limits."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from hipfire_adapters.common.store_address import StoreAddress

_BOOLEANS = {"": False, "0": False, "false": False, "off": False, "1": True, "true": True, "on": True}


def _tool_grammar_from_env() -> bool:
    value = os.environ.get("HIPFIRE_TOOL_GRAMMAR", "")
    if value.lower() not in _BOOLEANS:
        raise ValueError(f"HIPFIRE_TOOL_GRAMMAR must be 1, true, on, 0, false or off, not {value!r}")
    return _BOOLEANS[value.lower()]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """How a pipeline treats tool calls, how much it remembers, and how large a request may be."""

    # Whether a grammar constrains calls under tool_choice "auto" too.
    tool_grammar: bool = field(default_factory=_tool_grammar_from_env)
    pending_seconds: float = 3600.0  # how long a tool turn waits for its results
    store: str | None = field(default=None, repr=False)  # a shared store's URL, which may hold a password

    # Past these limits, the least recently used entry is evicted. An opened session stays until released.
    store_tokens: int = 4_000_000  # This limit is for all tenants together, and the others for each.
    max_pending: int = 65_536
    max_sessions: int = 16_384
    session_tokens: int = 8_000_000
    max_responses: int = 16_384
    response_tokens: int = 16_000_000

    # Past these limits, a request is refused.
    max_messages: int = 16_384
    max_tools: int = 512
    max_choices: int = 128
    max_stops: int = 16
    max_depth: int = 64  # of a schema or a template argument
    max_nodes: int = 100_000  # in all of a request's schemas and template arguments

    def __post_init__(self) -> None:
        if self.store is not None:
            StoreAddress.parse(self.store)

    def with_limits(self, limits: Mapping[str, Any]) -> Self:
        """A copy with other limits. Raises ValueError for a name or a value that is not a limit's."""
        known = [setting.name for setting in fields(self) if setting.type in (int, float)]
        for name, value in limits.items():
            if name not in known:
                raise ValueError(f"there is no limit {name!r}; there are {', '.join(known)}")
            if type(value) is not int or value < 1:
                raise ValueError(f"the limit {name} must be a whole number from 1, not {value!r}")
        return replace(self, **limits)
