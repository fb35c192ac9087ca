"""How many tokens to draft for each sequence: as many as finish the batch soonest, by measurement."""

import operator
import statistics
from dataclasses import dataclass, field

import numpy as np

from art_hipfire.engine.graphs import padded_rows
from art_hipfire.engine.speculation.drafter import Drafter, DraftOffer

_LEAST_GAIN = 1.04  # a smaller predicted speed-up is within the error of the measurements
_MEAN_POWER = -3  # of the power mean; 1 would be the arithmetic mean, and minus infinity the minimum

_PRIOR_DRAFTS = 2  # how many measured drafts the prior is worth
_REMEMBERED_DRAFTS = 100
_EVIDENCE_DECAY = 0.995  # in each step; it makes drafts that failed get another try
_AGEING_STEPS = 16  # that are taken together while nothing is drafted

# What each of `_features` costs before anything is measured, in steps of one row: in a plain step, in one
# with drafts from the host, whose work a GPU then waits for, and in one with drafts from a model's passes.
_GPU_COSTS = (
    (1, 0.004, 0.001, 0.1, 0.0025, 0, 0, 0),
    (1.1, 0.007, 0.001, 0.1, 0.0025, 0.001, 0, 0),
    (1.03, 0.004, 0.001, 0.1, 0.0025, 0.0003, 0.07, 0.0008),
)
_CPU_COSTS = (
    (1, 0.01, 0.08, 0.01, 0.001, 0, 0, 0),
    (1.02, 0.012, 0.08, 0.01, 0.001, 0.01, 0, 0),
    (1.02, 0.012, 0.08, 0.01, 0.001, 0.01, 0.1, 0.001),
)
_SMALLEST_TILE = 16  # A GPU's products take a little longer for more rows than this,
_MEMORY_BOUND_ROWS = 128  # and beyond these they grow with each row.
_CALIBRATION_STEPS = 8
_STEPS_BETWEEN_PLAIN = 256  # The time of a plain step must stay known while all steps would have drafts.
_TIMING_NOISE = 0.15  # of a step's time
_COST_DRIFT = 1 / 2000  # in each step, the estimates move back to the prior by this share


@dataclass
class StepOutcome:
    """What a step ran, and how it went. The lists have an entry for each sequence with drafts."""

    sequences: int
    rows: int  # with the drafts
    kinds: list[int]
    drafts: list[int]
    accepted: list[int] = field(default_factory=list)
    seconds: float | None = None  # if it could be timed


class AcceptanceRates:
    """For each kind of draft and each depth, how often it was right when those before it were."""

    def __init__(self, priors: np.ndarray, depth: int) -> None:
        self._priors = priors[:, None]
        self._accepted = np.zeros((len(priors), depth))
        self._tried = np.zeros((len(priors), depth))
        self.survival = np.zeros((len(priors), depth))  # the chance that the drafts up to a depth are right
        self.expected = np.zeros((len(priors), 1 + depth))  # the right ones among so many drafts
        self.age(0)

    def record(self, kinds: np.ndarray, drafted: np.ndarray, accepted: np.ndarray) -> None:
        """Add one step's outcome for each sequence. It counts from the next `age` on."""
        depths = np.arange(self._tried.shape[1])
        np.add.at(self._accepted, kinds, depths < accepted[:, None])
        np.add.at(self._tried, kinds, depths < np.minimum(accepted + 1, drafted)[:, None])

    def age(self, steps: int) -> None:
        """Let the evidence fade, so that the priors and new outcomes count for more, and update the rates."""
        kept = (
            _EVIDENCE_DECAY**steps * _REMEMBERED_DRAFTS / np.maximum(self._tried[:, :1], _REMEMBERED_DRAFTS)
        )
        self._accepted *= kept
        self._tried *= kept
        first = (self._accepted[:, :1] + _PRIOR_DRAFTS * self._priors) / (self._tried[:, :1] + _PRIOR_DRAFTS)
        # A deeper draft is taken to be as good as a first one, until it has evidence of its own.
        rates = (self._accepted + _PRIOR_DRAFTS * first) / (self._tried + _PRIOR_DRAFTS)
        rates[:, :1] = first
        rates.cumprod(1, out=self.survival)
        self.survival.cumsum(1, out=self.expected[:, 1:])


class CostModel:
    """A linear model of a step's relative time, which a Kalman filter fits to the steps that run."""

    def __init__(self, prior: tuple[float, ...]) -> None:
        self._prior = np.array(prior)
        self._prior_covariance = np.diag(self._prior**2)
        self._costs = self._prior.copy()
        self._covariance = self._prior_covariance.copy()

    def predict(self, features: tuple[int, ...]) -> float:
        """Return the time of a step with these features."""
        return sum(map(operator.mul, self._costs.tolist(), features))

    def update(self, features: tuple[int, ...], time: float) -> None:
        """Learn from the time that a step took."""
        predicted = self.predict(features)
        # A pause of the whole process says nothing about the step, so a surprise counts only so far.
        error = min(max(time - predicted, -0.5 * predicted), 0.5 * predicted)
        spread = self._covariance @ features
        gain = spread / (spread @ features + (_TIMING_NOISE * predicted) ** 2)
        self._costs += gain * error + _COST_DRIFT * (self._prior - self._costs)
        np.maximum(self._costs, 0.01 * self._prior, out=self._costs)
        self._covariance += _COST_DRIFT * (self._prior_covariance - self._covariance) - gain[:, None] * spread


