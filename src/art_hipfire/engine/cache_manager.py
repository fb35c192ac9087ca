"""Moves KV pages and recurrent states between the free lists, the running slots and the prefix cache."""

from collections.abc import Container, Mapping

import numpy as np

from art_hipfire.engine.memory import MemoryPlan
from art_hipfire.engine.radix_cache import RadixCache, RadixNode
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot

NEAR_END = 8  # a snapshot this close to the end of a prompt serves its repeats too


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
            slot.computed = node.end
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
        source = slot.state
        target = slot.state
        if slot.lag:  # Those tokens have their pages already.
            new_pages = self._cache.pages.allocate(max(count - slot.lag, 0))
            slot.pages[start + slot.lag : start + count] = new_pages
            slot.lag = max(slot.lag - count, 0)
        elif count == 1:
            slot.pages[start] = self._cache.pages.allocate_one()
        else:
            slot.pages[start : start + count] = self._cache.pages.allocate(count)
        if self._plan.recurrent and not slot.owns_state:
            target = self._cache.states.allocate_one()
            if start and not source:  # the snapshot to resume from is on the host
                source = target
                self._cache.restore(slot.node, source)
        return ScheduledChunk(slot, start, start + count, source, target)

    def with_drafts(self, chunk: ScheduledChunk, count: int) -> ScheduledChunk:
        """Extend a chunk by `count` drafts, if no running sequence needs the pages or the state for them."""
        slot, start, end, source, target = chunk
        sequence = slot.sequence
        if not count or end < sequence.length or not self._cache.reserve(count):
            return chunk
        if self._plan.recurrent:
            wants_snapshot = end in sequence.snapshot_points or end in slot.fork_points
            comes_from_host = source != slot.state  # so the device has no state to go back to
            if wants_snapshot or comes_from_host:
                return chunk
            # If the step's state could not be rewound to the first draft, it goes to a spare slot, and the
            # present one is kept in case a draft is wrong.
            if end < self._rewind_limit(end + count) and source == target:
                if not self.free_state():
                    return chunk
                target = self._cache.states.allocate_one()
        slot.pages[end : end + count] = self._cache.pages.allocate(count)
        return ScheduledChunk(slot, start, end + count, source, target)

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
                self.publish(slot)

    def commit_verified(self, chunk: ScheduledChunk, valid_end: int) -> None:
        """Record a chunk whose drafts were right up to `valid_end`, and free what the others took."""
        slot, start, end, _, target = chunk
        self._cache.pages.release(slot.pages[valid_end:end])
        slot.uploaded = valid_end
        if self._plan.recurrent and valid_end < self._rewind_limit(end):
            self._cache.states.release([target])
            slot.lag = valid_end - start
        else:
            slot.computed = valid_end
            self._adopt_state(slot, target)

    def commit_failed(self, chunk: ScheduledChunk) -> None:
        """Record the pages and the state that a failed step took, so that `release` frees them too."""
        chunk.slot.computed = chunk.end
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
        self._cache.pages.release(slot.pages[slot.node.end : slot.computed + slot.lag])
        if slot.owns_state:
            self._cache.states.release([slot.state])

    def free_state(self) -> bool:
        """Make sure that a state slot is free. Returns False if running sequences use them all."""
        return bool(self._cache.states.free) or self._cache.evict_snapshot(self._states_in_use())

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
