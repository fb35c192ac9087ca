"""Moves KV pages and recurrent states between the free lists, the running slots and the prefix cache."""

from collections.abc import Container, Mapping

import numpy as np

from art_hipfire.engine.memory import MemoryPlan
from art_hipfire.engine.radix_cache import RadixCache, RadixNode
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot

NEAR_END = 8  # a snapshot this close to the end of a prompt serves its repeats too
_PAGES_AHEAD = 16  # that come with a draft's page if they are free, so that most steps need to take none


class CacheManager:
    """Keeps account of what each slot owns. The scheduler decides which slots run.

    Every chunk from `allocate_chunk` must go to one of `commit`, `commit_verified` and `commit_failed`.
    """

    def __init__(self, plan: MemoryPlan, cache: RadixCache, running: Mapping[Sequence, Slot]) -> None:
        self._plan = plan
        self._cache = cache
        self._running = running

    def resume_from_cache(self, slot: Slot) -> None:
        """Skip ahead to the longest prefix that the cache can resume from."""
        path = self._cache.match(slot.node, slot.sequence.cacheable)
        matched = path[-1].end if path else 0
        path = self._resumable(path)
        if path and path[-1].end > slot.computed and not self._cache.fetch(path):
            path = self._resumable([node for node in path if not node.spilled])
        if path and path[-1].end > slot.computed:
            self.release(slot)
            start = slot.node.end
            node = path[-1]
            slot.pages[start : node.end] = np.concatenate([matched_node.pages for matched_node in path])
            self._cache.move_reference(slot.node, node)
            slot.node = node
            slot.computed = slot.paged = node.end
            slot.lag = 0
            slot.uploaded = min(slot.uploaded, start)
            slot.state = node.state
            slot.owns_state = False
        if matched >= slot.computed + self._plan.min_shared_tokens:
            # Another sequence shares the prefix up to here but left no snapshot, so take one now.
            slot.fork_points.add(matched)

    def allocate_chunk(self, slot: Slot, count: int) -> ScheduledChunk:
        """Give the slot's next `count` tokens their pages and a state to write, which must be free."""
        start = slot.computed
        end = start + count
        source = target = slot.state
        if slot.lag:
            slot.lag = max(slot.lag - count, 0)
        if end == slot.paged + 1:
            slot.pages[slot.paged] = self._cache.pages.allocate_one()
            slot.paged = end
        elif end > slot.paged:
            self._add_pages(slot, end)
        if self._plan.recurrent and not slot.owns_state:
            target = self._cache.states.allocate_one()
            if start and not source:  # the snapshot to resume from is on the host
                source = target
                self._cache.restore(slot.node, source)
        return ScheduledChunk(slot, start, end, source, target)

    def with_drafts(self, chunk: ScheduledChunk, count: int) -> ScheduledChunk:
        """Add up to `count` drafts to a chunk, if no running sequence needs their pages or their state."""
        slot, start, known, source, target, _ = chunk
        sequence = slot.sequence
        end = known + count
        if end >= sequence.capacity:  # The token that is drawn after the last draft must fit too.
            end = sequence.capacity - 1
        if end <= known or known < sequence.length:
            return chunk
        if end > slot.paged:
            if not self._cache.reserve(end - slot.paged):
                return chunk
            ahead = min(end + _PAGES_AHEAD, sequence.capacity)
            self._add_pages(slot, ahead if ahead - slot.paged <= self._cache.pages.free else end)
        if self._plan.recurrent:
            comes_from_host = source != slot.state  # so the device has no state to go back to
            if comes_from_host or known in sequence.snapshot_points or known in slot.fork_points:
                return chunk
            # If the step's state could not be rewound to the first draft, it goes to a spare slot, and the
            # present one is kept in case a draft is wrong.
            if known < self._rewind_limit(end) and source == target:
                if not self.free_state():
                    return chunk
                target = self._cache.states.allocate_one()
        return ScheduledChunk(slot, start, end, source, target, end - known)

    def commit(self, chunks: list[ScheduledChunk], failed: Container[Sequence]) -> None:
        """Record that a step ran, and cache the prefixes that other sequences may continue from.

        Any drafts of these chunks are dropped.
        """
        for chunk in chunks:
            slot, start, end, _, target, drafts = chunk
            if drafts:
                self.commit_verified(chunk, accepted=0)
                continue
            sequence = slot.sequence
            slot.computed = slot.uploaded = end
            slot.state = target
            slot.owns_state = bool(target)
            if start < sequence.prompt_length:
                sequence.prefilled += min(end, sequence.prompt_length) - start
        for slot, start, _, _, _, _ in chunks:
            end = slot.computed
            if slot.sequence in failed or end == start:
                continue
            # A recurrent model can resume only from a snapshot. Any other model shares every prefill chunk.
            reusable = end in slot.sequence.snapshot_points if self._plan.recurrent else end - start > 1
            if reusable or end in slot.fork_points:
                self.publish(slot)

    def commit_verified(self, chunk: ScheduledChunk, accepted: int) -> None:
        """Record a chunk whose first drafts were right. The slot's next tokens get the others' pages."""
        slot, start, end, _, target, drafts = chunk
        valid_end = slot.uploaded = end - drafts + accepted
        slot.unverified = None
        if target == slot.state:
            slot.computed = valid_end
        elif valid_end < self._rewind_limit(end):
            self._cache.states.release([target])
            slot.lag = valid_end - start
        else:
            slot.computed = valid_end
            self._adopt_state(slot, target)

    def commit_failed(self, chunk: ScheduledChunk) -> None:
        """Record the state that a failed step took, so that `release` frees it too."""
        self._adopt_state(chunk.slot, chunk.target)

    def publish(self, slot: Slot) -> None:
        """Hand the slot's pages and state to the cache. The slot's next step then writes to a fresh state."""
        start = slot.node.end
        end = slot.computed
        node = self._cache.insert(slot.node, slot.sequence.tokens[:end], slot.pages[:end])
        self._cache.move_reference(slot.node, node)
        slot.node = node
        slot.uploaded = min(slot.uploaded, start)
        if slot.owns_state:
            # A conversation's new turn makes the snapshots of its earlier turns unlikely to be wanted again.
            if slot.resumed_from and end > slot.resumed_from.end + NEAR_END:
                self._cache.supersede(slot.resumed_from)
                slot.resumed_from = None
            slot.owns_state = not self._cache.keep_snapshot(node, slot.state, self._states_in_use())

    def release(self, slot: Slot) -> None:
        """Free the pages and the state that the slot owns."""
        self._cache.pages.release(slot.pages[slot.node.end : slot.paged])
        if slot.owns_state:
            self._cache.states.release([slot.state])

    def free_state(self) -> bool:
        """Make sure that a state slot is free. Returns False if running sequences use them all."""
        return bool(self._cache.states.free) or self._cache.evict_snapshot(self._states_in_use())

    def _add_pages(self, slot: Slot, end: int) -> None:
        slot.pages[slot.paged : end] = self._cache.pages.allocate(end - slot.paged)
        slot.paged = end

    def _resumable(self, path: list[RadixNode]) -> list[RadixNode]:
        """Shorten a path to its last snapshot, if the model is recurrent."""
        while self._plan.recurrent and path and not path[-1].has_state:
            path.pop()
        return path

    def _rewind_limit(self, end: int) -> int:
        """Return the earliest position from which a state that was left at `end` can continue.

        That is `end` itself on a CPU. A GPU's state holds the inputs of the delta rule's unfinished chunk.
        """
        return end - end % self._plan.recur_chunk

    def _adopt_state(self, slot: Slot, state: int) -> None:
        if slot.owns_state and slot.state != state:
            self._cache.states.release([slot.state])
        slot.state = state
        slot.owns_state = bool(state)

    def _states_in_use(self) -> set[int]:
        return {slot.state for slot in self._running.values()}
