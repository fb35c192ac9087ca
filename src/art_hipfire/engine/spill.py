"""The host memory for spilled pages and snapshots, and the copies to and from it.

On a GPU the copies are asynchronous, and those to the host run beside the next steps.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from art_hipfire.engine.memory import MemoryPlan
from art_hipfire.engine.past import DevicePools
from art_hipfire.engine.radix_cache import HostTransfer
from art_hipfire.models.tokens import Tokens

_SLAB_BYTES = 1 << 27  # pinning is slow, so the pool grows by this much as it fills
_STAGED_BYTES = 1 << 26  # the most that is gathered on the device for one copy
_STORES_IN_FLIGHT = 3


class HostPool:
    """Host pages of the same size as device pages. A snapshot is cut up to fill several."""

    def __init__(self, pools: DevicePools, plan: MemoryPlan) -> None:
        self._kv = [_as_words(part) for layer in pools.kv for part in layer]
        self._pools = pools
        self._device = pools.table.device
        self._pages = plan.host_pages
        self._width = plan.token_bytes // 2
        self._pages_per_slab, self._pages_per_copy = (
            max(1, size // max(plan.token_bytes, 1)) for size in (_SLAB_BYTES, _STAGED_BYTES)
        )
        self._slabs: dict[int, Tensor] = {}
        self._stream = torch.cuda.Stream() if self._device.type == "cuda" else None
        self._in_flight: deque[tuple[torch.cuda.Event, Tensor]] = deque()  # each store's end and its buffer

    def apply(self, transfers: deque[HostTransfer]) -> None:
        """Make the transfers in order. Each leaves the queue once made, so a call after an error resumes."""
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        while transfers:
            transfer = transfers[0]
            copy = self._store if transfer.to_host else self._load
            if transfer.is_snapshot:
                states = [_as_words(layer) for layer in (*self._pools.conv_states, *self._pools.states)]
                copy(states, transfer.device, transfer.host)
            else:
                for start in range(0, len(transfer.host), self._pages_per_copy):
                    copy(
                        self._kv,
                        transfer.device[start : start + self._pages_per_copy],
                        transfer.host[start : start + self._pages_per_copy],
                    )
            transfers.popleft()

    def _store(self, tensors: list[Tensor], ids: Tokens, host: Tokens) -> None:
        self._await_stores(_STORES_IN_FLIGHT - 1)
        staged, parts = self._stage(tensors, ids, host)
        index = slice(ids[0], ids[0] + 1) if len(ids) == 1 else self._upload(ids)
        torch._foreach_copy_(parts, [tensor[index] for tensor in tensors])
        ranges = list(self._contiguous_ranges(host))
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for rows, memory in ranges:
                memory.copy_(staged[rows], non_blocking=True)
        if self._stream:
            self._in_flight.append((self._stream.record_event(), staged))

    def _load(self, tensors: list[Tensor], ids: Tokens, host: Tokens) -> None:
        self._await_stores(0)
        staged, parts = self._stage(tensors, ids, host)
        for rows, memory in self._contiguous_ranges(host):
            staged[rows].copy_(memory, non_blocking=True)
        index = self._upload(ids)
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.index_copy_(0, index, part)

    def _await_stores(self, left: int) -> None:
        """Make the device's next work wait until at most `left` stores are in flight. Frees their buffers."""
        while len(self._in_flight) > left:
            torch.cuda.current_stream().wait_event(self._in_flight.popleft()[0])

    def _upload(self, ids: Tokens) -> Tensor:
        return torch.from_numpy(ids.astype(np.int64)).to(self._device, non_blocking=True)

    def _stage(self, tensors: list[Tensor], ids: Tokens, host: Tokens) -> tuple[Tensor, list[Tensor]]:
        """Return a buffer on the device in the host's layout, and each tensor's columns in it."""
        staged = tensors[0].new_empty(len(host), self._width)
        widths = [x.shape[1] for x in tensors]
        return staged, list(staged.view(len(ids), -1)[:, : sum(widths)].split(widths, 1))

    def _contiguous_ranges(self, host: Tokens) -> Iterator[tuple[slice, Tensor]]:
        """Yield each range of adjacent pages as its slice of `host` and its host memory."""
        slabs, offsets = np.divmod(host - 1, self._pages_per_slab)
        cuts = np.flatnonzero((np.diff(offsets) != 1) | (np.diff(slabs) != 0)) + 1
        for start, end in pairwise([0, *cuts.tolist(), len(host)]):
            first = int(offsets[start])
            yield slice(start, end), self._slab(int(slabs[start]))[first : first + end - start]

    def _slab(self, number: int) -> Tensor:
        if number not in self._slabs:
            shape = min(self._pages_per_slab, self._pages - number * self._pages_per_slab), self._width
            self._slabs[number] = torch.empty(shape, dtype=torch.int16)
            if self._device.type == "cuda":
                # If the system refuses to pin memory, the pageable slab works too, only more slowly.
                with suppress(RuntimeError):
                    self._slabs[number] = torch.empty(shape, dtype=torch.int16, pin_memory=True)
        return self._slabs[number]


def _as_words(pool: Tensor) -> Tensor:
    return pool.flatten(1).view(torch.int16)
