"""Tracks which rollout a request belongs to, and which trajectory captures its turn.

A `Rollout` is one episode or group. A `CaptureBlock` is one nested block of code inside a rollout, such as
`no_capture()`. The current block travels in a context variable, so tasks inherit it.
"""

import asyncio
import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from art_hipfire.rollouts import stalls
from art_hipfire.rollouts.captured_turns import CapturedTurn, Transcript
from hipfire_adapters.common.records import Turn
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.sampling import SamplerDeadError

Place = tuple[str | int, ...]  # a rollout's split, group and member, and so on where gathers nest

# `Rollout.tag_error` sets these on an exception.
_REFUSAL_ATTRIBUTE = "_art_hipfire_refusal"
_TURNS_ATTRIBUTE = "_art_hipfire_turns"
tick = itertools.count().__next__  # A logical clock, which numbers events in the order in which they happen.


class CaptureError(RuntimeError):
    """Turns cannot be matched with their rollout. No `max_exceptions` tolerates this."""


def current_task() -> "asyncio.Task[Any] | None":
    """Like `asyncio.current_task`, but return None on a thread that runs no event loop."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


@dataclass(eq=False)
class Rollout:
    """A running episode, whose requests share a session. A group is one too, for requests of its own."""

    place: Place
    single: bool  # True for one episode, and False for a group
    # The sampled turns by id. Nested rollouts share this dict, since one may reuse another's choices.
    observations: dict[str, Observation]
    outer: "Rollout | None" = None
    start_tick: int = field(default_factory=tick)
    task: "asyncio.Task[Any] | None" = field(default_factory=current_task)
    clock: stalls.RolloutClock = field(default_factory=stalls.RolloutClock)
    transcript: Transcript = field(default_factory=Transcript)
    turns: list[CapturedTurn] = field(default_factory=list)  # all that it captured, in failed attempts too
    sessions: dict[object, str] = field(default_factory=dict)  # the session id at each service
    on_close: list[Callable[[], object]] = field(default_factory=list)
    closed: bool = False
    asked: bool = False  # whether it, or a rollout inside it, sent a request whose turn would be captured
    refusal: str | None = None  # the error code that its latest request got
    # An anonymous request, such as one from another process, is known only by its URL.
    anonymous_requests: int = 0
    asked_anonymously: bool = False  # whether it, or a rollout inside it, got one
    kept_choices: bool = False  # whether it ended with choices to train on, and so needs no captured turns
    ambiguity: str | None = None  # why its captured turns may not be the ones that were meant

    @property
    def name(self) -> str:
        """The name for messages, such as "rollout train/3/0"."""
        # A gather without a label has a place that begins with "None/".
        parts = [str(part) for part in self.place if not str(part).startswith("None/")]
        return f"{'rollout' if self.single else 'group'} {'/'.join(parts)}".strip()

    def lineage(self) -> Iterator["Rollout"]:
        """Yield this rollout, and then the enclosing ones."""
        rollout: Rollout | None = self
        while rollout:
            yield rollout
            rollout = rollout.outer

    def tag_error(self, error: BaseException) -> None:
        """Tag an exception with the turns so far, and with the error code that a framework may drop."""
        if self.single:
            vars(error)[_TURNS_ATTRIBUTE] = tuple(self.turns)
        if self.refusal:
            vars(error).setdefault(_REFUSAL_ATTRIBUTE, self.refusal)

    def check_captured(self) -> None:
        """Raise `CaptureError` if the captured turns are in doubt. Choices need no such check."""
        if self.ambiguity:
            raise CaptureError(self.ambiguity)


@dataclass(eq=False)
class CaptureBlock:
    """One block of a rollout: the rollout itself, a trajectory's block, `no_capture` or an attempt."""

    rollout: Rollout | None = None
    trajectory: Any = None  # that of the innermost `with Trajectory()`
    sinks: tuple[list[CapturedTurn], ...] = ()  # the rollout's turns, then those of each open attempt
    leave: Callable[[], None] = lambda: None  # ends that trajectory's block
    uncaptured: bool = False  # whether this is under `no_capture`
    is_attempt: bool = False  # whether this is one attempt under `retry`
    outer: "CaptureBlock | None" = None
    failed: bool = False  # whether that attempt raised
    read_url: bool = False  # whether a base URL was read in this block, or in one inside it
    url_reads: int = 0  # how often it was read in this block itself
    private_url: bool = False  # whether the script vouches that no other rollout's work goes to that URL
    asked: bool = False  # whether a request is known to have come from this block, or from one inside it
    is_command: bool = False  # whether `run_command` gave that URL to a program, and to nothing else
    default_model: str | None = None  # the model that answers this block's requests for an unknown name
    on_request: Callable[[], None] = lambda: None  # may raise `TurnError` to refuse one of its requests

    def lineage(self) -> Iterator["CaptureBlock"]:
        """Yield this block, and then the enclosing ones."""
        context: CaptureBlock | None = self
        while context:
            yield context
            context = context.outer

    def waiting(self, count: int = 1) -> AbstractContextManager[None]:
        """Pause the rollout's timeout while it waits for the model or in a queue. See `stalls.waits`."""
        rollouts = self.rollout.lineage() if self.rollout else ()
        return stalls.waits((rollout.clock for rollout in rollouts), count)

    def record(self, request: Turn, observation: Observation) -> None:
        """Store a sampled turn in the rollout, and in each list that captures this block's turns."""
        if self.rollout is None:
            return
        turn = self.rollout.transcript.add(request, observation)
        self.rollout.observations[observation.id] = turn.observation
        # A task of a failed attempt may get its reply after the attempt's turns were taken out.
        attempts = itertools.takewhile(lambda block: block.is_attempt, self.lineage())
        if observation.finish_reason != "aborted" and not any(block.failed for block in attempts):
            for sink in self.sinks:
                sink.append(turn)
            if self.sinks:
                self.rollout.turns.append(turn)


