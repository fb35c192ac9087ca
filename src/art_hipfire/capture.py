"""Which rollout a request belongs to, and who keeps its turns. Both travel in context variables."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from hipfire_adapters.history.observation import Observation
from hipfire_adapters.records import Turn
from hipfire_adapters.sampling import SamplerDeadError

Place = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Exchange:
    request: Turn
    observation: Observation


@dataclass(eq=False)
class Rollout:
    """The scope of a session. A group has one too, for requests that are made outside its members."""

    place: Place  # split, group and member, and so on where gathers nest
    single: bool  # one episode, as opposed to a group
    seen: dict[str, Observation]  # by id; shared with the enclosing rollouts, whose choices may be reused
    outer: "Rollout | None" = None
    sessions: dict[object, str] = field(default_factory=dict)  # one for each service that it has asked
    on_close: list[Callable[[], object]] = field(default_factory=list)
    closed: bool = False


@dataclass(frozen=True)
class Context:
    rollout: Rollout | None = None
    trajectory: Any = None  # that of the innermost `with Trajectory()`
    sinks: tuple[list[Exchange], ...] = ()  # the capture, then one list for each attempt under way
    leave: Callable[[], None] = lambda: None  # ends that trajectory's block

    def record(self, request: Turn, observation: Observation) -> None:
        if self.rollout:
            self.rollout.seen[observation.id] = observation
        if observation.finish_reason != "aborted":
            exchange = Exchange(request, observation)
            for sink in self.sinks:
                sink.append(exchange)


_context: ContextVar[Context | None] = ContextVar("art_hipfire_capture", default=None)


def current() -> Context:
    return _context.get() or Context()


@contextmanager
def using(context: Context) -> Generator[None]:
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)


@contextmanager
def open_rollout(*place: str | int, sink: list[Exchange] | None = None) -> Generator[Rollout]:
    """A rollout at `place` within the current one: an episode whose turns go to `sink`, or else a group."""
    outer = current().rollout
    if outer and not outer.closed:
        rollout = Rollout((*outer.place, *place), sink is not None, outer.seen, outer)
    else:
        rollout = Rollout(place, sink is not None, {})
    try:
        with using(Context(rollout, sinks=() if sink is None else (sink,))):
            yield rollout
    finally:
        rollout.closed = True
        for release in rollout.on_close:
            release()


def no_capture() -> AbstractContextManager[None]:
    """Keeps this block's turns out of the enclosing trajectory. They stay in its conversation's session."""
    return using(Context(current().rollout))


@contextmanager
def attempt() -> Generator[None]:
    """Takes this block's turns out of the capture again if it fails."""
    context, own = current(), []
    try:
        with using(replace(context, sinks=(*context.sinks, own)) if context.sinks else context):
            yield
    except Exception:
        failed = {id(exchange) for exchange in own}
        for sink in context.sinks:
            sink[:] = [exchange for exchange in sink if id(exchange) not in failed]
        raise


def is_fatal(error: BaseException) -> bool:
    """Whether it is a cancellation, an exit or the engine's death, however a framework wrapped that."""
    return not isinstance(error, Exception) or any(
        isinstance(cause, SamplerDeadError) or _has_code(cause, "sampler_dead") for cause in _causes(error)
    )


def is_overflow(error: BaseException) -> bool:
    """Whether a conversation outgrew the context."""
    return any(_has_code(cause, "context_length_exceeded") for cause in _causes(error))


def _has_code(error: BaseException, code: str) -> bool:
    return getattr(error, "code", None) == code


def _causes(error: BaseException) -> Iterator[BaseException]:
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        if (cause := waiting.pop()) is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            waiting += [cause.__cause__, cause.__context__]
            waiting += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
