"""Waiting for the tasks of a request."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
REFUSAL_SECONDS = 2.0


async def first_word(queue: asyncio.Queue[T], streamed: bool) -> list[T]:
    """Gives sampling tasks time to refuse, and returns what that took from their queue.

    The engine refuses on its first step, but only once the adapter is loaded, and a remote sampler after a
    round trip. An open stream has no status left to give, so it waits a while for the first token.
    """
    await asyncio.sleep(0)
    if streamed:
        with suppress(TimeoutError):
            async with asyncio.timeout(REFUSAL_SECONDS):
                return [await queue.get()]
    return []


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """For work that a client's leaving must not cut in half: a cancellation takes effect once it is over."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
    return task.result()
