"""Runs that the real writer stores without any model, and a way to act between its operations on files."""

import sys
from contextlib import closing, contextmanager

from art_hipfire.runs.evaluations import StoredEvaluation, write_evaluation
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory
from art_hipfire.runs.writer import RunWriter, write_state


def paper_run(path, last_step, name="paper", shift=0, **details):
    """Starts or resumes a run, and takes it to `last_step`. `shift` is added to all new figures."""
    run = Run.at(path, "tests", name)
    with closing(RunWriter(run)) as writer:
        if writer.resume() is None:
            writer.describe({"name": name, "run_name": name, "project": "tests"})
            _save(writer, 0, shift, details)
        for step in range(run.steps()[-1] + 1, last_step + 1):
            write_step(writer, step, shift, details)
    return run


def write_step(writer, step, shift=0, details=None):
    """A checkpoint, two rollouts under each of two splits, and an evaluation."""
    groups = [StoredGroup([StoredTrajectory(reward=step + shift + extra) for extra in (0, 1)])]

    def row(split):
        return {f"{split}/reward": step + shift + 0.5, f"{split}/exception_rate": 0}

    trained = row("train") | {"trained/updates": 1}
    writer.keep_spare(step, trained, groups)
    _save(writer, step, shift, details or {})
    writer.log_trajectories("train", step, groups, lambda: writer.log(step, trained))
    writer.log_trajectories("val", step, groups, lambda: writer.log(step, row("val")))
    write_evaluation(writer.run, evaluation(step))


def _save(writer, step, shift, details):
    with writer.new_checkpoint(step) as folder:
        for name in ("adapter_model", "optimizer"):
            (folder / f"{name}.safetensors").write_text(f"{name} {step + shift}")
        write_state(folder, step, step, {"cursor": step}, {"software": {}} | details)


def evaluation(*steps):
    def result(step):
        reward = {
            "mean": {"value": step, "low": step - 1, "high": step + 1},
            "tasks": 1,
            "rollouts": 2,
            "pass_at": {2: {"value": 0.75}},
            "pass_all": {2: {"value": 0.25}},
        }
        place = {
            "label": f"step {step}",
            "step": step,
            "rollouts_file": f"trajectories/val/{step:04d}.parquet",
        }
        return place | {"rollouts": 2, "failures": {}, "metrics": {"reward": reward}, "scores": {}}

    def comparison(step):
        rise = {"mean": {"value": step - steps[0], "low": 0.5}, "tasks": 1, "better": ["a"], "worse": []}
        return {"before": f"step {steps[0]}", "after": f"step {step}", "metrics": {"reward": rise}}

    results = {"checkpoints": [*map(result, steps)], "comparisons": [*map(comparison, steps[1:])]}
    return StoredEvaluation(split="val", seed=0, samples=2, recorded_at="", tasks=["a"], **results)


def contents(run):
    """The bytes of each file but the lock, by its path in the run."""
    files = (file for file in run.folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(run.folder).as_posix(): file.read_bytes() for file in files}


_WRITES = {"open", "os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree"}
_watchers = []  # An audit hook cannot be removed, so one hook serves all tests.
_hooked = False


def _audit(event, arguments):
    if _watchers:
        events, folder, action = watcher = _watchers.pop()  # The action's own operations do not count.
        try:
            if event in events and str(arguments[0]).startswith(folder):
                action()
        finally:
            _watchers.append(watcher)


@contextmanager
def at_each_file_operation(folder, action, reads=False):
    """Calls `action` just before each operation on a file under `folder`, and with `reads`, each listing."""
    global _hooked
    if not _hooked:
        sys.addaudithook(_audit)
        _hooked = True
    _watchers.append((_WRITES | ({"os.scandir"} if reads else set()), str(folder), action))
    try:
        yield
    finally:
        _watchers.clear()
