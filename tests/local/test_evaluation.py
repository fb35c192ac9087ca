"""`art.evaluate` on a real engine: which weights answer, with which noise, and what that leaves alone."""

import asyncio
import random
import shutil
import sys
from datetime import date
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import openai
import pytest
import pytest_asyncio

import art_hipfire as art
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import read_groups
from tests.support.errand import TOOLS, ask, new_backend, new_model, rollout, tensors, turns
from tests.support.evaluation import assert_checkpoints_share_noise, say, tokens, trained, versions

pytestmark = pytest.mark.asyncio(loop_scope="module")
evaluate = partial(art.evaluate, samples=2, verbose=False)
AGENT = """
import json, os, urllib.request as http
body = {"model": "gpt", "messages": [{"role": "user", "content": "Hi."}], "max_tokens": 1}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
http.urlopen(http.Request(url, json.dumps(body).encode(), {"content-type": "application/json"}))
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def backend(tmp_path_factory):
    async with new_backend(tmp_path_factory.mktemp("runs")) as backend:
        yield backend


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def model(backend, checkpoint):
    return await trained(backend, await new_model(backend, checkpoint()))


async def test_checkpoints_share_their_noise(model):
    await assert_checkpoints_share_noise(model)


async def test_noise_follows_the_seed_the_task_and_the_sample_alone(model):
    async def late(model, task):
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.01))
        return await say(model, task)

    a, b = tokens(await evaluate(model, say, ["a", "b"]), 1)
    (_, b_later, a_later) = tokens(await evaluate(model, late, ["c", "b", "a"], samples=3, split="other"), 1)
    assert (a, b) == (a_later[:2], b_later[:2])
    assert a[0] != a[1]
    assert tokens(await evaluate(model, say, ["a"], seed=1), 1) != [a]


async def test_tasks_with_one_opening_get_noise_and_ids_of_their_own(model):
    evaluation = await evaluate(
        model, lambda model, _: say(model, "a"), [1, 2, object(), object()], samples=1
    )
    assert len({str(task) for task in tokens(evaluation, 1)}) == len(set(evaluation.tasks)) == 4


async def test_every_way_to_name_and_reach_the_model_finds_the_checkpoint(model):
    shared = openai.AsyncOpenAI(
        base_url=model.shared_base_url(), api_key="unused", http_client=model.http_client()
    )

    async def reach(model, way):
        if way == "command":
            return await art.run_command(model, [sys.executable, "-S", "-c", AGENT])
        with art.Trajectory() as trajectory:
            if way == "url":
                async with openai.AsyncOpenAI(base_url=model.inference_base_url, api_key="unused") as client:
                    await ask(model, client=client, max_tokens=1)
            elif way == "any name":
                await ask(model, client=shared, name="gpt", max_tokens=1)
            elif way == "messages":
                question = [{"role": "user", "content": "Hi."}]
                await model.anthropic_client().messages.create(
                    model=model.name, messages=question, max_tokens=1
                )
            elif way == "nested":
                (inner,) = await art.gather_trajectories([say(model, "a")])
                return inner
            else:
                await ask(model, name=model.get_inference_name(), max_tokens=1)
        return trajectory

    ways = ["url", "any name", "messages", "nested", "inference name", "command"]
    evaluation = await evaluate(model, reach, ways, checkpoints=[0, 1], samples=1)
    assert [versions(evaluation, step) for step in (0, 1)] == [{0}, {1}]
    assert all(task[0].sampled_turns() for task in evaluation.rollouts(0))


async def test_a_side_request_does_not_change_a_tasks_id(model):
    async def agent(model, title_first):
        if title_first:
            await ask(model, "Write a title.", max_tokens=1)
        await ask(model, "Paint it.", tools=TOOLS, max_tokens=1)
        return art.Trajectory()

    first, second = (await evaluate(model, agent, [False, True], samples=1)).tasks
    assert second == f"{first}#2"


async def test_a_commands_id_ignores_its_temporary_folders_and_the_date(model):
    told = "f'{sys.argv[1]} {os.getcwd()} {os.environ[\"HOME\"]} {datetime.date.today()}'"
    program = "import datetime, sys" + AGENT.replace('"Hi."', told)

    async def agent(task, has_folder):
        with TemporaryDirectory() as folder:
            command = [sys.executable, "-S", "-c", program, task]
            return await art.run_command(model, command, cwd=folder if has_folder else None)

    cases = [("Paint.", True), ("Paint.", True), ("Sweep.", False), ("Sweep.", False)]
    attempts = await art.gather_trajectories([agent(*case) for case in cases])
    await model.log(attempts, split="commands")
    ids = [one.task for one in art.load_run(model._folder().folder).trajectories("commands")]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert str(date.today()) in str(attempts[0].messages())
    assert str(date.today()) not in str(attempts[0]._opening())


async def test_the_table_says_that_failures_widened_a_change(model):
    async def fragile(model, task):
        trajectory = await say(model, task)
        if task == "hard" and trajectory.sampled_turns()[0].version:
            raise OSError
        return trajectory

    evaluation = await evaluate(model, fragile, ["a", "b", "hard"], checkpoints=[0, 1])
    assert "of 2 tasks; widened for 2 failed rollouts" in str(evaluation)


async def test_a_request_that_names_a_step_keeps_it_but_cannot_stand_for_the_checkpoint(model):
    async def against_the_latest(model, task):
        trajectory = await say(model, task)
        trajectory.messages_and_choices.append(
            await ask(model, name=model.get_inference_name(1), max_tokens=1)
        )
        return trajectory

    evaluation = await evaluate(model, against_the_latest, ["a"], checkpoints=0, samples=1)
    assert [turn.version for turn in evaluation.rollouts(0)[0][0].sampled_turns()] == [0, 0, 1]
    with pytest.raises(art.CaptureError, match="evaluate step 0, but asked only for errand@1"):
        await evaluate(model, partial(say, name=model.get_inference_name()), ["a"], checkpoints=0)


async def test_a_rollout_that_asks_another_model_is_refused(model):
    with pytest.raises(art.CaptureError, match="says nothing of step 1"):
        await evaluate(model, partial(say, name=model.base_model), ["a"])


async def test_a_run_with_evaluations_in_its_middle_equals_one_without(backend, checkpoint):
    async def run(name, between):
        model = await new_model(backend, checkpoint(), name)
        for _ in range(2):
            await between(model)
            jobs = (rollout(model, "red") for _ in range(3))
            gather = art.gather_trajectory_groups([art.trajectory_group(jobs)], split="shared")
            groups, _ = await asyncio.gather(gather, between(model))
            for reward, trajectory in enumerate(groups[0]):
                trajectory.reward = reward
            result = await backend.train(model, groups, learning_rate=1e-2, verbose=False)
            await model.log(groups, "train", step=result.step)
        sampled = [(turn.prompt_ids, turn.ids, turn.logprobs) for turn in turns(model._folder(), 2)]
        return tensors(model._folder(), 2), sampled

    async def nothing(model):
        pass

    # It has the training gather's split, task and rollout, so that any shared counter would move.
    disturb = partial(evaluate, rollout=rollout, tasks=["red"], samples=1, split="shared")
    assert await run("plain", nothing) == await run("evaluated", disturb)


async def test_a_checkpoint_is_kept_while_it_is_evaluated_and_named_once_it_is_gone(backend, checkpoint):
    model = await trained(backend, await new_model(backend, checkpoint(), "pruned"))

    async def pruning(model, task):
        await model.delete_checkpoints()
        return await say(model, task)

    await evaluate(model, pruning, ["a"], checkpoints=[1, 0], samples=1)
    assert model._folder().steps() == [0, 1]
    earlier = await evaluate(model, say, ["a", "b"], checkpoints=0)
    together = await evaluate(model, say, ["b", "a"], checkpoints=[0, 1])
    await model.delete_checkpoints()
    with pytest.raises(art.RunError, match=r"no checkpoint of step 0\. It has 1\..*keep="):
        await evaluate(model, say, ["a"], checkpoints=[1, 0])
    later = await evaluate(model, say, ["b", "a"])
    assert later.compare_with(earlier).metrics["reward"] == together.comparisons[0].metrics["reward"]


@pytest.mark.parametrize("name", [1.5, "best", True, None])
async def test_a_checkpoint_must_be_a_step_or_a_known_word(model, name):
    with pytest.raises(ValueError, match="a checkpoint is a step"):
        await evaluate(model, say, ["a"], checkpoints=[name])


@pytest.mark.filterwarnings("ignore:resuming .* may not be exact")
@pytest.mark.parametrize("version", ["v1", "v3"])
async def test_a_run_of_an_earlier_release_is_evaluated(version, checkpoint, tmp_path, monkeypatch):
    snapshot = tmp_path / "0000000"
    snapshot.symlink_to(checkpoint("qwen3.5"))
    monkeypatch.setattr("art_hipfire.models.formats.source._download", lambda *_: snapshot)
    (run,) = Run.find(shutil.copytree(Path(__file__).parents[1] / "runs/stored" / version, tmp_path / "runs"))
    before = {file: file.read_bytes() for file in run.folder.glob("[ct]*/*/*")}
    async with new_backend(tmp_path / "runs") as backend:
        lora = {"rank": 2, "target_modules": ["q_proj", "out_proj"]}
        model = await new_model(backend, run.description()["base_model"], lora_config=lora)
        evaluation = await evaluate(model, say, ["a", "b"], checkpoints=[2, 3, 0])
    assert [versions(evaluation, step) for step in (2, 3, 0)] == [{2}, {2}, {0}]  # Step 3 was a tie.
    assert evaluation.comparisons[0].metrics["reward"].mean.model_dump() == {"value": 0, "low": 0, "high": 0}
    assert len(read_groups(run.folder / evaluation[3].rollouts_file)) == 2
    assert before == {file: file.read_bytes() for file in before}
