"""Detects a rollout whose requests went out through another rollout's worker or client.

Such a request looks like one of the other rollout's own, whose reward it would be trained with. Only the
pattern shows it. A shared worker holds several conversations, and outlives the rollout that started it. A
shared client in another process holds several on one rollout's URL, while another rollout's URL stays unused.
The records are process-wide, because that other rollout may never have reached any backend.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from art_hipfire.rollouts import capture
from art_hipfire.rollouts.capture import CaptureBlock, CaptureError, Rollout
from art_hipfire.rollouts.helper_tasks import HelperTask
from hipfire_adapters.errors import TurnError

_SHARED_WORKER = (
    "A task that {name} started held several conversations, and outlives it. Rollouts seem to share a "
    "worker. Start it outside all rollouts, and hand it each rollout's model.inference_base_url. If the task "
    "works for that rollout alone, await or cancel it before the rollout returns."
)
_SHARED_CLIENT = (
    "The URL of {busy} got several conversations from another process or thread, while {idle} had none of "
    "that kind. They seem to share a client. Read model.inference_base_url in each rollout and build that "
    "rollout's client from it, send model.session_headers() with each request, or use "
    "model.openai_client(). A rollout whose agent did not start should raise. If the program works for one "
    "rollout alone, start it with art.run_command, or give it model.private_base_url() or "
    "model.session_headers(private=True)."
)


@dataclass
class _Traffic:
    """The requests of one helper task, or the anonymous requests to one URL."""

    first_tick: int = field(default_factory=capture.tick)
    conversations: int = 0
    length: int = 0  # the number of messages in the latest request

    def add(self, length: int | None) -> bool:
        """Count a request, and return whether it begins a conversation, by being no longer than the last."""
        begins = not self.conversations or (length is not None and length <= self.length)
        self.conversations += begins
        if length is not None:
            self.length = length
        return begins


class _Sighting(NamedTuple):
    """When a rollout was seen to be busy or idle. It is kept without the rollout, whose turns are large."""

    tick: int = -1
    name: str = ""
    lineage: tuple[int, ...] = (-1,)  # the start ticks of the rollout, and of those that enclose it

    @classmethod
    def of(cls, rollout: Rollout) -> "_Sighting":
        return cls(capture.tick(), rollout.name, tuple(outer.start_tick for outer in rollout.lineage()))


class _Suspects:
    """The last rollout whose URL was busy, and the last that ended idle. Either may be seen first."""

    def __init__(self) -> None:
        self._busy = _Sighting()
        self._idle = _Sighting()

    def note_busy(self, rollout: Rollout, since: int) -> None:
        """Mark the rollout as ambiguous if another has ended idle since its URL's first request."""
        self._busy = _Sighting.of(rollout)
        if self._idle.tick > since:
            rollout.ambiguity = self._problem() or rollout.ambiguity

    def note_idle(self, rollout: Rollout) -> None:
        """Raise `CaptureError` if another rollout's URL was busy while this one ran."""
        self._idle = _Sighting.of(rollout)
        if self._busy.tick > rollout.start_tick and (problem := self._problem()):
            raise CaptureError(problem)

    def _problem(self) -> str | None:
        if self._busy.lineage[0] in self._idle.lineage:  # `capture.block` checks what is nested.
            return None
        return _SHARED_CLIENT.format(busy=self._busy.name, idle=self._idle.name)


_traffic: WeakKeyDictionary[HelperTask | CaptureBlock, _Traffic] = WeakKeyDictionary()
# A URL with several conversations, beside a rollout without any captured request.
_beside_silence = _Suspects()
# A URL with more conversations than reads, beside a rollout whose captured requests all named their sender.
_beside_requests = _Suspects()


def note_request(context: CaptureBlock, helpers: Sequence[HelperTask], length: int | None) -> None:
    """Record a request that came through `helpers`. Raise `TurnError` if its turn would be lost to sharing.

    `length` is the number of its messages: 0 if they hold no reply, and None if it continues a stored one.
    """
    rollout = context.rollout
    if rollout is None or not context.sinks:
        return
    for helper in helpers:
        # A helper that opens a trajectory for each job keeps their turns apart.
        if helper.sink is context.sinks[0] and helper.running:
            _note_helper(helper, rollout, length)
    if not rollout.closed:
        for outer in rollout.lineage():
            outer.asked = True


def note_anonymous_request(read_in: CaptureBlock, length: int | None) -> None:
    """Record a request that is known only by the block in which its URL was read."""
    note_request(read_in, (), length)
    rollout = read_in.rollout
    if rollout is None or not read_in.sinks:
        return
    if not read_in.is_command:  # A command works for no other block, even one that is open beside it.
        rollout.anonymous_requests += 1
    for outer in rollout.lineage():
        outer.asked_anonymously = True
    traffic = _traffic.setdefault(read_in, _Traffic())
    if traffic.add(length) and not read_in.private_url:
        if traffic.conversations > 1:
            _beside_silence.note_busy(rollout, traffic.first_tick)
        if traffic.conversations > read_in.url_reads:
            _beside_requests.note_busy(rollout, traffic.first_tick)


def check_silent(rollout: Rollout) -> None:
    """Raise `CaptureError` if this finished rollout's turns seem to have gone to another rollout's URL."""
    if not rollout.asked:
        _beside_silence.note_idle(rollout)
    elif not rollout.asked_anonymously:
        _beside_requests.note_idle(rollout)


def _note_helper(helper: HelperTask, rollout: Rollout, length: int | None) -> None:
    traffic = _traffic.setdefault(helper, _Traffic())
    if not traffic.add(length) or traffic.conversations == 1:
        return
    if not rollout.closed:
        if traffic.conversations == 2:
            rollout.on_close.append(partial(_check_ended, helper, rollout))
    elif not rollout.kept_choices:
        raise TurnError(_SHARED_WORKER.format(name=rollout.name), code="unknown_rollout")


def _check_ended(helper: HelperTask, rollout: Rollout) -> None:
    if helper.running:
        rollout.ambiguity = _SHARED_WORKER.format(name=rollout.name)
