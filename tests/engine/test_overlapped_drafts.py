"""What may happen between a step with drafts from the device and the count of its right ones.

These tests take the engine's steps themselves, so that each event comes at a known point.
"""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from art_hipfire.engine import EngineSettings, core
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.speculation import speculator
from hipfire_adapters.sampling import SamplerError
from tests.engine.test_invariance import Size, Workload, cramped_settings
from tests.engine.test_speculation import use_chunked_states
from tests.support.drafters import use_oracle
from tests.support.engines import gib_of, join, request
from tests.support.networks import masks_of, network_of, random_adapter, random_tokens, tokenizer_of

LONG, OTHER = request(random_tokens(20, 1), 60, seed=1), request(random_tokens(20, 2), 8, seed=2)
OVERLAPPED = {"speculate": "auto", "draft_depth": 3, "overlap": True}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Stepper:
    """An `EngineCore` without its worker."""

    def __init__(self, folder, device, **settings):
        network = network_of(folder, device)
        settings = {"slots": 8, "context": 256, "spill_gib": 0, "speculate": "off"} | settings
        self.core = core.EngineCore(
            network, masks_of(folder, network), EngineSettings(**settings), lambda: None
        )

    def add(self, asked, adapter=None):
        """Returns the sequence, and the list that gets its output."""
        output = []
        sequence = Sequence(asked, adapter, self.core.plan.context, output.append)
        self.core.add(sequence)
        return sequence, output

    def until_unverified(self, sequence):
        for _ in range(4):
            self.core.step()
        assert self.core.scheduler.running[sequence].unverified

    def finish(self, between_steps=lambda: False):
        """`between_steps` returns whether more requests will come."""
        for _ in range(2000):
            more = between_steps()
            self.core.step()
            if not (more or self.core.busy):
                return self.core.scheduler.check_idle()
        raise AssertionError("the engine has stalled")

    def results(self, *pairs):
        outputs = [self.add(*pair)[1] for pair in pairs]
        self.finish()
        return list(map(join, outputs))


def expect(folder, device, monkeypatch, *pairs):
    """Returns a plain engine's results, which later engines then draft."""
    expected = Stepper(folder, device).results(*pairs)
    answers = {pair[0]: result.ids for pair, result in zip(pairs, expected, strict=True)}
    use_oracle(monkeypatch, answers, 1, runs_model=True)
    return expected


def test_the_next_step_starts_before_the_tokens_are_delivered(checkpoint, device, monkeypatch):
    folder = checkpoint("qwen3.5")
    expected = expect(folder, device, monkeypatch, (LONG,))
    engine = Stepper(folder, device, **OVERLAPPED)
    sequence, output = engine.add(LONG)
    run, undelivered = engine.core._runner.run, []
    engine.core._runner.run = lambda *x: (undelivered.append(sequence.placeholders), run(*x))[1]
    engine.finish()
    assert [join(output)] == expected
    assert undelivered[2:] == [1] + [4] * 14
    assert engine.core.counts["computed_tokens"] == 20 + 59


def test_an_aborted_sequences_adapter_does_not_reach_the_next_in_its_place(checkpoint, device, monkeypatch):
    folder = checkpoint("qwen3.5")
    first, second = (random_adapter(network_of(folder, device), seed) for seed in (1, 2))
    _, expected = expect(folder, device, monkeypatch, (LONG, first), (OTHER, second))
    engine = Stepper(folder, device, adapters=1, **OVERLAPPED)
    sequence, _ = engine.add(LONG, first)
    engine.until_unverified(sequence)
    engine.core.abort(sequence)
    assert engine.results((OTHER, second)) == [expected]


def test_an_unverified_sequence_keeps_its_adapter_when_the_buffers_grow(checkpoint, device, monkeypatch):
    folder = checkpoint("qwen3.5")
    network = network_of(folder, device)
    first, second = random_adapter(network, 1), random_adapter(network, 2, target_modules=("lm_head",))
    expected = expect(folder, device, monkeypatch, (LONG, first), (OTHER, second))
    engine = Stepper(folder, device, **OVERLAPPED)
    sequence, output = engine.add(LONG, first)
    engine.until_unverified(sequence)
    (later,) = engine.results((OTHER, second))
    assert [join(output), later] == expected


def test_what_the_next_drafts_evict_reaches_the_host_before_they_overwrite_it(
    checkpoint, device, monkeypatch
):
    folder = checkpoint("llama")
    expected, _ = expect(folder, device, monkeypatch, (OTHER,), (LONG,))
    spill_gib = gib_of(network_of(folder, device), 200, 0)
    engine = Stepper(folder, device, context=80, kv_tokens=80, spill_gib=spill_gib, **OVERLAPPED)
    *_, (again,) = (engine.results((asked,)) for asked in (OTHER, LONG, OTHER))
    assert again == expected and again.cached == engine.core.counts["restored_pages"] == 19


