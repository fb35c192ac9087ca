"""Whether a parsed turn may stand for the whole of its sample. Pure, and the same for every sampler."""

from collections.abc import Callable
from dataclasses import dataclass

from hipfire_adapters.history.observation import Certificate


@dataclass(frozen=True, slots=True, kw_only=True)
class Facts:
    """All that a policy may know about one choice."""

    opted_out: bool
    finished: bool  # not cut short by a limit, an abort or an error
    parallel_tool_calls: bool | None
    has_tools: bool
    has_calls: bool
    lossy: bool
    end_of_turn: bool  # the last token is the template's own
    reasoning_closed: bool  # on a token boundary


@dataclass(frozen=True, slots=True)
class Policy:
    """Entries are valid under one name and version only, so any change to `decide` needs a new version."""

    name: str
    version: int
    decide: Callable[[Facts], Certificate]

    @property
    def label(self) -> str:
        return f"{self.name}/{self.version}"


def decide(facts: Facts) -> Certificate:
    if facts.opted_out:
        return Certificate(complete=False, reasoning=False, reason="opted_out")
    reason = _objection(facts)
    return Certificate(complete=reason is None, reasoning=facts.reasoning_closed, reason=reason)


def _objection(facts: Facts) -> str | None:
    if not facts.finished:
        return "unfinished"
    if facts.parallel_tool_calls is False and (facts.has_tools or facts.has_calls):
        return "serial_tool_projection"
    if facts.lossy:
        return "lossy_parse"
    if not facts.end_of_turn:
        return "no_end_of_turn"
    return None


POLICY = Policy("hipfire", 1, decide)
