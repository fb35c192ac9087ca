"""RL steps through the real client, engine and trainer."""

import asyncio
import json
import math
from dataclasses import replace

import openai
import pytest

import art_hipfire as art
from art_hipfire.cli.replay.resample import replay
from art_hipfire.runs.trajectories import read_groups
from hipfire_adapters.sampling import SamplerDeadError
from tests.support import errand
from tests.support.errand import ask, new_backend, new_model, remark, remarks


async def errands(model, members=4):
    return await art.gather_trajectory_groups(
        art.trajectory_group(errand.rollout(model, colour) for _ in range(members))
        for colour in ("red", "blue")
    )


def stored(model, step, split="train"):
    return [
        member for group in read_groups(model._run.trajectories_file(split, step)) for member in group.members
    ]


async def test_a_step_trains_on_the_served_tokens(device, checkpoint, tmp_path):
    async with new_backend(tmp_path, device=device) as backend:
        model = await new_model(backend, checkpoint())
        for step in (1, 2):  # the second samples from an adapter that is not zero
            groups = await errands(model)
            result = await backend.train(model, groups, learning_rate=1e-2)
            metrics = result.metrics
            assert (result.step, metrics["trained/updates"]) == (step, 1)
            assert metrics["parity/logprob_gap_max"] == metrics["history/rebuilt_turns"] == 0
            assert metrics["parity/tokens"] == metrics["trained/tokens"] + metrics["trained/forced_tokens"]
            assert metrics["trained/forced_tokens"] > 0 < metrics["trained/tokens"]
            assert metrics["trained/sequences"] == metrics["trained/trajectories"]
            assert metrics["prefix_tree/compression_ratio"] > 2


async def test_a_logprob_gap_is_measured_and_reported(backend, model):
    (group,) = await remarks(model, [0, 1])
    records = group.trajectories[0]._chosen
    for name, turn in records.items():
        records[name] = replace(turn, logprobs=(turn.logprobs[0] - 0.5, *turn.logprobs[1:]))
    result = await backend.train(model, [group])
    assert result.metrics["parity/logprob_gap_max"] == pytest.approx(0.5)
    assert result.report.endswith("differ from the sampler's by up to 0.5")


async def test_parity_over_no_tokens_is_not_a_measurement(backend, model):
    groups = await remarks(model, [0, 1])
    await backend.train(model, groups, learning_rate=1e-2)
    result = await backend.train(model, groups)
    await model.log(groups, "train", metrics=result.metrics)
    assert (result.metrics["parity/tokens"], f"{result.metrics['parity/logprob_gap_max']:g}") == (0, "nan")
    assert "parity was not measured" in result.report and "differ" not in result.report
    state = json.loads((model._run.checkpoint_folder(2) / "state.json").read_text())
    for stored_metrics in (state["metrics"], model._run.history()[-1]):
        assert stored_metrics.get("parity/logprob_gap_max") is None
    assert math.isnan((await backend.train(model, [])).metrics["sampled/cached_share"])


async def failures():
    async def fail(number):
        raise KeyError(f"no paint {number}")

    return await art.gather_trajectory_groups([art.trajectory_group(map(fail, (1, 2)))], max_exceptions=9)


async def test_a_first_step_with_no_usable_turn_stops_the_run(backend, model):
    silent = [art.TrajectoryGroup([art.Trajectory(reward=0), art.Trajectory(reward=1)])]
    for groups, cause in (
        (await failures(), r"a rollout raised\n.*in fail\n.*KeyError: 'no paint 1'"),
        (await remarks(model, [0, 1], temperature=0), "only turns sampled at temperature 0"),
        (await remarks(model, [math.nan, math.nan]), "the reward nan"),
        (silent, "its own cache"),
    ):
        with pytest.raises(RuntimeError, match=f"(?s)first RL step had no usable.*first cause: .*{cause}"):
            await backend.train(model, groups)
    assert model._run.steps() == [0]


