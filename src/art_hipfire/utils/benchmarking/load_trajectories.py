"""Reads a project's logged trajectories into one table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory, read_groups

__all__ = ["load_trajectories"]


async def load_trajectories(
    project_name: str,
    models: Sequence[str] | None = None,
    debug: bool = False,
    art_path: str | Path | None = None,
) -> pl.DataFrame:
    """A row for each logged trajectory of the project's runs, or of those in `models`.

    The columns are `model`, `split`, `step`, `group_number`, `reward`, `messages` and `logs`, and then
    `metric_NAME` and `metadata_NAME` for each name. Rollouts that raised have no row.
    """
    project = Path(art_path or ".art").expanduser() / project_name
    runs = [run for run in Run.find(project) if models is None or run.folder.name in models]
    if not runs:
        raise FileNotFoundError(f"{project} has no run{f' among {list(models)}' if models else ''}")
    rows = [
        place | {"group_number": number} | _columns(member)
        for number, (place, group) in enumerate(_groups(runs, debug), start=1)
        for member in group.members
        if member.exception is None
    ]
    return pl.DataFrame(rows, infer_schema_length=None)


def _groups(runs: Sequence[Run], debug: bool) -> Iterator[tuple[dict[str, Any], StoredGroup]]:
    for run in runs:
        for step in sorted(run.logged_steps()):
            for file in run.trajectory_files(step):
                if debug:
                    print(f"Reading {file}")
                place = {"model": run.folder.name, "split": file.parent.name, "step": step}
                yield from ((place, group) for group in read_groups(file, prompts=False))


def _columns(member: StoredTrajectory) -> dict[str, Any]:
    """Each column has one type, whatever the trajectories held."""
    messages = [
        {"role": message.get("role"), "content": str(message.get("content") or "")}
        for message in member.messages
    ]
    return {
        "reward": member.reward,
        "messages": messages,
        "logs": member.logs,
        **{f"metric_{name}": float(value) for name, value in member.metrics.items() if value is not None},
        **{f"metadata_{name}": str(value) for name, value in member.metadata.items()},
    }
