"""Stored evaluations: a JSON file for each call to `evaluate`, with its scores and their statistics.

An evaluation's rollouts are logged like any others, in a file for each checkpoint under `trajectories/`.
There, `group` is the task's index in `StoredEvaluation.tasks`, and `member` is the sample's index.
"""

import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from art_hipfire.runs.files import DamageError, read_json, staged, write_json
from art_hipfire.runs.folder import Run
from hipfire_adapters.common.digests import digest

_EVALUATION_FILE = re.compile(r"([0-9]+)_[0-9a-f]+\.json")

Scores = list[list[float | None]]  # by task and then by sample, with None where a rollout has no value


class Estimate(BaseModel):
    """A figure with its 95% confidence interval. The bounds are None if the tasks cannot give any."""

    value: float
    low: float | None = None
    high: float | None = None


class MetricSummary(BaseModel):
    """One checkpoint's results for the reward or for one metric."""

    mean: Estimate
    tasks: int  # how many tasks have a value
    rollouts: int  # how many rollouts have one
    threshold: float | None = None  # the least value that passes; without one, the next two are empty
    pass_at: dict[int, Estimate] = {}  # pass@k by k: the chance that at least one of k samples passes
    pass_all: dict[int, Estimate] = {}  # pass^k by k: the chance that all k samples pass


class CheckpointResult(BaseModel):
    """What one checkpoint scored. Its metrics include "reward" and "exception_rate"."""

    label: str  # "step 3" or "base"; for a model that is served elsewhere, its name
    step: int | None
    version: int | None = None  # the step at which its weights last changed
    rollouts: int
    failures: dict[str, int]  # the rollouts that raised, counted by the exception's type
    metrics: dict[str, MetricSummary]
    scores: dict[str, Scores]
    rollouts_file: str  # relative to the run's folder


class Difference(BaseModel):
    """How much one metric rose from one checkpoint to another, on the tasks that have a value in both."""

    mean: Estimate
    tasks: int
    better: list[str]  # the tasks whose mean rose, with the largest rise first
    worse: list[str]  # the tasks whose mean fell, with the largest fall first
    half_failed_pairs: int = 0  # pairs in which one rollout failed; the interval allows for any value of it


class Comparison(BaseModel):
    """The paired differences between two checkpoints, which `before` and `after` name by their labels."""

    before: str
    after: str
    metrics: dict[str, Difference]


class StoredEvaluation(BaseModel):
    """One call to `evaluate`. `comparisons` has each later checkpoint against the first."""

    split: str
    seed: int
    samples: int
    recorded_at: str
    tasks: list[str]  # their ids, in the order given
    task_keys: list[str] = []  # digests of their values, which pair the tasks that their ids cannot
    checkpoints: list[CheckpointResult]
    comparisons: list[Comparison]


def evaluation_files(run: Run) -> dict[Path, int]:
    """Map each evaluation's file to the highest step in it, in the order of those steps. None is read."""
    matches = {file: _EVALUATION_FILE.fullmatch(file.name) for file in run.folder.glob("evaluations/*.json")}
    steps = sorted((int(match[1]), file) for file, match in matches.items() if match)
    return {file: step for step, file in steps}


def read_evaluation(file: Path) -> StoredEvaluation:
    """Read one of `evaluation_files`, or raise a `RunError` that names it."""
    try:
        return StoredEvaluation.model_validate(read_json(file))
    except ValidationError as error:
        first = error.errors()[0]
        raise DamageError(f"{file} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def write_evaluation(run: Run, evaluation: StoredEvaluation) -> Path:
    """Store an evaluation, under the run's lock. One that a resumed script repeats replaces its own file."""
    step = max(checkpoint.step or 0 for checkpoint in evaluation.checkpoints)
    # The same rollouts under other thresholds or failure scores are another evaluation. Timings vary.
    results = [
        [checkpoint.rollouts_file, metric, summary.model_dump()]
        for checkpoint in evaluation.checkpoints
        for metric, summary in checkpoint.metrics.items()
        if not metric.endswith("duration")
    ]
    name = digest(evaluation.seed, results)[:12]
    file = run.folder / "evaluations" / f"{step:04d}_{name}.json"
    with staged(file) as stage:
        write_json(stage, evaluation.model_dump(mode="json"))
    return file
