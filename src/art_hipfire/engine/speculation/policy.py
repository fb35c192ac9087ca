"""How many tokens to draft for each sequence: as many as give the most tokens a second, by measurement."""

import statistics
from typing import Any

import numpy as np

from art_hipfire.engine.speculation.drafter import MOST_KINDS, DraftOffer

_LEAST_GAIN = 1.04  # a smaller predicted speed-up is within the error of the measurements

_PRIOR_ACCEPTANCE = 0.7  # optimistic, so that a new kind of draft is tried
_PRIOR_DRAFTS = 2  # how many measured drafts the prior is worth
_REMEMBERED_DRAFTS = 100
_EVIDENCE_DECAY = 0.995  # in each step that had an offer; it makes drafts that failed get another try

# What each of `_features` costs before anything is measured, in steps of one row.
_GPU_COSTS = (1, 0.004, 0.001, 0.12, 0.002, 0.06, 0.001, 0.0005, 0.08)
_CPU_COSTS = (1, 0.01, 0.08, 0.01, 0.001, 0.02, 0.002, 0.01, 0.1)
_SMALLEST_TILE = 16  # A GPU's products take a little longer for more rows than this,
_MEMORY_BOUND_ROWS = 128  # and beyond these they grow with each row.
_CALIBRATION_STEPS = 8
_STEPS_BETWEEN_PLAIN = 256  # The time of a plain step must stay known while all steps would have drafts.
_TIMING_NOISE = 0.15  # of a step's time
_COST_DRIFT = 1 / 2000  # in each step, the estimates move back to the prior by this share


class AcceptanceRates:
    """For each kind of draft and each depth, how often it was right when those before it were."""

    def __init__(self, depth: int) -> None:
        self._accepted = np.zeros((MOST_KINDS, depth))
        self._tried = np.zeros((MOST_KINDS, depth))

    def record(self, kinds: np.ndarray, drafted: np.ndarray, accepted: np.ndarray) -> None:
        """Add one step's outcome for each sequence."""
        depths = np.arange(self._tried.shape[1])
        np.add.at(self._accepted, kinds, depths < accepted[:, None])
        np.add.at(self._tried, kinds, depths < np.minimum(accepted + 1, drafted)[:, None])
        self.forget(_REMEMBERED_DRAFTS / np.maximum(self._tried[:, :1], _REMEMBERED_DRAFTS))

    def forget(self, kept: Any = _EVIDENCE_DECAY) -> None:
        """Scale the evidence down, so that the prior and new outcomes count for more."""
        self._accepted *= kept
        self._tried *= kept

    def survival(self) -> np.ndarray:
        """Return [kinds, depth]: the chance that the drafts up to each depth are all right."""
        first = (self._accepted[:, :1] + _PRIOR_DRAFTS * _PRIOR_ACCEPTANCE) / (
            self._tried[:, :1] + _PRIOR_DRAFTS
        )
        # A deeper draft is taken to be as good as a first one, until it has evidence of its own.
        rates = (self._accepted + _PRIOR_DRAFTS * first) / (self._tried + _PRIOR_DRAFTS)
        rates[:, :1] = first
        return rates.cumprod(1)


