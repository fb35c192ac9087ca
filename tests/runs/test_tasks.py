"""A task keeps its id across rollouts, steps and format versions."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest
from openai.types.chat.chat_completion import Choice

import art_hipfire as art
from art_hipfire.runs.folder import Run
from art_hipfire.runs.tasks import opening_messages, task_id
from art_hipfire.runs.trajectories import group_tasks, read_groups, read_tasks


def said(role, content):
    return {"role": role, "content": content}


def choice(text):
    return Choice(index=0, finish_reason="stop", message=said("assistant", text))


async def logged(tmp_path, groups):
    model = art.Model(name="m", project="p", base_path=tmp_path)
    await model.log(groups)
    (file,) = Run.find(tmp_path)[0].trajectory_files(0)
    return file


def test_the_digest_follows_what_the_opening_says_and_not_how_a_client_spells_it():
    plain = task_id([said("user", "hi")])
    assert plain == "39498bd869344cc3"  # Stored runs hold such ids, so this may never change.
    assert task_id([{"content": [{"type": "text", "text": "hi"}], "role": "user", "name": None}]) == plain
    assert plain not in {task_id([said("user", "ho")]), task_id([said("system", "hi")])}


def test_examples_in_a_stored_prompt_belong_to_the_opening():
    messages = [said("user", "1+1"), said("assistant", "2"), said("user", "2+2"), said("assistant", "4")]
    assert [len(opening_messages(messages, turns)) for turns in (0, 1, 2, 3)] == [1, 3, 1, 1]


async def test_the_opening_ends_at_the_first_sampled_turn(tmp_path):
    examples = [said("user", "1+1"), said("assistant", "2")]
    trajectories = [
        art.Trajectory(messages_and_choices=[*examples, said("user", question), choice(reply), *examples])
        for question, reply in [("2+2", "4"), ("2+2", "5"), ("3+3", "4")]
    ]
    first, second, third = read_tasks(await logged(tmp_path, trajectories))
    assert first == second != third


@pytest.mark.parametrize("column", [True, False], ids=["with the column", "derived"])
async def test_a_given_id_wins_and_a_failure_takes_its_groups_task(tmp_path, column):
    def asked(text, **metadata):
        return art.Trajectory(messages_and_choices=[said("user", text), choice("x")], metadata=metadata)

    groups = [
        art.TrajectoryGroup([asked("a", task_id=0), asked("b"), OSError()], metadata={"scenario_id": "s"}),
        art.TrajectoryGroup([asked("a"), OSError()]),
        art.TrajectoryGroup([asked("a"), asked("b"), OSError()]),
    ]
    file = await logged(tmp_path, groups)
    if not column:
        pq.write_table(pq.read_table(file).drop_columns("task"), file)
    a, b = (task_id([said("user", text)]) for text in "ab")
    assert read_tasks(file) == ["0", "s", "s", a, a, a, b, None]


@pytest.mark.parametrize(
    "run", Run.find(Path(__file__).parent / "stored/v1") + Run.find(Path(__file__).parent / "stored/v3")
)
def test_rollouts_of_earlier_releases_have_tasks(run):
    for file in run.trajectory_files(2):
        tasks = read_tasks(file)
        assert tasks and None not in tasks
        assert tasks == [task for group in read_groups(file) for task in group_tasks(group)]
