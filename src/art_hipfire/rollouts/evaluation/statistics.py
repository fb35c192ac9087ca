"""Estimates with 95% confidence intervals. Each takes one value for each task, so tasks are the clusters."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean

from art_hipfire.runs.evaluations import Estimate

_CONFIDENCE = 0.95
_NORMAL_QUANTILE = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)


def mean_estimate(values: Sequence[float]) -> Estimate:
    """Return the mean with Student's interval. Values that are all equal say nothing of its width."""
    mean = fmean(values)
    if min(values) == max(values):
        return Estimate(value=values[0])
    margin = t_quantile(len(values) - 1) * _standard_error(values)
    return Estimate(value=mean, low=mean - margin, high=mean + margin)


def bounded_mean_estimate(values: Sequence[float], lowest: float, highest: float) -> Estimate:
    """Return the mean with an interval that allows for skew, given the extremes of the rollouts' values.

    Student's interval is too narrow near either extreme, where a lucky sample also has a small spread. So it
    is stretched over Wilson's interval on the range between them, with the variance of these tasks.
    """
    plain = mean_estimate(values)
    mean = plain.value
    if plain.high is None or not lowest < mean < highest:
        return plain
    margin = plain.high - mean
    weight = margin / (mean - lowest) * (margin / (highest - mean))
    half_range = highest / 2 - lowest / 2
    centre = (mean + weight * (lowest + half_range)) / (1 + weight)
    reach = math.hypot(margin, weight * half_range) / (1 + weight)
    return Estimate(value=mean, low=min(mean - margin, centre - reach), high=max(plain.high, centre + reach))


def rate_estimate(shares: Sequence[float], rollouts: int) -> Estimate:
    """Return the mean of shares from 0 to 1 with Wilson's interval, which keeps its width near both ends.

    Wilson's formula counts independent trials. It is given the number of trials that would be as precise as
    these tasks are, and at most `rollouts` (Korn and Graubard's effective sample size).
    """
    rate = fmean(shares)
    tasks = len(shares)
    if tasks < 2:
        return Estimate(value=rate)
    if all(share in (0, 1) for share in shares):  # Each task is one trial, and no spread is estimated.
        weight = _NORMAL_QUANTILE**2 / tasks
    else:
        variance = _standard_error(shares) ** 2 * (tasks - 1) / tasks
        trials = min(rollouts, rate * (1 - rate) / variance) if variance else rollouts
        weight = t_quantile(tasks - 1) ** 2 / trials
    centre = (rate + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    low = max(0.0, centre - margin) if rate > 0 else 0.0
    high = min(1.0, centre + margin) if rate < 1 else 1.0
    return Estimate(value=rate, low=low, high=high)


def rate_change_estimate(changes: Sequence[float], samples: int) -> Estimate:
    """Return the mean change of a rate, from each task's change over its `samples` paired rollouts.

    Where few pairs disagree, Student's interval is too narrow. So the variance counts one further pair that
    disagrees in each direction, as Bonett and Price's interval does for one sample.
    """
    change = fmean(changes)
    tasks = len(changes)
    if tasks < 2:
        return Estimate(value=change)
    error = _standard_error([*changes, 1 / samples, -1 / samples])
    margin = error * (_NORMAL_QUANTILE if samples == 1 else t_quantile(tasks + 1))
    return Estimate(value=change, low=max(-1.0, change - margin), high=min(1.0, change + margin))


def all_drawn_from(marked: int, samples: int) -> list[float]:
    """List, for k from 1 to `samples`, the share of the subsets of k samples that hold only marked ones.

    With the passing samples marked, that is pass^k. With the others marked, it is 1 minus pass@k.
    """
    shares = []
    favourable = 1
    possible = 1
    for drawn in range(samples):
        favourable *= max(0, marked - drawn)
        possible *= samples - drawn
        shares.append(favourable / possible)
    return shares


@cache
def t_quantile(degrees: int) -> float:
    """Return how many standard errors a 95% interval reaches to each side, under Student's distribution."""
    low = 0.0
    high = math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        if _central_mass(angle, degrees) < _CONFIDENCE:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees) * math.tan(high)


def _central_mass(angle: float, degrees: int) -> float:
    """Return P(|T| < sqrt(degrees) * tan(angle)), by Abramowitz and Stegun's series 26.7.3 and 26.7.4."""
    odd = degrees % 2
    cosine = math.cos(angle)
    term = cosine**odd
    series = 0.0
    for power in range(odd, degrees - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return (angle + series) * 2 / math.pi if odd else series


def _standard_error(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) * (len(values) - 1))
