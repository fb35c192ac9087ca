"""`art.load_run` gives what was logged, takes no lock, writes nothing and shows no half of anything."""

import os
import shutil
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

import art_hipfire as art
from art_hipfire.runs.evaluations import StoredEvaluation, write_evaluation
from art_hipfire.runs.folder import Run
from art_hipfire.runs.rewind import rewind_run
from art_hipfire.runs.trajectories import read_groups
from art_hipfire.runs.writer import RunWriter
from tests.support.damage import cut_short, damage
from tests.support.paper_runs import at_each_file_operation, contents, evaluation, paper_run, write_step

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_objects_and_tables_agree_with_the_files_of_each_format(version, tmp_path):
    (run,) = Run.find(shutil.copytree(STORED / f"v{version}", tmp_path / "runs"))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    loaded = art.load_run(tmp_path / "runs")
    # Step 3 was saved and never logged.
    assert (loaded.step, loaded.checkpoints, loaded.splits) == (2, [0, 1, 2, 3], ["train", "val"])
    assert loaded.history() == run.history() and loaded.description["name"] == "errand"
    groups = [group for file in run.trajectory_files(2) for group in read_groups(file)]
    found = list(loaded.trajectories())
    assert [one.observations for one in found] == [one.observations for g in groups for one in g.members]
    assert [one.group for one in loaded.trajectories("val", 2)] == ([0] if version == 1 else [0, 1])
    assert len({one.task for one in loaded.trajectories("train")} - {None}) == 1

    table = loaded.trajectories_table()
    for name in (
        "step",
        "split",
        "group",
        "member",
        "task",
        "reward",
        "total_reward",
        "advantage",
        "skipped",
    ):
        assert table[name].to_pylist() == [getattr(one, name) for one in found], name
    assert table["turns"].to_pylist() == [len(one.observations) for one in found]
    lengths = [sum(len(turn.ids) for turn in one.observations) for one in found]
    assert table["completion_tokens"].to_pylist() == lengths
    (row,) = (row for row in loaded.history_table().to_pylist() if row["step"] == 2)
    assert (row["train/reward"], row["train/completion_tokens"]) == (0.5, fmean(lengths[:2]))
    assert loaded.evaluations() == [] and loaded.evaluations_table().num_rows == 0
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


@pytest.fixture
async def logged(tmp_path):
    model = art.Model(name="a/b", project="tests", base_path=tmp_path)
    await model.log([art.Trajectory(reward=1, metrics={"hits": 2}), ValueError("no")], "hard/50%", step=0)
    await model.log([art.Trajectory(reward=2, metadata={"task_id": 7}, metrics={"é": True})], step=10)
    await model.log(metrics={"reward": 5, "gap": float("nan")}, step=10)
    await model.log(metrics={"reward": 3}, step=2)
    return model._folder()


def test_columns_splits_and_steps_can_be_chosen(logged):
    loaded = art.load_run(logged.folder)
    assert (loaded.step, loaded.checkpoints, loaded.splits) == (10, [], ["hard/50%", "val"])
    assert loaded.history_table().select(["step", "val/reward", "val/gap"]).to_pydict() == {
        "step": [0, 2, 10],
        "val/reward": [None, 3, 5],
        "val/gap": [None, None, None],
    }
    table = loaded.trajectories_table(columns=["metrics/é", "metrics/hits", "reward"])
    assert table.to_pydict() == {
        "metrics/é": [None, None, 1],
        "metrics/hits": [2, None, None],
        "reward": [1, None, 2],
    }
    assert [one.exception["message"] for one in loaded.trajectories("hard/50%") if one.exception] == ["no"]
    for steps in (10, [10, 11], range(1, 10**12)):
        assert loaded.trajectories_table(steps=steps, columns=["task"]).to_pylist() == [{"task": "7"}]
    assert loaded.trajectories_table(steps=5).schema.names[:3] == ["step", "split", "group"]
    assert loaded.trajectories_table(steps=5, columns=["metrics/hits"]).num_rows == 0


