"""Reaching into Ray workers."""

import itertools
import os
import signal


async def inside(member, function):
    """`function(worker)`, in that worker's process. It travels by value, so it may not name this module."""
    return await member.actor.__ray_call__.remote(function)


async def kill_when(member, find, calls, counts=lambda *_: True):
    """The worker is SIGKILLed as it makes that many more calls of the (object, method) that `find` gives."""

    def arm(worker):
        owner, name = find(worker)
        method, count = getattr(owner, name), itertools.count(1)

        def deadly(*arguments):
            if counts(*arguments) and next(count) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*arguments)

        setattr(owner, name, deadly)

    await inside(member, arm)
