"""Drafts with the model's own multi-token prediction head, under the noise that the engine's draw will have.

The head's entry at position t depends on the hidden state at t and on token t + 1. It lies in the page of
token t + 1, so the prefix cache shares, evicts and spills it with that token's other keys and values. The
passes run before their tokens have pages, so they write to pages of their own. Only the head's pool has
those, and the step that computes a position puts its real page into the table before any layer reads it.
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
from art_hipfire.engine.sampling import Draws, SampledTokens, noise_key
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot
from art_hipfire.engine.speculation.drafter import DraftOffer
from art_hipfire.models.decoder import Network
from hipfire_kernels import ops
from hipfire_kernels.layout import Segments
from hipfire_kernels.short_step import Ints, aligned

# What a pass takes for one row: its token's position, that position in the head's page table, which starts at
# the second token, the page, the index in the flat page table, and the two halves of the noise's key.
_PASS_FIELDS = 6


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
        self._most_rows = plan.drafting_sequences
        self._max_drafts = plan.max_drafts
        self._first_draft_page = plan.kv_tokens + 1
        # Each slot has a ring with the hidden states of its last positions, which outlasts rejected drafts.
        self._ring = plan.max_drafts + 2
        self._hidden = network.embedding.new_zeros((plan.slots + 1) * self._ring, network.config.hidden)
        self._followed: weakref.WeakSet[Slot] = weakref.WeakSet()

        # A pass reads these three for each row, and updates them for the next pass.
        self._tokens = runner.pools.table.new_zeros(MAX_VERIFIED_ROWS)
        self._states = network.embedding.new_zeros(MAX_VERIFIED_ROWS, network.config.hidden)
        self._cursors = runner.pools.table.new_zeros(MAX_VERIFIED_ROWS)  # into `_fields`
        # This has the fields of every position that a row may draft from, after zeros for padding rows.
        self._fields = runner.pools.table.new_zeros((1 + self._most_rows) * 2 * plan.max_drafts, _PASS_FIELDS)

        proxy = weakref.proxy(self)  # A cycle would keep the weights and the pools after the engine closes.
        forward = partial(MtpDrafter._pass, proxy)
        self._program = StepProgram(forward, (0,), runner.page_table[:, 1:], self._tokens)
        runner.hook = proxy

    def offer(self, sequences: list[Sequence], depth: int) -> DraftOffer:
        """The head can draft to any depth. Greedy draws are easier to hit, so they are a kind apart."""
        kinds = np.array([not sequence.params.temperature for sequence in sequences], int)
        return DraftOffer(np.full(len(sequences), depth), kinds)

    def draft(self, slots: list[Slot], depth: int, sampled: SampledTokens | None) -> Tensor:
        """Start the passes. Only the device knows yet how many of the running step's drafts are right."""
        assert sampled
        sequences = [slot.sequence for slot in slots]
        numbers, lengths = np.array([(slot.number, slot.sequence.length) for slot in slots]).T
        rows, drafts = _rows_and_drafts(sampled.draws, sequences)
        draws = rows.shape[1]
        # The newest token is at `lengths` if no draft is right, and a position later for each that is.
        offsets = np.arange(draws - 1 + depth)
        positions = np.minimum(lengths[:, None] + offsets, self._context - 1)
        cursors = self._upload_fields(sequences, numbers, positions)
        state_rows = numbers[:, None] * self._ring + (positions - 1) % self._ring
        outcomes = np.stack([rows, drafts, state_rows[:, :draws], cursors[:, :draws]])
        self._load_first_pass(sampled.tokens, outcomes)

        segments = np.zeros((len(slots), 6), np.int32)  # as in `Segment`; the head has no state slots
        segments[:, :4].T[:] = np.arange(len(slots)), np.ones(len(slots)), lengths - 1, numbers
        scales = np.array([[1 / (x.params.temperature or 1.0) for x in sequences]], np.float32).view(np.int32)
        run_pass = self._runner.launcher.stage(
            self._program, scales, segments, lengths - 1, positions[:, -1] - 1
        )
        return torch.stack([run_pass().clone() for _ in range(depth)], 1)

    def follow(self, chunks: list[ScheduledChunk]) -> None:
        """Clear a new slot's ring. No hidden state is cached, so the entry after a hit starts from zeros."""
        new = [chunk.slot for chunk in chunks if chunk.slot not in self._followed]
        if new:
            self._followed.update(new)
            numbers = self._runner.launcher.upload(np.array([slot.number for slot in new]))
            # Assigning 0 through an index would copy it to the GPU, and wait for the step before.
            self._hidden.unflatten(0, (-1, self._ring)).index_fill_(0, numbers.long(), 0)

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

    def _upload_fields(
        self, sequences: list[Sequence], slots: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """Fill in `_fields` for positions [sequences, offsets], and return where each one's lie."""
        count, offsets = positions.shape
        fields = np.empty((count, offsets, _PASS_FIELDS), np.int32)
        fields[..., 0] = positions
        fields[..., 1] = positions - 1
        own_pages = self._first_draft_page + np.arange(count)[:, None] * self._max_drafts
        fields[..., 2] = own_pages + positions % self._max_drafts
        fields[..., 3] = slots[:, None] * self._context + positions
        pairs = zip(sequences, positions.tolist(), strict=True)
        fields.view(np.int64)[..., 2] = [[noise_key(x, at + 1) for at in own] for x, own in pairs]
        first = self._max_drafts  # A padding row's cursor starts at 0, and moves on with each pass too.
        pinned = self._runner.launcher.pinned(fields.ravel())
        self._fields[first:].view(-1)[: fields.size].copy_(pinned, non_blocking=True)
        return first + np.arange(positions.size).reshape(positions.shape)

    def _load_first_pass(self, drawn: Tensor, outcomes: np.ndarray) -> None:
        """Let the device count each sequence's right drafts, and take the first pass's inputs for that count.

        `outcomes` is [4, sequences, counts]: the two of `_rows_and_drafts`, a row of `_hidden`, and a cursor.
        """
        on_device = self._runner.launcher.upload(outcomes.ravel()).view(outcomes.shape)
        on_device[0] = drawn[on_device[0]]
        accepted = self._count_accepted(on_device[0], on_device[1])
        tokens, _, state_rows, cursors = on_device.take_along_dim(accepted[None], 2)[..., 0]
        rows = len(tokens)
        self._tokens[:rows] = tokens
        torch.index_select(self._hidden, 0, state_rows, out=self._states[:rows])
        self._cursors.zero_()[:rows] = cursors

    def _count_accepted(self, drawn: Tensor, drafts: Tensor) -> Tensor:
        """Return [sequences, 1], given the tokens and the drafts of each sequence's draws."""
        return (drawn == drafts).cumprod(1).sum(1, keepdim=True)

    def _pass(self, columns: Tensor, segments: Segments) -> Tensor:
        """Draft one token for each row, and leave the inputs of the next pass."""
        scales = columns[0].view(torch.float32)
        rows = len(scales)
        cursors = self._cursors[: aligned(rows)]  # so that each of the fields below is aligned
        fields = self._fields.T[:4].index_select(1, cursors)
        positions, table_positions, pages, table_indices = fields[:, :rows]
        keys = self._fields.view(torch.int64)[:, 2].index_select(0, cursors[:rows])
        cursors += 1
        pools = self._runner.pools
        pools.table.view(-1)[table_indices] = pages
        past = PagedPast(pools, pools.table[:, 1:], segments.moved_to(table_positions), pages)
        hidden = self._states[:rows] = self._head(self._tokens[:rows], self._states[:rows], positions, past)
        self._tokens[:rows] = self._head.draw(hidden, scales, keys)
        return self._tokens[:rows]


def _rows_and_drafts(draws: Draws, sequences: list[Sequence]) -> tuple[np.ndarray, np.ndarray]:
    """Return each sequence's rows of `draws` and their drafts. Its last is repeated to fill the arrays."""
    drafts = np.array(draws.drafts)
    firsts, lasts = draws.rows_until(sequences, drafts < 0)
    rows = np.minimum(firsts[:, None] + np.arange((lasts - firsts).max() + 1), lasts[:, None])
    return rows, drafts[rows]