class StepCosts:
    """A linear model of a step's time, which a Kalman filter fits to the steps that run."""

    def __init__(self, on_gpu: bool) -> None:
        self._prior = np.array(_GPU_COSTS if on_gpu else _CPU_COSTS)
        self._prior_covariance = np.diag((2 * self._prior) ** 2)
        self._costs = self._prior.copy()
        self._covariance = self._prior_covariance.copy()
        self._first_steps: list[tuple[np.ndarray, float]] = []
        self._steps_since_plain = 0
        self._unit = 0.0  # the seconds that a cost of 1 stands for

    @property
    def needs_plain_step(self) -> bool:
        """Whether the next step should have no drafts, so that there is something to compare with."""
        return not self._unit or self._steps_since_plain >= _STEPS_BETWEEN_PLAIN

    def predict(self, sequences: int, rows: Any, drafts: Any, passes: Any) -> Any:
        """Return the relative time of a step, or of several where the arguments are arrays."""
        return sum(
            cost * x for cost, x in zip(self._costs, _features(sequences, rows, drafts, passes), strict=True)
        )

    def draft_cost(self, rows: int) -> float:
        """Return what one more draft adds to a step of about so many rows, apart from any jump."""
        rows = max(rows, _SMALLEST_TILE + 1)
        return self.predict(1, rows + 1, 2, 0) - self.predict(1, rows, 1, 0)

    def record(self, sequences: int, rows: int, drafts: int, passes: int, seconds: float) -> None:
        """Learn from one step. `rows` includes the drafts, and `passes` are those of a drafting model."""
        features = np.array(_features(sequences, rows, drafts, passes), float)
        self._steps_since_plain = self._steps_since_plain + 1 if drafts else 0
        if self._unit:
            self._update(features, seconds)
            return
        self._first_steps.append((features, seconds))
        if len(self._first_steps) == _CALIBRATION_STEPS:
            self._unit = statistics.median(time / (own @ self._prior) for own, time in self._first_steps)
            for step in self._first_steps:
                self._update(*step)

    def _update(self, features: np.ndarray, seconds: float) -> None:
        predicted = features @ self._costs
        # A pause of the whole process says nothing about the step, so a surprise counts only so far.
        error = min(max(seconds / self._unit - predicted, -0.5 * predicted), 0.5 * predicted)
        spread = self._covariance @ features
        gain = spread / (features @ spread + (_TIMING_NOISE * predicted) ** 2)
        self._costs += gain * error + _COST_DRIFT * (self._prior - self._costs)
        np.maximum(self._costs, 0.01 * self._prior, out=self._costs)
        self._covariance += _COST_DRIFT * (self._prior_covariance - self._covariance) - gain[:, None] * spread


def _features(sequences: int, rows: Any, drafts: Any, passes: Any) -> tuple[Any, ...]:
    """A step that verifies also pays for the host's work, which a plain step overlaps."""
    verifies = drafts > 0
    compute_bound = (rows - _MEMORY_BOUND_ROWS) * (rows > _MEMORY_BOUND_ROWS)
    return (
        1,
        sequences,
        rows,
        rows > _SMALLEST_TILE,
        compute_bound,
        verifies,
        verifies * sequences,
        drafts,
        passes,
    )


class DepthPolicy:
    """Chooses each step's drafts from the acceptance and the costs that it has been told of."""

    def __init__(self, depth: int, on_gpu: bool) -> None:
        self.acceptance = AcceptanceRates(depth)
        self.costs = StepCosts(on_gpu)

    def choose(self, offer: DraftOffer, sequences: int, rows: int, most_drafts: int, runs_model: bool) -> Any:
        """Return how many of each offer's tokens to verify, which is zeros if a plain step is faster.

        `sequences` and `rows` describe the step without drafts.
        """
        if self.costs.needs_plain_step:
            return np.zeros_like(offer.lengths)
        self.acceptance.forget()
        survival = self.acceptance.survival()
        plain = self.costs.predict(sequences, rows, 0, 0)
        # A draft must promise more than the whole batch would give in the time that the draft adds.
        draft_cost = self.costs.draft_cost(rows)
        worthwhile = (survival > draft_cost * sequences / plain).sum(1)
        depths = np.arange(1, survival.shape[1] + 1)[:, None]
        counts = np.minimum(depths, np.minimum(offer.lengths, worthwhile[offer.kinds]))  # [depths, offers]
        expected = survival.cumsum(1)[offer.kinds, counts - 1] * (counts > 0)
        drafts = counts.sum(1)
        costs = self.costs.predict(sequences, rows + drafts, drafts, counts.max(1) * runs_model)
        speed_ups = (1 + expected.sum(1) / sequences) * plain / costs * (drafts <= most_drafts)
        best = speed_ups.argmax()
        return counts[best] * (speed_ups[best] > _LEAST_GAIN)
