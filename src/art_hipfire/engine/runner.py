"""Runs a scheduled step through the model."""

import weakref
from collections import Counter, deque
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from art_hipfire.common.progress import compiling
from art_hipfire.engine.launcher import StepLauncher, StepProgram
from art_hipfire.engine.lora_slots import LoraSlots
from art_hipfire.engine.memory import MAX_VERIFIED_ROWS, MemoryPlan
from art_hipfire.engine.past import DevicePools, PagedPast
from art_hipfire.engine.radix_cache import HostTransfer
from art_hipfire.engine.slot import ScheduledChunk, Slot
from art_hipfire.engine.spill import HostPool
from art_hipfire.models.decoder import Network
from hipfire_kernels import ops
from hipfire_kernels.layout import Segment, Segments
from hipfire_kernels.short_step import Ints, row_positions

_MAX_LOGIT_ROWS = 512  # rows that the trainer's head takes at once
# For each row: token, position, page, index in the flat page table, LoRA index, and the hook's two.
_PADDING = (0, 0, 0, 0, -1, 0, 0)


class HiddenStateHook(Protocol):
    """More work on every step's final hidden states, which runs inside the step's graph."""

    def hook_columns(self, segments: Ints, positions: Ints) -> tuple[Ints, Ints]:
        """Return two numbers for each row, which `on_hidden_states` gets on the device. Padding has zeros."""

    def on_hidden_states(
        self, tokens: Tensor, positions: Tensor, past: PagedPast, hidden: Tensor, columns: Tensor
    ) -> None:
        """Start that work."""


