"""Runs the rollouts of one checkpoint, each with noise that follows its task and sample alone."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from art_hipfire.rollouts import capture, pins
from art_hipfire.rollouts.evaluation.result import Outcomes
from art_hipfire.rollouts.model import Model, TrainableModel
from art_hipfire.rollouts.runner import RolloutRunner, gather_or_cancel
from art_hipfire.rollouts.trajectories import Trajectory
from hipfire_adapters.common.digests import digest

RolloutFunction = Callable[[Any, Any], Awaitable[Trajectory]]


@dataclass(frozen=True)
class EvaluatedWeights:
    """One entry of `checkpoints`."""

    label: str
    served_name: str | None = None  # what the backend calls these weights; None for a model served elsewhere
    step: int | None = None
    version: int | None = None


async def sample_checkpoint(
    model: Model[Any],
    weights: EvaluatedWeights,
    rollout: RolloutFunction,
    tasks: Mapping[str, Any],
    *,
    samples: int,
    seed: int,
    split: str,
    timeout: float | None,
) -> Outcomes:
    """Run `samples` rollouts of each task concurrently. `tasks` has the keys of `task_keys`."""
    service = model._training().service if isinstance(model, TrainableModel) else None
    attached = []

    async def attempt(task: Any, key: str, sample: int) -> Trajectory:
        running = capture.current().rollout
        assert running
        pin = pins.Pin(
            service, model.name, weights.served_name, int(digest(seed, key, sample), 16), running.place
        )
        pins.attach(running, pin)
        attached.append(pin)
        result = await rollout(model, task)
        if isinstance(result, Exception):
            raise result
        if not isinstance(result, Trajectory):
            raise TypeError(f"an evaluated rollout must return one Trajectory, not {type(result).__name__}")
        if pin.other_step and not pin.reached:
            raise capture.CaptureError(
                f"{running.name} was to evaluate {weights.label}, but asked only for {pin.other_step}. "
                "Name the model by model.name, or call model.get_inference_name() inside the rollout."
            )
        if service and not pin.reached and any(name for _, name in result._references()):
            raise capture.CaptureError(_unreached_message(model, weights))
        return result

    attempts = {
        (split, index, sample): attempt(task, key, sample)
        for index, (key, task) in enumerate(tasks.items())
        for sample in range(samples)
    }
    runner = RolloutRunner(f"{split} {weights.label}", len(attempts), math.inf, timeout=timeout)
    with runner.bar, runner.watchdog:
        jobs = [runner.run(item, place) for place, item in attempts.items()]
        results = await gather_or_cancel(jobs, list(attempts.values()))
    any_finished = any(isinstance(result, Trajectory) for result in results)
    if service and any_finished and not any(pin.reached for pin in attached):
        raise capture.CaptureError(_unreached_message(model, weights))
    return [results[start : start + samples] for start in range(0, len(results), samples)]


def _unreached_message(model: Model[Any], weights: EvaluatedWeights) -> str:
    return (
        f"A rollout finished without a request that is known to be for {model.name}, so it says nothing of "
        f"{weights.label}. Ask for model.name, through model.openai_client() or through a URL that is read "
        "inside the rollout."
    )
