"""A user's rewards for turns, advantages and loss, from the rollout to the loss and the stored run."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import tinker
import torch

import art_hipfire as art
from art_hipfire.pipeline_trainer import PipelineTrainer
from art_hipfire.runs.trajectories import read_groups
from art_hipfire.viewer import rollouts, tokens
from tests.support.errand import ask, new_backend, new_model, remarks, tensors

LESSON = [{"role": "user", "content": "Say something."}, {"role": "assistant", "content": "Yes."}]


async def talk(model, turn_rewards, trajectory=None, seed=1, **fields):
    """A turn for each reward, as choices. With the seed 1, none stops before its second token."""
    trajectory = trajectory or art.Trajectory(**fields)
    for reward in turn_rewards:
        trajectory.messages_and_choices.append(await ask(model, max_tokens=2, seed=seed))
        trajectory.reward_turn(reward)
    return trajectory


async def captured_talk(model, turn_rewards, **fields):
    with art.Trajectory(**fields) as trajectory:
        for reward in turn_rewards:
            await ask(model, max_tokens=2, seed=1)
            trajectory.reward_turn(reward)
    return trajectory


async def group_of(*members):
    (group,) = await art.gather_trajectory_groups([art.trajectory_group(members)], pbar_desc=None)
    return group


async def train(model, *groups, **settings):
    return await model._backend.train(model, groups, verbose=False, **settings)


async def advantages_seen(model, *groups, **settings):
    """What a loss is given for each trained trajectory, and the step's metrics."""
    seen = []

    def loss_fn(inputs):
        if not inputs.logprobs.requires_grad:  # the call for the metric, which comes in the samples' order
            seen.append(inputs.advantages.tolist())
        return art.cispo_loss(inputs)

    result = await train(model, *groups, loss_fn=loss_fn, learning_rate=0, **settings)
    return seen, result.metrics


def each_twice(*rows):
    return [pytest.approx(np.repeat(row, 2).tolist(), abs=1e-5) for row in rows]


@pytest.mark.parametrize("rollout", [talk, captured_talk])
async def test_a_turns_advantage_is_its_discounted_return_less_the_groups(new, rollout):
    model = await new()
    group = await group_of(rollout(model, [1, 0, 2], reward=4), rollout(model, [3], reward=1))
    # At a discount of a half, the returns are 2.5, 3 and 6, against 4 and then the final reward 1.
    raw = ([-0.75, 1.0, 2.5], [0.75])
    seen, _ = await advantages_seen(model, group, discount=0.5, scale_rewards=False, normalize_batch=False)
    assert seen == each_twice(*raw)
    deviation = math.sqrt(((0.75**2 + 1 + 2.5**2) / 3 + 0.75**2) / 2)
    seen, _ = await advantages_seen(model, group, discount=0.5, normalize_batch=False)
    assert seen == each_twice(*(np.array(row) / deviation for row in raw))


async def test_a_reward_on_the_last_turn_of_equal_episodes_is_the_final_reward(new):
    model = await new()
    by_turn = await group_of(*(talk(model, [0, reward]) for reward in (0, 1, 5)))
    final = await group_of(*(talk(model, [0, 0], reward=reward) for reward in (0, 1, 5)))
    tied = await group_of(*(talk(model, [1, 2]) for _ in range(2)))
    seen, metrics = await advantages_seen(model, by_turn, final, tied)
    assert seen[:3] == [pytest.approx(row) for row in seen[3:]] and metrics["skipped/groups_tied"] == 1


async def test_turn_rewards_stay_with_their_turns(new):
    model = await new()
    attempts = iter([ValueError, None])

    async def retried():
        @art.retry(max_attempts=2, delay=0)
        async def attempt():
            await ask(model)
            trajectory.reward_turn(1)
            if error := next(attempts):
                raise error

        with art.Trajectory() as trajectory:
            await attempt()
            await ask(model)
        return trajectory

    async def branched():
        trajectory = art.Trajectory(additional_histories=[art.History()])
        await talk(model, [1], trajectory)
        await talk(model, [2], trajectory.additional_histories[0])
        await talk(model, [3], trajectory)
        foreign = SimpleNamespace(message={"role": "assistant"}, finish_reason="stop")
        trajectory.messages_and_choices.append(foreign)
        trajectory.reward_turn(0.5)
        return trajectory

    group = await group_of(retried(), branched())
    assert [trajectory._rewards_by_turn() for trajectory in group] == [[1, 0], [1, 3.5, 2]]
    with pytest.raises(RuntimeError, match="no turn to reward"):
        art.Trajectory().reward_turn(1)