class ModelRunner:
    """Owns the device's pools, LoRA slots and CUDA graphs, and turns scheduled chunks into a forward pass."""

    def __init__(
        self, network: Network, plan: MemoryPlan, page_table: Ints, graphs: bool, counts: Counter[str]
    ) -> None:
        """`page_table` is the scheduler's, which the device's table follows."""
        self._network = network
        self._plan = plan
        self._counts = counts
        self.page_table = page_table
        self.pools = DevicePools(network, plan)
        self.launcher = StepLauncher(network, plan, graphs, counts)
        self.hook: HiddenStateHook | None = None
        self._lora_slots = LoraSlots(network, plan.adapters)
        self._host = HostPool(self.pools, plan)
        self._most_draws = max(plan.slots, MAX_VERIFIED_ROWS)
        self._held = self.pools.table.new_zeros(self._most_draws + plan.drafting_sequences * plan.max_drafts)
        hidden = network.embedding.new_empty(self.launcher.graph_rows, network.config.hidden)
        # A bound method would make a cycle, and the weights would outlive the engine until a collection.
        forward = partial(ModelRunner._forward, weakref.proxy(self))
        self._program = StepProgram(forward, _PADDING, page_table, hidden)

    @compiling()
    def warm_up(self) -> None:
        """Compile the kernels and capture the commonest graphs now, so that no plain request waits."""
        if self._network.device.type != "cuda":
            return
        prefills = [rows for rows in ops.warmup_rows(self._network.device) if rows <= 2 * self._plan.chunk]
        with self.pools.scratch(1) as state:
            for rows in prefills:
                segments = [Segment(0, 0, 0, 0, 0, 0), Segment(0, min(rows, 2), 0, 0, 0, state)]
                hidden = self.launcher.compile_long(self._program, rows, segments)
                self._warm_up_head(hidden[:_MAX_LOGIT_ROWS])
        self._warm_up_draw(hidden)
        self.launcher.capture(self._program, mixed=True)

    def prepare(self, chunks: list[ScheduledChunk], transfers: deque[HostTransfer]) -> None:
        """Put on the device all that the chunks continue from: pages, states, LoRAs and the page table."""
        self.transfer(transfers)
        self._load_loras(chunks)
        self._sync_table(chunks)

    def run(self, chunks: list[ScheduledChunk], drafts: Ints | None) -> Tensor:
        """Return the hidden states of the prepared chunks' tokens. The device may still be computing them.

        `drafts` has the drafts of all chunks, in order.
        """
        segments = _segments(chunks)
        lengths = segments[:, 1]
        positions = row_positions(segments)
        tokens = np.concatenate([slot.sequence.buffer[start:end] for slot, start, end, _, _, _ in chunks])
        if drafts is not None:
            tokens[positions >= np.array([x.end - x.drafts for x in chunks]).repeat(lengths)] = drafts
        table_indices = segments[:, 3].repeat(lengths) * self._plan.context + positions
        columns = (
            tokens,
            positions,
            self.page_table.take(table_indices),
            table_indices,
            np.array([chunk.slot.lora_index for chunk in chunks]).repeat(lengths),
            *(self.hook.hook_columns(segments, positions) if self.hook else ()),
        )
        return self.launcher.stage(self._program, columns, segments, positions, furthest=positions)()

    def transfer(self, transfers: deque[HostTransfer]) -> None:
        """Make the copies between the device and the host that the cache has listed."""
        self._host.apply(transfers)

    def resize_states(self, count: int, transfers: deque[HostTransfer]) -> None:
        """Make the pending transfers, and then give the pools `count` state slots."""
        self.transfer(transfers)
        self.launcher.drop_graphs()
        self.pools.resize_states(count)

    def logits(self, hidden: Tensor, slots: list[Slot]) -> Tensor:
        """Apply the LM head to rows of the last `run`, where row i belongs to `slots[i]`."""
        if self._lora_slots.with_head:
            head = self._network.head
            adapters = (slot.sequence.adapter for slot in slots)
            adapted = [adapter is not None and adapter.adapts(head) for adapter in adapters]
            if any(adapted):
                indices = self.launcher.upload(np.where(adapted, [slot.lora_index for slot in slots], -1))
                return self._network.logits(hidden, self._lora_slots.head_view(indices))
        return self._network.logits(hidden, {})

    def select_rows(self, tensor: Tensor, rows: list[int]) -> Tensor:
        """Return the given rows of a tensor on the device, without waiting for it."""
        if rows == list(range(len(tensor))):
            return tensor
        return tensor.index_select(0, self.launcher.upload(np.array(rows)))

    def hold_tokens(self, tokens: Tensor, *, drafts: bool = False) -> range:
        """Keep draws or drafts on the device, and return negative ids that stand for them in `run`."""
        start = self._most_draws * drafts
        end = start + tokens.shape[0]
        self._held[start:end].copy_(tokens, non_blocking=True)
        return range(-self._held.shape[0], 0)[start:end]

    def _load_loras(self, chunks: list[ScheduledChunk]) -> None:
        adapters = {chunk.slot.lora_index: chunk.slot.sequence.adapter for chunk in chunks}
        loras = {index: adapter for index, adapter in adapters.items() if adapter}
        if self._lora_slots.grow(loras):
            self.launcher.drop_graphs()
            self.warm_up()  # each rank, and the adapted head, has its own compiled kernels
        self._lora_slots.load(loras)
        self._counts["mixed_adapter_steps"] += len(adapters) > 1

    def _warm_up_head(self, hidden: Tensor) -> None:
        """Compile the LM head for so many rows."""
        self._network.logits(hidden, {})
        if self._lora_slots.with_head:
            indices = self.launcher.upload(np.zeros(len(hidden), np.int32))
            self._network.logits(hidden, self._lora_slots.head_view(indices))

    def _warm_up_draw(self, hidden: Tensor) -> None:
        """Compile a plain draw, whose kernels serve any number of rows."""
        logits = self._network.logits(hidden[:1], {})
        ops.sample(logits, logits.new_ones(1), None, logits.new_zeros(1, dtype=torch.int64))

    def _forward(self, columns: Tensor, segments: Segments) -> Tensor:
        tokens, positions, pages, table_indices, lora_indices = columns[:5]
        tokens = torch.where(tokens < 0, self._held[tokens.clamp(max=0)], tokens)
        self.pools.table.view(-1)[table_indices] = pages
        past = PagedPast(self.pools, self.pools.table, segments, pages)
        # inference_mode saves a CPU 4% of a step. Skip it under Triton: it drops `Tensor._base`, which MQ4
        # needs to find pre-rotated inputs.
        with nullcontext() if ops.uses_triton(columns.device) else torch.inference_mode():
            hidden = self._network(tokens, positions, past, self._lora_slots.view(lora_indices))
            if self.hook:
                self.hook.on_hidden_states(tokens, positions, past, hidden, columns[5:])
        return hidden

    def _sync_table(self, chunks: list[ScheduledChunk]) -> None:
        """Write the pages that a sequence took from the cache to the device's page table."""
        for slot, start, _, _, _, _ in chunks:
            if slot.uploaded < start:
                pages = self.launcher.pinned(slot.pages[slot.uploaded : start])
                self.pools.table[slot.number, slot.uploaded : start].copy_(pages, non_blocking=True)


def _segments(chunks: list[ScheduledChunk]) -> Ints:
    """Return the fields of each chunk's `Segment`."""
    fields = [
        (0, end - start, start, slot.number, source, target) for slot, start, end, source, target, _ in chunks
    ]
    segments = np.fromiter(chain.from_iterable(fields), np.int32).reshape(len(chunks), -1)
    segments[1:, 0] = segments[:-1, 1].cumsum()
    return segments
