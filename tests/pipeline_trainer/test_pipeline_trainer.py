import asyncio
import itertools
import random

import openai
import pytest

import art_hipfire as art
from art_hipfire.cli.replay.resample import replay
from art_hipfire.pipeline_trainer import PipelineTrainer, make_group_rollout_fn
from art_hipfire.runs.trajectories import read_groups
from tests.support.errand import COLOURS, PAINT, TOOLS, ask, new_backend, new_model, remark, tensors, turns

pytestmark = pytest.mark.timeout(120)  # the likely fault is a deadlock


@pytest.fixture
async def backend(tmp_path):
    async with new_backend(tmp_path) as backend:
        yield backend


@pytest.fixture
async def model(backend, checkpoint):
    return await new_model(backend, checkpoint("qwen3"))


async def pair(model, scenario, config=None, rewards=(0, 1), **options):
    members = (remark(model, reward, max_tokens=2, **options) for reward in rewards)
    return await art.trajectory_group(members, metadata={"scenario": scenario})


def pipeline(model, rollout_fn=pair, scenarios=None, eval_fn=None, **options):
    options = {"min_batch_size": 2, "learning_rate": 1e-2, "verbose": False} | options
    scenarios = itertools.count() if scenarios is None else scenarios
    return PipelineTrainer(model, model._backend, rollout_fn, scenarios, "config", eval_fn, **options)


def column(model, key):
    return [row[key] for row in model._folder().history() if key in row]


def trained(model):
    """Each step's scenarios, from the disk."""
    files = sorted(model._folder().folder.glob("trajectories/train/*"))
    return [[group.details["metadata"]["scenario"] for group in read_groups(file)] for file in files]


async def reach(model, step):
    while await model.get_step() < step:
        await asyncio.sleep(0.005)


async def test_a_rollout_goes_on_across_an_update_as_one_sequence(backend, checkpoint):
    model, waiting = await new_model(backend, checkpoint()), asyncio.Barrier(3)

    async def painter(reward):
        trajectory = art.Trajectory(messages_and_choices=[{"role": "user", "content": "Red."}], reward=reward)
        first = await ask(model, "Red.", tools=TOOLS, tool_choice=PAINT, max_tokens=96)
        await waiting.wait()
        await reach(model, 1)  # a slow tool
        result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": COLOURS[reward]}
        trajectory.messages_and_choices += [first, result]
        last = await ask(model, messages=trajectory.messages(), tools=TOOLS, tool_choice="none")
        trajectory.messages_and_choices.append(last)
        return trajectory

    async def rollout_fn(model, scenario, config):
        if scenario:
            return await art.trajectory_group(map(painter, (0, 1)))
        await waiting.wait()
        return await pair(model, scenario)

    await pipeline(model, rollout_fn, range(2), min_batch_size=1).train()
    stored = turns(model._folder(), 2)
    assert [(turn.version, turn.history) for turn in stored] == [(0, "new"), (1, "appended")] * 2
    for first, last in zip(stored[::2], stored[1::2], strict=True):
        assert last.prompt_ids[: len(first.prompt_ids + first.ids)] == first.prompt_ids + first.ids
    assert column(model, "trained/sequences") == [2, 2]
    assert column(model, "trained/off_policy_turns") == [0, 2]
    assert column(model, "parity/logprob_gap_max") == [0, 0] and all(column(model, "parity/tokens"))
    replayed = await replay(model._folder(), 2)
    assert (replayed.turns, replayed.mismatches) == (4, [])


@pytest.mark.parametrize("bound", [0, 2])
async def test_staleness_reaches_its_bound_and_no_straggler_is_dropped(model, bound):
    begun, running, most = [], set(), 0

    async def rollout_fn(model, scenario, config):
        nonlocal most
        begun.append(scenario)
        running.add(scenario)
        most = max(most, len(running))
        group = await pair(model, scenario, rewards=(1, 1) if scenario % 4 == 1 else (0, 1))
        while scenario == 0 and (len(running) > 1 or len(begun) < {0: 3, 2: 8}[bound]):
            await asyncio.sleep(0.01)  # the others get as far ahead as they may
        running.remove(scenario)
        return group

    await pipeline(model, rollout_fn, max_steps=4, max_steps_off_policy=bound, num_rollout_workers=3).train()
    assert trained(model) == [[0, 1, 2], [3, 4], [5, 6, 7], [8, 9, 10]]
    assert begun == list(range(11)) and most <= 3  # nothing was sampled in vain
    assert column(model, "trained/groups") == [2] * 4 and column(model, "skipped/groups_tied") == [1, 0, 1, 1]
    lags = [step - 1 - min(turn.version for turn in turns(model._folder(), step)) for step in range(1, 5)]
    assert max(lags) == bound == max(column(model, "pipeline/steps_off_policy_max"))


