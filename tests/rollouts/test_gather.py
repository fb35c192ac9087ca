"""Gathering and groups, with rollouts that ask no model."""

import asyncio
import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import art_hipfire as art
from art_hipfire.rollouts import capture
from hipfire_adapters.errors import TurnError
from hipfire_adapters.sampling import SamplerDeadError


async def score(outcome, delay=0.0):
    await asyncio.sleep(delay)
    if isinstance(outcome, BaseException):
        raise outcome
    return art.Trajectory(reward=outcome, metadata={"place": capture.current().rollout.place})


def rewards(groups):
    return [[trajectory.reward for trajectory in group] for group in groups]


def test_importing_loads_neither_torch_nor_transformers():
    code = "import sys, art_hipfire.local, art_hipfire.cli, art_hipfire.experiment, art_hipfire.utils.sft\n"
    code += "assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("make", [art.trajectory_group, art.TrajectoryGroup])
async def test_order_and_places_follow_the_script_and_not_arrival(make):
    groups = await art.gather_trajectory_groups(
        (
            make((score(10 * task + i, 0.01 * (3 - task - i)) for i in range(2)), metadata={"task": task})
            for task in range(2)
        ),
        split="train",
    )
    assert rewards(groups) == [[0, 1], [10, 11]]
    assert [group.metadata for group in groups] == [{"task": 0}, {"task": 1}]
    places = [trajectory.metadata["place"] for group in groups for trajectory in group]
    assert places == [("train", 0, 0), ("train", 0, 1), ("train", 1, 0), ("train", 1, 1)]


async def test_groups_work_with_plain_asyncio():
    task = asyncio.create_task(art.trajectory_group([score(1), art.Trajectory(reward=2)]))
    assert rewards(await asyncio.gather(task, art.TrajectoryGroup(score(i) for i in (3, 4)))) == [
        [1, 2],
        [3, 4],
    ]


def test_a_finished_group_takes_a_generator_and_exceptions():
    class Scored(art.Trajectory):
        answer: str

    group = art.TrajectoryGroup(
        (x for x in [Scored(answer="a"), ValueError("no")]), exceptions=[KeyError("k")]
    )
    assert [error.type for error in group.exceptions] == ["KeyError", "ValueError"]
    assert group.model_dump()["trajectories"][0]["answer"] == "a"
    assert copy.deepcopy(group) == copy.copy(group) == group
    plain = art.TrajectoryGroup([art.Trajectory(reward=1), ValueError("no")])
    assert pickle.loads(pickle.dumps(plain)) == plain
    assert rewards([art.TrajectoryGroup.model_validate_json(plain.model_dump_json())]) == [[1]]


async def test_the_first_failure_raises_and_ends_the_other_rollouts():
    before = asyncio.all_tasks()
    with pytest.raises(ValueError, match="tool broke"):
        await art.gather_trajectory_groups(
            art.trajectory_group([score(outcome), score(0, 60)]) for outcome in (1, ValueError("tool broke"))
        )
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize(("allowed", "enough"), [(2, True), (1, False), (0.25, True), (0.24, False)])
async def test_max_exceptions_is_a_count_or_a_fraction_of_rollouts(allowed, enough):
    outcomes = [[ValueError("a"), 1, 2, 3], [4, ValueError("b"), 5, 6]]
    gather = art.gather_trajectory_groups(
        (art.TrajectoryGroup(map(score, group)) for group in outcomes), max_exceptions=allowed
    )
    if enough:
        groups = await gather
        assert rewards(groups) == [[1, 2, 3], [4, 5, 6]]
        assert [group.exceptions[0].message for group in groups] == ["a", "b"]
    else:
        with pytest.raises(ValueError, match="b"):
            await gather


def wrapped(cause):
    error = RuntimeError("the agent failed")
    error.__cause__ = ExceptionGroup("tools", [cause])
    return error


@pytest.mark.parametrize(
    "error",
    [SamplerDeadError("dead"), wrapped(TurnError("dead", code="sampler_dead")), asyncio.CancelledError()],
)
async def test_nothing_hides_a_dead_engine_or_a_cancellation(error):
    patient = art.retry(max_attempts=5, delay=60)(score)
    with pytest.raises(type(error)):
        group = art.trajectory_group([patient(error), score(1)], return_exceptions=True)
        await art.gather_trajectory_groups([group], max_exceptions=99)
    with pytest.raises(type(error)):
        await art.gather_trajectories([score(error)], max_exceptions=99)
    with pytest.raises(type(error)):
        art.TrajectoryGroup([error])


