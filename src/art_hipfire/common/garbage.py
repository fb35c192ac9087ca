"""Keeps Python's garbage collector from pausing the process while requests and updates are under way.

By default the collector runs after every 700 new objects, and takes those that survive a few runs to be
long-lived. A request in flight holds hundreds of objects, and a backward pass thousands, so nearly all of
them are taken for that. Enough of them start a full collection, which walks every object of torch and
transformers, stops all threads for 0.2 s, and frees nothing. If the collector runs less often, they have
ended before it sees them.

Nothing is frozen: `gc.collect()` finds what it always did, and the program's own setting returns afterwards.
"""

import gc
import threading
from collections.abc import Generator
from contextlib import contextmanager

_THRESHOLD = 50_000  # new objects between two collections

_lock = threading.RLock()  # A collection may close an abandoned block while its thread holds this lock.
_open_blocks = 0
_own_threshold = 0  # the program's


@contextmanager
def fewer_collections() -> Generator[None]:
    """Raise the collector's first threshold until the last such block, on any thread, has ended.

    A threshold that is higher already, or 0, stays. So does one that the program sets meanwhile.
    """
    global _open_blocks, _own_threshold
    with _lock:
        _open_blocks += 1
        if _open_blocks == 1:
            _own_threshold = gc.get_threshold()[0]
            if 0 < _own_threshold < _THRESHOLD:
                gc.set_threshold(_THRESHOLD)
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks and gc.get_threshold()[0] == _THRESHOLD:
                gc.set_threshold(_own_threshold)
