"""Continuous batching: which sequences advance in a step, and by how many tokens. Handles no tensors."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from art_hipfire.engine.memory import MemoryPlan
from art_hipfire.engine.radix_cache import RadixCache, RadixNode
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.waiting import WaitingQueue
from art_hipfire.models.tokens import Tokens, common_prefix

_NEAR_END = 8  # a snapshot this close to the end of a prompt serves its repeats too
_MOST_SPREAD_STEPS = 3
_NO_LIMIT = 1 << 62


@dataclass(eq=False)
class Slot:
    """A running sequence.

    The slot owns `pages[node.end : computed + lag]`, and the cache owns the pages before those.
    """

    sequence: Sequence
    number: int  # the row in the page table
    scope: tuple[int, str]  # (LoRA key, tenant)
    lora_index: int  # the LoRA's index in `LoraSlots`, or -1
    node: RadixNode  # where the cached prefix ends
    pages: Tokens  # that row
    resumed_from: RadixNode | None = None  # where an earlier request's work ended
    computed: int = 0  # tokens whose KV and state exist
    lag: int = 0  # verified tokens after `computed`, which have KV but must go through the state again
    uploaded: int = 0  # how many of `pages` are in the device's page table
    state: int = 0  # the state slot that holds the recurrent state at `computed`
    owns_state: bool = False  # if not, `state` is a snapshot or the zero state, and is read-only
    fork_points: set[int] = field(default_factory=set)  # lengths at which other sequences need its prefix


class ScheduledChunk(NamedTuple):
    """A slot's tokens from `start` to `end`, which take the recurrent state from `source` to `target`."""

    slot: Slot
    start: int
    end: int
    source: int
    target: int

    @property
    def drafts(self) -> int:
        """How many of the last tokens are drafts. Valid until the step's tokens have been delivered."""
        return max(self.end - self.slot.sequence.length, 0)


