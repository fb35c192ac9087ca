"""ClusterBackend on real Ray processes, against LocalBackend and against itself."""

import asyncio
import itertools
import os
import signal
import sys
import threading
from types import ModuleType, SimpleNamespace

import openai
import pytest
import pytest_asyncio
import torch
from safetensors.torch import load

import art_hipfire as art
from art_hipfire.cli.replay.resample import replay
from art_hipfire.cluster import ClusterBackend
from art_hipfire.local import LocalBackend
from art_hipfire.models.formats.source import ModelError
from art_hipfire.pipeline_trainer import PipelineTrainer
from art_hipfire.rl.samples import TrainingSample
from art_hipfire.rollouts import capture
from art_hipfire.runs.fork import fork_run
from hipfire_adapters.sampling import SamplerDeadError
from tests.support import forking
from tests.support.distillation import HINT, assert_step_is_direct, dialogues, saved_adapter
from tests.support.errand import (
    COLOURS,
    ask,
    new_model,
    notebook_cell,
    remark,
    remarks,
    rollout,
    tensors,
    turns,
)
from tests.support.evaluation import assert_checkpoints_share_noise, trained
from tests.support.kl import assert_kl_gradient_is_arts
from tests.support.workers import inside, kill_when

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.asyncio(loop_scope="module")]
SIZES = {"slots": 8, "context": 1024, "device": "cpu", "dtype": "float32"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(checkpoint, tmp_path_factory, one_thread, shared_bytecode):
    root, names = tmp_path_factory.mktemp("runs"), (f"run-{n}" for n in itertools.count())
    async with (
        LocalBackend(path=root / "local", **SIZES) as local,
        ClusterBackend(path=root / "two", workers=2, **SIZES) as two,
    ):

        async def new(backend=two, name=None, **fields):
            return await new_model(backend, checkpoint(), name or next(names), **fields)

        await new()
        runtime = two._runtimes[checkpoint()]
        router = two._services[checkpoint()].pipeline
        yield SimpleNamespace(
            local=local, two=two, new=new, runtime=runtime, pool=runtime.pool, router=router, root=root
        )


async def gather(model):
    groups = (art.trajectory_group(rollout(model, colour) for _ in range(3)) for colour in COLOURS)
    return await art.gather_trajectory_groups(groups, split="train")


async def step(model, groups=None, **settings):
    groups = groups or await gather(model)
    result = await model._backend.train(model, groups, learning_rate=1e-3, verbose=False, **settings)
    await model.log(groups, split="train", metrics=result.metrics, step=result.step)
    return {
        key: value for key, value in result.metrics.items() if not key.startswith(("time/", "throughput/"))
    }


def samples(model, step):
    found = turns(model._folder(), step)
    return [(x.prompt_ids, x.ids, x.logprobs, x.message, x.history, x.certificate) for x in found]


def assert_close(one, other, step):
    """Compares Adam's first moments. A first step is nearly the gradient's sign, which hides errors."""
    ours, theirs = (load(tensors(model._folder(), step)[1]) for model in (one, other))
    ours, theirs = (
        torch.cat([x[key].flatten() for key in sorted(x) if "mean" in key]) for x in (ours, theirs)
    )
    assert theirs.norm() > 0 and (ours - theirs).norm() < 1e-4 * theirs.norm()


def assert_same_metrics(ours, theirs):
    # A prompt that two groups have in common is computed on each of their workers.
    kept = [key for key in theirs if not key.startswith(("prefix_tree/", "sampled/cached_share"))]
    assert ours.keys() == theirs.keys()
    assert [ours[key] for key in kept] == pytest.approx(
        [theirs[key] for key in kept], rel=1e-3, abs=1e-6, nan_ok=True
    )


async def test_a_fork_equals_its_parent(rig, checkpoint):
    parent = await forking.script(rig.two, checkpoint(), name="parent")
    fork = fork_run(parent, "fork", 2)
    await forking.script(rig.two, checkpoint(), name="fork")
    assert forking.outcome(fork) == forking.outcome(parent)
    assert tensors(fork, forking.LAST) == tensors(parent, forking.LAST)


async def test_evaluated_checkpoints_share_their_noise(rig):
    await assert_checkpoints_share_noise(await trained(rig.two, await rig.new()))


@pytest.mark.parametrize("length", [8, 512])
async def test_the_kl_penalty_has_arts_strength(rig, length):
    await assert_kl_gradient_is_arts(await rig.new(), length)


async def test_a_closure_is_a_loss_on_the_workers_and_a_faulty_one_costs_none_of_them(rig, monkeypatch):
    class UnpicklableError(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    def raises(inputs):
        raise UnpicklableError("no", "way")

    def loss_fn(x):
        return art.ppo_loss(x) + strength * (x.logprobs - x.reference_logprobs) * x.entropy

    strength = 0.5
    lock = threading.Lock()
    only_here = ModuleType("only_here")
    exec("def loss_fn(x): return x.logprobs", vars(only_here))
    monkeypatch.setitem(sys.modules, "only_here", only_here)
    here, there = [await rig.new(backend, "own-loss") for backend in (rig.local, rig.two)]
    groups = await gather(there)
    counts = dict(rig.pool.counts)
    for faulty, message in [
        (raises, "raised UnpicklableError"),
        (lambda x: x.logprobs.sum(), "a loss for each token"),
        (lambda x: lock, "cannot go to the workers"),
        (only_here.loss_fn, "a worker cannot load loss_fn"),
    ]:
        with pytest.raises(Exception, match=message):
            await step(there, groups, loss_fn=faulty)
    settings = {"loss_fn": loss_fn, "aggregation": "token", "discount": 0.9, "entropy_coef": 0.1}
    assert_same_metrics(await step(there, groups, **settings), await step(here, **settings))
    assert_close(there, here, 1)

    # Only the worker with the one negative advantage meets a NaN, and both must drop the update.
    for trajectory in (trajectory for group in groups for trajectory in group):
        trajectory.advantage = -1 if trajectory is groups[0].trajectories[0] else 1
    metrics = await step(there, groups, loss_fn=lambda x: x.logprobs + x.advantages.log())
    assert metrics["skipped/updates_not_finite"] == 1
    assert tensors(there._folder(), 2) == tensors(there._folder(), 1)
    assert rig.pool.counts == counts


@pytest.mark.parametrize("kind", ["model", "folder of another base"])
async def test_distillation_agrees_with_the_direct_formula(rig, checkpoint, tmp_path, kind):
    base = checkpoint() if kind == "model" else checkpoint("qwen3")
    adapter = saved_adapter(base, tmp_path)
    teacher = await rig.new(initial_adapter=adapter) if kind == "model" else adapter
    model = await rig.new()
    groups = await dialogues(model, (0,), (0, 1, 2), (1, 1))  # the workers take these in another order
    groups[1].trajectories[0].teacher_context = HINT
    await assert_step_is_direct(model, groups, teacher, base, adapter)
    # With one trajectory, one worker has nothing to score.
    assert (await step(model, groups[:1], teacher=teacher))["trained/updates"] == 1


async def test_one_and_two_workers_sample_what_this_process_does(rig):
    async with ClusterBackend(path=rig.root / "one", workers=1, draft_depth=3, **SIZES) as single:
        local, one, two = [await rig.new(backend) for backend in (rig.local, single, rig.two)]
        metrics = [await step(model) for model in (local, one, two)]
        assert samples(local, 1) == samples(one, 1) == samples(two, 1)
        assert {x[4] for x in samples(two, 1)} == {"new", "appended"}
        assert tensors(one._folder(), 1) == tensors(local._folder(), 1)
        assert_close(two, one, 1)
        assert_same_metrics(metrics[2], metrics[0])
        await step(one, await remarks(one, [0, 1], max_tokens=20, logit_bias={"5": 100}))
        assert one._run.history()[-1]["throughput/draft_acceptance"] > 0.8

        waiting = asyncio.create_task(ask(one, max_tokens=900, logit_bias={"5": 100}))
        await asyncio.sleep(0.1)
    with pytest.raises(openai.APIStatusError, match="closed"):
        await waiting

    second = await step(two)  # on weights that each worker stepped for itself
    assert second["parity/logprob_gap_max"] == 0 and second["parity/tokens"] > 0
    assert not (await replay(two._folder(), 2, "cpu")).mismatches


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_fn": "ppo", "importance_sampling_level": "sequence", "updates": 4},
        {"loss_fn": "importance_sampling", "kl_penalty_coef": 0.5, "scale_rewards": False},
        {"kl_penalty_coef": 0.5, "kl_penalty_reference_step": 0, "updates": 2},
    ],
)
async def test_every_setting_gives_the_update_of_one_process(rig, settings):
    teacher = await rig.new(rig.local)
    await step(teacher, await remarks(teacher, (0, 1)))  # so that the policy is not the base model
    start = teacher._folder().checkpoint_folder(1)
    local, two = [await rig.new(backend, initial_adapter=start) for backend in (rig.local, rig.two)]
    rewards = (0, 1, 3), (2, 0), (1, 1)
    theirs, ours = [await step(model, await remarks(model, *rewards), **settings) for model in (local, two)]
    assert ours["trained/updates"] == settings.get("updates", 1)
    assert_same_metrics(ours, theirs)
    assert_close(two, local, 1)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word for /v1/completions
