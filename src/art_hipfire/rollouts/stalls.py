"""Detects rollouts that hang in their own code, with a warning that names them and a timeout."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

NOTICE_SECONDS = 60.0
_MOST_NAMED = 3  # how many rollouts one notice names
_INTERNAL_PACKAGES = ("asyncio", "art_hipfire", "contextlib")

_log = logging.getLogger("art_hipfire")


class RolloutClock:
    """A rollout's own time. It is paused while the rollout waits for the model or in a queue."""

    def __init__(self) -> None:
        self._waits = 0
        self._accumulated = 0.0
        self.started = time.monotonic()
        self._resumed = self.started

    @property
    def since_last_wait(self) -> float:
        """The seconds since the last wait ended, or 0 during a wait."""
        return 0.0 if self._waits > 0 else time.monotonic() - self._resumed

    @property
    def seconds(self) -> float:
        """The total seconds outside waits."""
        return self._accumulated + self.since_last_wait

    def add_waits(self, count: int) -> None:
        """Change the number of open waits. The clock runs while there is none."""
        self._accumulated = self.seconds
        self._resumed = time.monotonic()
        self._waits += count


@contextmanager
def waits(clocks: Iterable[RolloutClock], count: int = 1) -> Generator[None]:
    """Pause the clocks for the block. A count of -1 resumes them for a part of such a block."""
    clocks = list(clocks)
    for clock in clocks:
        clock.add_waits(count)
    try:
        yield
    finally:
        for clock in clocks:
            clock.add_waits(-count)


@dataclass(frozen=True, eq=False)
class _WatchedRollout:
    name: str
    clock: RolloutClock
    task: "asyncio.Task[Any] | None"

    def __str__(self) -> str:
        """Give the name and the innermost awaiting line, preferring the user's code to a library's."""
        frames = []
        awaited: Any = self.task and self.task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _INTERNAL_PACKAGES:
                frames.append(frame)
            awaited = awaited.cr_await
        if not frames:
            return self.name
        user_frames = [
            frame for frame in frames if "site-packages" not in Path(frame.f_code.co_filename).parts
        ]
        innermost = (user_frames or frames)[-1]
        code = innermost.f_code
        return f"{self.name} in {code.co_name} ({Path(code.co_filename).name}:{innermost.f_lineno})"


class Watchdog:
    """Watches one gather's rollouts, and warns once none of them has ended for a while."""

    def __init__(self, timeout: float | None) -> None:
        check_timeout(timeout)
        self._timeout = timeout
        self._running: dict[_WatchedRollout, None] = {}  # an ordered set
        self._last_end = time.monotonic()
        self._notice_after = NOTICE_SECONDS

    def __enter__(self) -> Self:
        self._timer = asyncio.get_running_loop().call_later(NOTICE_SECONDS, self._check_for_stalls)
        return self

    def __exit__(self, *error: object) -> None:
        self._timer.cancel()

    @asynccontextmanager
    async def watch(self, name: str, clock: RolloutClock, *, timed: bool = True) -> AsyncGenerator[None]:
        """Run a rollout's block. If `timed`, raise `TimeoutError` once its clock passes the timeout."""
        watched = _WatchedRollout(name, clock, asyncio.current_task())
        self._running[watched] = None
        try:
            if self._timeout is None or not timed:
                yield
            else:
                async with _enforce_timeout(watched, self._timeout):
                    yield
        finally:
            del self._running[watched]
            self._last_end = time.monotonic()
            self._notice_after = NOTICE_SECONDS

    def _check_for_stalls(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(NOTICE_SECONDS / 4, self._check_for_stalls)
        if time.monotonic() - self._last_end < self._notice_after:
            return
        stalled = [
            watched for watched in self._running if watched.clock.since_last_wait >= self._notice_after
        ]
        if stalled:
            names = ", ".join(map(str, stalled[:_MOST_NAMED]))
            more = f" and {len(stalled) - _MOST_NAMED} more" if len(stalled) > _MOST_NAMED else ""
            advice = " Give `timeout=` to fail a rollout that hangs." if self._timeout is None else ""
            _log.warning(
                "Still waiting for %s%s, with no request to the model for %g seconds.%s",
                names,
                more,
                self._notice_after,
                advice,
            )
            self._notice_after *= 2


def check_timeout(timeout: float | None) -> None:
    """Raise `ValueError` unless the timeout is None or a positive number."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}")


@asynccontextmanager
async def _enforce_timeout(watched: _WatchedRollout, seconds: float) -> AsyncGenerator[None]:
    loop = asyncio.get_running_loop()
    problem = ""

    def check() -> None:
        nonlocal timer, problem
        left = seconds - watched.clock.seconds
        if left > 0:  # The clock was paused for some of the time.
            timer = loop.call_later(max(left, seconds / 20), check)
        else:
            problem = f"{watched} passed its timeout of {seconds:g} seconds"
            deadline.reschedule(0)

    timer = loop.call_later(seconds, check)
    try:
        async with asyncio.timeout(None) as deadline:
            yield
    except TimeoutError as error:
        if deadline.expired():
            raise TimeoutError(problem) from error.__cause__
        raise
    finally:
        timer.cancel()
