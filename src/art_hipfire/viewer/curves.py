"""A run's curves, one step's metrics, and the damage that bears on them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from art_hipfire.rl.report import step_report
from art_hipfire.runs.folder import Run
from art_hipfire.runs.history import splits_with_rollouts
from art_hipfire.runs.plain import plain
from art_hipfire.viewer.catalog import NotFoundError
from art_hipfire.viewer.damage import file_problem, read_description
from art_hipfire.viewer.files import LoggedFiles, logged_files
from art_hipfire.viewer.history import MetricHistory, read_history

# What the library itself logs: under each split, and before the slash of all its other metrics.
_SUMMARY_NAMES = ("reward", "reward_std_dev", "exception_rate", "completion_tokens", "duration")
_LIBRARY_SECTIONS = frozenset(
    {"history", "loss", "outputs", "parity", "pipeline", "prefix_tree", "refused"}
    | {"sampled", "skipped", "throughput", "time", "trained"}
)
_MOST_OWN_METRICS = 12


def read_curves(run: Run, only: Sequence[str] = ()) -> dict[str, Any]:
    """Return the script's own curves and those that `only` names, or without `only`, all of them."""
    history = read_history(run)
    own = own_metrics({key: None for metrics in history.steps.values() for key in metrics})
    wanted = {*only, *own}
    series: dict[str, tuple[list[int], list[float | None]]] = {}
    for step, metrics in history.steps.items():
        for key in metrics.keys() & wanted if only else metrics:
            steps, values = series.setdefault(key, ([], []))
            steps.append(step)
            values.append(metrics[key])
    return {
        "about": plain(read_description(run)[0]),
        "series": series,
        "own": own,
        "steps": sorted({*history.steps, *run.logged_steps()}),
        "kept_step": history.kept_step,
        "problems": _problems(run, history),
    }


def read_step_metrics(run: Run, step: int) -> dict[str, Any]:
    """Return one step's metrics and report, and the numbers of the steps before and after it."""
    history = read_history(run)
    steps = {*history.steps, *run.logged_steps()}
    metrics = history.steps.get(step, {})
    problems = _problems(run, history)
    report = None
    if step not in steps:
        raise NotFoundError(" ".join([f"Nothing is logged under step {step}.", *history.damaged[:1]]))
    if "trained/updates" in metrics:
        with suppress(KeyError):  # The script may have logged only some of the step's metrics.
            known = {key: value for key, value in metrics.items() if value is not None}
            report = step_report(step, known).partition(": ")[2]
    return {
        "metrics": metrics,
        "own": own_metrics(metrics),
        "report": report,
        "kept_step": history.kept_step,
        "problems": problems,
        "previous": max((other for other in steps if other < step), default=None),
        "next": min((other for other in steps if other > step), default=None),
    }


def file_problems(run: Run) -> list[str]:
    """Name the files of rollouts that are missing or known to be damaged."""
    files = logged_files(run)
    paths = (path for by_split in files.values() for paths in by_split.values() for path in paths)
    return [*filter(None, map(file_problem, paths)), *missing_files(run, files)]


def missing_files(run: Run, files: LoggedFiles) -> list[str]:
    """Name the splits and steps that the history has rollouts for, and `files` does not."""
    return [
        f"the file of the rollouts logged under {split!r} at step {step} is missing"
        for step, metrics in read_history(run).steps.items()
        for split in splits_with_rollouts(metrics)
        if split not in files.get(step, ())
    ]


def own_metrics(keys: Iterable[str]) -> list[str]:
    """Pick the metrics that the script named. Of splits other than train and val, that is the reward."""
    keys = list(keys)
    other_splits = set(splits_with_rollouts(dict.fromkeys(keys))) - {"train", "val"}

    def is_own(key: str) -> bool:
        section, _, name = key.partition("/")
        if section in other_splits:
            return name == "reward"
        if section in ("train", "val"):
            return name not in _SUMMARY_NAMES
        return section not in _LIBRARY_SECTIONS

    def rank(key: str) -> int:
        return {"train": 0, "val": 1}.get(key.partition("/")[0], 2)

    return sorted(filter(is_own, keys), key=rank)[:_MOST_OWN_METRICS]


def _problems(run: Run, history: MetricHistory) -> list[str]:
    _, problem = read_description(run)
    return [problem, *history.damaged] if problem else history.damaged
