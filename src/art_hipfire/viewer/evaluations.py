"""A run's stored evaluations, without their raw scores."""

from functools import lru_cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from art_hipfire.runs.evaluations import evaluation_files, read_evaluation
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run, step_and_part
from art_hipfire.runs.plain import plain
from art_hipfire.viewer.conversation import Json
from art_hipfire.viewer.files import FileStamp, file_stamp
from art_hipfire.viewer.tasks import task_titles

_MOST_TASKS = 6  # of those that got better, and of those that got worse


def list_evaluations(run: Run) -> Json:
    """Return the evaluations in the order in which they were made, and name those that cannot be read."""
    evaluations = []
    problems = []
    for path in evaluation_files(run):
        try:
            evaluations.append(_summary(run, path, file_stamp(path)))
        except RunError as error:
            problems.append(str(error))
    return {"evaluations": sorted(evaluations, key=lambda one: one["recorded_at"]), "problems": problems}


@lru_cache(1024)
def _summary(run: Run, path: Path, _: FileStamp) -> Json:
    evaluation = read_evaluation(path).model_dump(exclude={"checkpoints": {"__all__": {"scores"}}})
    evaluation["tasks"] = len(evaluation["tasks"])
    for checkpoint in evaluation["checkpoints"]:
        file = PurePosixPath(checkpoint["rollouts_file"])
        step, _part = step_and_part(Path(file.name)) or (0, 0)
        checkpoint["logged"] = {"step": step, "split": unquote(file.parent.name)}
    titles = _titles(run, evaluation["checkpoints"][0]) if evaluation["comparisons"] else {}
    for comparison in evaluation["comparisons"]:
        for difference in comparison["metrics"].values():
            for side in ("better", "worse"):
                tasks = [{"task": task, "title": titles.get(task)} for task in difference[side][:_MOST_TASKS]]
                difference[side] = {"count": len(difference[side]), "tasks": tasks}
    return plain(evaluation)


def _titles(run: Run, checkpoint: Json) -> dict[str, str]:
    """Return the titles of an evaluation's tasks. Without its rollouts, the page shows their ids."""
    files = {
        path.relative_to(run.folder).as_posix(): path
        for path in run.trajectory_files(checkpoint["logged"]["step"])
    }
    try:
        return task_titles(files[checkpoint["rollouts_file"]])
    except (KeyError, RunError):
        return {}
