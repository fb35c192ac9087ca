"""The depth of speculation, on a simulated device whose costs the policy does not know."""

from types import SimpleNamespace

import numpy as np
import pytest

from art_hipfire.engine.speculation.drafter import DraftOffer
from art_hipfire.engine.speculation.mtp import MtpDrafter
from art_hipfire.engine.speculation.policy import DepthPolicy, StepOutcome


def large_model(sequences, rows, drafts, passes):
    return (
        max(6.5 + 1.2 * (rows > 16), 2 + 0.022 * rows) + 0.03 * sequences + 0.5 * (drafts > 0) + 0.5 * passes
    )


def compute_bound(sequences, rows, drafts, passes):
    return 1 + 5 * rows


def simulate(policy, device, sequences, accuracy, steps=600):
    """Returns the speed-up over plain steps, and the mean depth."""
    rng = np.random.default_rng(0)
    offer = DraftOffer(np.full(sequences, 7), np.zeros(sequences, int))
    tokens = seconds = drafted = 0
    for _ in range(steps):
        counts = policy.choose(offer, sequences, 512 - sequences)
        right = (rng.random((sequences, 7)) < accuracy).cumprod(1).sum(1)
        accepted = np.minimum(right, counts)
        drafts = int(counts.sum())
        shape = sequences, sequences + drafts, drafts, counts.max()
        measured = device(*shape) * rng.lognormal(0, 0.1) * (30 if rng.random() < 0.01 else 1)
        outcome = (x[counts > 0].tolist() for x in (offer.kinds, counts, accepted))
        policy.learn(StepOutcome(*shape[:2], *outcome, measured))
        tokens += sequences + accepted.sum()
        seconds += device(*shape)
        drafted += counts.mean()
    return tokens / seconds * device(sequences, sequences, 0, 0) / sequences, drafted / steps


def best_speed_up(device, sequences, accuracy):
    shapes = [(sequences, sequences * (1 + k), sequences * k, k) for k in range(8)]
    rates = [sum(accuracy**i for i in range(k + 1)) / device(*shape) for k, shape in enumerate(shapes)]
    return max(rates) / rates[0]


@pytest.mark.parametrize("sequences", [1, 16, 64])
def test_the_depth_is_near_the_best_one(sequences):
    speed_up, _ = simulate(DepthPolicy(MtpDrafter, 7, on_gpu=True), large_model, sequences, 0.7)
    assert speed_up > 0.92 * best_speed_up(large_model, sequences, 0.7) > 1.3


def test_drafts_are_deep_in_the_tail_and_absent_from_a_full_batch():
    policy = DepthPolicy(MtpDrafter, 7, on_gpu=True)
    assert simulate(policy, large_model, 400, 0.7)[1] == 0
    assert simulate(policy, large_model, 2, 0.7)[1] > 3


@pytest.mark.parametrize("sequences", [1, 16, 128])
def test_drafts_that_never_match_cost_little(sequences):
    assert simulate(DepthPolicy(MtpDrafter, 7, on_gpu=True), large_model, sequences, 0)[0] > 0.98


def test_right_drafts_are_dropped_where_they_cost_more_than_they_save():
    assert simulate(DepthPolicy(MtpDrafter, 7, on_gpu=False), compute_bound, 4, 0.7)[0] > 0.98
    misinformed = DepthPolicy(MtpDrafter, 7, on_gpu=True)
    assert simulate(misinformed, compute_bound, 4, 0.7, steps=300)[1] > 0, "it starts by drafting"
    assert simulate(misinformed, compute_bound, 4, 0.7)[0] > 0.98


def test_a_drafter_that_turns_bad_is_turned_off_and_comes_back_when_it_recovers():
    policy = DepthPolicy(MtpDrafter, 7, on_gpu=True)
    simulate(policy, large_model, 8, 0.8)
    simulate(policy, large_model, 8, 0, steps=200)
    assert simulate(policy, large_model, 8, 0)[1] < 0.1
    simulate(policy, large_model, 8, 0.8, steps=1000)
    assert simulate(policy, large_model, 8, 0.8)[0] > 1.8


def test_a_long_spell_of_drafts_leaves_the_estimate_of_a_plain_step_alone():
    costs = DepthPolicy(MtpDrafter, 7, on_gpu=True).costs
    for _ in range(8):
        costs.record(64, 64, 0, 0, 0.010)
    plain = costs.predict(64, 64, 0, 0)
    for _ in range(200):
        costs.record(64, 256, 192, 3, 0.040)
    assert costs.predict(64, 64, 0, 0) == plain
    assert costs.predict(64, 256, 192, 3) == pytest.approx(4 * plain, rel=0.05)


@pytest.mark.parametrize(("copying", "drafts"), [(4, False), (8, True)])
def test_dear_steps_are_not_taken_for_half_of_a_batch(copying, drafts):
    """The batch would get far more tokens a second, but its other half would end later."""
    policy = DepthPolicy(SimpleNamespace(prior_acceptance=np.array([0.9]), runs_model=False), 7, on_gpu=True)
    for _ in range(50):
        policy.costs.record(8, 8, 0, 0, 0.001)
        policy.costs.record(8, 48, 40, 0, 0.0018)
    offer = DraftOffer(7 * (np.arange(8) < copying), np.zeros(8, int))
    assert policy.choose(offer, 8, 500).any() == drafts


def speed_up_with_lag(policy, sequences, accuracy, row_cost):
    """As on a CPU with a recurrent model: after a wrong draft, the step's tokens displace the next drafts."""
    rng = np.random.default_rng(0)
    offer = DraftOffer(np.full(sequences, 7), np.zeros(sequences, int))
    lags = np.zeros(sequences, int)
    tokens = seconds = 0
    for _ in range(600):
        counts = policy.choose(offer, sequences, 512 - sequences)
        counts = np.minimum(counts, counts.max() - lags).clip(0)
        accepted = np.minimum((rng.random((sequences, 7)) < accuracy).cumprod(1).sum(1), counts)
        rows = sequences + int(lags.sum() + counts.sum())
        outcome = (x[counts > 0].tolist() for x in (offer.kinds, counts, accepted))
        policy.learn(StepOutcome(sequences, rows, *outcome, 1 + row_cost * rows))
        lags = np.where(accepted < counts, lags + 1 + accepted, 0)
        tokens += sequences + accepted.sum()
        seconds += 1 + row_cost * rows
    return tokens / seconds * (1 + row_cost * sequences) / sequences


@pytest.mark.parametrize(("sequences", "accuracy"), [(1, 0.3), (4, 0.5), (4, 0.7), (16, 0.85)])
def test_tokens_that_run_again_do_not_make_drafts_a_loss(sequences, accuracy):
    policy = DepthPolicy(SimpleNamespace(prior_acceptance=np.array([0.7]), runs_model=False), 7, on_gpu=False)
    assert speed_up_with_lag(policy, sequences, accuracy, row_cost=0.2) > 0.98
