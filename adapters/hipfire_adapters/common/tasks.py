"""Waiting for the tasks of a request."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
REFUSAL_SECONDS = 2.0


async def await_refusals(queue: asyncio.Queue[T], settled: Callable[[], bool]) -> deque[T]:
    """Waits until `settled`, or for REFUSAL_SECONDS. Returns the items that it took from `queue` meanwhile.

    A stream cannot change its HTTP status once it is open, so it first waits for the sampler to refuse or to
    send a token. The engine refuses only after loading the adapter, and a remote sampler after a round trip.
    """
    taken: deque[T] = deque()
    await asyncio.sleep(0)
    if settled():
        return taken
    with suppress(TimeoutError):
        async with asyncio.timeout(REFUSAL_SECONDS):
            while not settled():
                taken.append(await queue.get())
    return taken


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` to its end. A cancellation, as when the client leaves, takes effect only afterwards."""
    task = asyncio.create_task(work)
    # Retrieve the exception, or asyncio would log it when a cancellation is raised in its place.
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
    return task.result()
