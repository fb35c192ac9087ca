"""The pipelined training loop. It limits when a group may begin, so no slow episode is thrown away."""

import itertools
import math
import sys
import time
import warnings
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, Generic, TypeVar

from art_hipfire import dev
from art_hipfire.backend import Backend
from art_hipfire.common.train_settings import TrainResult, TrainSettings
from art_hipfire.pipeline_trainer.prefetch import GroupPrefetcher, SampledGroup, SamplingJob
from art_hipfire.pipeline_trainer.schedule import LearningRate, LearningRateSchedule
from art_hipfire.rl.dynamic_sampling import is_trainable
from art_hipfire.rl.speed import count_discarded
from art_hipfire.rollouts import capture, stalls
from art_hipfire.rollouts.gather import gather_trajectory_groups
from art_hipfire.rollouts.groups import TrajectoryGroup, trajectory_group
from art_hipfire.rollouts.model import TrainableModel
from art_hipfire.rollouts.trajectories import Trajectory
from art_hipfire.runs.folder import Checkpoint

S = TypeVar("S")  # a scenario
C = TypeVar("C")  # the script's config
RolloutFn = Callable[[TrainableModel[Any], S, C], Awaitable[TrajectoryGroup]]
SingleRolloutFn = Callable[[TrainableModel[Any], S, C], Awaitable[Trajectory]]
EvalFn = Callable[[TrainableModel[Any], int, C], Awaitable[Any]]

_DEFAULT_LEARNING_RATE = 1e-5
# ART's options for a status line, which are accepted with a warning.
_STATUS_LINE_OPTIONS = ("log_interval_seconds", "status_ewa_alpha", "total_scenarios")


def make_group_rollout_fn(single_rollout_fn: SingleRolloutFn[S, C], n: int = 4) -> RolloutFn[S, C]:
    """Return a `rollout_fn` that makes `n` attempts at its scenario."""
    _check_counts(2, n=n)
    return lambda model, scenario, config: trajectory_group(
        single_rollout_fn(model, scenario, config) for _ in range(n)
    )


@dataclass
class _GroupBatch:
    """The groups of consecutive scenarios. Untrainable groups are included, so that the step reports them."""

    groups: list[TrajectoryGroup] = field(default_factory=list)
    untrainable: list[TrajectoryGroup] = field(default_factory=list)  # a subset of `groups`
    lags: list[int] = field(default_factory=list)  # one for each trainable group
    stale: list[TrajectoryGroup] = field(default_factory=list)  # dropped for their lag, so not in `groups`

    @property
    def scenarios(self) -> int:
        return len(self.groups) + len(self.stale)


