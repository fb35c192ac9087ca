"""The scheduler alone, on a simulated device whose pages and states hold the tokens that they stand for.

It needs no model, so it can go through far more drafts, preemptions and loans than the engine's own tests.
"""

import random
from collections import Counter
from dataclasses import replace

import pytest

from art_hipfire.engine.cache_manager import CacheManager
from art_hipfire.engine.memory import MemoryPlan
from art_hipfire.engine.scheduler import Scheduler
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.speculation.verification import drafts_still_follow
from tests.support.engines import request

PLAN = MemoryPlan(
    slots=6,
    own_slots=3,
    context=90,
    chunk=20,
    kv_tokens=150,
    states=4,
    borrowed_states=4,
    snapshots=8,
    graph_rows=1024,
    cheap_rows=12,
    adapters=2,
    recurrent=True,
    recur_chunk=16,
    max_drafts=7,
    min_shared_tokens=3,
    token_bytes=1,
    state_bytes=4,
    host_pages=200,
)
STOP, DIVERGES, WRONG = 0, 1, 99


class Simulation:
    """Takes steps as `EngineCore` does, and asserts that each chunk finds what it continues from."""

    def __init__(self, plan, seed=0, forcing=0, failing=0):
        self.plan, self.rng, self.counts = plan, random.Random(seed), Counter()
        self.scheduler = Scheduler(plan, self.counts)
        self.pages, self.states, self.host = {}, {0: ()}, {}
        self.table = {}  # the device's page table, by (row, position)
        self.forcing = forcing  # the chance that a grammar forces tokens after a draw
        self.failing = failing  # the chance that a step with drafts runs out of memory
        self.drawn, self.unverified, self.ended = {}, [], []

    def add(self, prompt, count):
        asked = request(prompt, count, stop_ids=(STOP,), diverges_after=(DIVERGES,))
        sequence = Sequence(asked, None, self.plan.context, None)
        self.scheduler.waiting.add(sequence)
        return sequence

    def step(self, drafts, draw, overlap=False):
        """`draw(sequence)` gives the next token, and whether a draft had it."""
        scheduler = self.scheduler
        chunks = scheduler.schedule(drafts)
        verified = scheduler.schedule_verified(self.verify(), drafts)
        self.counts["overlapped"] += len(verified)
        chunks += verified
        self.transfer()
        self.deliver()
        drafted = [chunk for chunk in chunks if chunk.drafts and drafts_still_follow(chunk)]
        self.counts["dropped_drafts"] += sum(chunk.drafts > 0 for chunk in chunks) - len(drafted)
        drawing = [
            x for x in chunks if x.end - x.drafts == x.slot.sequence.length and not x.slot.sequence.finish
        ]
        drawn = {
            x.slot.sequence: self.guess(x.slot.sequence, x.drafts * (x in drafted), draw) for x in drawing
        }
        for chunk in chunks:
            self.run(chunk)
        if drafted and self.rng.random() < self.failing:
            self.counts["abandoned"] += 1
            return scheduler.abandon(chunks)
        self.drawn, self.unverified = drawn, drafted
        for sequence, tokens in drawn.items():
            sequence.append_placeholder(tokens[0])
        for chunk in drafted:
            chunk.slot.unverified = chunk
        scheduler.manager.commit([chunk for chunk in chunks if chunk not in drafted], failed=())
        if not overlap:
            self.verify()
            self.deliver()
        for sequence in scheduler.finished():
            assert sequence.length - 1 <= scheduler.running[sequence].computed <= sequence.length
            scheduler.remove(sequence)
            self.ended.append(sequence.tokens.tolist())

    def verify(self):
        slots = []
        for chunk in self.unverified:
            slot = chunk.slot
            _, *later = self.drawn[slot.sequence]
            if later and slot.sequence.placeholders:
                slot.sequence.append_placeholder(later[-1], len(later))
            if slot.unverified:
                self.scheduler.manager.commit_verified(chunk, len(later))
                self.counts.update({"accepted": len(later), "lags" if slot.lag else "adoptions": 1})
                slots.append(slot)
            else:
                self.counts["removed_unverified"] += 1
        self.unverified = []
        return slots

    def deliver(self):
        for sequence, tokens in self.drawn.items():
            if not sequence.placeholders:
                continue
            for token in tokens:
                sequence.append_sampled((token, 0.0, 0.0, 1, ()))
            if self.rng.random() < self.forcing:
                slot = self.scheduler.running.get(sequence)
                self.counts["forced_in_lag"] += bool(slot and slot.lag)
                for _ in range(self.rng.randint(1, 6)):
                    if not sequence.finish:
                        sequence.follow(2)
        self.drawn = {}

    def guess(self, sequence, drafts, draw):
        """Write the right drafts behind the sequence's tokens, and return the tokens that the step gives."""
        tokens = []
        sequence.buffer[sequence.length :] = WRONG
        while True:
            token, right = draw(sequence)
            tokens.append(token)
            if not right or token in (STOP, DIVERGES) or len(tokens) > drafts:
                return tokens
            sequence.buffer[sequence.length + len(tokens) - 1] = token

    def run(self, chunk):
        slot, start, end, source, target, drafts = chunk
        tokens = tuple(slot.sequence.buffer[:end].tolist())
        if drafts and not drafts_still_follow(chunk):
            tokens = tokens[:-drafts] + (WRONG,) * drafts
        for position in range(min(slot.uploaded, start), end):
            self.table[slot.number, position] = slot.pages[position]
        for position in range(start, end):
            self.pages[slot.pages[position]] = tokens[: position + 1]
        assert all(self.pages[self.table[slot.number, at]] == tokens[: at + 1] for at in range(end))
        if self.plan.recurrent:
            state = self.states[source]
            assert len(state) - len(state) % self.plan.recur_chunk <= start, "the state does not reach"
            assert state[:start] == tokens[:start] and 0 < target <= self.scheduler.cache.states.size
            self.states[target] = tokens

    def transfer(self):
        while self.scheduler.cache.transfers:
            to_host, is_snapshot, ids, host = self.scheduler.cache.transfers.popleft()
            device = self.states if is_snapshot else self.pages
            for own, other in zip(ids, host, strict=False):
                if to_host:
                    self.host[other] = device[own]
                else:
                    device[own] = self.host[other]

    def offer(self, depth):
        """Up to `depth(slot)` drafts for each sequence that decodes."""
        return {
            x: count
            for x, slot in self.scheduler.running.items()
            if slot.unverified
            or (x.prompt_length < x.length == slot.computed + slot.lag + 1 and not x.finish)
            if (count := depth(slot)) > 0
        }


