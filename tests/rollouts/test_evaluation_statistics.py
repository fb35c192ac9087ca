"""The statistics of an evaluation, against enumeration, published tables and simulation."""

import itertools
from statistics import fmean

import pytest

from art_hipfire.rollouts.evaluation import statistics
from art_hipfire.rollouts.evaluation.summaries import summarize
from tests.support.coverage import coverage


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