async def test_a_group_from_a_pinned_old_step_is_left_out_and_counted(model):
    def rollout_fn(model, scenario, config):
        return pair(model, scenario, name=model.get_inference_name(0 if scenario == 1 else None))

    await pipeline(model, rollout_fn, range(3), min_batch_size=1, max_steps_off_policy=0).train()
    assert trained(model) == [[0], [2]] and column(model, "pipeline/stale_groups") == [0, 1]


async def test_a_stale_group_is_part_of_its_steps_sampling_time(model):
    groups = {}

    async def rollout_fn(model, scenario, config):
        groups[scenario] = await pair(
            model, scenario, name=model.get_inference_name(0 if scenario == 1 else None)
        )
        return groups[scenario]

    await pipeline(model, rollout_fn, range(3), min_batch_size=1, max_steps_off_policy=0).train()
    tokens = sum(len(turn.ids) for x in (*groups[1], *groups[2]) for turn in x.sampled_turns())
    seconds = column(model, "time/step_actor_s")[1]
    assert seconds * column(model, "throughput/step_actor_tok_per_s")[1] == pytest.approx(tokens)


@pytest.mark.parametrize("bound", [0, 2])
async def test_a_cancelled_run_resumes_with_each_scenario_trained_once(tmp_path, checkpoint, bound):
    async def rollout_fn(model, scenario, config):
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.02))
        return await pair(model, scenario, rewards=(1, 1) if scenario == 2 else (0, 1))

    async def run(name, until=None):
        async def interrupt(model, step, config):
            if step == until:
                task.cancel()

        async with new_backend(tmp_path) as backend:
            model, before = await new_model(backend, checkpoint("qwen3"), name), asyncio.all_tasks()
            options = {"max_steps": 4, "max_steps_off_policy": bound, "eval_every_n_steps": 1}
            task = asyncio.create_task(pipeline(model, rollout_fn, None, interrupt, **options).train())
            await asyncio.wait([task])
            assert task.cancelled() if until else task.result() is None
            assert asyncio.all_tasks() == before
            return model

    assert 2 <= len(trained(await run("broken", until=2))) < 4
    await run("broken")
    resumed = await run("broken")  # a finished run has nothing left to do
    assert trained(resumed) == [[0, 1], [2, 3, 4], [5, 6], [7, 8]]
    if bound == 0:
        assert tensors(resumed._folder(), 4) == tensors((await run("whole"))._folder(), 4)


async def test_an_async_source_evaluation_and_a_short_last_batch(model):
    async def scenarios():
        for scenario in range(5):
            await asyncio.sleep(0)
            yield scenario

    async def single(model, scenario, config):
        assert config == "config"
        return await remark(model, next(rewards), max_tokens=2)

    async def eval_fn(model, step, config):
        found = [await remark(model, step, max_tokens=2)]
        return {"val": found, "test": found} if step else found

    rewards, options = itertools.count(), {"kl_penalty_coef": 0.1, "kl_penalty_step_lag": 1}
    rollout_fn = make_group_rollout_fn(single, 3)
    await pipeline(model, rollout_fn, scenarios(), eval_fn, eval_every_n_steps=2, **options).train()
    assert column(model, "sampled/turns") == [6, 6, 3]
    assert (column(model, "val/reward"), column(model, "test/reward")) == ([0, 2], [2])
    assert [turn.version for turn in turns(model._folder(), 2, "val")] == [2]
    assert [kl != 0 for kl in column(model, "loss/kl_policy_ref")] == [False, True, True]


async def test_request_stop_keeps_the_place_and_resume_false_forgets_it(model, capsys):
    async def rollout_fn(model, scenario, config):
        if scenario == 2:
            await reach(model, 1)
            trainer.request_stop()
            await asyncio.Event().wait()
        return await pair(model, scenario)

    await (trainer := pipeline(model, rollout_fn, max_steps_off_policy=1)).train()
    with pytest.raises(RuntimeError, match="make a new one"):
        await trainer.train()
    await pipeline(model, max_steps=2).train()
    await pipeline(model, max_steps=1, resume=False, queue_maxsize=1).train()
    assert trained(model) == [[0, 1], [2, 3], [0, 1]]
    assert capsys.readouterr().err == "resuming the pipeline after 1 steps and 2 scenarios\n"


async def test_pruning_keeps_the_references_of_a_lagging_kl_penalty(model):
    async def prune(model, step, config):
        await model.delete_checkpoints()

    options = {"kl_penalty_coef": 0.1, "kl_penalty_step_lag": 2, "eval_every_n_steps": 1, "min_batch_size": 1}
    await pipeline(model, eval_fn=prune, max_steps=4, **options).train()
    assert model._folder().steps() == [1, 2, 3, 4]


