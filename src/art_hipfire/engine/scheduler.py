"""Continuous batching: which sequences advance in a step, and by how many tokens. Handles no tensors."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from art_hipfire.engine.cache_manager import NEAR_END, CacheManager
from art_hipfire.engine.memory import MemoryPlan
from art_hipfire.engine.radix_cache import RadixCache
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot
from art_hipfire.engine.step_size import cheap_prompt_tokens, size_with_drafts
from art_hipfire.engine.waiting import WaitingQueue
from art_hipfire.models.tokens import common_prefix


class Scheduler:
    """Admits waiting sequences, cuts prefills into chunks, and preempts the youngest when pages run out."""

    def __init__(self, plan: MemoryPlan, counts: Counter[str]) -> None:
        self._plan = plan
        self._counts = counts
        self.cache = RadixCache(plan, counts)
        self.page_table = np.zeros((plan.slots + 1, plan.context), np.int32)
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, Slot] = {}  # oldest first
        self.manager = CacheManager(plan, self.cache, self.running)
        self._free_slots = list(range(plan.slots, 0, -1))
        self._slot_limit = plan.own_slots
        # Of a step with drafts that is being scheduled: its unused rows, and a chunk's most lag and drafts.
        self._free_rows = 0
        self._deepest = 0
        self._lora_indices: dict[int, int] = {}  # LoRA key -> index, least recently used first

    def admit(self) -> None:
        """Give slots to as many waiting sequences as there is room for."""
        while self.waiting and self._admit(self.waiting.next):
            self.waiting.remove(self.waiting.next)

    def schedule(self, drafts: Mapping[Sequence, int]) -> list[ScheduledChunk]:
        """Choose one step's chunks and reserve their pages and states.

        A sequence in `drafts` gets up to so many more tokens. Slots with unverified drafts are left to
        `schedule_verified`. After the step, commit the chunks to `manager`, or `abandon` them.
        """
        chunks = []
        ready = [slot for slot in self.running.values() if not slot.unverified]
        unverified = len(self.running) - len(ready)
        budget = max(self._plan.chunk - unverified, 0)
        new_tokens = 0
        prefilling = [slot for slot in ready if slot.sequence.length - slot.computed - slot.lag > 1]
        followers = self._followers(prefilling)
        cheap_tokens = self._size_step(prefilling, drafts)
        for slot in ready:
            if slot.sequence not in self.running or slot in followers:
                continue
            # A decoding sequence runs whatever the budget, lag and all, so that no prompt can stall it.
            count = wanted = slot.sequence.tokens_to_compute - slot.computed
            if wanted - slot.lag > 1:
                wanted = self._next_stop(slot) - slot.computed
                if wanted > 1:
                    wanted = min(wanted, cheap_tokens)
                    cheap_tokens -= wanted
                count = wanted if wanted == 1 else min(wanted, budget)
            elif slot.lag:  # Its last token may have asked for a snapshot.
                count = wanted = min(wanted, self._next_stop(slot) - slot.computed)
            if count and not self._make_room(slot, slot.computed + count - slot.paged):
                self._free_rows = 0  # Drafts must not hold what this slot waits for.
            elif count:
                if count < wanted:
                    slot.fork_points.add(slot.computed + count)
                    self._counts["prefill_cuts"] += 1
                budget = budget - count if budget > count else 0
                new_tokens += count - slot.lag if count > slot.lag else 0
                chunks.append(self.manager.allocate_chunk(slot, count))
        # A token counts once, as it would without speculation. A draft counts when it is accepted.
        self._counts["computed_tokens"] += new_tokens
        if drafts:  # Drafts come last, so that they take only what no sequence needs.
            self._free_rows -= sum(x.end - x.start for x in chunks) + unverified
            chunks = [self._with_drafts(x, drafts.get(x.slot.sequence, 0)) for x in chunks]
        return chunks

    def schedule_verified(self, slots: list[Slot], drafts: Mapping[Sequence, int]) -> list[ScheduledChunk]:
        """Add to a step the slots whose right drafts have just been counted. The device may be waiting.

        One that lacks a page or a state skips the step, and `schedule` makes room for it in the next.
        """
        chunks = []
        manager = self.manager
        stateless = not self._plan.recurrent
        self._free_rows -= sum(slot.lag for slot in slots)
        for slot in slots:
            sequence = slot.sequence
            has_page = sequence.length <= slot.paged or self.cache.reserve(1)
            if has_page and not sequence.finish and (slot.owns_state or stateless or manager.free_state()):
                chunk = manager.allocate_chunk(slot, sequence.length - slot.computed)
                chunks.append(self._with_drafts(chunk, drafts.get(sequence, 0)))
        self._counts["computed_tokens"] += len(chunks)
        return chunks

    def abandon(self, chunks: list[ScheduledChunk]) -> None:
        """Send the sequences of a failed step back to the queue, since their states may be half written."""
        for chunk in reversed(chunks):
            self.manager.commit_failed(chunk)
            self.remove(chunk.slot.sequence, keep=False)
            self.waiting.add(chunk.slot.sequence, first=True)

    def remove(self, sequence: Sequence, *, keep: bool = True) -> None:
        """Free the sequence's slot or its place in the queue.

        With `keep`, the cache gets what was computed.
        """
        if sequence not in self.running:
            if sequence in self.waiting:
                self.waiting.remove(sequence)
            return
        slot = self.running[sequence]
        if slot.unverified:
            self.manager.commit_verified(slot.unverified, accepted=0)
        if keep:
            self.manager.publish(slot)
        self.manager.release(slot)
        self.cache.move_reference(slot.node, None)
        self._free_slots.append(slot.number)
        del self.running[sequence]

    def unverified(self) -> list[ScheduledChunk]:
        """Return the running sequences' chunks whose right drafts are yet to be counted, oldest first."""
        return [slot.unverified for slot in self.running.values() if slot.unverified]

    def finished(self) -> list[Sequence]:
        """Return the running sequences that have ended and have nothing left to compute."""
        return [
            sequence
            for sequence, slot in self.running.items()
            if sequence.finish and not sequence.placeholders and slot.computed >= sequence.tokens_to_compute
        ]

    def grow(self, borrowed: int) -> None:
        """Take so many borrowed states into use, with the slots that they allow."""
        plan = self._plan
        self._slot_limit = plan.own_slots + (plan.slots - plan.own_slots) * borrowed // plan.borrowed_states
        self.cache.resize_states(plan.states + borrowed)

    def shrink(self, *, spill: bool) -> None:
        """Undo `grow`. Sequences on borrowed states, and then the youngest, go back to the queue."""
        self._slot_limit = self._plan.own_slots
        staying = [
            sequence
            for sequence, slot in self.running.items()
            if max(slot.state, slot.unverified.target if slot.unverified else 0) <= self._plan.states
        ]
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
        self.manager.resume_from_cache(slot)
        slot.resumed_from = slot.node
        # The prompt must fit, with one more page for each sequence that is running already.
        others = len(self.running) - 1
        if others and not self.cache.reserve(sequence.tokens_to_compute - slot.computed + others):
            self.remove(sequence, keep=False)
            return False
        last = sequence.prompt_length - 1
        if not any(last - NEAR_END <= point <= last for point in sequence.snapshot_points):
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

    def _size_step(self, prefilling: list[Slot], drafts: Mapping[Sequence, int]) -> int:
        """Return how many prompt tokens the step may take. With drafts, also set its rows."""
        decoding = len(self.running) - len(prefilling)
        if not drafts:
            backlog = sum(slot.sequence.length - slot.computed for slot in prefilling)
            return cheap_prompt_tokens(self._plan, decoding, backlog)
        backlog = sum(self._next_stop(slot) - slot.computed for slot in prefilling)
        self._free_rows, tokens = size_with_drafts(self._plan, decoding, backlog, sum(drafts.values()))
        # Where every row costs time, a lag takes the place of drafts.
        self._deepest = self._plan.max_drafts if self._plan.cheap_rows else max(drafts.values())
        return tokens

    def _with_drafts(self, chunk: ScheduledChunk, count: int) -> ScheduledChunk:
        lag = chunk.end - chunk.start - 1
        chunk = self.manager.with_drafts(chunk, min(count, self._deepest - lag, self._free_rows))
        self._free_rows -= chunk.drafts
        return chunk

    def _followers(self, prefilling: list[Slot]) -> set[Slot]:
        """Return the slots that skip this step because an older one will compute their next tokens."""
        leaders: dict[object, Slot] = {}
        followers = set()
        min_shared = self._plan.min_shared_tokens
        can_share = not self._plan.recurrent or self._plan.snapshots > 0
        for slot in prefilling:
            sequence = slot.sequence
            self.manager.resume_from_cache(slot)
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

        A step leaves only its last recurrent state, so a chunk stops wherever a snapshot is wanted.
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
        # If every snapshot is in use, the slot waits a step, in which another slot leaves its snapshot.
        return slot.owns_state or not self._plan.recurrent or self.manager.free_state()

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence, first=True)
        self._counts["preemptions"] += 1