class PipelineTrainer(Generic[S, C]):
    """Samples a group for each scenario, and trains a step on every `min_batch_size` trainable groups.

    No trained turn is more than `max_steps_off_policy` steps older than the weights that it updates.
    `max_steps` counts this pipeline's steps, also those before a resume. `settings` go to `backend.train`.
    A rollout fails once it has spent `timeout` seconds on other things than waiting for the model.
    """

    def __init__(
        self,
        model: TrainableModel[Any],
        backend: Backend,
        rollout_fn: RolloutFn[S, C],
        scenarios: Iterable[S] | AsyncIterable[S],
        config: C,
        eval_fn: EvalFn[C] | None = None,
        *,
        num_rollout_workers: int = 16,
        min_batch_size: int = 4,
        max_batch_size: int | None = None,
        queue_maxsize: int | None = None,
        max_steps: int | None = None,
        learning_rate: LearningRate | None = None,
        max_steps_off_policy: int = 4,
        discard_queue_multiplier: int = 100,
        eval_every_n_steps: int = 20,
        eval_at_start: bool = True,
        kl_penalty_step_lag: int | None = None,
        timeout: float | None = None,
        resume: bool = True,
        verbose: bool = True,
        **settings: Any,
    ) -> None:
        _check_counts(1, num_rollout_workers=num_rollout_workers, min_batch_size=min_batch_size)
        _check_counts(1, discard_queue_multiplier=discard_queue_multiplier)
        _check_counts(0, max_steps_off_policy=max_steps_off_policy, eval_every_n_steps=eval_every_n_steps)
        _check_counts(0, optional=True, max_steps=max_steps)
        _check_counts(1, optional=True, queue_maxsize=queue_maxsize, kl_penalty_step_lag=kl_penalty_step_lag)
        _check_counts(min_batch_size, optional=True, max_batch_size=max_batch_size)
        stalls.check_timeout(timeout)
        if kl_penalty_step_lag and settings.get("kl_penalty_reference_step") is not None:
            raise ValueError("give kl_penalty_step_lag or kl_penalty_reference_step, not both")
        self.model = model
        self.backend = backend
        self.config = config
        self._rollout_fn = rollout_fn
        self._scenarios = scenarios
        self._eval_fn = eval_fn
        self._workers = num_rollout_workers
        self._batch_size = min_batch_size
        self._max_lag = max_steps_off_policy
        self._max_discarded = discard_queue_multiplier * min_batch_size
        self._max_queued = queue_maxsize or (max_steps_off_policy + 1) * min_batch_size + self._max_discarded
        self._settings = _train_settings(settings)
        self._checked_settings = TrainSettings(**self._settings)
        if learning_rate is None:
            learning_rate = self._settings.get("learning_rate", _DEFAULT_LEARNING_RATE)
        elif "learning_rate" in self._settings and self._settings["learning_rate"] != learning_rate:
            raise ValueError(
                f"learning_rate is given, but adam_params sets it to {self._settings['learning_rate']}"
            )
        self._schedule = LearningRateSchedule(learning_rate, max_steps)
        self._max_steps = self._schedule.max_steps
        self._eval_every = eval_every_n_steps
        self._eval_at_start = eval_at_start
        self._kl_lag = kl_penalty_step_lag
        self._timeout = timeout
        self._resume = resume
        self._verbose = verbose
        # A step that trains nothing keeps the version, so one version may be served for several steps.
        self._last_step_of_version: dict[int, int] = {}
        self._prefetcher: GroupPrefetcher | None = None
        self._started = False
        self._stopping = False
        if model._run and (training := backend._find_training(model._run)):
            training.note_references(self._checked_settings, self._kl_lag)

    async def train(self) -> None:
        """Run until `max_steps`, the last scenario or `request_stop`. No rollout outlives the call."""
        if self._started:
            raise RuntimeError("this PipelineTrainer has drawn from its scenarios: make a new one to go on")
        training = self.backend._training(self.model)  # This raises unless the model is registered.
        training.note_references(self._checked_settings, self._kl_lag)  # The run may have opened since.
        await self.backend._teacher(self.model, self._checked_settings.teacher)  # before anything is sampled
        self._started = True
        saved = self._checkpoint().position if self._resume else None
        done = saved.get("pipeline") if isinstance(saved, dict) else None
        steps = done["steps"] if done else 0
        scenarios = done["scenarios"] if done else 0
        if done:  # This is printed even if not verbose, since the resume may leave nothing to do.
            print(f"resuming the pipeline after {steps} steps and {scenarios} scenarios", file=sys.stderr)
        async with aclosing(self._jobs(scenarios)) as jobs:
            self._prefetcher = GroupPrefetcher(jobs, self._workers, self._max_queued)
            async with self._prefetcher:
                await self._run(self._prefetcher, steps, scenarios)

    def request_stop(self) -> None:
        """End `train` after the step under way. Untrained groups are sampled again on resume."""
        self._stopping = True
        if self._prefetcher:
            self._prefetcher.stop()

    def _checkpoint(self) -> Checkpoint:
        """Return the latest checkpoint.

        `model.get_step()` would record that the script knows its step, after which a resumed script's
        `train_sft` may be a further epoch and is no longer skipped.
        """
        return self.backend._training(self.model).checkpoint

    async def _run(self, prefetcher: GroupPrefetcher, steps: int, scenarios: int) -> None:
        # A group that begins behind n trainable groups is trained at most n // batch_size steps after the
        # next step. So granting this many batches of credit bounds the lag.
        steps_ahead = self._max_lag + 1
        if not self._stopping:
            prefetcher.grant(int(max(0, min(steps_ahead, self._max_steps - steps))) * self._batch_size)
        if self._eval_at_start:
            await self._evaluate()
        while steps < self._max_steps and not self._stopping:
            start = time.monotonic()
            learning_rate = self._schedule.at(steps)
            batch = await self._collect(prefetcher)
            if self._stopping or not batch.scenarios:
                return
            if self._has_too_many_discards(batch):
                # A step on the untrainable groups raises if the engine is dead, and otherwise stores what
                # went wrong. It keeps the position, so a resumed run samples the trainable groups again.
                result = await self._step(
                    replace(batch, groups=batch.untrainable, lags=[]), learning_rate, None, start
                )
                raise RuntimeError(_describe_discards(batch, result))
            steps += 1
            scenarios += batch.scenarios
            await self._step(
                batch, learning_rate, {"pipeline": {"steps": steps, "scenarios": scenarios}}, start
            )
            if steps + steps_ahead <= self._max_steps:
                prefetcher.grant(self._batch_size)
            if self._eval_every and self._checkpoint().step % self._eval_every == 0:
                await self._evaluate()

    async def _jobs(self, skipped: int) -> AsyncGenerator[SamplingJob]:
        count = itertools.count()
        async with aclosing(_as_async(self._scenarios)) as scenarios:
            async for scenario in scenarios:
                index = next(count)
                if index >= skipped:
                    yield partial(self._sample, index, scenario)

    async def _sample(self, index: int, scenario: S) -> SampledGroup:
        async def rollout() -> TrajectoryGroup:
            return await self._rollout_fn(self.model, scenario, self.config)

        with capture.open_rollout("pipeline", index):
            (group,) = await gather_trajectory_groups(
                [rollout()], pbar_desc=None, max_exceptions=math.inf, timeout=self._timeout
            )
        self.backend._resolve([group])
        return SampledGroup(group, is_trainable(group, self._checked_settings, self.model.name))

    async def _collect(self, prefetcher: GroupPrefetcher) -> _GroupBatch:
        checkpoint = self._checkpoint()
        batch = _GroupBatch()
        self._last_step_of_version[checkpoint.version] = checkpoint.step
        while len(batch.lags) < self._batch_size and not self._has_too_many_discards(batch):
            sampled = await prefetcher.take()
            if sampled is None:
                break
            lag = self._lag(sampled.group, checkpoint.step)
            if sampled.trainable and lag > self._max_lag:  # The rollout asked for an old step by name.
                batch.stale.append(sampled.group)
                prefetcher.grant(1)
                continue
            batch.groups.append(sampled.group)
            if sampled.trainable:
                batch.lags.append(lag)
            else:
                batch.untrainable.append(sampled.group)
        return batch

    def _lag(self, group: TrajectoryGroup, step: int) -> int:
        """Return how many steps ago the weights that sampled the group's oldest turn were the latest."""
        versions = [
            turn.version
            for trajectory in group
            for turn in trajectory._turns()
            if turn and turn.version is not None and turn.model.partition("@")[0] == self.model.name
        ]
        return step - min(
            (self._last_step_of_version.get(version, version) for version in versions), default=step
        )

    def _has_too_many_discards(self, batch: _GroupBatch) -> bool:
        return batch.scenarios - len(batch.lags) >= self._max_discarded

    async def _step(
        self, batch: _GroupBatch, learning_rate: float, position: Any, start: float
    ) -> TrainResult:
        settings = self._settings | {"learning_rate": learning_rate}
        if self._kl_lag:
            settings["kl_penalty_reference_step"] = max(0, self._checkpoint().step - self._kl_lag)
        metrics = {
            "pipeline/steps_off_policy_max": max(batch.lags, default=math.nan),
            "pipeline/steps_off_policy_mean": fmean(batch.lags or [math.nan]),
            "pipeline/stale_groups": len(batch.stale),
            "time/wait_seconds": time.monotonic() - start,
        }
        count_discarded(batch.stale, batch.groups)
        result = await self.backend.train(
            self.model, batch.groups, position=position, verbose=self._verbose, **settings
        )
        await self.model.log(batch.groups, "train", metrics=result.metrics | metrics, step=result.step)
        return result

    async def _evaluate(self) -> None:
        """Run `eval_fn` between two steps, so that it sees one set of weights. Rollouts go on meanwhile."""
        if self._eval_fn:
            step = self._checkpoint().step
            found = await self._eval_fn(self.model, step, self.config)
            for split, items in (found if isinstance(found, Mapping) else {"val": found}).items():
                if items:
                    await self.model.log(items, split, step=step)


