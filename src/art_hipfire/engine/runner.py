"""Runs a scheduled step through the model. On a GPU, a short step replays one CUDA graph."""

from collections import Counter, deque
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_hipfire.common.progress import compiling
from art_hipfire.engine.graphs import StepGraphs, padded_rows, padded_segments
from art_hipfire.engine.lora_slots import LoraSlots
from art_hipfire.engine.memory import SPANS_PER_ROW, MemoryPlan
from art_hipfire.engine.past import DevicePools, PagedPast
from art_hipfire.engine.radix_cache import HostTransfer
from art_hipfire.engine.scheduler import ScheduledChunk, Slot
from art_hipfire.engine.spill import HostPool
from art_hipfire.models.decoder import Network
from hipfire_kernels import ops
from hipfire_kernels.layout import Segment, Segments
from hipfire_kernels.short_step import Ints, SpanLimits, StepShape, aligned, row_positions, segments_needed

_MAX_LOGIT_ROWS = 512  # rows that the trainer's head takes at once
_PREPARED_ROWS = 64  # decode steps up to this size get their graphs at the start, and others on demand
_COLUMNS = 5  # for each row: token, position, page, index in the flat page table, LoRA index
_NO_SEGMENTS = np.zeros((0, len(Segment._fields)), np.int32)