async def test_an_adapter_on_the_lm_head_trains_and_scores_prompts_as_in_one_process(rig):
    lora = {"target_modules": ["down_proj", "lm_head"]}
    models = [await rig.new(backend, lora_config=lora) for backend in (rig.local, rig.two)]
    scored = []
    for model in models:
        fields = {"prompt": [5, 6, 7], "max_tokens": 0, "extra_body": {"prompt_logprobs": 1}}
        reply = await model.openai_client().completions.create(model=model.name, **fields)
        scored.append(reply.choices[0].prompt_logprobs)
        await step(model, await remarks(model, (0, 1), (2, 0)))
    assert scored[0] == scored[1] and len(scored[0]) == 3
    assert_close(*models, 1)
    assert load(tensors(models[1]._folder(), 1)[0])["base_model.model.lm_head.lora_B.weight"].any()
    second = await step(models[1], await remarks(models[1], (0, 1), (2, 0)))
    assert second["parity/logprob_gap_max"] == 0 < second["parity/tokens"]


async def test_truncated_samples_reach_the_workers_trainers_whole(rig):
    model = await rig.new()
    metrics = await step(model, await remarks(model, (0, 1), (2, 0), top_p=0.8, extra_body={"top_k": 5}))
    assert metrics["parity/logprob_gap_max"] == 0 < metrics["loss/surprisal"] < 2