async def test_cancelling_a_gather_ends_its_rollouts():
    before = asyncio.all_tasks()
    with pytest.raises(TimeoutError):
        gather = art.gather_trajectory_groups([art.trajectory_group([score(1, 60)])], max_exceptions=9)
        await asyncio.wait_for(gather, 0.01)
    assert asyncio.all_tasks() == before


async def test_after_each_may_keep_split_or_drop_a_group():
    async def judge(group):
        return {0: None, 1: group, 2: [group, group]}[group.trajectories[0].reward]

    groups = await art.gather_trajectory_groups(
        (art.trajectory_group([score(i)]) for i in range(3)), after_each=judge
    )
    assert rewards(groups) == [[1], [2], [2]]


async def test_a_group_that_fails_as_a_whole_is_counted():
    async def broken():
        raise OSError("no sandbox")

    (group,) = await art.gather_trajectory_groups([broken()], max_exceptions=1)
    assert (len(group), group.exceptions[0].message) == (0, "no sandbox")


async def test_gather_trajectories_keeps_lists_and_failures_in_place():
    async def both_players():
        return (art.Trajectory(reward=1), art.Trajectory(reward=-1))

    error = ValueError("no")
    single, failed, pair = await art.gather_trajectories(
        [score(5), score(error), both_players()], max_exceptions=1
    )
    assert (single.reward, failed, rewards([pair])) == (5, error, [[1, -1]])


async def test_a_rollout_that_returns_nothing_is_named():
    with pytest.raises(TypeError, match="must return a Trajectory, not NoneType"):
        await art.gather_trajectories([asyncio.sleep(0)], max_exceptions=9)


async def test_the_bar_shows_progress_and_means_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    await art.gather_trajectory_groups(
        [art.trajectory_group([score(1), score(2), score(0, 0.4)])], pbar_desc="[red]"
    )
    shown = capsys.readouterr().err
    assert "[red]" in shown and "2/3" in shown and "reward=1.5" in shown


async def test_scopes_and_durations():
    assert art.current_trajectory() is None
    with art.Trajectory() as outer:
        with art.Trajectory() as inner:
            assert art.current_trajectory() is inner
        with art.no_capture(), pytest.raises(RuntimeError, match="no trajectory"):
            art.current_trajectory(require=True)
        assert art.current_trajectory() is outer
        assert copy.deepcopy(outer) == outer
        for _ in range(2):
            async with outer.track_duration("tool"):
                await asyncio.sleep(0.01)
    assert 0.02 <= outer.metrics["tool_duration"] <= outer.metrics["duration"]


def test_another_servers_choice_keeps_its_reasoning_and_refusal():
    message = {"role": "assistant", "content": "", "reasoning": "Unsafe.", "refusal": "No."}
    trajectory = art.Trajectory(messages_and_choices=[{"message": message, "finish_reason": "stop"}])
    assert trajectory.messages() == [message]


@pytest.mark.filterwarnings("error")
def test_numpy_values_are_dumped_as_json_numbers():
    trajectory = art.Trajectory(additional_histories=[art.History()])
    trajectory.turn_rewards = np.array([0.5, 1], dtype=np.float32)
    trajectory.additional_histories[0].turn_rewards = [np.float32(2)]
    trajectory.reward = np.float32(0.25)
    trajectory.advantage = [np.array([1.0, 2.0]), np.float32(3)]
    trajectory.metrics["won"] = np.True_
    trajectory.metadata["task"] = np.int64(7)
    group = art.TrajectoryGroup([trajectory])
    group.metrics["spread"] = np.float32(4)
    dumped = json.loads(group.model_dump_json())
    one = art.Trajectory(**dumped["trajectories"][0])
    assert (one.turn_rewards, one.additional_histories[0].turn_rewards) == ([0.5, 1], [2])
    assert (one.reward, one.advantage) == (0.25, [[1, 2], 3])
    assert (one.metrics, one.metadata, dumped["metrics"]) == ({"won": True}, {"task": 7}, {"spread": 4})
