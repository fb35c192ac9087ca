"""`evaluate` checks its arguments, samples each checkpoint, scores the rollouts and stores the result."""

import logging
import operator
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from art_hipfire.common.numbers import finite_number
from art_hipfire.rollouts import pins
from art_hipfire.rollouts.evaluation import summaries
from art_hipfire.rollouts.evaluation.result import Evaluation, Outcomes
from art_hipfire.rollouts.evaluation.sampling import EvaluatedWeights, RolloutFunction, sample_checkpoint
from art_hipfire.rollouts.evaluation.summaries import FAILURE_RATE, LENGTH
from art_hipfire.rollouts.evaluation.table import failure_lines
from art_hipfire.rollouts.evaluation.task_names import task_keys, unique_ids
from art_hipfire.rollouts.model import Model, TrainableModel
from art_hipfire.rollouts.trajectories import Trajectory
from art_hipfire.runs.evaluations import CheckpointResult, Scores, write_evaluation
from art_hipfire.runs.files import RunError, safe_name
from art_hipfire.runs.tasks import task_id

if TYPE_CHECKING:  # Importing it loads pyarrow.
    from art_hipfire.rollouts.journal import Journal

_log = logging.getLogger("art_hipfire")
_BASE = "base"
_LATEST = "latest"


async def evaluate(
    model: Model[Any],
    rollout: RolloutFunction,
    tasks: Iterable[Any],
    *,
    checkpoints: Iterable[int | str] | int | str = _LATEST,
    samples: int = 4,
    seed: int = 0,
    split: str = "eval",
    thresholds: Mapping[str, float] | None = None,
    failure_scores: Mapping[str, float] | None = None,
    timeout: float | None = None,
    verbose: bool = True,
) -> Evaluation:
    """Run `rollout(model, task)` `samples` times for each task and checkpoint. Print and store the result.

    `checkpoints` are steps, "latest" or "base". Each meets the same randomness, and each later one is
    compared with the first. `thresholds` has the least passing value of "reward" or a metric, which is 1 for
    those that are only ever 0 or 1. A failed rollout never passes, and enters a mean only with the value that
    `failure_scores` gives it. Without one, it widens a change's interval.
    `timeout` is as for `gather_trajectories`.
    """
    if isinstance(tasks, str | bytes | Mapping):
        raise TypeError(f"tasks must be a list or another iterable of tasks, not one {type(tasks).__name__}")
    if hasattr(tasks, "columns"):  # A data frame or an Arrow table would yield its columns.
        raise TypeError('tasks is a table: give its rows, as from to_dict("records") or to_pylist()')
    given = list(tasks)
    if not given:
        raise ValueError("there are no tasks to evaluate")
    samples = operator.index(samples)
    seed = operator.index(seed)
    if samples < 1:
        raise ValueError(f"samples must be at least 1, not {samples}")
    if split == "train":
        raise ValueError('split="train" would overwrite the training curves: use a name like "train-eval"')
    safe_name(split, "split")
    safe_name(_base_split(split), "split")
    thresholds = _checked_numbers(thresholds, "thresholds")
    failure_scores = _checked_numbers(failure_scores, "failure_scores")
    evaluated = _find_weights(model, checkpoints)
    keyed = dict(zip(task_keys(given), given, strict=True))

    outcomes = {}
    with model._journal():  # If the run cannot be written, this raises before any sampling.
        pass
    with pins.holding(model._folder(), [weights.step for weights in evaluated if weights.step is not None]):
        for weights in evaluated:
            outcomes[weights] = await sample_checkpoint(
                model, weights, rollout, keyed, samples=samples, seed=seed, split=split, timeout=timeout
            )
    first = outcomes[evaluated[0]][0][0]
    if isinstance(first, Exception) and not any(map(_finished, outcomes.values())):
        first.add_note("Every rollout of the evaluation failed. This is the first one's error.")
        raise first

    ids = unique_ids(map(_task_name, zip(*outcomes.values(), strict=True)), keyed)
    scores = {weights: _scores(outcomes[weights], failure_scores) for weights in evaluated}
    results = [_summarize(weights, outcomes[weights], scores, thresholds) for weights in evaluated]
    evaluation = Evaluation(
        split=split,
        seed=seed,
        samples=samples,
        recorded_at=datetime.now(UTC).isoformat(),
        tasks=ids,
        task_keys=list(keyed),
        checkpoints=results,
        comparisons=[],
    )
    evaluation._outcomes = {weights.label: outcomes[weights] for weights in evaluated}
    evaluation.comparisons = [evaluation.compare(results[0].label, later.label) for later in results[1:]]
    if verbose:
        print(evaluation)
    elif lines := failure_lines(evaluation):
        _log.warning("%s", " ".join(lines))
    if task_keys(given) != list(keyed):
        _log.warning(
            "The tasks changed during the evaluation, so its rollouts did not all meet the same ones. "
            "A rollout must copy what it changes, such as a task's list of messages."
        )
    _warn_of_unknown_names({*thresholds, *failure_scores}, outcomes.values())
    with model._journal() as journal:
        _store(model, journal, evaluation)
    return evaluation