async def test_three_unusable_steps_in_a_row_stop_the_run_across_a_resume(backend, model, tmp_path):
    tied = await remarks(model, [1, 1])
    for groups in (tied, tied, tied, await failures(), await failures(), tied, await failures()):
        await backend.train(model, groups)
    await backend.close()
    await model.register(backend)
    await backend.train(model, await failures())
    with pytest.raises(RuntimeError, match=r"(?s)3 steps in a row .* stays at step 8.*no paint 1"):
        await backend.train(model, await failures())
    assert (await backend.train(model, await remarks(model, [0, 1]))).step == 9


async def test_a_client_built_outside_the_rollouts_is_named_as_the_cause(backend, model):
    async with openai.AsyncOpenAI(base_url=model.inference_base_url, api_key="unused") as client:

        async def rollout(reward):
            await ask(model, client=client)
            return art.Trajectory(reward=reward)

        group = await art.trajectory_group(map(rollout, (0, 1, 2)))
    with pytest.raises(RuntimeError, match="3 requests arrived outside any rollout"):
        await backend.train(model, [group])


async def test_reward_rises(backend, model):
    for _ in range(10):
        groups = await art.gather_trajectory_groups(
            [art.trajectory_group(errand.rollout(model, "blue") for _ in range(12))]
        )
        await model.log(groups, "train")
        await backend.train(model, groups, learning_rate=3e-3)
    success = [row["train/success"] for row in model._run.history()]
    assert success[0] < 0.5 and sum(success[-2:]) / 2 > 0.9, success


async def test_temperatures_mix_and_greedy_turns_are_left_out(backend, model):
    group = await art.trajectory_group(remark(model, t, temperature=t) for t in (0, 0.5, 1, 1.7))
    result = await backend.train(model, [group])
    assert result.metrics["parity/logprob_gap_max"] == 0
    assert (result.metrics["trained/trajectories"], result.metrics["skipped/turns_greedy"]) == (3, 1)
    assert "turns sampled at temperature 0 (1)" in result.report


async def test_reshaped_samples_train_on_the_distribution_that_they_came_from(device, checkpoint, tmp_path):
    options = {
        "temperature": 0.7,
        "top_p": 0.8,
        "presence_penalty": 1.5,
        "stop": list("aeio"),
        "logprobs": True,
    }
    async with new_backend(tmp_path, device=device) as backend:
        model = await new_model(backend, checkpoint())
        groups = await remarks(model, [0, 1], [0, 1], **options, extra_body={"top_k": 20, "min_p": 0.05})
        first = (await backend.train(model, groups, learning_rate=1e-2, kl_penalty_coef=0.1)).metrics
        await model.log(groups, "train", step=1)
        stale = (await backend.train(model, groups, learning_rate=1e-2, updates=2)).metrics
    assert (first["parity/logprob_gap_max"], first["trained/reshaped_turns"]) == (0, 4)
    assert (first["loss/importance_ratio"], first["loss/kl_policy_ref"]) == (1, 0)
    assert first["loss/surprisal"] < math.log(20) < first["loss/entropy"]
    assert stale["trained/updates"] == 2 and 0 < stale["loss/importance_ratio"] != 1

    (turn,) = stored(model, 1)[0].observations
    assert turn.params.min_p == 0.05 and len(turn.kept_counts) == len(turn.ids)
    assert all(0 < count < 20 for count in turn.kept_counts)
    replied = groups[0].trajectories[0].messages_and_choices[-1].logprobs.content
    assert tuple(token.logprob for token in replied) == turn.logprobs < turn.reshaped_logprobs
    assert not (await replay(model._folder(), 1, device)).mismatches


