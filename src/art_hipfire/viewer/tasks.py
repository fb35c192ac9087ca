"""Follows each task through a run: its scores at every step, and whether it was learned or lost."""

import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from art_hipfire.common.numbers import finite_number
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import read_columns, read_tasks
from art_hipfire.viewer.catalog import NotFoundError
from art_hipfire.viewer.conversation import Json, task_title
from art_hipfire.viewer.curves import missing_files
from art_hipfire.viewer.damage import note_damage
from art_hipfire.viewer.files import (
    REWARD_COLUMNS,
    FileStamp,
    LoggedFiles,
    file_stamp,
    finite_mean,
    logged_files,
    total_rewards,
)
from art_hipfire.viewer.history import read_history

Kind = Literal["lost", "learned", "never", "always", "mixed"]
_KINDS: tuple[Kind, ...] = ("lost", "learned", "never", "mixed", "always")  # in the table's order
_PAGE_SIZE = 50
_TREND_POINTS = 24
_SOLVED_SHARE_OF_RANGE = 0.9  # By default, a score in the top tenth of the split's range counts as solved.

Scores = list[float]  # one for each rollout; NaN where it failed or has no such score


class TableRequest(BaseModel):
    """Which tasks to list, and what counts as solving one."""

    run: str
    split: str | None = None
    by: str = "reward"  # or the name of a metric
    solved: float | None = None  # the least score that counts
    kind: Kind | None = None
    find: str = ""  # part of a task's id or title
    page: int = 0


@dataclass(frozen=True)
class _FileTasks:
    scores: dict[str, Scores]
    titles: dict[str, str]
    failures: Counter[str]
    metric_names: tuple[str, ...]
    unknown: int  # rollouts that have no task


