"""CUDA graphs for short steps, which would otherwise take longer to launch than to run."""

import gc
from collections import Counter
from collections.abc import Callable, Generator, Hashable
from contextlib import contextmanager

import torch
from torch import Tensor

Forward = Callable[[Tensor], Tensor]
ROW_TILE = 128  # the rows of a product's tallest tile
_CAPTURE_BYTES = 1 << 30


class StepGraphs:
    """One graph for each kind of step that has come up twice. All share their inputs and their memory."""

    def __init__(self, inputs: Tensor, counts: Counter[str]) -> None:
        """`inputs` is a buffer that fits the largest step."""
        self._inputs = inputs
        self._counts = counts
        self._stream = torch.cuda.Stream()  # only captures on the same stream reuse each other's memory
        self._compiled: set[Hashable] = set()
        self.captured: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def upload(self, inputs: Tensor) -> None:
        """Replace the inputs on the device."""
        self._inputs[: len(inputs)].copy_(inputs, non_blocking=True)

    def run(self, key: Hashable, forward: Forward, output: Tensor) -> Tensor:
        """Return `forward` of the uploaded inputs, possibly as the first rows of `output`.

        Calls with equal keys must launch the same kernels.
        """
        if key not in self.captured:
            self._counts["graph_misses"] += 1
            if key not in self._compiled:  # kernels cannot be compiled during a capture
                result = forward(self._inputs)
                self._compiled.add(key)
                return result
            self._capture(key, forward, output)
        self.captured[key].replay()
        self._counts["graph_replays"] += 1
        return output

    def prepare(self, key: Hashable, forward: Forward, inputs: Tensor, output: Tensor) -> None:
        """Compile and capture now, so that the first real step of this kind does not wait."""
        self._compiled.discard(key)
        self.upload(inputs)
        self.run(key, forward, output)
        self._capture(key, forward, output)

    def clear(self) -> None:
        """Drop all graphs, because a buffer that they read has moved."""
        self.captured.clear()

    def _capture(self, key: Hashable, forward: Forward, output: Tensor) -> None:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self.captured.values()), None)
        if _unreserved_bytes() < _CAPTURE_BYTES:
            torch.cuda.empty_cache()  # during a capture, the allocator cannot free what it has cached
        # Unlike torch.cuda.graph, this does not wait for the device, which goes on with the step before.
        with _gc_disabled(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = forward(self._inputs)
                output[: len(result)] = result
            finally:
                graph.capture_end()
        self.captured[key] = graph
        self._counts["graph_captures"] += 1


def padded_rows(rows: int, mixed: bool) -> int:
    """Round a step's rows up to those of a graph. They fill whole tiles, since a part of one is slower."""
    if rows <= ROW_TILE:
        return max(16 * mixed, 1 << (rows - 1).bit_length())
    return rows + -rows % (ROW_TILE // 2 if rows <= 2 * ROW_TILE else ROW_TILE)


def padded_segments(segments: int, mixed: bool) -> int:
    """Round a step's segments up to those of a graph. Each still takes programs, so they round less."""
    if segments <= 32:
        return max(8 * mixed, 1 << (segments - 1).bit_length())
    return segments + -segments % (16 if segments <= 64 and not mixed else 32 if segments <= 128 else 64)


def _unreserved_bytes() -> float:
    """Return what the allocator may still take from the driver."""
    free, total = torch.cuda.mem_get_info()
    return min(free, total * torch.cuda.get_per_process_memory_fraction() - torch.cuda.memory_reserved())


@contextmanager
def _gc_disabled() -> Generator[None]:
    """Pause the garbage collector, which could fail a capture by freeing an earlier engine's graphs."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