async def test_failed_rollouts_are_counted_until_nothing_else_comes(model):
    async def rollout_fn(model, scenario, config):
        if scenario not in (0, 2, 4):
            raise KeyError("no such sandbox")
        return await pair(model, scenario)

    with pytest.raises(RuntimeError, match=r"(?s)only 1 of the last 7 groups.*no such sandbox"):
        await pipeline(model, rollout_fn, discard_queue_multiplier=3).train()
    assert column(model, "skipped/rollouts_failed") == [1, 6]
    assert column(model, "trained/groups") == [2, 0]  # scenario 4 comes again on resume
    assert await model.get_position() == {"pipeline": {"steps": 1, "scenarios": 3}}


@pytest.mark.parametrize("fault", ["cancellation", "dead engine", "wrong type", "scenarios"])
async def test_a_fault_far_back_in_the_line_ends_training_at_once(backend, model, fault):
    def scenarios():
        yield from range(2)
        if fault == "scenarios":
            raise OSError("the data is gone")

    async def rollout_fn(model, scenario, config):
        if scenario == 0 or fault == "scenarios":
            await asyncio.Event().wait()
        if fault == "cancellation":
            raise asyncio.CancelledError
        if fault == "dead engine":
            next(iter(backend._runtimes.values())).engine.close()
        return [await pair(model, scenario)]

    errors = {"cancellation": asyncio.CancelledError, "dead engine": openai.APIError, "wrong type": TypeError}
    before = asyncio.all_tasks()
    with pytest.raises(errors.get(fault, OSError)):
        await pipeline(model, rollout_fn, scenarios()).train()
    assert asyncio.all_tasks() == before and await model.get_step() == 0


async def test_a_dead_engine_shows_even_if_the_rollouts_swallow_it(backend, model):
    async def rollout_fn(model, scenario, config):
        try:
            return await pair(model, scenario)
        except openai.APIError:
            return art.TrajectoryGroup([art.Trajectory(), art.Trajectory()])

    next(iter(backend._runtimes.values())).engine.close()
    with pytest.raises(Exception) as caught:
        await pipeline(model, rollout_fn, discard_queue_multiplier=2).train()
    assert type(caught.value).__name__ == "SamplerDeadError"


def test_options_are_checked_before_anything_runs():
    model = art.TrainableModel(name="m", project="p", base_model="unused")
    bad = {"min_batch_size": 0, "max_batch_size": 1, "max_steps_off_policy": None, "max_steps": -1}
    for name, value in (bad | {"learning_rate": -1, "autotune": True, "save_checkpoint": False}).items():
        with pytest.raises((ValueError, TypeError), match=name):
            pipeline(model, **{name: value})
    with pytest.warns(UserWarning, match="total_scenarios"):
        pipeline(model, total_scenarios=9, save_checkpoint=True)


async def test_a_timeout_frees_the_step_that_a_hanging_tool_holds_up(model):
    async def rollout_fn(model, scenario, config):
        return await art.trajectory_group([remark(model, 0), remark(model, 1), asyncio.Event().wait()])

    await pipeline(model, rollout_fn, range(1), timeout=1.5).train()
    assert (column(model, "skipped/rollouts_failed"), column(model, "trained/trajectories")) == ([1], [2])


async def test_sft_after_a_pipeline_is_not_repeated_by_a_resumed_script(checkpoint, tmp_path):
    lesson = {"messages": [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes"}]}
    for _ in range(2):
        async with new_backend(tmp_path) as backend:
            model = await new_model(backend, checkpoint("qwen3"))
            await pipeline(model, max_steps=1).train()
            await model.train_sft([lesson])
            assert await model.get_step() == 2


@pytest.mark.parametrize("schedule", [[1e-3, 4e-3, 2e-3], lambda done: (1e-3, 4e-3, 2e-3)[done]])
async def test_a_schedule_follows_the_pipelines_own_steps_across_a_resume(model, schedule):
    await model._backend.train(model, [], verbose=False)
    await pipeline(model, learning_rate=schedule, max_steps=1).train()
    await pipeline(model, learning_rate=schedule, max_steps=3 if callable(schedule) else None).train()
    assert column(model, "trained/learning_rate") == [1e-3, 4e-3, 2e-3]


async def test_a_bad_schedule_is_refused_before_its_step(model):
    for schedule in ([], [1e-3], [1e-3, -1], [1e-3, "fast"], float("nan")):
        with pytest.raises(ValueError, match="learning_rate"):
            pipeline(model, learning_rate=schedule, max_steps=2)
    with pytest.raises(ValueError, match=r"not -0\.001 after 1 steps"):
        await pipeline(model, learning_rate=lambda done: 1e-3 - 2e-3 * done).train()
    assert await model.get_step() == 1


async def test_the_rate_in_adam_params_is_not_overridden(model):
    await pipeline(model, learning_rate=None, adam_params={"learning_rate": 3e-3}, max_steps=1).train()
    assert column(model, "trained/learning_rate") == [3e-3]
    with pytest.raises(ValueError, match="adam_params sets it"):
        pipeline(model, learning_rate=1e-3, adam_params={"learning_rate": 3e-3})