class StepCosts:
    """The times of plain steps and of steps with drafts.

    Each has a model of its own. Otherwise a long spell of drafts would drag the plain estimate up with it.
    """

    def __init__(self, on_gpu: bool, runs_model: bool) -> None:
        self._on_gpu = on_gpu
        plain, from_host, from_model = _GPU_COSTS if on_gpu else _CPU_COSTS
        self._plain = CostModel(plain)
        self._drafted = CostModel(from_model if runs_model else from_host)
        self._first_steps: list[tuple[tuple[int, ...], float]] = []
        self._steps_since_plain = 0
        self._unit = 0.0  # the seconds that a cost of 1 stands for

    @property
    def needs_plain_step(self) -> bool:
        """Whether the next step should have no drafts, so that there is something to compare with."""
        return not self._unit or self._steps_since_plain >= _STEPS_BETWEEN_PLAIN

    def predict(self, sequences: int, rows: int, drafts: int, passes: int) -> float:
        """Return the relative time of a step."""
        model = self._drafted if drafts else self._plain
        return model.predict(self._features(sequences, rows, drafts, passes))

    def draft_cost(self, rows: int) -> float:
        """Return what each further draft adds to a step of about so many rows, on average."""
        fewer = max(rows, 2 * _SMALLEST_TILE)
        return (self.predict(1, 2 * fewer, 1 + fewer, 0) - self.predict(1, fewer, 1, 0)) / fewer

    def record(self, sequences: int, rows: int, drafts: int, passes: int, seconds: float) -> None:
        """Learn from one step. `rows` includes the drafts, and `passes` are those of a drafting model."""
        features = self._features(sequences, rows, drafts, passes)
        self._steps_since_plain = self._steps_since_plain + 1 if drafts else 0
        if self._unit:
            (self._drafted if drafts else self._plain).update(features, seconds / self._unit)
        elif not drafts:
            self._first_steps.append((features, seconds))
        if not self._unit and len(self._first_steps) == _CALIBRATION_STEPS:
            self._unit = statistics.median(time / self._plain.predict(own) for own, time in self._first_steps)
            for own, time in self._first_steps:
                self._plain.update(own, time / self._unit)

    def _features(self, sequences: int, rows: int, drafts: int, passes: int) -> tuple[int, ...]:
        rows = padded_rows(rows, mixed=True) if self._on_gpu else rows
        many_rows = max(rows - _MEMORY_BOUND_ROWS, 0)
        return 1, sequences, rows, rows > _SMALLEST_TILE, many_rows, drafts, passes, passes * sequences


class DepthPolicy:
    """Chooses each step's drafts from the acceptance and the costs that it has been told of."""

    def __init__(self, drafter: Drafter, depth: int, on_gpu: bool) -> None:
        self.acceptance = AcceptanceRates(drafter.prior_acceptance, depth)
        self.costs = StepCosts(on_gpu, drafter.runs_model)
        self._unaged_steps = 0
        self._runs_model = drafter.runs_model
        self._depths = np.arange(1, depth + 1)[:, None]

    def learn(self, step: StepOutcome) -> None:
        """Update the acceptance and the costs."""
        if step.seconds is not None:
            passes = max(step.drafts, default=0) * self._runs_model
            self.costs.record(step.sequences, step.rows, sum(step.drafts), passes, step.seconds)
        if step.drafts:
            self.acceptance.record(*np.array([step.kinds, step.drafts, step.accepted]))
        self._unaged_steps += 1
        if step.drafts or self._unaged_steps == _AGEING_STEPS:
            self.acceptance.age(self._unaged_steps)
            self._unaged_steps = 0

    def choose(self, offer: DraftOffer, sequences: int, most_drafts: int) -> np.ndarray:
        """Return how many of each offer's tokens to verify, which is zeros if a plain step is faster.

        `sequences` counts all that run. Their prompt tokens are left out: drafts save none of that work.
        """
        best = np.zeros(len(offer.lengths), int)
        if self.costs.needs_plain_step or not offer.lengths.any():
            return best
        plain = self.costs.predict(sequences, sequences, 0, 0)
        # A draft must promise more than the whole batch would give in the time that the draft adds.
        worthwhile = (self.acceptance.survival > self.costs.draft_cost(sequences) * sequences / plain).sum(1)
        longest = np.minimum(offer.lengths, worthwhile[offer.kinds])
        counts = np.minimum(self._depths[: longest.max()], longest)  # [depths, offers]
        totals = counts.sum(1).tolist()
        # A batch ends with its slowest sequence, so the mean of their gains leans towards the lowest.
        tokens = 1 + self.acceptance.expected[offer.kinds, counts]
        gains = ((tokens**_MEAN_POWER).mean(1) ** (1 / _MEAN_POWER)).tolist()
        best_speed_up = _LEAST_GAIN
        for depth, (drafts, gain) in enumerate(zip(totals, gains, strict=True), 1):
            cost = self.costs.predict(sequences, sequences + drafts, drafts, depth * self._runs_model)
            speed_up = gain * plain / cost
            if speed_up > best_speed_up and drafts <= most_drafts:
                best_speed_up = speed_up
                best = counts[depth - 1]
        return best