def random_steps(plan, seed):
    """Steps with random arrivals, aborts, forced tokens and loans. Returns what happened."""
    simulation = Simulation(plan, seed, forcing=0.05, failing=0.01)
    rng, scheduler, counts = simulation.rng, simulation.scheduler, simulation.counts
    borrowing = False

    def draw(sequence):
        return rng.choices(range(4), (1, 2, 40, 8))[0], rng.random() < 0.6

    for step in range(3000):
        if step < 150 and rng.random() < 0.2:
            running = [sequence.tokens.tolist() for sequence in scheduler.running]
            earlier = rng.choice([[], *simulation.ended[-3:], *running])
            prompt = earlier[: rng.choice((70, rng.randint(0, 70)))] + [3] * rng.randint(1, 12)
            for _ in range(rng.randint(1, 3)):
                simulation.add(prompt, rng.randint(1, 40))
        for sequence, slot in list(scheduler.running.items()):
            if rng.random() < (0.1 if slot.lag else 0.01):
                counts["aborts_in_lag"] += slot.lag > 0
                scheduler.remove(sequence)
                sequence.placeholders = 0
        if plan.borrowed_states and rng.random() < 0.05:
            borrowing = not borrowing
            counts["loans_in_lag"] += any(slot.lag for slot in scheduler.running.values())
            if borrowing:
                scheduler.grow(rng.randint(1, plan.borrowed_states))
            else:
                scheduler.shrink(spill=True)
        scheduler.admit()
        simulation.step(simulation.offer(lambda slot: rng.randint(0, 7)), draw, rng.random() < 0.7)
        if step >= 150 and not (scheduler.running or scheduler.waiting):
            break
    scheduler.check_idle()
    return counts