_context: ContextVar[CaptureBlock | None] = ContextVar("art_hipfire_capture", default=None)


def current() -> CaptureBlock:
    """Return the current block, which is an empty one outside any rollout."""
    return _context.get() or CaptureBlock()


@contextmanager
def using(context: CaptureBlock) -> Generator[None]:
    """Make an existing block the current one."""
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)


@contextmanager
def block(context: CaptureBlock) -> Generator[None]:
    """Run a new block inside the current one.

    An anonymous request is attributed to the block in which its URL was read. If one arrives while this block
    is open, and this block neither read a URL nor sent a request itself, then the request may really have
    come from here. The enclosing rollout is then marked as ambiguous.
    """
    outer = current()
    context.outer = outer
    enclosing = outer.rollout.lineage() if outer.rollout and (outer.sinks or context.sinks) else ()
    counts_before = {rollout: rollout.anonymous_requests for rollout in enclosing}
    try:
        with using(context):
            yield
    finally:
        # An attempt changes what is captured only by failing, and a group only through its members.
        is_group = not (context.sinks or context.uncaptured)
        affects_capture = context.failed if context.is_attempt else not (context.asked or is_group)
        for rollout, count in counts_before.items():
            if affects_capture and not context.read_url and rollout.anonymous_requests > count:
                rollout.ambiguity = _overlap_message(rollout, context)


def _overlap_message(rollout: Rollout, inner: CaptureBlock) -> str:
    kind = "a nested rollout or trajectory"
    if inner.is_attempt:
        kind = "an attempt that failed under retry"
    elif inner.uncaptured:
        kind = "a no_capture() block"
    return (
        f"The URL of {rollout.name} was used during {kind}, by a process or thread that does not say "
        "which of the two it works for. Read model.inference_base_url inside the inner one too, and give "
        "each client the URL of the block that it works for; or use model.openai_client()."
    )


@contextmanager
def open_rollout(*place: str | int, sink: list[CapturedTurn] | None = None) -> Generator[Rollout]:
    """Open a rollout at `place` in the current one: an episode whose turns go to `sink`, or else a group."""
    outer = current().rollout
    if outer and not outer.closed:
        rollout = Rollout((*outer.place, *place), sink is not None, outer.observations, outer)
    else:
        rollout = Rollout(place, sink is not None, {})
    try:
        with block(CaptureBlock(rollout, sinks=() if sink is None else (sink,))):
            yield rollout
    finally:
        rollout.closed = True
        while rollout.on_close:
            rollout.on_close.pop()()


def no_capture() -> AbstractContextManager[None]:
    """Keep this block's turns out of the enclosing trajectory. They stay in the rollout's session."""
    return block(CaptureBlock(current().rollout, uncaptured=True))


@contextmanager
def attempt() -> Generator[None]:
    """Run one attempt of a retry, and remove its turns from the capture if it fails."""
    outer = current()
    own_turns: list[CapturedTurn] = []
    sinks = (*outer.sinks, own_turns) if outer.sinks else ()
    context = CaptureBlock(
        outer.rollout, outer.trajectory, sinks, outer.leave, outer.uncaptured, is_attempt=True
    )
    with block(context):
        try:
            yield
        except Exception as error:
            context.failed = True
            if outer.rollout:
                outer.rollout.tag_error(error)
            failed = {id(turn) for turn in own_turns}
            if outer.trajectory is not None:
                outer.trajectory._forget_turn_rewards(failed)
            for sink in outer.sinks:
                sink[:] = [turn for turn in sink if id(turn) not in failed]
            raise


def is_fatal(error: BaseException) -> bool:
    """Return whether the error is a cancellation or an exit, or wraps a `CaptureError` or a dead engine."""
    return not isinstance(error, Exception) or any(
        isinstance(cause, SamplerDeadError | CaptureError)
        or _has_code(cause, "sampler_dead", "unknown_rollout")
        for cause in _causes(error)
    )


def is_overflow(error: BaseException) -> bool:
    """Return whether the error means that a conversation outgrew the context."""
    return any(_has_code(cause, "context_length_exceeded") for cause in _causes(error))


def turns_before(error: BaseException) -> tuple[CapturedTurn, ...]:
    """Return the turns that a rollout had captured when it raised this error."""
    return vars(error).get(_TURNS_ATTRIBUTE, ())


def _has_code(error: BaseException, *codes: str) -> bool:
    """OpenAI's SDK has an error's code as `code`, and Anthropic's as `error_code`."""
    return any(getattr(error, name, None) in codes for name in ("code", "error_code", _REFUSAL_ATTRIBUTE))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, and every error that it was raised from or that it groups."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        cause = pending.pop()
        if cause is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            pending += [cause.__cause__, cause.__context__]
            pending += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