async def test_a_tied_step_advances_and_changes_nothing(backend, model, capsys):
    await backend.train(model, await remarks(model, [0, 1]), learning_rate=1e-2)
    result = await backend.train(model, await remarks(model, [0.1 + 0.2, 0.3, 0.3], [1]), verbose=False)
    assert (result.step, model._run.checkpoint(2).version) == (2, 1)
    assert errand.tensors(model._run, 2) == errand.tensors(model._run, 1)
    assert result.metrics["prefix_tree/tokens"] == result.metrics["parity/tokens"] == 0
    assert math.isnan(result.metrics["prefix_tree/compression_ratio"])
    assert (
        "step 2: the weights did not change; left out: groups whose rewards were all equal (1)"
        in capsys.readouterr().err
    )
    later = await backend.train(model, await remarks(model, [0, 1]))
    assert later.metrics["parity/tokens"] > 0 == later.metrics["trained/off_policy_turns"]


@pytest.mark.parametrize("bad", [None, math.nan, math.inf, "3"])
async def test_a_bad_reward_is_left_out_of_the_baseline(backend, model, bad):
    groups = await remarks(model, [-2, -4, bad])
    result = await backend.train(model, groups, scale_rewards=False)
    await model.log(groups, "train")
    assert result.metrics["skipped/trajectories_bad_reward"] == result.metrics["trained/updates"] == 1
    assert [member.advantage for member in stored(model, 1)] == [1, -1, None]
    assert model._run.history()[-1]["train/reward"] == -3


async def test_advantages_use_the_population_deviation(backend, model):
    groups = await remarks(model, [0, 2, 4])
    result = await backend.train(model, groups)
    await model.log(groups, "train")
    gain = 2 / (math.sqrt(8 / 3) + 1e-6)
    assert [member.advantage for member in stored(model, 1)] == pytest.approx([-gain, 0, gain], rel=1e-12)
    assert result.metrics["skipped/trajectories_at_mean"] == 1


async def test_an_overlong_rollout_ends_alone_and_is_counted(checkpoint, tmp_path):
    async with new_backend(tmp_path, context=128) as backend:
        model = await new_model(backend, checkpoint())
        rollouts = [remark(model, 0), remark(model, 1, max_tokens=500), remark(model, 2, text="\x01" * 500)]
        groups = await art.gather_trajectory_groups([art.trajectory_group(rollouts)])
        metrics = (await backend.train(model, groups)).metrics
    longest = groups[0].trajectories[1].messages_and_choices[-1]
    assert len(longest.prompt_token_ids) + len(longest.token_ids) == 128
    assert (metrics["skipped/rollouts_over_context"], metrics["trained/trajectories"]) == (1, 2)
    assert metrics["outputs/runaway"] == 2


async def test_empty_and_looping_outputs_are_flagged(backend, model):
    end = model._training().service.pipeline.stop_ids[0]
    rollouts = [
        remark(model, 0, logit_bias={end: 100}),
        remark(model, 1, logit_bias={70: 100}, max_tokens=40),
    ]
    group = await art.trajectory_group([*rollouts, remark(model, 2, max_tokens=40)])
    result = await backend.train(model, [group])
    assert result.report.endswith("outputs: empty (1), runaway (2), looping (1)")


async def test_steps_keep_their_weights_and_share_no_cache(backend, model):
    async def probe(name):
        reply = await model.openai_client().chat.completions.create(
            model=name, messages=[{"role": "user", "content": "Hello"}], max_tokens=4, temperature=0
        )
        return [
            entry.logprob for entry in reply.choices[0].logprobs.content
        ], reply.usage.prompt_tokens_details

    seen = [(await probe("errand"))[0]]
    for _ in range(8):  # more than are kept in memory
        await backend.train(model, await remarks(model, [0, 1], max_tokens=2), learning_rate=1e-2)
        logprobs, details = await probe(model.get_inference_name())
        assert logprobs not in seen and details.cached_tokens == 0
        seen.append(logprobs)
    assert [(await probe(f"errand@{step}"))[0] for step in range(9)] == seen
    assert (await probe(model.base_model))[0] == seen[0]
    for name in ("errand@99", "errand@", "errand@../0", "other"):
        with pytest.raises(openai.NotFoundError):
            await probe(name)