class ModelRunner:
    """Owns the device's pools, LoRA slots and CUDA graphs, and turns scheduled chunks into a forward pass."""

    def __init__(
        self, network: Network, plan: MemoryPlan, page_table: Ints, graphs: bool, counts: Counter[str]
    ) -> None:
        """`page_table` is the scheduler's, which the device's table follows."""
        self._network = network
        self._plan = plan
        self._page_table = page_table
        self._counts = counts
        self._pools = DevicePools(network, plan)
        self._lora_slots = LoraSlots(network, plan.adapters)
        self._host = HostPool(self._pools, plan)
        self._held = torch.zeros(plan.slots, dtype=torch.int32, device=network.device)
        self._limits = _span_limits(network)
        self._graphs = None
        if graphs and network.device.type == "cuda":
            rows = padded_rows(plan.graph_rows, mixed=True)
            largest = self._graph_shape(rows, 2 * rows, mixed=True)
            inputs = self._held.new_empty(_COLUMNS * aligned(rows) + largest.size(largest.partials + 1))
            hidden = network.embedding.new_empty(rows, network.config.hidden)
            self._graphs = StepGraphs(inputs, hidden, counts)

    @compiling()
    def warm_up(self) -> None:
        """Compile every kernel and capture the commonest graphs now, so that no request waits for them."""
        if self._network.device.type != "cuda":
            return
        prefills = [rows for rows in ops.warmup_rows(self._network.device) if rows <= 2 * self._plan.chunk]
        with self._pools.scratch(1) as state:
            for rows in prefills:
                segments = [Segment(0, 0, 0, 0, 0, 0), Segment(0, min(rows, 2), 0, 0, 0, state)]
                hidden = self._run_long(_blank_columns(rows), rows, segments)
                self._warm_up_head(hidden[:_MAX_LOGIT_ROWS])
        if not self._graphs:
            return
        decodes = {
            padded_rows(rows + 1, mixed=False) for rows in range(min(self._plan.slots, _PREPARED_ROWS))
        }
        # The largest comes first, so that the other graphs fit into its memory.
        shapes = [self._graph_shape(padded_rows(self._plan.graph_rows, mixed=True), 2, mixed=True)]
        shapes += [self._graph_shape(rows, rows, mixed=False) for rows in sorted(decodes, reverse=True)]
        for shape in shapes:
            inputs = self._pinned(_blank_columns(shape.rows), shape.pack(_NO_SEGMENTS, self._page_table))
            self._graphs.prepare(self._forward_short, inputs, shape)

    def run(self, chunks: list[ScheduledChunk], transfers: deque[HostTransfer]) -> Tensor:
        """Return the hidden states of the chunks' tokens, in order. The device may still be computing it."""
        self._host.apply(transfers)
        self._load_loras(chunks)
        self._sync_table(chunks)
        segments = _segments(chunks)
        rows = int(segments[:, 1].sum())
        self._counts["computed_tokens"] += rows
        shape, in_graph = self._short_shape(segments, rows)
        columns = self._columns(chunks, segments, shape.rows if shape else rows)
        if shape is None:
            return self._run_long(columns, rows, list(map(Segment._make, segments.tolist())))
        inputs = self._pinned(columns, shape.pack(segments, self._page_table))
        if self._graphs and in_graph:
            return self._graphs.run(self._forward_short, inputs, shape)[:rows]
        return self._forward_short(inputs.to(self._network.device, non_blocking=True), shape)

    def resize_states(self, count: int, transfers: deque[HostTransfer]) -> None:
        """Make the pending transfers, and then give the pools `count` state slots."""
        self._host.apply(transfers)
        if self._graphs:
            self._graphs.clear()
        self._pools.resize_states(count)

    def logits(self, hidden: Tensor, slots: list[Slot]) -> Tensor:
        """Apply the LM head to rows of the last `run`, where row i belongs to `slots[i]`."""
        if self._lora_slots.with_head:
            head = self._network.head
            adapters = (slot.sequence.adapter for slot in slots)
            adapted = [adapter is not None and adapter.adapts(head) for adapter in adapters]
            if any(adapted):
                indices = np.where(adapted, [slot.lora_index for slot in slots], -1)
                return self._network.logits(hidden, self._lora_slots.head_view(self._upload(indices)))
        return self._network.logits(hidden, {})

    def select_rows(self, hidden: Tensor, rows: list[int]) -> Tensor:
        """Return the given rows of `hidden`. `rows` must be ascending."""
        if len(rows) == len(hidden):
            return hidden
        return hidden.index_select(0, self._upload(np.array(rows)))

    def hold_tokens(self, tokens: Tensor) -> range:
        """Keep sampled tokens on the device and return negative ids that stand for them in the next step."""
        self._held[: len(tokens)] = tokens
        return range(-self._plan.slots, len(tokens) - self._plan.slots)

    def _load_loras(self, chunks: list[ScheduledChunk]) -> None:
        adapters = {chunk.slot.lora_index: chunk.slot.sequence.adapter for chunk in chunks}
        loras = {index: adapter for index, adapter in adapters.items() if adapter}
        if self._lora_slots.grow(loras):
            if self._graphs:
                self._graphs.clear()
            self.warm_up()  # each rank, and the adapted head, has its own compiled kernels
        self._lora_slots.load(loras)
        self._counts["mixed_adapter_steps"] += len(adapters) > 1

    def _warm_up_head(self, hidden: Tensor) -> None:
        self._network.logits(hidden, {})
        if self._lora_slots.with_head:
            indices = self._upload(np.zeros(len(hidden), np.int32))
            self._network.logits(hidden, self._lora_slots.head_view(indices))

    def _short_shape(self, segments: Ints, rows: int) -> tuple[StepShape | None, bool]:
        """Return the shape under which the step runs as a short one, and whether that is a graph's shape."""
        mixed = rows > len(segments)
        if not self._limits or rows > self._plan.graph_rows:
            return None, False
        needed = segments_needed(segments[:, 1])
        partials = int((row_positions(segments) // self._limits.keys + 1).sum())
        padded = self._graph_shape(padded_rows(rows, mixed), needed, mixed)
        if partials > padded.partials and mixed:
            return None, False
        if partials > padded.partials or not self._graphs:
            return StepShape(rows, needed, partials, mixed, self._limits), False
        return padded, True

    def _graph_shape(self, rows: int, segments: int, mixed: bool) -> StepShape:
        assert self._limits
        most_spans = -(-self._plan.context // self._limits.keys)
        partials = min(rows * most_spans, self._plan.graph_rows * SPANS_PER_ROW)
        return StepShape(rows, padded_segments(segments) if mixed else rows, partials, mixed, self._limits)

    def _run_long(self, columns: Ints, rows: int, segments: list[Segment]) -> Tensor:
        inputs = self._upload(columns, np.array(segments).ravel())
        table = inputs[len(columns) :].view(len(segments), -1)
        return self._forward(inputs, rows, Segments(segments, table))

    def _forward_short(self, inputs: Tensor, shape: StepShape) -> Tensor:
        return self._forward(inputs, shape.rows, shape.unpack(inputs[_COLUMNS * aligned(shape.rows) :]))

    def _forward(self, inputs: Tensor, rows: int, segments: Segments) -> Tensor:
        tokens, positions, pages, table_indices, lora_indices = _split_columns(inputs, rows)
        tokens = torch.where(tokens < 0, self._held[tokens.clamp(max=0)], tokens)
        self._pools.table.view(-1)[table_indices] = pages
        past = PagedPast(self._pools, segments, pages)
        # inference_mode saves a CPU 4% of a step. Skip it under Triton: it drops `Tensor._base`, which MQ4
        # needs to find pre-rotated inputs.
        with nullcontext() if ops.uses_triton(inputs.device) else torch.inference_mode():
            return self._network(tokens, positions, past, self._lora_slots.view(lora_indices))

    def _columns(self, chunks: list[ScheduledChunk], segments: Ints, rows: int) -> Ints:
        """Return what the model needs to know of each row, padded to `rows`."""
        lengths = segments[:, 1]
        positions = row_positions(segments)
        table_indices = segments[:, 3].repeat(lengths) * self._plan.context + positions
        columns = _blank_columns(rows)
        _split_columns(columns, rows)[:, : len(positions)] = (
            np.concatenate([slot.sequence.buffer[start:end] for slot, start, end, _, _ in chunks]),
            positions,
            self._page_table.ravel()[table_indices],
            table_indices,
            np.repeat([chunk.slot.lora_index for chunk in chunks], lengths),
        )
        return columns

    def _sync_table(self, chunks: list[ScheduledChunk]) -> None:
        """Write the pages that a sequence took from the cache to the device's page table."""
        for slot, start, _, _, _ in chunks:
            if slot.uploaded < start:
                pages = self._pinned(slot.pages[slot.uploaded : start])
                self._pools.table[slot.number, slot.uploaded : start].copy_(pages, non_blocking=True)

    def _upload(self, *arrays: np.ndarray) -> Tensor:
        return self._pinned(*arrays).to(self._network.device, non_blocking=True)

    def _pinned(self, *arrays: np.ndarray) -> Tensor:
        """Join arrays as int32 in memory from which one copy takes them, without waiting for the device."""
        on_gpu = self._network.device.type == "cuda"
        joined = torch.empty(sum(map(len, arrays)), dtype=torch.int32, pin_memory=on_gpu)
        np.concatenate(arrays, out=joined.numpy())
        return joined


def _span_limits(network: Network) -> SpanLimits | None:
    """Return limits that suit all attention layers, or None if the device has no kernels for short steps."""
    if not ops.uses_triton(network.device):
        return None
    layers = [
        (spec.heads // spec.kv_heads, spec.head_dim, spec.window) for spec in network.config.attention_layers
    ]
    return ops.span_limits(layers, network.embedding)


def _segments(chunks: list[ScheduledChunk]) -> Ints:
    """Return the fields of each chunk's `Segment`."""
    fields = [
        (0, end - start, start, slot.number, source, target) for slot, start, end, source, target in chunks
    ]
    segments = np.fromiter(chain.from_iterable(fields), np.int32).reshape(len(chunks), -1)
    segments[1:, 0] = segments[:-1, 1].cumsum()
    return segments


def _blank_columns(rows: int) -> Ints:
    """Return columns whose rows all use page 0 and no LoRA."""
    columns = np.zeros(_COLUMNS * aligned(rows), np.int32)
    _split_columns(columns, rows)[-1] = -1
    return columns


def _split_columns(inputs: Any, rows: int) -> Any:
    """Return the columns at the start of an array or a tensor, as a view [columns, rows]."""
    return inputs[: _COLUMNS * aligned(rows)].reshape(_COLUMNS, -1)[:, :rows]
