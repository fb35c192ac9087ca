"""Drafts with the model's own multi-token prediction head, under the noise that the engine's draw will have.

The head's entry at position t depends on the hidden state at t and on token t + 1. It lies in the page of
token t + 1, so the prefix cache shares, evicts and spills it with that token's other keys and values.
"""

import weakref
from functools import partial

import numpy as np
import torch
from torch import Tensor

from art_hipfire.common.progress import compiling
from art_hipfire.engine.launcher import StepProgram
from art_hipfire.engine.memory import MAX_VERIFIED_ROWS, MemoryPlan
from art_hipfire.engine.past import PagedPast
from art_hipfire.engine.runner import ModelRunner
from art_hipfire.engine.sampling import noise_key
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot
from art_hipfire.engine.speculation.drafter import DraftOffer
from art_hipfire.models.decoder import Network
from hipfire_kernels import ops
from hipfire_kernels.layout import Segments
from hipfire_kernels.short_step import Ints

# For each row: token (-1 for the previous pass's draft), position, page, index in the flat page table, row of
# the hidden state, 1 / temperature as float32, and the two halves of the noise's key.
_PADDING = (0, 0, 0, 0, 0, 0, 0, 0)


class MtpDrafter:
    """Keeps the head's keys and values up to date in every step, and runs a pass for each level of depth."""

    runs_model = True
    prior_acceptance = np.array([0.7, 0.8])

    def __init__(self, network: Network, plan: MemoryPlan, runner: ModelRunner) -> None:
        if not network.mtp:
            raise ValueError("speculate 'mtp' needs a network that was loaded with its MTP head")
        self._head = network.mtp
        self._runner = runner
        self._context = plan.context
        self._most_rows = min(plan.slots, MAX_VERIFIED_ROWS // 2)
        # Each slot has a ring with the hidden states of its last positions, which outlasts rejected drafts.
        # After the rings come the states that the head itself gave in its last pass.
        self._ring = plan.max_drafts + 2
        self._own_states = (plan.slots + 1) * self._ring
        self._hidden = network.embedding.new_zeros(
            self._own_states + MAX_VERIFIED_ROWS, network.config.hidden
        )
        self._drafts = runner.pools.table.new_zeros(MAX_VERIFIED_ROWS)
        self._followed: weakref.WeakSet[Slot] = weakref.WeakSet()
        proxy = weakref.proxy(self)  # A cycle would keep the weights and the pools after the engine closes.
        forward = partial(MtpDrafter._pass, proxy)
        self._program = StepProgram(forward, _PADDING, runner.page_table[:, 1:], self._drafts)
        runner.hook = proxy

    def offer(self, sequences: list[Sequence], depth: int) -> DraftOffer:
        """The head can draft to any depth. Greedy draws are easier to hit, so they are a kind apart."""
        kinds = np.array([not sequence.params.temperature for sequence in sequences], int)
        return DraftOffer(np.full(len(sequences), depth), kinds)

    def draft(self, chunks: list[ScheduledChunk]) -> Tensor:
        """Start the passes. A chunk with fewer drafts than the others repeats its last position."""
        sequences = [chunk.slot.sequence for chunk in chunks]
        slots, lengths, counts, tokens = np.array(
            [
                (chunk.slot.number, x.length, chunk.drafts, x.last_token)
                for chunk, x in zip(chunks, sequences, strict=True)
            ]
        ).T
        scales = np.array([1 / (x.params.temperature or 1.0) for x in sequences], np.float32).view(np.int32)
        rows = np.arange(len(chunks))
        states = slots * self._ring + (lengths - 2) % self._ring
        segments = np.zeros((len(chunks), 6), np.int32)
        segments[:, 0] = rows
        segments[:, 1] = 1
        segments[:, 3] = slots
        drafts = []
        for depth in range(counts.max()):
            drafted_at = lengths + np.minimum(depth, counts - 1)
            positions = drafted_at - 1  # of the input tokens
            segments[:, 2] = positions - 1  # The head's page table starts at the second token.
            table_indices = slots * self._context + positions
            pages = self._runner.page_table.ravel()[table_indices]
            keys = np.array(list(map(noise_key, sequences, drafted_at.tolist())), np.int64)
            halves = keys.view(np.int32).reshape(-1, 2).T
            columns = tokens, positions, pages, table_indices, states, scales, *halves
            drafts.append(self._runner.launcher.run(self._program, columns, segments).clone())
            tokens = np.full_like(tokens, -1)
            states = self._own_states + rows
        return torch.stack(drafts, 1)

    def follow(self, chunks: list[ScheduledChunk]) -> None:
        """Clear a new slot's ring. No hidden state is cached, so the entry after a hit starts from zeros."""
        new = [chunk.slot for chunk in chunks if chunk.slot not in self._followed]
        if new:
            self._followed.update(new)
            numbers = self._runner.launcher.upload(np.array([slot.number for slot in new]))
            # Assigning 0 through an index would copy it to the GPU, and wait for the step before.
            self._hidden[: self._own_states].unflatten(0, (-1, self._ring)).index_fill_(0, numbers.long(), 0)

    def finish(self, sequence: Sequence) -> None:
        """The head learns nothing from earlier sequences."""

    @compiling()
    def warm_up(self) -> None:
        """Compile a pass for every number of rows, and capture the smaller ones."""
        if self._hidden.is_cuda:
            for rows in ops.warmup_rows(self._hidden.device):
                if rows <= self._most_rows:
                    self._runner.launcher.compile_decode(self._program, rows)
            self._runner.launcher.capture(self._program, mixed=False)

    def hook_columns(self, segments: Ints, positions: Ints) -> tuple[Ints, Ints]:
        """Return where each row finds the hidden state before it, and where it leaves its own.

        Within a chunk, that state is in the row above, which -1 stands for. Only a chunk's last rows go into
        its ring. The others go to that of slot 0, which nothing reads.
        """
        _, lengths, firsts, slots = segments.T[:4]
        rings = (slots * self._ring).repeat(lengths)
        sources = rings + (positions - 1) % self._ring
        targets = rings + positions % self._ring
        if len(positions) > len(segments):
            sources[positions > firsts.repeat(lengths)] = -1
            targets[positions < (firsts + lengths - self._ring).repeat(lengths)] = 0
        return sources, targets

    def on_hidden_states(
        self, tokens: Tensor, positions: Tensor, past: PagedPast, hidden: Tensor, columns: Tensor
    ) -> None:
        """Write the head's keys and values for the rows of a step, and keep their hidden states."""
        sources, targets = columns
        if past.segments.longest > 1:
            before = torch.where(sources[:, None] < 0, hidden.roll(1, 0), self._hidden[sources])
        else:
            before = self._hidden.index_select(0, sources)
        k, v = self._head.keys_and_values(tokens, before, positions)
        ops.store_kv(k, v, past.pools.kv[-1], past.pages)
        self._hidden[targets] = hidden

    def _pass(self, columns: Tensor, segments: Segments) -> Tensor:
        tokens, positions, pages, table_indices, states, scales = columns[:6]
        rows = len(tokens)
        pools = self._runner.pools
        pools.table.view(-1)[table_indices] = pages
        tokens = torch.where(tokens < 0, self._drafts[:rows], tokens)
        past = PagedPast(pools, pools.table[:, 1:], segments, pages)
        hidden = self._head(tokens, self._hidden[states], positions, past)
        self._hidden[self._own_states :][:rows] = hidden
        keys = torch.stack([columns[6], columns[7]], 1).view(torch.int64)[:, 0]
        self._drafts[:rows], _ = ops.sample(self._head.logits(hidden), scales.view(torch.float32), None, keys)
        return self._drafts[:rows]
