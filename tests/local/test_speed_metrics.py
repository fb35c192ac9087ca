"""A step's row says how long it sampled and updated."""

import asyncio
import gc
import time

import pytest

import art_hipfire as art
from art_hipfire.engine import EngineSettings
from art_hipfire.pipeline_trainer import PipelineTrainer
from art_hipfire.rollouts.journal import Journal
from tests.support.errand import remark, remarks

SAMPLING = {"time/step_actor_s", "throughput/step_actor_tok_per_s"}


async def test_sampling_time_is_that_of_the_steps_own_rollouts(backend, model):
    async def with_tool(reward):
        await asyncio.sleep(0.2)
        return await remark(model, reward)

    groups = []
    gathering = 0.0
    for _ in range(2):
        start = time.monotonic()
        groups += await art.gather_trajectory_groups([art.trajectory_group(map(with_tool, range(4)))])
        gathering += time.monotonic() - start
        await asyncio.sleep(0.1)
        await remarks(model, [0])  # a validation
    result = await backend.train(model, groups)
    await model.log(groups, "train", metrics=result.metrics)
    (row,) = model._run.history()
    assert 0.4 < row["time/step_actor_s"] <= gathering
    assert row["throughput/step_actor_tok_per_s"] == pytest.approx(
        row["sampled/tokens"] / row["time/step_actor_s"]
    )
    tokens = row["throughput/step_trainer_tok_per_s"] * row["time/step_trainer_s"]
    assert tokens == pytest.approx(row["prefix_tree/tokens"])


@pytest.mark.parametrize("trained", ["useful", "sampled"])
async def test_the_groups_that_dynamic_sampling_discards_count_once(backend, model, trained):
    async def with_tool(reward):
        await asyncio.sleep(0.2)
        return await remark(model, reward)

    attempts = (art.trajectory_group(map(with_tool, rewards)) for rewards in ([1, 1], [0, 0], [0, 1]))
    start = time.monotonic()
    groups = await art.gather_useful_groups(attempts, 1)
    gathering = time.monotonic() - start
    metrics = (await backend.train(model, getattr(groups, trained))).metrics
    tokens = sum(len(turn.ids) for group in groups.sampled for x in group for turn in x.sampled_turns())
    assert 0.6 < metrics["time/step_actor_s"] <= gathering
    assert metrics["throughput/step_actor_tok_per_s"] == pytest.approx(tokens / metrics["time/step_actor_s"])


@pytest.mark.parametrize("gathered", [False, True])
async def test_a_rollout_that_returns_only_a_reward_is_timed_by_itself(backend, model, gathered):
    async def rollout(reward):
        await asyncio.sleep(0.1)
        messages = [{"role": "user", "content": "Hi"}]
        await model.openai_client().chat.completions.create(model=model.name, messages=messages, max_tokens=2)
        return art.Trajectory(reward=reward)

    async def judged():
        start = time.monotonic()
        group = await art.trajectory_group(map(rollout, range(2)))
        group.metrics["seconds"] = time.monotonic() - start
        await asyncio.sleep(0.1)
        return group

    (group,) = await art.gather_trajectory_groups([judged()]) if gathered else [await judged()]
    metrics = (await backend.train(model, [group])).metrics
    assert 0.1 < metrics["time/step_actor_s"] <= group.metrics["seconds"]


async def test_a_step_is_saved_with_fewer_garbage_collections(backend, model, monkeypatch):
    """The engine is idle by then, so its own setting does not cover this."""
    seen, own = [], gc.get_threshold()[0]

    def keep_spare(*_):
        time.sleep(0.1)
        seen.append(gc.get_threshold()[0])

    monkeypatch.setattr(Journal, "keep_spare", keep_spare)
    await backend.train(model, await remarks(model, [0, 1]))
    assert seen == [50_000] and gc.get_threshold()[0] == own


async def test_what_was_not_measured_is_absent(backend, model):
    untimed = art.TrajectoryGroup([await remark(model, 1), await remark(model, 1)])
    groups = await art.gather_trajectory_groups([untimed])
    metrics = (await backend.train(model, groups + await remarks(model, [1, 1]))).metrics
    assert metrics["sampled/tokens"] and metrics["time/step_trainer_s"]
    assert not metrics.keys() & {*SAMPLING, "throughput/step_trainer_tok_per_s"}


async def test_acceptance_covers_the_drafts_since_the_previous_step(backend, model, monkeypatch):
    (runtime,) = backend._runtimes.values()
    await backend.train(model, [])
    counts = runtime.stats()
    monkeypatch.setattr(runtime, "stats", lambda: counts)
    for drafted, accepted in ((8, 6), (10, 0)):
        counts["drafted_tokens"] += drafted
        counts["accepted_drafts"] += accepted
        metrics = (await backend.train(model, [])).metrics
        assert metrics["throughput/drafted_tokens"] == drafted
        assert metrics["throughput/draft_acceptance"] == accepted / drafted
    assert not any("draft" in key for key in (await backend.train(model, [])).metrics)


@pytest.mark.parametrize(
    "settings",
    [{"speculate": "on"}, {"speculate": False}, {"speculate": "off", "draft_depth": 2}]
    + [{"draft_depth": depth} for depth in (0, 8, 2.0, True)],
    ids=str,
)
def test_bad_speculation_settings_are_refused(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        EngineSettings(**settings)


async def test_a_pipelines_rows_have_them_too(backend, model):
    async def rollout_fn(model, scenario, config):
        return art.TrajectoryGroup(await asyncio.gather(remark(model, 0), remark(model, 1)))

    await PipelineTrainer(model, backend, rollout_fn, range(2), None, min_batch_size=1, verbose=False).train()
    rows = model._run.history()
    assert len(rows) == 2
    assert all(row[key] > 0 for row in rows for key in (*SAMPLING, "throughput/step_trainer_tok_per_s"))