async def _as_async(scenarios: Iterable[S] | AsyncIterable[S]) -> AsyncGenerator[S]:
    if isinstance(scenarios, AsyncIterable):
        async for scenario in scenarios:
            yield scenario
    else:
        for scenario in scenarios:
            yield scenario


def _describe_discards(batch: _GroupBatch, result: TrainResult) -> str:
    text = (
        f"only {len(batch.lags)} of the last {batch.scenarios} groups had anything to teach ({result.report})"
    )
    if batch.stale:
        text += f"; {len(batch.stale)} were sampled from a step older than max_steps_off_policy allows"
    failures = [error for group in batch.groups for error in group.exceptions]
    return f"{text}; the last failure:\n{failures[-1].traceback}" if failures else text


def _train_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse what `backend.train` does not know now, and not after the first batch has been sampled."""
    ignored = [name for name in _STATUS_LINE_OPTIONS if name in given]
    if ignored:
        warnings.warn(f"there is no status line here, so {', '.join(ignored)} has no effect", stacklevel=3)
    settings = {name: value for name, value in dev.map_train_options(given).items() if name not in ignored}
    unknown = sorted(settings.keys() - TrainSettings.model_fields.keys())
    if unknown:
        raise TypeError(f"PipelineTrainer cannot honour {', '.join(unknown)}")
    return settings


def _check_counts(least: int, *, optional: bool = False, **counts: int | None) -> None:
    for name, count in counts.items():
        if not (optional and count is None) and not (isinstance(count, int) and count >= least):
            raise ValueError(f"{name} must be a whole number from {least}, not {count!r}")
