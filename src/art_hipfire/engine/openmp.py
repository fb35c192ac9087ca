"""Keeps the OpenMP threads of other threads from slowing the engine's on a CPU.

Each thread that runs a parallel torch operation gets OpenMP threads of its own, and keeps them. While GNU
OpenMP has more threads than cores, all of them sleep between two operations and wake slowly. A small model's
step then takes half as long again.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache

_PAUSE_SOFT = 1  # omp_pause_soft


def release_openmp_threads() -> None:
    """End the calling thread's OpenMP threads. Its next parallel operation starts new ones."""
    if pause := _pause_function():
        pause(_PAUSE_SOFT)


@cache
def _pause_function() -> Callable[[int], int] | None:
    if sys.platform != "linux":
        return None
    libraries = ctypes.CDLL(None)
    is_gnu = hasattr(libraries, "GOMP_parallel")
    return getattr(libraries, "omp_pause_resource_all", None) if is_gnu else None
