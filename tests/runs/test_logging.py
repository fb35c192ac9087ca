"""What `log` stores, with no backend and no model weights."""

import itertools
import json
import math
from datetime import date
from typing import Any

import numpy as np
import pytest
from pydantic import BaseModel

import art_hipfire as art
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import read_groups
from tests.support.errand import new_backend


@pytest.fixture
def model(tmp_path):
    return art.Model(name="org/judge", project="tests", base_path=tmp_path, inference_api_key="secret")


def group(*rewards, **fields):
    return art.TrajectoryGroup(
        (art.Trajectory(reward=reward, metrics={"won": reward > 0}) for reward in rewards), **fields
    )


async def test_a_row_has_the_means(model, tmp_path):
    groups = [group(0, 2, metrics={"spread": 4}), group(1, 1, math.nan, exceptions=[ValueError("no")])]
    await model.log(groups, "train", metrics={"loss/train": math.inf, "own": np.float32(2)}, step=3)
    (run,) = Run.find(tmp_path)
    (row,) = run.history()
    assert row.pop("recorded_at")
    assert row == {
        "format_version": 1,
        "step": 3,
        "train/reward": 1.0,
        "train/reward_std_dev": 0.5,
        "train/exception_rate": 1 / 6,
        "train/won": 0.6,
        "train/spread": 4,
        "train/own": 2,
        "loss/train": None,
    }
    assert run.folder == tmp_path / "tests/models/org%2Fjudge"
    assert "secret" not in run.description_file.read_text() + repr(model)


async def test_a_scripts_own_values_are_stored(model):
    metadata = {"day": date(2030, 1, 2), "row": np.arange(2), "kind": int, "odd": "\ud83d", "raw": b"\xff"}
    messages = [{"role": "user", "content": "é"}]
    await model.log([art.Trajectory(messages_and_choices=messages, metadata=metadata), OSError("gone")])
    (stored,) = read_groups(model._folder().trajectories_file("val", 0))
    kept, failed = stored.members
    assert kept.messages == messages and failed.exception["message"] == "gone"
    assert kept.metadata == {
        "day": "2030-01-02",
        "row": [0, 1],
        "kind": "<class 'int'>",
        "odd": "\ud83d",
        "raw": "ff",
    }


async def test_no_value_is_dropped_used_up_or_stored_as_bad_json(model, tmp_path):
    class Config(BaseModel):
        tasks: Any
        judge: art.Model

    loop, tasks = [], itertools.count()
    loop.append(loop)
    metadata = {"loop": loop, "board": {(0, 1): "x", np.int64(2): "o"}, "odds": math.nan, "tasks": tasks}
    own = art.Model(name="own", project="tests", base_path=tmp_path, config=Config(tasks=tasks, judge=model))
    await own.log([art.Trajectory(metadata=metadata)])
    (stored,) = read_groups(own._folder().trajectories_file("val", 0))
    expected = {"loop": ["..."], "board": {"(0, 1)": "x", "2": "o"}, "odds": None, "tasks": "count(0)"}
    assert stored.members[0].metadata == expected and next(tasks) == 0
    about = own._folder().description_file.read_text()
    assert "org/judge" in about and "secret" not in about


async def test_a_second_log_adds_without_a_backend_too(model):
    for reward in (1, 2):
        await model.log([group(reward)])
    assert len(read_groups(model._folder().trajectories_file("val", 0))) == 2


async def test_a_second_log_of_a_step_adds_and_a_resumed_one_replaces(model, tmp_path):
    for rewards in ((1, 2), (3,)):
        async with new_backend(tmp_path) as backend:
            await model.register(backend)
            for reward in rewards:
                await model.log([group(reward)])
        stored = read_groups(model._folder().trajectories_file("val", 0))
        assert tuple(one.members[0].reward for one in stored) == rewards


async def test_a_torn_last_line_is_passed_over_and_mended(model):
    await model.log(metrics={"a": 1})
    run = model._folder()
    with run.history_file.open("a") as file:
        file.write('{"step": 1, "val/')
    assert len(run.history()) == 1
    await model.log(metrics={"a": 2})
    assert [row["val/a"] for row in run.history()] == [1, 2]


@pytest.mark.parametrize(
    "name", ["..", "../up", "a/../../up", "/root", "", " ", ".hidden", "a\\b", "a\0", "x" * 201]
)
async def test_no_name_leaves_its_folder(model, tmp_path, name):
    for fields in ({"name": name, "project": "p"}, {"name": "n", "project": name}):
        with pytest.raises(ValueError, match="cannot name a folder"):
            art.Model(**fields)
    with pytest.raises(ValueError, match="cannot name a folder"):
        await model.log([group(1)], split=name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("record", "message"), [({"format_version": 2}, "upgrade"), ({}, "did not write it")]
)
async def test_another_format_is_refused_and_left_alone(model, record, message):
    file = model._folder().description_file
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(record))
    with pytest.raises(art.RunError, match=message):
        await model.log(metrics={"a": 1})
    assert json.loads(file.read_text()) == record


async def test_tensorboard_gets_the_rows(model):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model.report_metrics = ["tensorboard"]
    await model.log([group(1, 2)], step=4)
    events = EventAccumulator(str(model._folder().folder / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("val/reward")] == [(4, 1.5)]


@pytest.mark.slow
async def test_wandb_gets_the_rows_offline(model, tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    model.report_metrics = ["wandb"]
    try:
        await model.log([group(1, 2)], step=4)
    finally:
        wandb.teardown()
    (file,) = model._folder().folder.glob("wandb/offline-run-*/*.wandb")
    assert all(text in file.read_bytes() for text in (b"val/reward", b"training_step", b"1.5"))
