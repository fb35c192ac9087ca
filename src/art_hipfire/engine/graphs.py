"""CUDA graphs for short steps, which would otherwise take longer to launch than to run."""

import gc
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import contextmanager

import torch
from torch import Tensor

from hipfire_kernels.short_step import StepShape

Forward = Callable[[Tensor, StepShape], Tensor]
_CAPTURE_BYTES = 1 << 30


class StepGraphs:
    """One graph for each shape of step that has come up twice. All share their inputs, output and memory."""

    def __init__(self, inputs: Tensor, hidden: Tensor, counts: Counter[str]) -> None:
        """`inputs` and `hidden` are buffers that fit the largest step."""
        self._inputs = inputs
        self._hidden = hidden
        self._counts = counts
        self._stream = torch.cuda.Stream()  # only captures on the same stream reuse each other's memory
        self._compiled: set[StepShape] = set()
        self.captured: dict[StepShape, torch.cuda.CUDAGraph] = {}

    def run(self, forward: Forward, inputs: Tensor, shape: StepShape) -> Tensor:
        """Return `forward(inputs on the device, shape)`, which the next call may overwrite."""
        self._inputs[: len(inputs)].copy_(inputs, non_blocking=True)
        if shape not in self._compiled:  # kernels cannot be compiled during a capture
            hidden = forward(self._inputs, shape)
            self._compiled.add(shape)
            return hidden
        if shape not in self.captured:
            self._capture(forward, shape)
        self.captured[shape].replay()
        self._counts["graph_replays"] += 1
        return self._hidden

    def prepare(self, forward: Forward, inputs: Tensor, shape: StepShape) -> None:
        """Compile and capture now, so that the first real step of this shape does not wait."""
        self._compiled.discard(shape)
        self.run(forward, inputs, shape)
        self._capture(forward, shape)

    def clear(self) -> None:
        """Drop all graphs, because a buffer that they read has moved."""
        self.captured.clear()

    def _capture(self, forward: Forward, shape: StepShape) -> None:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self.captured.values()), None)
        if _unreserved_bytes() < _CAPTURE_BYTES:
            torch.cuda.empty_cache()  # during a capture, the allocator cannot free what it has cached
        # Unlike torch.cuda.graph, this does not wait for the device, which goes on with the step before.
        with _gc_disabled(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._hidden[: shape.rows] = forward(self._inputs, shape)
            finally:
                graph.capture_end()
        self.captured[shape] = graph
        self._counts["graph_captures"] += 1


def padded_rows(rows: int, mixed: bool) -> int:
    """Round a step's rows up to those of a graph. Steps with prompt tokens vary more, so they round more."""
    if rows <= (64 if mixed else 16):
        return max(16 * mixed, 1 << (rows - 1).bit_length())
    step = (64 if rows <= 512 else 128) if mixed else (16 if rows <= 128 else 64)
    return rows + -rows % step


def padded_segments(segments: int) -> int:
    """Round the segments of a step with prompt tokens up to those of a graph."""
    step = 8 if segments <= 8 else 32 if segments <= 128 else 64
    return segments + -segments % step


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