def _checked_numbers(given: Mapping[str, float] | None, argument: str) -> dict[str, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or None in map(finite_number, given.values()):
        raise ValueError(f'{argument} must map names to finite numbers, like {{"reward": 1}}, not {given!r}')
    return {name: float(value) for name, value in given.items()}


def _find_weights(model: Model[Any], checkpoints: Iterable[int | str] | int | str) -> list[EvaluatedWeights]:
    """Resolve `checkpoints`, and raise if one cannot be served. A repeated one gets a label of its own."""
    names = (
        [checkpoints]
        if isinstance(checkpoints, str) or not isinstance(checkpoints, Iterable)
        else checkpoints
    )
    names = list(names)
    if not names:
        raise ValueError("there are no checkpoints to evaluate")
    if not isinstance(model, TrainableModel):
        if names != [_LATEST]:
            raise ValueError(f"{model.name} is served elsewhere, so it has no checkpoints to choose from")
        return [EvaluatedWeights(model.name)]
    seen: Counter[str] = Counter()
    found = []
    for name in names:
        weights = _weights_of(model, name)
        seen[weights.label] += 1
        count = seen[weights.label]
        found.append(weights if count == 1 else replace(weights, label=f"{weights.label} ({count})"))
    return found


def _weights_of(model: TrainableModel[Any], name: Any) -> EvaluatedWeights:
    latest = model._training().checkpoint
    if name == _BASE:
        if model.base_model.partition("@")[0] == model.name:
            raise ValueError(f"{model.name} has its base model's name, which hides the base: evaluate step 0")
        return EvaluatedWeights(_BASE, model.base_model)
    if name != _LATEST and (isinstance(name, bool) or not hasattr(name, "__index__")):
        raise ValueError(f'a checkpoint is a step, "latest" or "base", not {name!r}')
    step = latest.step if name == _LATEST else operator.index(name)
    run = model._folder()
    if step != latest.step and step not in run.steps():
        raise RunError(
            f"{run.folder} has no checkpoint of step {step}. It has {', '.join(map(str, run.steps()))}. "
            "To spare a step for an evaluation, pass it to delete_checkpoints(keep=[...])."
        )
    version = latest.version if step == latest.step else run.checkpoint(step).version
    return EvaluatedWeights(f"step {step}", f"{model.name}@{step}", step, version)


def _finished(outcomes: Iterable[Iterable[Trajectory | Exception]]) -> list[Trajectory]:
    return [outcome for task in outcomes for outcome in task if isinstance(outcome, Trajectory)]


def _task_name(attempts: Iterable[Iterable[Trajectory | Exception]]) -> str | None:
    """Return a task's id by the first of its finished rollouts that has one."""
    names = (task_id(trajectory._opening(), trajectory.metadata) for trajectory in _finished(attempts))
    return next((name for name in names if name is not None), None)


def _measure(outcome: Trajectory | Exception, failure_scores: Mapping[str, float]) -> dict[str, float]:
    """Return a rollout's values that are finite numbers."""
    if isinstance(outcome, Exception):
        return {**failure_scores, FAILURE_RATE: 1.0}
    values: dict[str, Any] = {str(name): value for name, value in outcome.metrics.items()}
    values.setdefault(LENGTH, sum(len(turn.ids) for turn in outcome._recorded_turns()) or None)
    values |= {"reward": outcome._total_reward(), FAILURE_RATE: 0}
    return {name: number for name, value in values.items() if (number := finite_number(value)) is not None}


def _scores(outcomes: Outcomes, failure_scores: Mapping[str, float]) -> dict[str, Scores]:
    """Return the values by metric, with the reward first and the measured ones last."""
    measured = [[_measure(outcome, failure_scores) for outcome in task] for task in outcomes]
    names = dict.fromkeys(name for task in measured for values in task for name in values)
    order = {"reward": -1, LENGTH: 1, FAILURE_RATE: 2}
    return {
        name: [[values.get(name) for values in task] for task in measured]
        for name in sorted(names, key=lambda name: order.get(name, 0))
    }


def _summarize(
    weights: EvaluatedWeights,
    outcomes: Outcomes,
    scores: Mapping[EvaluatedWeights, dict[str, Scores]],
    thresholds: Mapping[str, float],
) -> CheckpointResult:
    """Summarize one checkpoint. The `scores` of all decide which metrics are rates."""
    own = scores[weights]
    metrics = {}
    for name in own:
        rate = summaries.is_rate(name, *(each[name] for each in scores.values() if name in each))
        threshold = thresholds.get(name, 1.0 if rate and name != FAILURE_RATE else None)
        metrics[name] = summaries.summarize(
            own[name], rate=rate, threshold=threshold, failed=own[FAILURE_RATE]
        )
    errors = [outcome for task in outcomes for outcome in task if isinstance(outcome, Exception)]
    return CheckpointResult(
        label=weights.label,
        step=weights.step,
        version=weights.version,
        rollouts=sum(map(len, outcomes)),
        failures=Counter(type(error).__name__ for error in errors),
        metrics=metrics,
        scores=own,
        rollouts_file="",
    )


def _warn_of_unknown_names(names: set[str], outcomes: Iterable[Outcomes]) -> None:
    finished = (trajectory for each in outcomes for trajectory in _finished(each))
    unknown = names - {name for trajectory in finished for name in _measure(trajectory, {})}
    if unknown:
        warnings.warn(f"no finished rollout has the metric {', '.join(sorted(unknown))}", stacklevel=3)


def _store(model: Model[Any], journal: "Journal", evaluation: Evaluation) -> None:
    """Log each checkpoint's rollouts and means under its step, and then write the evaluation's own file."""
    run = journal.writer.run
    for result in evaluation.checkpoints:
        is_base = isinstance(model, TrainableModel) and result.step is None
        split = _base_split(evaluation.split) if is_base else evaluation.split
        means = {f"{split}/{name}": summary.mean.value for name, summary in result.metrics.items()}
        tasks = dict(zip(evaluation.tasks, evaluation.rollouts(result.label), strict=True))
        file = journal.log_samples(tasks, split, result.step or 0, means)
        result.rollouts_file = file.relative_to(run.folder).as_posix()
    write_evaluation(run, evaluation)


def _base_split(split: str) -> str:
    """The base model has no step, so its rollouts are logged under step 0 of a split of their own."""
    return f"{split}-base"