def task_table(run: Run, request: TableRequest) -> Json:
    """Sort a split's tasks by how their scores went, and return one page of them."""
    files = _kept_files(run)
    splits = sorted({split for by_split in files.values() for split in by_split})
    split = next((name for name in (request.split, "train", *splits) if name in splits), None)
    visits: defaultdict[str, dict[int, Scores]] = defaultdict(dict)
    titles: dict[str, str] = {}
    names: dict[str, None] = {"reward": None}
    problems = missing_files(run, logged_files(run))
    unknown = 0
    for step, _, file in _read_files(files, split, request.by, problems):
        for task, scores in file.scores.items():
            visits[task][step] = visits[task].get(step, []) + scores
            titles[task] = titles.get(task) or file.titles[task]
        names |= dict.fromkeys(file.metric_names)
        unknown += file.unknown
    threshold = _default_threshold(visits) if request.solved is None else request.solved
    sought = request.find.casefold()
    rows: list[Json] = [
        {"task": task, "title": titles[task]} | _progress(list(by_step.values()), threshold)
        for task, by_step in visits.items()
        if sought in task.casefold() or sought in titles[task].casefold()
    ]
    counts = Counter(row["kind"] for row in rows)
    rows = [row for row in rows if request.kind in (None, row["kind"])]
    rows.sort(key=lambda row: (_KINDS.index(row["kind"]), -abs(row["late"] - row["early"]), -row["rollouts"]))
    page = min(max(request.page, 0), max(len(rows) - 1, 0) // _PAGE_SIZE)
    shown = rows[page * _PAGE_SIZE :][:_PAGE_SIZE]
    return {
        "split": split,
        "splits": splits,
        "scores": list(names),
        "solved": finite_number(threshold),
        "counts": {kind: counts[kind] for kind in _KINDS},
        "total": len(rows),
        "page_size": _PAGE_SIZE,
        "tasks": [row | _trend(visits[row["task"]], threshold) for row in shown],
        "unknown": unknown,
        "problems": problems,
    }


def describe_task(run: Run, task: str) -> Json:
    """Return a task's title, and its rewards at each step of each split."""
    problems: list[str] = []
    rewards: defaultdict[tuple[int, str], Scores] = defaultdict(list)
    failures: Counter[tuple[int, str]] = Counter()
    title = ""
    for step, split, file in _read_files(_kept_files(run), None, "reward", problems):
        if task in file.scores:
            rewards[step, split] += file.scores[task]
            failures[step, split] += file.failures[task]
            title = title or file.titles[task]
    if not rewards:
        raise NotFoundError(" ".join([f"The run has no rollout of the task {task!r}.", *problems[:1]]))
    visits = [
        {
            "step": step,
            "split": split,
            "rollouts": len(scores),
            "failed": failures[step, split],
            "mean": finite_mean(scores),
            "low": min(filter(math.isfinite, scores), default=None),
            "high": max(filter(math.isfinite, scores), default=None),
        }
        for (step, split), scores in rewards.items()
    ]
    return {"title": title, "visits": visits, "problems": problems}


def task_titles(path: Path) -> dict[str, str]:
    """Return the title of each task in a file of rollouts."""
    return _file_tasks(path, file_stamp(path), "reward").titles


def _kept_files(run: Run) -> LoggedFiles:
    kept = read_history(run).kept_step
    return {step: files for step, files in logged_files(run).items() if kept is None or step <= kept}


def _default_threshold(visits: dict[str, dict[int, Scores]]) -> float:
    known = {score for by_step in visits.values() for scores in by_step.values() for score in scores}
    known = set(filter(math.isfinite, known))
    low = min(known, default=0)
    high = max(known, default=0)
    if low == high:  # There is no range, so a score above 0 is taken for a success.
        return high if high > 0 else 1
    threshold = low + _SOLVED_SHARE_OF_RANGE * (high - low)
    short = float(f"{threshold:.3g}")
    return short if abs(short - threshold) < (high - low) / 50 else threshold


def _progress(visits: list[Scores], threshold: float) -> Json:
    """Compare the share of solved rollouts in the first third of a task's steps with that in the last."""
    third = max(1, len(visits) // 3)
    early = _solved_share(visits[:third], threshold)
    late = _solved_share(visits[-third:], threshold)
    overall = _solved_share(visits, threshold)
    kind: Kind = "mixed"
    if overall in (0, 1):
        kind = "always" if overall else "never"
    elif early < 0.5 <= late:
        kind = "learned"
    elif late < 0.5 <= early:
        kind = "lost"
    counts = {"steps": len(visits), "rollouts": sum(map(len, visits))}
    return {"kind": kind, "early": early, "late": late} | counts


def _solved_share(visits: list[Scores], threshold: float) -> float:
    return sum(score >= threshold for scores in visits for score in scores) / sum(map(len, visits))


def _trend(by_step: dict[int, Scores], threshold: float) -> Json:
    """Return the solved share in a few equal stretches of a task's steps, and its latest mean score."""
    visits = list(by_step.values())
    points = min(len(visits), _TREND_POINTS)
    stretches = (
        visits[at * len(visits) // points : (at + 1) * len(visits) // points] for at in range(points)
    )
    return {
        "trend": [_solved_share(stretch, threshold) for stretch in stretches],
        "latest": finite_mean(visits[-1]),
    }


def _read_files(
    files: LoggedFiles, only: str | None, by: str, problems: list[str]
) -> Iterator[tuple[int, str, _FileTasks]]:
    """Yield each file of one split or of all, with its step and split. Damage is added to `problems`."""
    for step, by_split in files.items():
        for split, paths in by_split.items():
            for path in paths if only in (None, split) else ():
                try:
                    yield step, split, _file_tasks(path, file_stamp(path), by)
                except RunError as error:
                    problems.append(note_damage(path, error))


@lru_cache(1 << 14)
def _file_tasks(path: Path, _: FileStamp, by: str) -> _FileTasks:
    tasks = read_tasks(path)
    table = read_columns(path, ["messages", "metrics", "exception", *REWARD_COLUMNS])
    failed = [text != "null" for text in table["exception"].to_pylist()]
    if by == "reward":
        values = total_rewards(table).tolist()
    else:
        values = [json.loads(text).get(by) for text in table["metrics"].to_pylist()]
    scores: dict[str, Scores] = {}
    titles: dict[str, str] = {}
    names: dict[str, None] = {}
    for row, (task, value) in enumerate(zip(tasks, values, strict=True)):
        if task is None:
            continue
        if not titles.get(task):
            titles[task] = sys.intern(task_title(json.loads(table["messages"][row].as_py())))
            names |= dict.fromkeys(json.loads(table["metrics"][row].as_py()))
        scores.setdefault(task, []).append(math.nan if value is None or math.isnan(value) else value)
    failures = Counter(task for task, raised in zip(tasks, failed, strict=True) if task and raised)
    return _FileTasks(scores, titles, failures, tuple(names), tasks.count(None))