@pytest.mark.parametrize("seeds", [12, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.exhaustive])])
@pytest.mark.parametrize("recur_chunk", [1, 16, None], ids=["cpu", "gpu", "no state"])
def test_every_chunk_finds_its_pages_and_its_state(recur_chunk, seeds):
    plan = replace(PLAN, recur_chunk=recur_chunk)
    events = ["accepted", "abandoned", "preemptions", "prefill_cuts", "restored_pages"]
    events += ["overlapped", "dropped_drafts", "removed_unverified"]
    if recur_chunk:
        events += ["adoptions", "aborts_in_lag", "forced_in_lag", "loans_in_lag", "restored_snapshots"]
    else:
        plan = replace(plan, recurrent=False, own_slots=6, states=0, borrowed_states=0, snapshots=0)
    counts = sum((random_steps(plan, seed) for seed in range(seeds)), Counter())
    assert [event for event in events if not counts[event]] == [], "the workload never caused these"


def test_control_a_state_that_is_rewound_too_far_is_caught(monkeypatch):
    monkeypatch.setattr(CacheManager, "_rewind_limit", lambda self, end: end - end % 32)
    with pytest.raises(AssertionError, match="the state does not reach"):
        random_steps(PLAN, 0)


@pytest.mark.parametrize("cheap_rows", [3, 4, 5])
def test_rejected_drafts_stall_no_sequence_and_count_no_token_twice(cheap_rows):
    """Tokens that go through the state again are no prompt tokens, which may wait for a cheaper step."""
    plan = replace(PLAN, recur_chunk=1, cheap_rows=cheap_rows, states=9, chunk=5)
    simulation = Simulation(plan)
    sequences = [simulation.add([first], 10) for first in (2, 3, 4)]
    simulation.scheduler.admit()
    for step in range(10):
        simulation.step(simulation.offer(lambda slot: 1), lambda sequence: (2, False))
        assert [sequence.length for sequence in sequences] == [2 + step] * 3
    assert simulation.counts["lags"] and simulation.counts["computed_tokens"] == 3 * 10


@pytest.mark.parametrize("recur_chunk", [1, 16])
def test_a_token_that_asks_for_a_snapshot_gets_it_although_drafts_ran_behind_it(recur_chunk):
    simulation = Simulation(replace(PLAN, recur_chunk=recur_chunk, states=9))
    sequence = simulation.add([3] * 10, 30)
    simulation.scheduler.admit()
    tokens = iter([2, 2, 2, DIVERGES, *[2] * 30])
    while simulation.scheduler.running:
        simulation.step(simulation.offer(lambda slot: 4), lambda _: (next(tokens), True), overlap=True)
    assert simulation.counts["dropped_drafts"] == 1 and sequence.snapshot_points == {9, 14}
    assert {node.end for node in simulation.scheduler.cache.snapshots} == {9, 14, 39}


@pytest.mark.parametrize(
    ("sequences", "depth", "prompt", "sizes"),
    [
        (44, 2, 0, [128, 128]),  # 4 of 88 drafts go
        (56, 2, 0, [168, 168]),  # 40 would have to
        (6, 2, 0, [18, 18]),  # below a tile, padding costs next to nothing
        (24, 2, 120, [192, 72]),  # a prompt that fits the cheap rows does not wait
        (100, 2, 256, [512, 344]),  # the prompt's rest waits for the next step's padding
        (64, 3, 90, [256, 256, 256, 256]),  # drafts make room for a short prompt
        (100, 2, 1500, [1024, 1024, 352]),  # and it stays a short step
        (100, 2, 2500, [2600, 300]),  # but for a long prompt
    ],
)
def test_a_gpus_step_with_drafts_is_cut_to_a_graphs_size(sequences, depth, prompt, sizes):
    roomy = {"slots": 101, "own_slots": 101, "context": 2600, "chunk": 8192, "kv_tokens": 9000}
    simulation = Simulation(replace(PLAN, **roomy, recurrent=False, cheap_rows=256))
    rows = []
    simulation.run = lambda chunk: rows.append(chunk.end - chunk.start)
    for number in range(sequences):
        simulation.add([100 + number], 50)
    found = []
    for step in range(2 + len(sizes)):
        if step == 2 and prompt:
            simulation.add([3] * prompt, 1)
        simulation.scheduler.admit()
        rows.clear()
        simulation.step(simulation.offer(lambda slot: depth), lambda _: (2, True), overlap=True)
        found.append(sum(rows))
    assert found[2:] == sizes
    assert all(x.length > x.prompt_length for x in simulation.scheduler.running), "no prompt is left"