async def test_old_samples_and_kl(backend, model):
    groups = await remarks(model, [0, 1, 2, 5])
    first = await backend.train(model, groups, learning_rate=1e-2, kl_penalty_coef=0.1)
    assert first.metrics["loss/kl_policy_ref"] == 0
    again = await backend.train(model, groups, loss_fn="ppo", updates=2, learning_rate=1e-2)
    assert again.metrics["trained/off_policy_turns"] == 3 and again.metrics["loss/importance_ratio"] != 1
    for step, moved in ((None, True), (1, True), (await model.get_step() + 2, False)):
        fresh = await remarks(model, [0, 1])
        result = await backend.train(model, fresh, kl_penalty_coef=0.1, kl_penalty_reference_step=step)
        assert (result.metrics["loss/kl_policy_ref"] != 0) == moved


async def test_two_models_share_the_weights_and_train_only_their_own_turns(backend, model):
    rival = await new_model(backend, model.base_model, "rival")

    async def duel(reward):
        await ask(model), await ask(rival)
        return art.Trajectory(reward=reward)

    metrics = (await backend.train(model, [await art.trajectory_group(map(duel, (0, 1)))])).metrics
    assert (metrics["trained/turns"], metrics["skipped/turns_other_model"]) == (2, 2)
    assert (len(backend._runtimes), await rival.get_step()) == (1, 0)


async def test_what_cannot_be_honoured_is_refused_by_name(backend, model):
    for options, name in (
        ({"kimi_k2_tau": 0.1}, "kimi_k2_tau"),
        ({"loss_fn": "dpo"}, "loss_fn"),
        ({"learning_rate": math.nan}, "learning_rate"),
        ({"loss_fn": "importance_sampling", "epsilon": 0.2}, "epsilon"),
        ({"position": object()}, "position"),
    ):
        with pytest.raises((TypeError, ValueError), match=name):
            await backend.train(model, [], **options)
    with pytest.raises(art.RunError, match="no checkpoint of step 7"):
        await backend.train(model, [], kl_penalty_coef=1, kl_penalty_reference_step=7)
    with pytest.raises(ValueError, match="dropout"):
        art.TrainableModel(name="a", project="b", base_model="c", lora_config={"dropout": 0.1})
    early = art.TrainableModel(name="a", project="b", base_model="c").openai_client()
    with pytest.raises(openai.APIError, match="register"):
        await early.chat.completions.create(model="a", messages=[{"role": "user", "content": "Hi"}])
    assert (await backend.train(model, [], kimi_k2_tau=None, save_checkpoint=True)).step == 1


async def test_a_dead_engine_fails_gathering_and_training(backend, model):
    rollouts = (remark(model, 0, max_tokens=900, logit_bias={70: 100}) for _ in range(12))
    gather = asyncio.create_task(
        art.gather_trajectory_groups([art.trajectory_group(rollouts)], max_exceptions=99)
    )
    engine = backend._runtimes[model.base_model].engine
    while not engine.stats()["running"]:
        await asyncio.sleep(0.01)
    engine.close()
    with pytest.raises(openai.APIError, match="engine was closed"):
        await asyncio.wait_for(gather, 10)
    with pytest.raises(SamplerDeadError):
        await backend.train(model, [])


async def test_internal_config_is_mapped_or_named(checkpoint, tmp_path):
    model = art.TrainableModel(name="old", project="tests", base_model=checkpoint())
    model._internal_config = art.dev.InternalModelConfig(
        init_args=art.dev.InitArgs(max_seq_length=200, load_in_4bit=True), peft_args=art.dev.PeftArgs(r=2)
    )
    async with new_backend(tmp_path, context=None) as backend:
        with pytest.warns(UserWarning, match=r"no effect here: init_args\.load_in_4bit$"):
            await model.register(backend)
        assert backend._runtimes[model.base_model].capabilities.context == 200
    assert json.loads((model._run.checkpoint_folder(0) / "adapter_config.json").read_text())["r"] == 2
