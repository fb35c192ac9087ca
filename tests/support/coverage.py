"""How often an evaluation's intervals cover the truth, in simulation. To print it for several sizes:

uv run -m tests.support.coverage
"""

import itertools
from statistics import fmean

import numpy as np

from art_hipfire.rollouts.evaluation import statistics
from art_hipfire.rollouts.evaluation.summaries import summarize


def reward_estimate(scores):
    """The interval of a mean. A paired change has the same one, over its pairs' differences."""
    return summarize(scores, rate=False, threshold=None, failed=[]).mean


def coverage(tasks, samples, *, trials, seed, rates=(0.1, 0.9)):
    """Each trial has its own true rate from the range `rates`, and tasks whose chances are Beta-distributed.

    A later checkpoint meets the same noise, solves up to half of what the first fails, and loses up to half.
    """
    rng = np.random.default_rng(seed)
    rate = rng.uniform(*rates, trials)
    concentration = rng.uniform(0.5, 6, trials)
    gain, loss = rng.uniform(0, 0.5, (2, trials))
    chance = rng.beta(rate * concentration, (1 - rate) * concentration, (1, tasks, trials)).T
    noise = rng.random((trials, tasks, samples))
    before = noise < chance
    after = noise < chance * (1 - loss[:, None, None]) + (1 - chance) * gain[:, None, None]
    change = (1 - rate) * gain - rate * loss
    rewards = 3 * before + rng.normal(size=noise.shape)
    later_rewards = rewards + 3 * (after * 1 - before) + rng.normal(scale=0.3, size=noise.shape)

    def chance_of_all(share):
        return np.prod([(share * concentration + n) / (concentration + n) for n in range(samples)], axis=0)

    def covered(estimator, values, truths, *arguments):
        estimates = (estimator(trial, *arguments) for trial in values.tolist())
        return fmean(one.low <= truth <= one.high for one, truth in zip(estimates, truths, strict=True))

    rollouts = tasks * samples
    return {
        "reward": covered(reward_estimate, rewards, 3 * rate),
        "reward's change": covered(reward_estimate, later_rewards - rewards, 3 * change),
        "rate": covered(statistics.rate_estimate, before.mean(2), rate, rollouts),
        "rate's change": covered(
            statistics.rate_change_estimate, after.mean(2) - before.mean(2), change, samples
        ),
        "pass@k": covered(statistics.rate_estimate, before.any(2), 1 - chance_of_all(1 - rate), rollouts),
        "pass^k": covered(statistics.rate_estimate, before.all(2), chance_of_all(rate), rollouts),
    }


if __name__ == "__main__":
    sizes = [(10, 4), (24, 4), (60, 1), (100, 8)]
    for seed, rates, size in itertools.product(range(4), [(0.1, 0.9), (0.01, 0.1)], sizes):
        found = coverage(*size, trials=4000, seed=seed, rates=rates)
        print(seed, rates, size, ", ".join(f"{name} {share:.1%}" for name, share in found.items()))
