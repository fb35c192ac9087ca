"""A fork, or a rewound run, that goes on with the same script equals the unbroken run to the bit."""

import asyncio
import itertools

import pytest

import art_hipfire as art
from art_hipfire.cli.replay.resample import replay
from art_hipfire.pipeline_trainer import PipelineTrainer
from art_hipfire.runs.folder import Run
from art_hipfire.runs.fork import fork_run
from art_hipfire.runs.rewind import rewind_run
from tests.support.errand import new_backend, new_model, remark, remarks, tensors
from tests.support.forking import LAST, LORA, outcome, script


@pytest.fixture(scope="module")
def parent(checkpoint, tmp_path_factory):
    async def train(path):
        async with new_backend(path) as backend:
            return await script(backend, checkpoint("qwen3"), config={"note": "parent"})

    return asyncio.run(train(tmp_path_factory.mktemp("runs")))


@pytest.fixture
async def backend(parent):
    async with new_backend(parent.folder.parents[2]) as backend:
        yield backend


@pytest.mark.parametrize("step", range(LAST))
async def test_a_fork_at_each_step_equals_its_parent(parent, backend, checkpoint, step):
    name = f"at-{step}"
    fork = fork_run(parent, name, step)
    # A script may keep the model's name or change it.
    names = {"name": name} if step % 2 else {"run_name": name}
    assert await script(backend, checkpoint("qwen3"), config={"note": "fork"}, **names) == fork
    assert outcome(fork) == outcome(parent)
    assert [tensors(fork, one) for one in fork.steps()] == [tensors(parent, one) for one in parent.steps()]
    assert (fork.description()["config"], parent.description()["config"]) == (
        {"note": "fork"},
        {"note": "parent"},
    )


async def test_a_rewound_run_trains_the_same_steps_again(parent, backend, checkpoint, caplog):
    run = fork_run(parent, "rewound")
    rewind_run(run, 0)
    await script(backend, checkpoint("qwen3"), run_name="rewound")
    assert outcome(run) == outcome(parent) and tensors(run, LAST) == tensors(parent, LAST)
    assert not caplog.text


async def test_a_renamed_fork_replays_both_names_and_parts_from_its_parent(parent, backend, checkpoint):
    fork = fork_run(parent, "faster", 3)
    await script(backend, checkpoint("qwen3"), name="faster", learning_rate=0.1)
    assert tensors(fork, LAST) != tensors(parent, LAST)
    for step in (2, LAST):
        found = await replay(fork, step, "cpu")
        assert found.turns and not (found.foreign or found.mismatches)


async def test_a_pipeline_goes_on_from_the_forks_position(checkpoint, tmp_path):
    async def pair(model, scenario, config):
        members = (remark(model, reward, max_tokens=2) for reward in (0, 1))
        return await art.trajectory_group(members, metadata={"task_id": scenario})

    async def train(name):
        model = await new_model(backend, checkpoint("qwen3"), name, lora_config=LORA)
        options = {"min_batch_size": 2, "max_steps": 3, "max_steps_off_policy": 0, "verbose": False}
        await PipelineTrainer(model, backend, pair, itertools.count(), None, **options).train()
        return Run.at(tmp_path, "tests", name)

    async with new_backend(tmp_path) as backend:
        parent = await train("parent")
        fork_run(parent, "fork", 1)  # The backend still has the parent open.
        fork = await train("fork")
    assert [one.task for one in art.load_run(fork.folder).trajectories()] == list("001122334455")
    assert outcome(fork) == outcome(parent) and tensors(fork, 3) == tensors(parent, 3)


async def test_a_fork_outlives_its_parents_pruning_and_logs_a_step_that_was_never_logged(
    checkpoint, tmp_path
):
    async with new_backend(tmp_path) as backend:
        model = await new_model(backend, checkpoint("qwen3"), lora_config=LORA)
        await backend.train(model, await remarks(model, [0, 1]), verbose=False)
        fork = fork_run(model._folder(), "fork")
        await backend.train(model, [], verbose=False)
        await model.delete_checkpoints()
        await new_model(backend, checkpoint("qwen3"), "fork", lora_config=LORA)
    assert (model._folder().steps(), fork.steps()) == ([2], [0, 1]) and fork.is_intact(0)
    assert [(one.step, one.reward) for one in art.load_run(fork.folder).trajectories()] == [(1, 0), (1, 1)]


@pytest.mark.slow
async def test_a_fork_inherits_the_earlier_evaluations_and_repeats_a_later_one(parent, backend, checkpoint):
    async def rollout(model, task):
        trajectory = await remark(model, 0, text=task, name=model.get_inference_name(), logprobs=True)
        choice = trajectory.messages_and_choices[-1]
        trajectory.reward = sum(token.logprob for token in choice.logprobs.content)
        return trajectory

    async def evaluate(run, steps):
        await script(backend, checkpoint("qwen3"), name=run.folder.name)
        model = await new_model(backend, checkpoint("qwen3"), run.folder.name, lora_config=LORA)
        await art.evaluate(model, rollout, ["Hi.", "Ho."], checkpoints=steps, samples=2, verbose=False)
        return art.load_run(run.folder).evaluations_table().to_pylist()

    first = fork_run(parent, "evaluated")
    early = await evaluate(first, ["base", 2])
    both = await evaluate(first, [1, LAST])
    second = fork_run(first, "evaluated-again", 2)
    assert art.load_run(second.folder).evaluations_table().to_pylist() == early
    assert await evaluate(second, [1, LAST]) == both
    assert any(row["value"] for row in both if row["statistic"] == "difference")