async def test_supervised_batches_are_shared_out_and_may_leave_a_worker_idle(rig):
    lessons = [
        art.Trajectory(
            messages_and_choices=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
        )
        for text in ("Red.", "Green and blue.", "No.")
    ]
    local, two = [await rig.new(backend) for backend in (rig.local, rig.two)]
    for model in (local, two):
        await model.train_sft(lessons, art.TrainSFTConfig(batch_size=2))
    assert_close(two, local, 1)


async def test_a_group_stays_on_one_worker_and_groups_are_spread(rig):
    model, seats = await rig.new(), {}

    async def note(group):
        trajectory = await rollout(model, "red")  # every group opens alike
        (session,) = capture.current().rollout.sessions.values()
        seats.setdefault(group, set()).add(rig.router._placement.find("", session).member.index)
        return trajectory

    groups = (art.trajectory_group(note(group) for _ in range(3)) for group in range(4))
    for trajectory in itertools.chain(*await art.gather_trajectory_groups(groups)):
        first, second = trajectory._turns()
        assert second.cached_tokens >= len(first.prompt_ids) + len(first.ids) - 1
    assert sorted(map(tuple, seats.values())) == [(0,), (0,), (1,), (1,)]
    assert [member.load for member in rig.pool.members] == [{}, {}]
    await asyncio.sleep(0.2)  # releases are not waited for
    for member in rig.pool.members:
        left = await inside(
            member, lambda worker: (worker.turns.pipeline.sessions.table._held, worker.turns._jobs)
        )
        assert left == ({}, {})


async def test_workers_killed_in_rollouts_and_in_an_update_change_no_bit(rig):
    calm, hit = await rig.new(), await rig.new()
    expected = [await step(calm), await step(calm, updates=2), await step(calm)]
    before = rig.pool.counts.copy()

    # Worker 0 dies holding the claim on a tool turn. Worker 1 dies in a step's second update.
    await kill_when(
        rig.pool.members[0],
        lambda worker: (worker.runtime.engine, "sample"),
        2,
        lambda request, _: request.params.max_tokens == 3,
    )
    found = [await step(hit)]
    assert rig.pool.counts["resent_turns"] > before["resent_turns"]
    await rig.pool.live_workers(patience=600)
    groups = await gather(hit)
    await kill_when(rig.pool.members[1], lambda worker: (worker.runtime.logprob_model, "backward"), 2)
    found += [await step(hit, groups, updates=2), await step(hit)]

    assert rig.pool.counts["workers_lost"] - before["workers_lost"] == 2
    assert rig.pool.counts["repeated_updates"] - before["repeated_updates"] == 1
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True), start=1):
        assert ours | {"sampled/cached_share": 0} == theirs | {"sampled/cached_share": 0}
        assert samples(hit, number) == samples(calm, number)
        assert tensors(hit._folder(), number) == tensors(calm._folder(), number)