def test_bad_arguments_are_named(logged, tmp_path):
    loaded = art.load_run(tmp_path)
    with pytest.raises(ValueError, match="no split 'vall'; it has hard/50%, val"):
        loaded.trajectories("vall")
    for name in ("rewards", "metrics/misses", "observations"):
        with pytest.raises(ValueError, match=f"no column '{name}'; there are .*total_reward"):
            loaded.trajectories_table(columns=[name])
    with pytest.raises(TypeError):
        loaded.trajectories(steps="10")
    with pytest.raises(art.RunError, match="holds 0 runs"):
        art.load_run(tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()
    paper_run(tmp_path, 0)
    with pytest.raises(art.RunError, match="holds 2 runs"):
        art.load_run(tmp_path)


def test_damage_is_named_and_the_rest_is_read(tmp_path, caplog):
    run = paper_run(tmp_path, 3)
    run.history_file.write_text(run.history_file.read_text().replace('"step": 3', '"step', 1))
    os.utime(run.trajectories_file("train", 3), (0, 0))
    run.trajectories_file("train", 1).unlink()
    damage(run.trajectories_file("train", 2), cut_short)
    loaded = art.load_run(run.folder)
    assert "1 damaged lines" in caplog.text and "the first of step 1 in the split 'train'" in caplog.text
    assert len(list(loaded.trajectories("train", 3))) == 2
    for read in (loaded.trajectories_table, lambda: list(loaded.trajectories())):
        with pytest.raises(art.RunError, match=r"train/0002\.parquet"):
            read()


def test_evaluations_as_objects_and_as_a_table(tmp_path):
    run = paper_run(tmp_path, 1)
    stored = evaluation(0, 1)
    write_evaluation(run, stored)
    loaded = art.load_run(run.folder)
    assert stored in loaded.evaluations() and isinstance(loaded.evaluations()[0], StoredEvaluation)
    index = loaded.evaluations().index(stored)
    rows = [row for row in loaded.evaluations_table().to_pylist() if row["evaluation"] == index]
    assert [(row["step"], row["statistic"], row["against"], row["value"], row["low"]) for row in rows] == [
        (0, "mean", None, 0, -1),
        (0, "pass@2", None, 0.75, None),
        (0, "pass^2", None, 0.25, None),
        (1, "mean", None, 1, 0),
        (1, "pass@2", None, 0.75, None),
        (1, "pass^2", None, 0.25, None),
        (1, "difference", "step 0", 1, 0.5),
    ]


def assert_whole(loaded):
    """Each row has its rollouts and its checkpoint, and each rollout has its row."""
    rows = loaded.history()
    splits = Counter((row["step"], "train" if "train/reward" in row else "val") for row in rows)
    assert Counter((one.step, one.split) for one in loaded.trajectories()) == splits + splits
    assert {row["step"] for row in rows} <= set(loaded.checkpoints)
    assert not loaded.step or len(list(loaded.trajectories("train", loaded.step))) == 2
    return len(rows)


def test_a_reader_between_any_two_operations_of_a_writer_sees_whole_calls(tmp_path):
    run = paper_run(tmp_path, 0)
    writer = RunWriter(run)
    seen = []

    def read():
        before = contents(run)
        seen.append(assert_whole(art.load_run(run.folder)))
        assert contents(run) == before

    with at_each_file_operation(tmp_path, read):
        write_step(writer, 1)
    writer.close()
    assert len(seen) > 30 and seen == sorted(seen) and set(seen) == {0, 1, 2}


def test_a_writer_between_any_two_operations_of_a_reader_changes_nothing(tmp_path):
    run = paper_run(tmp_path, 1)
    writer = RunWriter(run)
    with at_each_file_operation(tmp_path, lambda: write_step(writer, run.steps()[-1] + 1), reads=True):
        loaded = art.load_run(run.folder)
    writer.close()
    assert 2 < assert_whole(loaded) < len(run.history())
    with run.history_file.open("a") as file:
        file.write('{"step": 99, "recorded')
    assert art.load_run(run.folder).history()[-1]["step"] == run.steps()[-1]


def test_a_snapshot_does_not_mix_the_two_sides_of_a_rewind(tmp_path):
    run = paper_run(tmp_path, 2)
    loaded = art.load_run(run.folder)
    shutil.rmtree(rewind_run(run, 1))
    paper_run(tmp_path, 2, shift=10)
    assert [one.reward for one in loaded.trajectories("train", 1)] == [1, 2]
    with pytest.raises(art.RunError, match="rewound since it was loaded"):
        list(loaded.trajectories("train", 2))
    assert [one.reward for one in art.load_run(run.folder).trajectories("train", 2)] == [12, 13]