async def test_given_advantages_reach_the_loss_as_they_are(new):
    class Episode(art.Trajectory):
        turns: int = 2

    model = await new()
    given = [0.5, [2, -1], [[1, 2], 3], [4, 3, 2, 1], 0.0]
    groups = [await group_of(talk(model, [0, 0], Episode(advantage=own, reward=math.nan))) for own in given]
    expected = [[0.5] * 4, [2, 2, -1, -1], [1, 2, 3, 3], [4, 3, 2, 1]]
    seen, metrics = await advantages_seen(model, *groups)
    assert seen == expected and metrics["skipped/groups_tied"] == 1
    assert (await advantages_seen(model, *groups, keep_tied=True))[0] == [*expected, [0] * 4]
    assert (await advantages_seen(model, groups[0], normalize_batch=True))[0] == [[1] * 4]

    group = await group_of(*(talk(model, [0, 0]) for _ in range(3)), talk(model, [0], advantage=7))
    returned = [np.float32(0.5), torch.tensor([2, -1]), [np.array([1, 2]), 3]]
    seen, _ = await advantages_seen(model, group, advantage_fn=lambda _: returned)
    assert seen == [*expected[:3], [7, 7]]


async def test_a_turn_that_is_not_trained_keeps_its_place(new):
    model = await new()
    trajectory = art.Trajectory(advantage=[1, 2, 3])
    for temperature in (1, 0, 1):
        trajectory.messages_and_choices.append(
            await ask(model, max_tokens=2, temperature=temperature, seed=1)
        )
    assert (await advantages_seen(model, art.TrajectoryGroup([trajectory])))[0] == [[1, 1, 3, 3]]
    assert len(trajectory.sampled_turns()) == 3


async def test_what_was_given_survives_json_the_disk_and_the_viewer(new):
    model = await new()
    members = [await talk(model, [1, 2], reward=4), await talk(model, [0, 0])]
    members.append(await talk(model, [0, 0], advantage=[[3, -1], -1]))
    group = art.TrajectoryGroup.model_validate_json(art.TrajectoryGroup(members).model_dump_json())
    result = await train(model, group, scale_rewards=False)
    group.trajectories[1].teacher_context = "Hint"
    await model.log([group], split="train", metrics=result.metrics, step=result.step)

    run = model._folder()
    (stored,) = read_groups(run.trajectories_file("train", 1))
    fields = [(x.reward, x.turn_rewards, x.given_advantage, x.turn_advantages) for x in stored.members]
    given = [[3, -1], -1]
    assert fields == [(4, [1, 2], None, [3.5, 3]), (0, None, None, [-3.5, -3]), (0, None, given, given)]
    assert stored.members[1].teacher_context == "Hint"
    assert run.history()[-1]["train/reward"] == pytest.approx(7 / 3)
    shown = rollouts.describe_rollout(run, 1, "train", 0, 0)
    assert (shown["reward"], shown["advantage"]) == (7, 3.25)
    assert [(turn["reward"], turn["advantage"]) for turn in shown["turns"]] == [(1, 3.5), (2, 3)]
    assert stored.members[2].advantage == 0  # its mean, and yet it was trained
    assert all(turn["trained"] for turn in tokens.read(run, 1, stored.members[2], None)["turns"])


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"advantage": 1.0}, {}),
        ({}, {"advantage_fn": lambda group: [1.0] * len(group)}),
        ({}, {"keep_tied": True, "entropy_coef": 0.1}),
    ],
)
async def test_the_pipeline_finds_a_group_of_one_useful(new, fields, settings):
    model = await new()

    def rollout_fn(model, scenario, config):
        return art.trajectory_group([talk(model, [0], **fields)])

    options = {"min_batch_size": 1, "verbose": False}
    await PipelineTrainer(model, model._backend, rollout_fn, range(2), None, **options, **settings).train()
    assert [row["trained/updates"] for row in model._folder().history()] == [1, 1]


async def test_a_mistake_is_an_error_that_leaves_the_run_whole(new):
    mistakes = [
        (
            {"loss_fn": lambda x: x.logprobs.mean()},
            ValueError,
            r"each token, of the shape \[\d\], not the shape",
        ),
        ({"loss_fn": lambda x: x.logprobs[:, None]}, ValueError, r"not the shape \[\d, 1\]"),
        ({"loss_fn": lambda x: None}, ValueError, "not NoneType"),
        ({"loss_fn": lambda x: 1 / 0}, RuntimeError, r"<lambda> raised ZeroDivisionError.*objective\.py:\d+"),
        ({"loss_fn": art.ppo_loss, "epsilon": 0.1}, ValueError, "pass them to art.ppo_loss"),
        ({"loss_fn": talk}, ValueError, "not an async one"),
        ({"advantage_fn": lambda group: 1 / 0}, ZeroDivisionError, "division"),
        ({"advantage_fn": lambda group: [1.0]}, ValueError, "for a group of 2"),
        ({"advantage_fn": lambda group: None}, ValueError, "None in place of a number"),
        ({"advantage_fn": lambda group: [[1] * 99, 1]}, ValueError, "99 values, for 1 turns"),
        ({"advantage_fn": lambda group: [[[1] * 99], 1]}, ValueError, "for turn 0"),
        ({"advantage_fn": lambda group: [math.nan] * 2}, RuntimeError, "advantage is not finite"),
        ({"advantage_fn": len, "discount": 0.5}, ValueError, "takes no discount"),
        ({"aggregation": 0}, ValueError, "aggregation"),
        ({"adam_beta2": 1}, ValueError, "adam_beta2"),
    ]
    model = await new()
    twin = await new()
    groups = await remarks(model, [0, 1], seed=1) + await remarks(twin, [0, 1], seed=1)
    for settings, kind, message in mistakes:
        with pytest.raises(kind, match=message):
            await train(model, groups[0], **settings)
    for one, group in zip((model, twin), groups, strict=True):
        assert (await train(one, group, loss_fn=lambda x: -x.logprobs)).step == 1
    assert tensors(model._folder(), 1) == tensors(twin._folder(), 1) != tensors(twin._folder(), 0)


