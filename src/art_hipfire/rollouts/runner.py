"""Runs rollouts concurrently, each in its own capture, under one progress bar and one failure limit."""

import asyncio
import inspect
import logging
import math
from collections import Counter
from collections.abc import Coroutine, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from art_hipfire.common.progress import ProgressBar
from art_hipfire.common.text import printable
from art_hipfire.rollouts import capture, helper_tasks, request_queue, stalls
from art_hipfire.rollouts.captured_turns import CapturedTurn
from art_hipfire.rollouts.shared_clients import check_silent
from art_hipfire.rollouts.trajectories import Trajectory

T = TypeVar("T")

_UNTHROTTLED_ROLLOUTS = 256  # This many rollouts of a gather begin at once, however long the queues are.
_log = logging.getLogger("art_hipfire")


@dataclass
class GatherItem:
    """One group of a gather. The progress bar counts it as one rollout until its members are known."""

    runner: "RolloutRunner"
    members_counted: bool = False


# A group is built before the gather that awaits it, so it finds that gather's runner here.
current_item: ContextVar[GatherItem | None] = ContextVar("art_hipfire_gather", default=None)


class RolloutRunner:
    """Runs one gather's rollouts, and keeps its progress, its count of failures and its timeout."""

    def __init__(
        self,
        label: str | None,
        total: int,
        max_exceptions: float = 0,
        max_metrics: int | None = None,
        timeout: float | None = None,
    ) -> None:
        if not max_exceptions >= 0:
            raise ValueError("max_exceptions is a count, or a fraction below 1; it cannot be negative")
        self.bar = ProgressBar(label, total)
        self.watchdog = stalls.Watchdog(timeout)
        self._max_exceptions = max_exceptions
        self._max_metrics = max_metrics
        self._metric_sums: dict[str, float] = {}
        self._metric_counts: Counter[str] = Counter()
        self._failures = 0
        self._started = 0
        self._throttle_lock = asyncio.Lock()

    async def run(self, item: Any, place: capture.Place, *, may_fail: bool = False) -> Any:
        """Await one rollout, and return its trajectory, its trajectories or its tolerated exception.

        `item` may also be a finished result. With `may_fail`, a failure does not count towards the limit.
        """
        if isinstance(item, Trajectory | BaseException):
            self.bar.advance()
            return item
        current_item.set(None)  # A group that this rollout runs is no part of this gather.
        await self._throttle()
        helper_tasks.watch()
        turns: list[CapturedTurn] = []
        with capture.open_rollout(*place, sink=turns) as rollout:
            try:
                async with self.watchdog.watch(rollout.name, rollout.clock):
                    result = await item
            except Exception as error:
                self.record_failure(error, rollout, expected=may_fail)
                return error
        if isinstance(result, Exception):
            self.record_failure(result, rollout, expected=True)
            return result
        trajectories = _attach_turns(result, rollout, turns)
        self.record_success(trajectories)
        # A trajectory or a group is returned as it is. Any other iterable may have been used up.
        return result if isinstance(result, BaseModel) else trajectories

    def record_success(self, trajectories: Iterable[Trajectory]) -> None:
        """Count one finished rollout, and show the running means on the progress bar."""
        for trajectory in trajectories:
            for key, value in {"reward": trajectory._total_reward(), **trajectory.metrics}.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    self._metric_sums[key] = self._metric_sums.get(key, 0.0) + value
                    self._metric_counts[key] += 1
        means = [f"{key}={total / self._metric_counts[key]:.3g}" for key, total in self._metric_sums.items()]
        self.bar.advance(" ".join(means[: self._max_metrics]))

    def record_failure(self, error: Exception, rollout: capture.Rollout, *, expected: bool = False) -> None:
        """Count one failed rollout, and raise its error if that is fatal or exceeds the limit."""
        rollout.tag_error(error)
        if capture.is_fatal(error):
            raise error
        if not (expected or capture.is_overflow(error)):
            self._failures += 1
            is_fraction = self._max_exceptions < 1
            limit = self._max_exceptions * self.bar.total if is_fraction else self._max_exceptions
            if self._failures > limit:
                raise error
        _log.warning("A rollout failed and is left out: %s", printable(repr(error)))
        self.bar.advance()

    async def _throttle(self) -> None:
        """Hold a large gather's later rollouts back while requests queue up.

        Thousands of rollouts that each built a client or a sandbox, only to wait, would use up the memory.
        """
        self._started += 1
        if self._started > _UNTHROTTLED_ROLLOUTS:
            async with self._throttle_lock:
                await request_queue.backlog_cleared()


async def gather_or_cancel(jobs: Sequence[Coroutine[Any, Any, T]], inputs: Sequence[object]) -> list[T]:
    """Like `asyncio.gather`, but when one job fails, the others are cancelled and awaited first.

    `inputs` are what the jobs await. Those that never started are closed, or else Python would warn of them.
    """
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for item in inputs:
            if inspect.iscoroutine(item):
                item.close()
        raise


def _attach_turns(result: Any, rollout: capture.Rollout, turns: list[CapturedTurn]) -> list[Trajectory]:
    """Give a finished rollout's trajectories their sampled turns. Raise if those may be another's."""
    is_several = isinstance(result, Iterable) and not isinstance(result, Trajectory)
    trajectories = list(result) if is_several else [result]
    for trajectory in trajectories:
        if not isinstance(trajectory, Trajectory):
            raise TypeError(f"a rollout must return a Trajectory, not {type(trajectory).__name__}")
    if isinstance(result, Trajectory) and not (
        result.messages_and_choices or result._captured or result._pruned
    ):
        # This is a copy, because a task that outlives the rollout may go on appending to `turns`.
        result._captured = list(turns)
    for trajectory in trajectories:
        trajectory._keep_observations(rollout)
    without_choices = [trajectory for trajectory in trajectories if not trajectory._references()]
    rollout.kept_choices = not without_choices
    if any(trajectory._captured for trajectory in without_choices):
        rollout.check_captured()
        check_silent(rollout)
    elif without_choices and not rollout.asked:
        check_silent(rollout)
    return trajectories
