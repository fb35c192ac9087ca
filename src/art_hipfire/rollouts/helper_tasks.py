"""Notes the tasks that a rollout starts, so that a request can be traced to every task that it came through.

asyncio keeps no record of which task started which. So the event loop's `create_task` is wrapped, and puts
that record in the new task's context. Tasks that are started outside any capture are left alone.
"""

import asyncio
import functools
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from typing import Any
from weakref import ref

from art_hipfire.rollouts import capture
from art_hipfire.rollouts.captured_turns import CapturedTurn


@dataclass(eq=False)
class HelperTask:
    """A task that was started in a block whose turns are captured."""

    sink: list[CapturedTurn]  # where that block's turns go
    task: Callable[[], "asyncio.Task[Any] | None"] = lambda: None  # a weak reference

    @property
    def running(self) -> bool:
        """Whether the task has neither ended nor been cancelled."""
        task = self.task()
        return task is not None and not (task.done() or task.cancelling())


_helpers: ContextVar[tuple[HelperTask, ...]] = ContextVar("art_hipfire_helpers", default=())


def current() -> tuple[HelperTask, ...]:
    """Return the helper task that runs this code, after those that started it. A thread has its starter's."""
    return _helpers.get()


def watch() -> None:
    """Begin to note the tasks of the running event loop, if there is one."""
    if task := capture.current_task():
        _wrap_create_task(type(task.get_loop()))


@functools.cache
def _wrap_create_task(loop_class: Any) -> None:
    create_task = loop_class.create_task

    @functools.wraps(create_task)
    def create_helper(loop: Any, coro: Any, *, context: Context | None = None, **options: Any) -> Any:
        sinks = capture.current().sinks
        if not sinks:
            return create_task(loop, coro, context=context, **options)
        helper = HelperTask(sinks[0])
        if context is None:
            context = copy_context()
        starters = [starter for starter in current() if starter.running]
        with suppress(RuntimeError):  # The caller passed its own context, which is in use.
            context.run(_helpers.set, (*starters, helper))
        task = create_task(loop, coro, context=context, **options)
        helper.task = ref(task)
        return task

    loop_class.create_task = create_helper