async def test_what_is_not_finite_or_does_not_fit_is_counted(new):
    model = await new()
    group = await group_of(*(talk(model, [reward]) for reward in (0, 1, math.nan, 0, 0, 0)))
    group.trajectories[3].turn_rewards = [1, 1]
    group.trajectories[4].advantage = [1, 2, 3]
    group.trajectories[5].advantage = math.inf
    # The second has a finite gradient, and the third a finite value.
    for loss_fn in (
        lambda x: x.logprobs.log(),
        lambda x: x.logprobs + math.nan,
        lambda x: x.log_ratio.sqrt(),
    ):
        result = await train(model, group, loss_fn=loss_fn)
        skipped = {
            key: count for key, count in result.metrics.items() if key.startswith("skipped/") and count
        }
        assert skipped == {
            "skipped/updates_not_finite": 1,
            "skipped/trajectories_bad_reward": 2,
            "skipped/trajectories_bad_advantage": 2,
        }
        assert tensors(model._folder(), result.step) == tensors(model._folder(), 0)
    assert "no gradient" in (await train(model, group, loss_fn=lambda x: x.sampled_logprobs)).report


async def test_a_resumed_run_equals_an_unbroken_one(checkpoint, tmp_path, device):
    def loss_fn(x):
        return art.ppo_loss(x) + (x.logprobs - x.reference_logprobs) ** 2

    async def run(path, steps):
        async with new_backend(path, device=device) as backend:
            model = await new_model(backend, checkpoint("qwen3"))
            for _ in range(steps):
                group = await group_of(talk(model, [1, 0], seed=None), talk(model, [0, 2, 1], seed=None))
                options = {"discount": 0.9, "entropy_coef": 0.1, "adam_beta1": 0.5, "learning_rate": 1e-2}
                result = await train(model, group, loss_fn=loss_fn, kl_penalty_reference_step=0, **options)
                assert (result.metrics["trained/updates"], result.metrics["parity/logprob_gap_max"]) == (1, 0)
            assert model._folder().state(result.step)["settings"]["loss_fn"] == "loss_fn"
            return tensors(model._folder(), result.step)

    first = await run(tmp_path / "cut", 1)
    assert first != await run(tmp_path / "cut", 1) == await run(tmp_path / "whole", 2)


async def test_arts_names_for_the_optimizer_and_for_scaling(new):
    def recorded(result):
        return model._folder().state(result.step)["settings"].items()

    model = await new(_internal_config={"trainer_args": {"weight_decay": 0.3, "adam_beta1": 0.5}})
    config = art.TrainSFTConfig(adam_beta1=0.6)
    result = await model.train_sft([art.Trajectory(messages_and_choices=LESSON)], config, verbose=False)
    assert recorded(result) >= {"weight_decay": 0.3, "adam_beta1": 0.6}.items()
    result = await train(model, adam_beta1=0.7, normalize_advantages=False)
    assert recorded(result) >= {"weight_decay": 0.3, "adam_beta1": 0.7, "scale_rewards": False}.items()
    adam = tinker.AdamParams(learning_rate=0.5, beta2=0.8)
    expected = {"learning_rate": 0.5, "adam_beta2": 0.8, "adam_epsilon": 1e-12, "max_grad_norm": None}
    assert recorded(await train(model, adam_params=adam)) >= expected.items()
    with pytest.raises(ValueError, match="adam_params sets it"):
        await train(model, adam_params=adam, learning_rate=0.1)


async def test_a_rollout_sees_its_own_choices_turns(new):
    model = await new()

    async def rollout():
        trajectory = await talk(model, [0, 0])
        trajectory.reward = sum(len(turn.ids) for turn in trajectory.sampled_turns())
        return trajectory

    assert (await group_of(rollout())).trajectories[0].reward == 4
    with pytest.raises(RuntimeError, match="outside any gather"):
        await rollout()

    # Training looks the choices up, and one that it cannot find is left out.
    trajectory = await talk(model, [0, 0])
    trajectory.messages_and_choices[0].hipfire["observation"] = "obs_forgotten"
    options = {"advantage_fn": lambda group: [len(one.sampled_turns()) for one in group]}
    assert (await advantages_seen(model, art.TrajectoryGroup([trajectory]), **options))[0] == [[1, 1]]


async def test_rewarding_a_turn_leaves_the_given_rewards_alone(new):
    original = await talk(await new(), [1, 0])
    for given in (original.turn_rewards, np.array([1.0]), (1,)):
        copy = original.model_copy(update={"turn_rewards": given})  # as the judge copies
        copy.reward_turn(2)
        assert (copy.turn_rewards, original.turn_rewards) == ([1, 2], [1, 0])