async def test_a_bad_share_fails_its_update_and_not_the_next(rig):
    model = await rig.new()
    training = model._training()
    batch = [[((1, 2, 3), (4,))], [((1, 2), (10**7,))]]
    with pytest.raises(ValueError, match="token id outside"):
        await training.learner.prepare([TrainingSample.from_demonstration(x, i) for i, x in enumerate(batch)])
    assert (await step(model, await remarks(model, (0, 1), (1, 0))))["trained/updates"] == 1
    assert (await step(model, await remarks(model, (1, 1))))["trained/updates"] == 0
    assert model._folder().checkpoint(2).version == 1


async def test_a_run_moves_between_backends_and_its_old_steps_are_served(rig, checkpoint, tmp_path):
    async with LocalBackend(path=rig.root / "two", **SIZES) as elsewhere:
        first = await rig.new(elsewhere, "moved")
        for _ in range(2):
            await step(first, await remarks(first, (0, 1)))
        old = [
            await ask(first, name=name, seed=1, logprobs=True) for name in ("moved@1", "moved", checkpoint())
        ]
    model = await rig.new(name="moved")
    new = [await ask(model, name=name, seed=1, logprobs=True) for name in ("moved@1", "moved", checkpoint())]
    assert [x.logprobs for x in new] == [x.logprobs for x in old] and new[0].logprobs != new[1].logprobs
    await step(model, await remarks(model, (0, 1)))
    assert load(tensors(model._folder(), 3)[1])["updates"] == 3
    with pytest.raises(openai.NotFoundError, match="moved@9"):
        await ask(model, name="moved@9")
    assert (await rig.two.export_merged(model, tmp_path / "merged") / "model.safetensors").exists()

    broken = tmp_path / "broken"
    broken.mkdir()
    (broken / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (broken / "adapter_model.safetensors").write_text("no")
    with pytest.raises(ModelError, match=f"cannot read {broken}"):
        await rig.new(initial_adapter=broken)


async def test_the_pipeline_trainer_samples_while_it_trains(rig):
    model = await rig.new()

    async def pair(model, scenario, config):
        return await art.trajectory_group(remark(model, reward, max_tokens=2) for reward in (0, 1))

    options = {"min_batch_size": 2, "learning_rate": 1e-2, "max_steps": 3, "verbose": False}
    await PipelineTrainer(model, rig.two, pair, itertools.count(), None, **options).train()
    rows = [row for row in model._folder().history() if "parity/logprob_gap_max" in row]
    assert [row["trained/updates"] for row in rows] == [1] * 3
    assert {row["parity/logprob_gap_max"] for row in rows if row["parity/tokens"]} == {0}


async def test_one_backend_serves_several_event_loops(rig, checkpoint):
    for steps in (2, 4):
        assert await asyncio.to_thread(asyncio.run, notebook_cell(rig.two, checkpoint())) == steps


async def test_a_survivor_goes_on_alone_and_without_one_every_waiter_fails(rig):
    """Last, since it ends the pool."""
    local, model = await rig.new(rig.local), await rig.new()
    await step(local)
    groups, (first, second) = await gather(model), rig.pool.members
    learner = model._training().learner
    batch = await learner.prepare(
        [TrainingSample.from_demonstration([((1, 2), (3 + i,))], i) for i in range(3)]
    )
    on_two_workers = await learner.logprobs(batch, None)
    rig.pool._needs = {"resources": {"a-node-that-is-gone": 1}}
    rig.runtime.patience = 0.5
    os.kill(await inside(first, lambda _: os.getpid()), signal.SIGKILL)
    await step(model, groups)
    assert tensors(model._folder(), 1) == tensors(local._folder(), 1)
    # The survivor also takes over a batch that was dealt to both.
    torch.testing.assert_close(await learner.logprobs(batch, None), on_two_workers, rtol=0, atol=0)

    # A worker that is alive and silent is lost too.
    groups, pid = await remarks(model, (0, 1)), await inside(second, lambda _: os.getpid())
    os.kill(pid, signal.SIGSTOP)
    rig.pool._timeout = 1
    with pytest.raises(SamplerDeadError, match=r"no worker is left.*did not start"):
        await step(model, groups)
    with pytest.raises(openai.APIStatusError, match="no worker is left"):
        await ask(model)
    assert await model.get_step() == 1
