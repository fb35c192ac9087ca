"""A rollout that raises is stored with the turns that it had sampled."""

import asyncio

import pytest

import art_hipfire as art
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import read_groups, read_tasks
from tests.support.errand import ask, new_backend, new_model


async def talk(model, text, turns):
    messages = [{"role": "user", "content": text}]
    for _ in range(turns):
        choice = await ask(model, messages=messages, max_tokens=2)
        messages += [{"role": "assistant", "content": choice.message.content}]
        messages += [{"role": "user", "content": "More."}]


async def test_the_turns_before_a_failure_are_stored_and_never_trained(checkpoint, tmp_path):
    shared = ValueError("one object")

    async def plain(text, turns):
        await talk(model, text, turns)
        with art.no_capture():
            await ask(model, "A judge's request.")
        raise shared

    async def scored_badly():
        with art.Trajectory():
            await talk(model, "Scored.", 2)
        raise KeyError("score")

    async def whole(reward):
        await talk(model, "Whole.", 1)
        return art.Trajectory(reward=reward, metadata={"task_id": "given"})

    async with new_backend(tmp_path) as backend:
        model = await new_model(backend, checkpoint())
        members = [whole(0), whole(1), plain("Two.", 2), plain("One.", 1), plain("", 0), scored_badly()]
        (group,) = await asyncio.gather(art.trajectory_group(members, return_exceptions=True))
        with pytest.raises(OSError) as caught, art.Trajectory():
            await talk(model, "Alone.", 1)
            raise OSError("outside any gather")
        result = await backend.train(model, [group], verbose=False)
        await model.log([group, art.TrajectoryGroup([caught.value])], "train")

    assert result.metrics["sampled/turns"] == 2
    file = Run.find(tmp_path)[0].trajectories_file("train", 1)
    failures = [member for group in read_groups(file) for member in group.members if member.exception]
    assert [len(member.observations) for member in failures] == [2, 1, 0, 2, 1]
    assert [[message["content"] for message in member.messages[::2]] for member in failures] == [
        ["Two.", "More."],
        ["One."],
        [],
        ["Scored.", "More."],
        ["Alone."],
    ]
    assert read_tasks(file)[:6] == ["given"] * 6
