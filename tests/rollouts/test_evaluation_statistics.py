"""The statistics of an evaluation, against enumeration, published tables and simulation."""

import itertools
from statistics import fmean

import numpy as np
import pytest

from art_hipfire.rollouts.evaluation import statistics
from art_hipfire.rollouts.evaluation.comparisons import compare
from art_hipfire.rollouts.evaluation.summaries import summarize
from art_hipfire.runs.evaluations import CheckpointResult
from tests.support.coverage import coverage, reward_estimate


def summary_of(scores, threshold=1):
    failed = [[0] * len(task) for task in scores]
    return summarize(scores, rate=True, threshold=threshold, failed=failed)


@pytest.mark.parametrize("samples", range(1, 8))
def test_pass_at_k_equals_enumeration(samples):
    tasks = [[1] * passes + [0] * (samples - passes) for passes in range(samples + 1)]
    for scores in [tasks, *([task] for task in tasks)]:
        summary = summary_of(scores)
        assert list(summary.pass_at) == list(summary.pass_all) == list(range(1, samples + 1))
        for k in summary.pass_at:
            subsets = [subset for task in scores for subset in itertools.combinations(task, k)]
            assert summary.pass_at[k].value == pytest.approx(fmean(map(any, subsets)), abs=1e-15)
            assert summary.pass_all[k].value == pytest.approx(fmean(map(all, subsets)), abs=1e-15)


def test_students_quantiles_equal_the_tables():
    table = {1: 12.7062, 2: 4.3027, 3: 3.1824, 10: 2.2281, 23: 2.0687, 1000: 1.9623}
    assert {degrees: round(statistics.t_quantile(degrees), 4) for degrees in table} == table


def test_a_rate_of_0_or_1_keeps_an_interval_inside_its_range():
    none = statistics.rate_estimate([0.0] * 24, 96)
    every = statistics.rate_estimate([1.0] * 24, 96)
    assert (none.low, every.high) == (0, 1)
    assert none.high == pytest.approx(1 - every.low) == pytest.approx(0.138, abs=1e-3)


def test_samples_that_repeat_each_other_add_no_certainty():
    once = summary_of([[1], [0], [1], [1], [0]]).mean
    assert summary_of([[1] * 8, [0] * 8, [1] * 8, [1] * 8, [0] * 8]).mean == once


def test_one_task_or_no_spread_gives_no_interval():
    estimates = [
        statistics.mean_estimate([3.0]),
        statistics.mean_estimate([0.1] * 7),
        statistics.rate_estimate([0.5], 4),
        statistics.rate_change_estimate([0.5], 4),
    ]
    assert [(estimate.low, estimate.high) for estimate in estimates] == [(None, None)] * 4


@pytest.mark.parametrize(("tasks", "samples"), [(24, 4), (60, 1)])
def test_intervals_cover_the_truth(tasks, samples):
    found = coverage(tasks, samples, trials=1500, seed=0)
    assert all(0.93 <= share <= 0.97 for share in found.values()), found


@pytest.mark.parametrize(("tasks", "rate"), [(24, 0.9), (100, 0.97)])
@pytest.mark.parametrize("partial_credit", [0, 3])
def test_intervals_cover_rewards_near_their_ceiling(tasks, rate, partial_credit):
    """Student's interval covers about 90% of these."""
    rng = np.random.default_rng(1)
    shape = (2000, tasks, 4)
    solved = rng.random(shape) < rng.beta(4 * rate, 4 * (1 - rate), (*shape[:2], 1))
    trials = np.where(solved, 4, partial_credit * rng.random(shape)).tolist()
    truth = 4 * rate + partial_credit / 2 * (1 - rate)
    estimates = [one for one in map(reward_estimate, trials) if one.low is not None]
    assert 0.93 <= fmean(one.low <= truth <= one.high for one in estimates) <= 0.97


@pytest.mark.parametrize(("tasks", "rate", "gain"), [(24, 0.9, 0.8), (100, 0.97, 0.8)])
def test_intervals_cover_a_rewards_change_near_its_ceiling(tasks, rate, gain):
    rng = np.random.default_rng(1)
    chance = rng.beta(4 * rate, 4 * (1 - rate), (1000, tasks, 1))
    noise = rng.random((1000, tasks, 4))
    before, after = ((4.0 * (noise < own)).tolist() for own in (chance, chance + (1 - chance) * gain))
    ids = list(map(str, range(tasks)))

    def result(scores):
        scores = {"reward": scores, "exception_rate": [[0] * 4] * tasks}
        return CheckpointResult.model_construct(label="", scores=scores)

    comparisons = (
        compare(result(old), result(new), (ids, ids)) for old, new in zip(before, after, strict=True)
    )
    estimates = [mean for one in comparisons if (mean := one.metrics["reward"].mean).low is not None]
    assert 0.93 <= fmean(one.low <= 4 * (1 - rate) * gain <= one.high for one in estimates) <= 0.97