def test_drafts_leave_a_new_sequence_the_state_that_it_waits_for(checkpoint, monkeypatch):
    folder, short = checkpoint("qwen3.5"), request(random_tokens(5), 1)
    expect(folder, "cpu", monkeypatch, (LONG,), (short,))
    engine = Stepper(folder, "cpu", slots=2, snapshots=0, **OVERLAPPED)
    engine.until_unverified(engine.add(LONG)[0])
    _, output = engine.add(short)
    for _ in range(3):
        engine.core.step()
    assert output


def test_logits_that_are_not_finite_among_right_drafts_fail_one_request(checkpoint, device, monkeypatch):
    folder, other = checkpoint("qwen3.5"), replace(OTHER, params=replace(OTHER.params, max_tokens=30))
    _, expected = expect(folder, device, monkeypatch, (LONG,), (other,))
    engine = Stepper(folder, device, **OVERLAPPED)
    (sequence, failed), (_, output) = engine.add(LONG), engine.add(other)
    engine.until_unverified(sequence)
    sampled = engine.core._in_flight
    sampled.wait()
    sampled._host[1][sampled.draws.first_rows[sequence] + 3] = math.nan
    engine.finish()
    assert isinstance(failed[-1], SamplerError) and join(output) == expected


def run_among_accidents(folder, seed, monkeypatch):
    """Returns the engine's counts. Each request that gets an answer must get the plain engine's."""
    rng, network = random.Random(seed), network_of(folder, "cpu")
    size = Size(prompt=30, reply=18, groups=4, waves=2, spilled=2)
    workload = Workload(seed, size, [None, random_adapter(network, 1)], tokenizer_of(folder).eos_token_id)
    plain, answers = Stepper(folder, "cpu", context=size.context), {}
    use_oracle(monkeypatch, answers, 0.8, runs_model=True)
    settings = cramped_settings(network, size, 0, rng, least_chunk=8) | OVERLAPPED
    settings |= {"context": size.context, "kv_tokens": 2 * size.context, "draft_depth": rng.choice([2, 3, 7])}
    with monkeypatch.context() as patch:
        plan_memory = core.plan_memory
        loans = {"own_slots": 2, "states": 4, "borrowed_states": 8, "snapshots": 12}
        if network.config.delta_net_layers:
            patch.setattr(core, "plan_memory", lambda *x: replace(plan_memory(*x), **loans))
        engine = Stepper(folder, "cpu", **settings)
    scheduler, counts = engine.core.scheduler, engine.core.counts

    def failing(method):
        def call(*arguments, **options):
            if rng.random() < 0.01:
                counts["out_of_memory"] += 1
                raise torch.OutOfMemoryError
            return method(*arguments, **options)

        return call

    for name in ("prepare", "transfer", "run", "logits"):
        setattr(engine.core._runner, name, failing(getattr(engine.core._runner, name)))
    waiting, started = [], []

    def accidents():
        while waiting and rng.random() < 0.4:
            pair, result = waiting.pop()
            started.append((engine.add(*pair)[1], result))
        unverified = [sequence for sequence, slot in scheduler.running.items() if slot.unverified]
        if unverified and rng.random() < 0.15:
            rng.choice([engine.core.abort, scheduler._preempt])(rng.choice(unverified))
        if rng.random() < 0.12:
            engine.core.return_memory()
            engine.core.loan.allow()
        return bool(waiting)

    for _ in range(size.waves):
        wave = [(replace(asked, stream=rng.random() < 0.5), adapter) for asked, adapter in workload.wave()]
        expected = list(zip(wave, plain.results(*wave), strict=True))
        answers.update((pair[0], result.ids) for pair, result in expected)
        waiting += expected * 2
        engine.finish(accidents)
        workload.done += [(*pair, result) for pair, result in expected]
    for output, result in started:
        chunks = [chunk for chunk in output if not isinstance(chunk, Exception)]
        ids = tuple(token for chunk in chunks for token in chunk.ids)
        assert join(chunks) == result if chunks and chunks[-1].finish else ids == result.ids[: len(ids)]
    return counts


@pytest.mark.parametrize(("name", "state_chunk"), [("qwen3.5", 1), ("qwen3.5", 8), ("llama", 1)])
def test_no_abort_preemption_loan_or_lack_of_memory_changes_a_bit(checkpoint, name, state_chunk, monkeypatch):
    monkeypatch.setattr(speculator, "_SUSPENSION_SECONDS", 0)
    if state_chunk > 1:
        use_chunked_states(monkeypatch, state_chunk)
    counts = sum((run_among_accidents(checkpoint(name), seed, monkeypatch) for seed in range(3)), Counter())
    events = ["finished", "aborted", "preemptions", "out_of_memory", "accepted_drafts"]
    events += ["borrowings"] * (name == "qwen3.5")
    assert [event for event in events if not counts[event]] == [], "the workload never caused these"
