"""Lends the trainer's idle memory to the recurrent states, so that more sequences can run at once."""

import math
from collections import Counter
from contextlib import suppress

import torch

from art_hipfire.engine.memory import MemoryPlan
from art_hipfire.engine.runner import ModelRunner
from art_hipfire.engine.scheduler import Scheduler
from art_hipfire.models.decoder import Network

# Of the states that the plan may borrow, in the order of trying. A teacher, another process or the
# allocator's gaps may take some of the memory, and most of a loan is far better than none.
_SHARES = (1, 0.75, 0.5, 0.25)


class StateLoan:
    """Grows and shrinks the state pools. While the engine stays busy, each size is tried at most once."""

    def __init__(
        self,
        network: Network,
        plan: MemoryPlan,
        scheduler: Scheduler,
        runner: ModelRunner,
        counts: Counter[str],
    ) -> None:
        self._network = network
        self._plan = plan
        self._scheduler = scheduler
        self._runner = runner
        self._counts = counts
        self.states = 0  # that are borrowed now
        self._enlarged = False  # whether any pool is larger than the plan's own states need
        self._untried: list[int] = []
        self.allow()

    def allow(self) -> None:
        """Let every size of loan be tried again."""
        sizes = {math.ceil(share * self._plan.borrowed_states) for share in _SHARES}
        self._untried = sorted(sizes - {0})

    def forbid(self) -> None:
        """Take no loan until `allow`."""
        self._untried = []

    def borrow(self) -> None:
        """Take the largest loan that fits, if more sequences have come than their own slots can take."""
        plan, scheduler = self._plan, self._scheduler
        crowded = len(scheduler.running) + len(scheduler.waiting) > plan.own_slots
        while crowded and self._untried and not self.states:
            states = self._untried.pop()
            # A loan that cannot fit must not fill the card.
            if self._network.device.type == "cuda" and self._network.free_bytes() < states * plan.state_bytes:
                continue
            self._enlarged = True
            if self._resize(plan.states + states):
                self.states = states
                scheduler.grow(states)
                self._counts["borrowings"] += 1
            else:
                self.give_back()

    def give_back(self, *, spill: bool = True) -> None:
        """End any loan. With `spill`, the snapshots in its memory move to the host."""
        if self.states:
            self.states = 0
            self._scheduler.shrink(spill=spill)
        if self._enlarged:  # Pools that have no room to move stay valid, and the next call tries again.
            self._enlarged = not self._resize(self._plan.states)

    def _resize(self, states: int) -> bool:
        """Return whether memory sufficed. Moving a pool needs room for both of its copies."""
        with suppress(torch.OutOfMemoryError):
            self._runner.resize_states(states, self._scheduler.cache.transfers)
            return True
        return False