class Scheduler:
    """Admits waiting sequences, cuts prefills into chunks, and preempts the youngest when pages run out."""

    def __init__(self, plan: MemoryPlan, counts: Counter[str]) -> None:
        self._plan = plan
        self._counts = counts
        self.cache = RadixCache(plan, counts)
        self.page_table = np.zeros((plan.slots + 1, plan.context), np.int32)
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, Slot] = {}  # oldest first
        self._free_slots = list(range(plan.slots, 0, -1))
        self._slot_limit = plan.own_slots
        self._lora_indices: dict[int, int] = {}  # LoRA key -> index, least recently used first

    def admit(self) -> None:
        """Give slots to as many waiting sequences as there is room for."""
        while self.waiting and self._admit(self.waiting.next):
            self.waiting.remove(self.waiting.next)

    def schedule(self, drafts: Mapping[Sequence, int]) -> list[ScheduledChunk]:
        """Choose one step's chunks and reserve their pages and states.

        A sequence in `drafts` gets up to so many more tokens. Follow with `commit`, or with `commit_verified`
        for a chunk with drafts, or with `abandon`.
        """
        chunks = []
        budget = self._plan.chunk
        prefilling = [slot for x, slot in self.running.items() if x.length - slot.computed - slot.lag > 1]
        followers = self._followers(prefilling)
        cheap_tokens = _NO_LIMIT if drafts else self._cheap_prompt_tokens(prefilling)
        for slot in list(self.running.values()):
            if slot.sequence not in self.running or slot in followers:
                continue
            # A decoding sequence runs whatever the budget, so that a long prompt does not stall it.
            count = wanted = slot.sequence.tokens_to_compute - slot.computed
            if wanted > 1:
                wanted = self._next_stop(slot) - slot.computed
                if wanted > 1:
                    wanted = min(wanted, cheap_tokens)
                    cheap_tokens -= wanted
                count = wanted if wanted == 1 else min(wanted, budget)
            if count and self._make_room(slot, count - slot.lag):
                if count < wanted:
                    slot.fork_points.add(slot.computed + count)
                    self._counts["prefill_cuts"] += 1
                budget = budget - count if budget > count else 0
                chunks.append(self._allocate_chunk(slot, count))
        if drafts:  # Drafts come last, so that they take only what no sequence needs.
            chunks = [self._with_drafts(chunk, drafts.get(chunk.slot.sequence, 0)) for chunk in chunks]
        return chunks

    def commit(self, chunks: list[ScheduledChunk], failed: Container[Sequence]) -> None:
        """Record that a step ran, and cache the prefixes that other sequences may continue from."""
        for slot, start, end, _, target in chunks:
            sequence = slot.sequence
            slot.computed = slot.uploaded = end
            slot.state = target
            slot.owns_state = bool(target)
            if start < sequence.prompt_length:
                sequence.prefilled += min(end, sequence.prompt_length) - start
        for slot, start, end, _, _ in chunks:
            if slot.sequence in failed:
                continue
            # A recurrent model can resume only from a snapshot. Any other model shares every prefill chunk.
            reusable = end in slot.sequence.snapshot_points if self._plan.recurrent else end - start > 1
            if reusable or end in slot.fork_points:
                self._publish(slot)

    def commit_verified(self, chunk: ScheduledChunk, valid_end: int) -> None:
        """Record a chunk whose drafts were right up to `valid_end`, and free what the others took."""
        slot, start, end, _, target = chunk
        self.cache.pages.release(slot.pages[valid_end:end])
        slot.uploaded = valid_end
        if self._plan.recurrent and valid_end < self._rewind_limit(end):
            self.cache.states.release([target])
            slot.lag = valid_end - start
        else:
            slot.computed = valid_end
            self._adopt_state(slot, target)

    def abandon(self, chunks: list[ScheduledChunk]) -> None:
        """Send the sequences of a failed step back to the queue, since their states may be half written."""
        for slot, _, end, _, target in reversed(chunks):
            slot.computed = end
            self._adopt_state(slot, target)
            self.remove(slot.sequence, keep=False)
            self.waiting.add(slot.sequence, first=True)

    def remove(self, sequence: Sequence, *, keep: bool = True) -> None:
        """Free the sequence's slot or its place in the queue.

        With `keep`, the cache gets what was computed.
        """
        if sequence not in self.running:
            if sequence in self.waiting:
                self.waiting.remove(sequence)
            return
        slot = self.running[sequence]
        if keep:
            self._publish(slot)
        self._release(slot)
        self.cache.move_reference(slot.node, None)
        self._free_slots.append(slot.number)
        del self.running[sequence]

    def finished(self) -> list[Sequence]:
        """Return the running sequences that have ended and have nothing left to compute."""
        return [
            sequence
            for sequence, slot in self.running.items()
            if sequence.finish
            and not sequence.has_placeholder
            and slot.computed >= sequence.tokens_to_compute
        ]

    def grow(self) -> None:
        """Take the borrowed states into use, with the slots that they allow."""
        self._slot_limit = self._plan.slots
        self.cache.resize_states(self._plan.states + self._plan.borrowed_states)

    def shrink(self, *, spill: bool) -> None:
        """Undo `grow`. Sequences on borrowed states, and then the youngest, go back to the queue."""
        self._slot_limit = self._plan.own_slots
        staying = [sequence for sequence, slot in self.running.items() if slot.state <= self._plan.states]
        for sequence in reversed(list(self.running)):
            if sequence not in staying[: self._slot_limit]:
                self._preempt(sequence)
        self.cache.resize_states(self._plan.states, spill=spill)

    def check_idle(self) -> None:
        """Raise AssertionError unless every slot, page and snapshot is free or cached."""
        if self.running or self.waiting or len(self._free_slots) != self._plan.slots:
            raise AssertionError(
                f"{len(self.running)} sequences are running and {len(self.waiting)} are waiting"
            )
        self.cache.check_idle()

    def _admit(self, sequence: Sequence) -> bool:
        """Give the sequence a slot.

        Returns False if a slot, a LoRA slot or pages for its prompt are lacking.
        """
        key = sequence.adapter.key if sequence.adapter else 0
        if len(self.running) >= self._slot_limit:
            return False
        lora_index = self._lora_index(key)
        if lora_index is None:
            return False
        scope = key, sequence.request.tenant
        root = self.cache.root(scope)
        number = self._free_slots.pop()
        slot = self.running[sequence] = Slot(
            sequence, number, scope, lora_index, root, self.page_table[number]
        )
        self.cache.move_reference(None, root)
        self._resume_from_cache(slot)
        slot.resumed_from = slot.node
        # The prompt must fit, with one more page for each sequence that is running already.
        others = len(self.running) - 1
        if others and not self.cache.reserve(sequence.tokens_to_compute - slot.computed + others):
            self.remove(sequence, keep=False)
            return False
        last = sequence.prompt_length - 1
        if not any(last - _NEAR_END <= point <= last for point in sequence.snapshot_points):
            # Take the snapshot one token early, because a repeat of the prompt needs the last token's logits.
            sequence.snapshot_points.add(last)
        return True

    def _lora_index(self, key: int) -> int | None:
        """Return the LoRA's index in `LoraSlots`, or -1 for the base model, or None while all are in use."""
        if not key:
            return -1
        if key not in self._lora_indices and len(self._lora_indices) == self._plan.adapters:
            busy = {slot.lora_index for slot in self.running.values()}
            stale = next((other for other, index in self._lora_indices.items() if index not in busy), None)
            if stale is None:
                return None
            self._lora_indices[key] = self._lora_indices.pop(stale)
        self._lora_indices[key] = self._lora_indices.pop(key, len(self._lora_indices))
        return self._lora_indices[key]

    def _resume_from_cache(self, slot: Slot) -> None:
        """Skip ahead to the longest prefix that the cache can resume from."""
        path = self.cache.match(slot.node, slot.sequence.cacheable)
        matched = path[-1].end if path else 0
        path = self._resumable(path)
        if path and path[-1].end > slot.computed and not self.cache.fetch(path):
            path = self._resumable([node for node in path if not node.spilled])
        if path and path[-1].end > slot.computed:
            self._release(slot)
            start = slot.node.end
            node = path[-1]
            slot.pages[start : node.end] = np.concatenate([matched_node.pages for matched_node in path])
            self.cache.move_reference(slot.node, node)
            slot.node = node
            slot.computed = node.end
            slot.lag = 0
            slot.uploaded = min(slot.uploaded, start)
            slot.state = node.state
            slot.owns_state = False
        if matched >= slot.computed + self._plan.min_shared_tokens:
            # Another sequence shares the prefix up to here but left no snapshot, so take one now.
            slot.fork_points.add(matched)

    def _resumable(self, path: list[RadixNode]) -> list[RadixNode]:
        """Shorten a path to its last snapshot, if the model is recurrent."""
        while self._plan.recurrent and path and not path[-1].has_state:
            path.pop()
        return path

    def _cheap_prompt_tokens(self, prefilling: list[Slot]) -> int:
        """Return how many prompt tokens to take now, if a few steps of the decoding rows can take them all.

        Those steps run anyway, and their first rows cost little. A tool's result is best spread over them.
        """
        decoding = len(self.running) - len(prefilling)
        room = self._plan.cheap_rows - decoding
        backlog = sum(slot.sequence.length - slot.computed for slot in prefilling)
        return room if decoding and backlog <= _MOST_SPREAD_STEPS * room else _NO_LIMIT

    def _followers(self, prefilling: list[Slot]) -> set[Slot]:
        """Return the slots that skip this step because an older one will compute their next tokens."""
        leaders: dict[object, Slot] = {}
        followers = set()
        min_shared = self._plan.min_shared_tokens
        can_share = not self._plan.recurrent or self._plan.snapshots > 0
        for slot in prefilling:
            sequence = slot.sequence
            self._resume_from_cache(slot)
            tokens = sequence.tokens
            if len(tokens) - slot.computed <= min_shared or not can_share:
                continue
            prefix = tokens[: slot.computed + min_shared].tobytes()
            leader = leaders.setdefault((slot.scope, prefix), slot)
            if leader is not slot and not sequence.scores_prompt:
                followers.add(slot)
                if self._plan.recurrent:
                    leader.fork_points.add(common_prefix(leader.sequence.tokens[:-1], tokens[:-1]))
        return followers

    def _next_stop(self, slot: Slot) -> int:
        """Return where the slot's next chunk must end.

        A recurrent state cannot be rewound, so a chunk stops wherever a snapshot is wanted.
        """
        end = slot.sequence.tokens_to_compute
        if not self._plan.recurrent or not self._plan.snapshots:
            return end
        points = slot.sequence.snapshot_points | slot.fork_points
        return min([end, *(point for point in points if point > slot.computed)])

    def _make_room(self, slot: Slot, count: int) -> bool:
        """Preempt younger sequences until `count` pages are free, and free a state if the slot needs one."""
        while self.cache.pages.free < count and not self.cache.reserve(count):
            youngest = next(reversed(self.running))
            if youngest is slot.sequence:
                return False
            self._preempt(youngest)
        if slot.owns_state or not self._plan.recurrent or self.cache.states.free:
            return True
        # If every snapshot is in use, the slot waits a step, in which another slot leaves its snapshot.
        return self.cache.evict_snapshot(self._states_in_use())

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence, first=True)
        self._counts["preemptions"] += 1

    def _states_in_use(self) -> set[int]:
        return {slot.state for slot in self.running.values()}

    def _allocate_chunk(self, slot: Slot, count: int) -> ScheduledChunk:
        start = slot.computed
        source = slot.state
        target = slot.state
        if count - slot.lag == 1:
            slot.pages[start + slot.lag] = self.cache.pages.allocate_one()
        elif count > slot.lag:
            slot.pages[start + slot.lag : start + count] = self.cache.pages.allocate(count - slot.lag)
        slot.lag = max(slot.lag - count, 0)
        if self._plan.recurrent and not slot.owns_state:
            target = self.cache.states.allocate_one()
            if start and not source:  # the snapshot to resume from is on the host
                source = target
                self.cache.restore(slot.node, source)
        return ScheduledChunk(slot, start, start + count, source, target)

    def _with_drafts(self, chunk: ScheduledChunk, count: int) -> ScheduledChunk:
        """Extend a chunk by `count` drafts, unless that would cost a snapshot or pages that are in use."""
        slot, start, end, source, target = chunk
        sequence = slot.sequence
        if not count or end < sequence.length or not self.cache.reserve(count):
            return chunk
        if self._plan.recurrent:
            wants_snapshot = end in sequence.snapshot_points or end in slot.fork_points
            if wants_snapshot or source != slot.state:
                return chunk
            # A state cannot be rewound past its limit. If a draft lies before that, the step writes another
            # state, and the present one is there to go back to.
            if end < self._rewind_limit(end + count) and source == target:
                if not (self.cache.states.free or self.cache.evict_snapshot(self._states_in_use())):
                    return chunk
                target = self.cache.states.allocate_one()
        slot.pages[end : end + count] = self.cache.pages.allocate(count)
        return ScheduledChunk(slot, start, end + count, source, target)

    def _rewind_limit(self, end: int) -> int:
        """Return the earliest position from which a state that was left at `end` can continue."""
        return end - end % self._plan.recur_chunk

    def _adopt_state(self, slot: Slot, state: int) -> None:
        if slot.owns_state and slot.state != state:
            self.cache.states.release([slot.state])
        slot.state = state
        slot.owns_state = bool(state)

    def _publish(self, slot: Slot) -> None:
        """Hand the slot's pages and state to the cache. The slot's next step then writes to a fresh state."""
        start = slot.node.end
        end = slot.computed
        node = self.cache.insert(slot.node, slot.sequence.tokens[:end], slot.pages[:end])
        self.cache.move_reference(slot.node, node)
        slot.node = node
        slot.uploaded = min(slot.uploaded, start)
        if slot.owns_state:
            # A conversation's new turn makes the snapshots of its earlier turns unlikely to be wanted again.
            if slot.resumed_from and end > slot.resumed_from.end + _NEAR_END:
                self.cache.supersede(slot.resumed_from)
                slot.resumed_from = None
            slot.owns_state = not self.cache.keep_snapshot(node, slot.state, self._states_in_use())

    def _release(self, slot: Slot) -> None:
        self.cache.pages.release(slot.pages[slot.node.end : slot.computed + slot.lag])
        if slot.owns_state:
            self.cache.states.release([slot.state])
