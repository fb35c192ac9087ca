"""Packs a step's inputs into one array, and starts it, as a CUDA graph if it is short."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_hipfire.engine.graphs import StepGraphs, padded_rows, padded_segments
from art_hipfire.engine.memory import SPANS_PER_ROW, MemoryPlan
from art_hipfire.models.decoder import Network
from hipfire_kernels import ops
from hipfire_kernels.layout import Segment, Segments
from hipfire_kernels.short_step import Ints, SpanLimits, StepShape, aligned, segments_needed

_MOST_COLUMNS = 7
_PREPARED_ROWS = 64  # decode steps up to this size get their graphs at the start, and others on demand
_PREPARED_DRAFTS = ((64, 16), (32, 8), (16, 8))  # and so do these (rows, segments) of steps with drafts


@dataclass(frozen=True, eq=False)
class StepProgram:
    """A computation over a step's rows, such as the model's forward pass."""

    forward: Callable[[Tensor, Segments], Tensor]  # takes the int32 inputs [columns, rows]
    padding: tuple[int, ...]  # each column's value in a row that only fills up a graph
    page_table: Ints  # the host's copy of the table through which `forward` attends
    output: Tensor  # where a graph leaves its result; it has `graph_rows` rows


class StepLauncher:
    """Runs programs. The graphs of all of them share one memory pool."""

    def __init__(self, network: Network, plan: MemoryPlan, graphs: bool, counts: Counter[str]) -> None:
        self._device = network.device
        self._plan = plan
        self._limits = _span_limits(network)
        self._graphs = None
        self.graph_rows = 0  # of the largest graph
        if graphs and network.device.type == "cuda":
            rows = self.graph_rows = padded_rows(plan.graph_rows, mixed=True)
            largest = self._graph_shape(rows, 2 * rows, mixed=True)
            size = _MOST_COLUMNS * aligned(rows) + largest.size(largest.partials + 1)
            self._graphs = StepGraphs(torch.empty(size, dtype=torch.int32, device=self._device), counts)

    def stage(
        self, program: StepProgram, columns: Any, segments: Ints, positions: Ints, furthest: Ints
    ) -> Callable[[], Tensor]:
        """Upload `columns` [columns, rows], and return a function that starts `program` on them.

        It may be called repeatedly until the next `stage`. Each call may overwrite the result of the last.
        `positions` and `furthest` are as in `StepShape.pack`.
        """
        rows = len(columns[0])
        shape, in_graph = self._short_shape(segments, rows, furthest)
        padded = _blank_columns(program, shape.rows if shape else rows)
        _split_columns(program, padded, shape.rows if shape else rows)[: len(columns), :rows] = columns
        if shape is None:
            return self._stage_long(program, padded, rows, list(map(Segment._make, segments.tolist())))
        inputs = self.pinned(padded, shape.pack(segments, program.page_table, positions, furthest))
        forward = partial(_forward_short, program, shape)
        graphs = self._graphs
        if graphs and in_graph:
            graphs.upload(inputs)
            return lambda: graphs.run((program, shape), forward, program.output)[:rows]
        return partial(forward, inputs.to(self._device, non_blocking=True))

    def compile_long(self, program: StepProgram, rows: int, segments: list[Segment]) -> Tensor:
        """Run padding rows as a long step, which compiles the kernels for so many rows."""
        return self._stage_long(program, _blank_columns(program, rows), rows, segments)()

    def compile_decode(self, program: StepProgram, rows: int) -> None:
        """The same for a short step of single rows."""
        shape = self._graph_shape(rows, rows, mixed=False)
        _forward_short(program, shape, self._blank_inputs(program, shape).to(self._device))

    def capture(self, program: StepProgram, mixed: bool) -> None:
        """Capture the commonest decode steps now, and with `mixed` some whose segments have several rows."""
        if not self._graphs:
            return
        most = min(self._plan.slots, _PREPARED_ROWS)
        decodes = sorted({padded_segments(rows + 1, mixed=False) for rows in range(most)}, reverse=True)
        # The largest comes first, so that the other graphs fit into its memory.
        shapes = [self._graph_shape(self.graph_rows, 2, mixed=True)] * mixed
        if mixed and self._plan.max_drafts:
            shapes += [self._graph_shape(rows, segments, mixed=True) for rows, segments in _PREPARED_DRAFTS]
        for shape in shapes + [self._graph_shape(rows, rows, mixed=False) for rows in decodes]:
            forward = partial(_forward_short, program, shape)
            self._graphs.prepare(
                (program, shape), forward, self._blank_inputs(program, shape), program.output
            )

    def drop_graphs(self) -> None:
        """Call this when a buffer that a program reads has moved."""
        if self._graphs:
            self._graphs.clear()

    def upload(self, *arrays: np.ndarray) -> Tensor:
        """Join arrays as int32 on the device, without waiting for it."""
        return self.pinned(*arrays).to(self._device, non_blocking=True)

    def pinned(self, *arrays: np.ndarray) -> Tensor:
        """Join arrays as int32 in memory from which one copy takes them, without waiting for the device."""
        joined = torch.empty(sum(map(len, arrays)), dtype=torch.int32, pin_memory=self._device.type == "cuda")
        np.concatenate(arrays, out=joined.numpy())
        return joined

    def _short_shape(self, segments: Ints, rows: int, furthest: Ints) -> tuple[StepShape | None, bool]:
        """Return the shape under which the step runs as a short one, and whether that is a graph's shape."""
        mixed = rows > len(segments)
        if not self._limits or rows > self._plan.graph_rows:
            return None, False
        partials = rows + int((furthest // self._limits.keys).sum())
        needed = segments_needed(segments, rows) if mixed else rows
        padded = self._graph_shape(rows, needed, mixed)
        if partials > padded.partials and mixed:
            return None, False
        if partials > padded.partials or not self._graphs:
            return StepShape(rows, needed, partials, mixed, self._limits), False
        return padded, True

    def _graph_shape(self, rows: int, segments: int, mixed: bool) -> StepShape:
        assert self._limits
        rows = padded_rows(rows, mixed)
        most_spans = -(-self._plan.context // self._limits.keys)
        partials = min(rows * most_spans, self._plan.graph_rows * SPANS_PER_ROW)
        return StepShape(rows, padded_segments(segments, mixed), partials, mixed, self._limits)

    def _blank_inputs(self, program: StepProgram, shape: StepShape) -> Tensor:
        return self.pinned(_blank_columns(program, shape.rows), shape.blank())

    def _stage_long(
        self, program: StepProgram, columns: Ints, rows: int, segments: list[Segment]
    ) -> Callable[[], Tensor]:
        inputs = self.upload(columns, np.array(segments).ravel())
        table = inputs[len(columns) :].view(len(segments), -1)
        return partial(program.forward, _split_columns(program, inputs, rows), Segments(segments, table))


def _forward_short(program: StepProgram, shape: StepShape, inputs: Tensor) -> Tensor:
    lists = inputs[len(program.padding) * aligned(shape.rows) :]
    return program.forward(_split_columns(program, inputs, shape.rows), shape.unpack(lists))


def _blank_columns(program: StepProgram, rows: int) -> Ints:
    return np.array(program.padding, np.int32).repeat(aligned(rows))


def _split_columns(program: StepProgram, inputs: Any, rows: int) -> Any:
    """Return the columns at the start of an array or a tensor, as a view [columns, rows]."""
    count = len(program.padding)
    return inputs[: count * aligned(rows)].reshape(count, -1)[:, :rows]


def _span_limits(network: Network) -> SpanLimits | None:
    """Return limits that suit all attention layers, or None if the device has no kernels for short steps."""
    if not ops.uses_triton(network.device):
        return None
    layers = [
        (spec.heads // spec.kv_heads, spec.head_dim, spec.window) for spec in network.config.attention_layers
    ]
    return ops.span_limits(layers, network.embedding)
