"""One script on each backend. With one engine at the far end, they must sample and learn alike."""

import asyncio
import json
from dataclasses import replace

import openai
import pytest
import torch
from safetensors.torch import load_file

import art_hipfire as art
from art_hipfire.cli.replay.resample import replay
from art_hipfire.experiment import Experiment
from art_hipfire.local import LocalBackend, remote
from art_hipfire.runs.files import RunError
from art_hipfire.tinker import TinkerBackend, connection, learner
from art_hipfire.tinker.datums import as_datum
from art_hipfire.train.flat import flatten, unflatten
from art_hipfire.train.samples import TurnTokens, chain
from hipfire_adapters.sampling import SamplerDeadError
from tests.support.errand import ask, new_backend, new_model, notebook_cell, remarks
from tests.support.remotes import CONTEXT, KEY, FakeSglang, FakeVllm

LORA = {"lora_config": {"rank": 4, "alpha": 32}}
LESSON = [{"role": "user", "content": "Say something."}, {"role": "assistant", "content": "Yes."}]


def on_tinker(rig, path, url=None):
    return TinkerBackend(path=path, base_url=url or rig.url, tinker_api_key=KEY)


async def chat(model, reward):
    """Two turns, the second an extension of the first or, after an edit, a new sequence."""
    trajectory = art.Trajectory(messages_and_choices=[{"role": "user", "content": "Hi."}], reward=reward)
    for edited in (False, reward > 1):
        messages = trajectory.messages()
        if edited:
            messages[0] = {"role": "user", "content": "Ho."}
        choice = await ask(model, messages=messages, max_tokens=2 + int(reward))
        trajectory.messages_and_choices += [choice, {"role": "user", "content": "More."}]
    return trajectory


async def one_step(backend, model, **settings):
    groups = await art.gather_trajectory_groups([art.trajectory_group(chat(model, x) for x in (0, 1, 3))])
    result = await backend.train(model, groups, verbose=False, **{"learning_rate": 1e-3} | settings)
    return [turn.ids for one in groups[0] for turn in one._turns()], result


def tensors(rig, model, step, name="optimizer"):
    folder = model._folder().checkpoint_folder(step)
    if (folder / "tinker.json").exists():
        path = json.loads((folder / "tinker.json").read_text())["state"]
        folder = rig.folder / "default" / path.removeprefix("tinker://").replace(":train:", "-")
    return load_file(folder / f"{name}.safetensors")


async def test_tinker_takes_the_local_backends_steps(rig, tmp_path):
    plans = [
        {},
        {"loss_fn": "ppo", "updates": 2, "kl_penalty_coef": 0.5},
        {"loss_fn": "importance_sampling", "importance_sampling_level": "sequence", "updates": 2},
        {"aggregation": 8, "discount": 0.5, "adam_beta1": 0.5, "max_grad_norm": None},
        {"loss_fn": lambda x: art.ppo_loss(x) + (x.logprobs - x.reference_logprobs) ** 2, "updates": 2},
    ]
    async with new_backend(tmp_path / "a", dtype="float32") as here, on_tinker(rig, tmp_path / "b") as there:
        models = [await new_model(backend, rig.model, **LORA) for backend in (here, there)]
        for model in models:
            await model.train_sft([art.Trajectory(messages_and_choices=LESSON)], verbose=False)
        for settings in plans:
            (ids, want), (same, got) = [await one_step(m._backend, m, **settings) for m in models]
            assert same == ids
            assert got.metrics["parity/logprob_gap_max"] == 0 < got.metrics["parity/tokens"]
            assert got.metrics["trained/sequences"] > 3
            assert got.metrics["prefix_tree/compression_ratio"] == 1
            for key in got.metrics.keys() - {"prefix_tree/compression_ratio"}:
                if key.startswith(("time/", "throughput/")):
                    continue
                assert got.metrics[key] == pytest.approx(want.metrics[key], rel=2e-3, abs=1e-4), key
            own, other = (tensors(rig, model, got.step) for model in models)
            for key in (key for key in own if key.startswith("mean.")):
                assert (own[key] - other[key]).norm() <= 1e-2 * own[key].norm(), key


async def test_on_tinker_a_faulty_loss_or_a_wish_for_entropy_changes_nothing(rig, tmp_path):
    async with on_tinker(rig, tmp_path / "a") as clean, on_tinker(rig, tmp_path / "b") as backend:
        twin, model = [await new_model(one, rig.model) for one in (clean, backend)]
        await one_step(clean, twin)
        groups = await art.gather_trajectory_groups([art.trajectory_group(chat(model, x) for x in (0, 1, 3))])
        for settings, message in [
            ({"entropy_coef": 0.1}, "TinkerBackend cannot honour entropy_coef"),
            ({"loss_fn": lambda x: x.entropy}, "entropy was not given, and TinkerBackend"),
            ({"loss_fn": lambda x: x.logprobs.sum()}, "a loss for each token"),
            ({"loss_fn": lambda x: 1 / 0}, "ZeroDivisionError"),
        ]:
            with pytest.raises((ValueError, RuntimeError), match=message):
                await backend.train(model, groups, **settings)
        for loss_fn in (lambda x: x.logprobs + torch.nan, lambda x: x.log_ratio.abs().sqrt()):
            result = await backend.train(model, groups, loss_fn=loss_fn)
            assert result.metrics["skipped/updates_not_finite"] == 1
        result = await backend.train(model, groups, learning_rate=1e-3)
        assert result.step == 3 and "loss/entropy" not in result.metrics
        want, got = tensors(rig, twin, 1), tensors(rig, model, 3)
        assert all(torch.equal(want[key], got[key]) for key in want)


@pytest.mark.parametrize("targets", [["lm_head"], ["all-linear", "lm_head"]])
async def test_tinker_trains_the_lm_head_as_the_local_backend_does(rig, targets, tmp_path):
    lora = LORA["lora_config"] | {"target_modules": targets}
    async with new_backend(tmp_path / "a", dtype="float32") as here, on_tinker(rig, tmp_path / "b") as there:
        models = [await new_model(backend, rig.model, lora_config=lora) for backend in (here, there)]
        for model in models:
            await model._backend.train(model, await remarks(model, [0, 1]), verbose=False)
        own, other = (tensors(rig, model, 1) for model in models)
    key = "mean.lm_head.lora_B.weight"
    assert own.keys() == other.keys() and (own[key] - other[key]).norm() < 1e-2 * own[key].norm()


async def test_a_resumed_or_failed_run_on_tinker_continues_to_the_bit(rig, tmp_path, monkeypatch):
    async with on_tinker(rig, tmp_path / "whole") as backend:
        whole = await new_model(backend, rig.model)
        for _ in range(2):
            await one_step(backend, whole)
    async with on_tinker(rig, tmp_path / "cut") as backend:
        await one_step(backend, await new_model(backend, rig.model))
    async with on_tinker(rig, tmp_path / "cut", rig.serve()) as backend:
        model = await new_model(backend, rig.model)
        groups = await art.gather_trajectory_groups([art.trajectory_group(chat(model, x) for x in (0, 1, 3))])
        with monkeypatch.context() as patch, pytest.raises(RunError, match="disk is full"):
            patch.setattr(learner, "write_json", _full_disk)  # after the service has made its update
            await backend.train(model, groups, learning_rate=1e-3)
        await backend.train(model, groups, learning_rate=1e-3)
        want, got = tensors(rig, whole, 2, "adapter_model"), tensors(rig, model, 2, "adapter_model")
        assert all(torch.equal(want[key], got[key]) for key in want)

        old, new = [await ask(model, name=name, seed=1, logprobs=True) for name in ("errand@0", "errand")]
        base = await ask(model, name=rig.model, seed=1, logprobs=True)
        assert old.logprobs == base.logprobs != new.logprobs
        with pytest.raises(openai.NotFoundError, match="no checkpoint of step 9"):
            await ask(model, name="errand@9")
        assert tensors(rig, model, 1)
        gone = json.loads((model._folder().checkpoint_folder(1) / "tinker.json").read_text())["sampler"]
        await model.delete_checkpoints()
    assert not list(rig.folder.glob(f"*/*/*/{gone.rpartition('/')[2]}"))
    assert tensors(rig, model, 2)


async def test_weights_whose_checkpoint_was_deleted_while_the_run_was_closed_go_at_its_resume(rig, tmp_path):
    async with on_tinker(rig, tmp_path) as backend:
        model = await new_model(backend, rig.model)
        await backend.train(model, await remarks(model, [0, 1], max_tokens=2), verbose=False)
    paths = json.loads((model._folder().checkpoint_folder(0) / "tinker.json").read_text())
    pattern = f"*/*/*/{paths['sampler'].rpartition('/')[2]}"
    await model.delete_checkpoints()
    assert len(list(rig.folder.glob(pattern))) == 2  # the state and the sampler's weights
    async with on_tinker(rig, tmp_path) as backend:
        await model.register(backend)
    assert not list(rig.folder.glob(pattern)) and not list(model._folder().deleted_folder.iterdir())
    assert tensors(rig, model, 1)


def test_one_backend_serves_several_event_loops(rig, tmp_path):
    backend = on_tinker(rig, tmp_path)
    try:
        assert [asyncio.run(notebook_cell(backend, rig.model)) for _ in range(2)] == [2, 4]
    finally:
        asyncio.run(backend.close())


async def test_a_step_without_an_update_does_not_save_a_failed_one(rig, tmp_path, monkeypatch):
    async with on_tinker(rig, tmp_path) as backend:
        model = await new_model(backend, rig.model)
        with monkeypatch.context() as patch, pytest.raises(RunError, match="disk is full"):
            patch.setattr(learner, "write_json", _full_disk)
            await backend.train(model, await remarks(model, [0, 1]), learning_rate=1e-3)
        result = await backend.train(model, await remarks(model, [1, 1]))
        want, got = (tensors(rig, model, step, "adapter_model") for step in (0, result.step))
    assert result.step == 1 and all(torch.equal(want[key], got[key]) for key in want)


async def test_a_sample_that_fills_the_context_can_be_scored_for_the_kl_penalty(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(rig.engine, "capabilities", replace(rig.engine.capabilities, context=40))
    async with on_tinker(rig, tmp_path) as backend:
        model = await new_model(backend, rig.model)

        async def ramble(reward):
            question = {"role": "user", "content": "Hi."}
            choice = await ask(model, messages=[question], max_tokens=40)
            assert choice.finish_reason == "length"
            return art.Trajectory(messages_and_choices=[question, choice], reward=reward)

        groups = await art.gather_trajectory_groups([art.trajectory_group(map(ramble, (0, 1)))])
        result = await backend.train(model, groups, kl_penalty_coef=0.1)
    assert result.metrics["loss/kl_policy_ref"] == 0 < result.metrics["trained/updates"]


async def test_each_backend_follows_the_variables_of_its_own_time(rig, tmp_path, monkeypatch):
    for key in ("tml-a", "tml-b"):
        monkeypatch.setenv("TINKER_BASE_URL", rig.serve(api_keys=[key]))
        monkeypatch.setenv("TINKER_API_KEY", key)
        async with TinkerBackend(path=tmp_path / key) as backend:
            model = await new_model(backend, rig.model)
            assert await model.get_step() == 0


def _full_disk(*_):
    raise OSError("the disk is full")


async def test_a_service_that_goes_away_fails_every_waiter(rig, tmp_path, monkeypatch):
    url = rig.serve()
    async with on_tinker(rig, tmp_path, url) as backend:
        model = await new_model(backend, rig.model)
        groups = await remarks(model, [0, 1])
        monkeypatch.setattr(connection, "_CHECK_SECONDS", 0.1)
        monkeypatch.setattr(connection, "_LOST_SECONDS", 0.1)
        monkeypatch.setattr(connection, "_CLOSE_SECONDS", 0.1)
        await asyncio.to_thread(rig.stop, url)
        waits = (ask(model), backend.train(model, groups))
        sampling, training = await asyncio.gather(*waits, return_exceptions=True)
        assert sampling.code == "sampler_dead"
        assert isinstance(training, SamplerDeadError) and url in str(training)
        assert await model.get_step() == 0
    async with on_tinker(rig, tmp_path, url) as backend:
        with pytest.raises(ConnectionError, match="no Tinker service answers"):
            await new_model(backend, rig.model)


async def test_what_tinker_cannot_do_is_refused_or_warned_of(rig, tmp_path):
    async with on_tinker(rig, tmp_path) as backend:
        with pytest.raises(ValueError, match="has no other/model"):
            await new_model(backend, "other/model")
        with pytest.raises(ValueError, match="target_modules"):
            await new_model(backend, rig.model, lora_config={"target_modules": ["q_proj"]})
        with pytest.warns(UserWarning, match="always 32, not 8"):
            model = await new_model(backend, rig.model, lora_config={"alpha": 8})
        with pytest.raises(openai.BadRequestError, match="temperature must be 0 or 1"):
            await ask(model, temperature=0.7)
    with pytest.raises(RunError, match="trained on Tinker"):
        await replay(model._folder(), 0)


def test_forked_turns_train_each_sampled_token_once():
    turns = [((1, 2), (3,)), ((1, 2, 3, 4), (5, 6)), ((1, 2, 3, 7), (8,)), ((1, 2, 3, 4, 5, 6, 9), (10,))]
    flats = flatten(chain(TurnTokens(*turn) for turn in turns))
    assert flats == flatten(TurnTokens(*turn) for turn in turns)
    assert [flat.tokens for flat in flats] == [(1, 2, 3, 7, 8), (1, 2, 3, 4, 5, 6, 9, 10)]
    assert unflatten([flats], [torch.tensor(flat.tokens[1:]) for flat in flats])[0].tolist() == [
        3,
        5,
        6,
        8,
        10,
    ]
    weights = [
        as_datum(flat, {"weights": torch.arange(1.0, 6)}).loss_fn_inputs["weights"].data for flat in flats
    ]
    assert weights == [[0, 0, 0, 4], [0, 1, 0, 2, 3, 0, 5]]


@pytest.mark.parametrize(("name", "kind"), [("vllm", FakeVllm), ("sglang", FakeSglang)])
async def test_each_version_is_loaded_into_the_remote_engine_once(rig, tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr(remote, "_KEPT_VERSIONS", 2)
    fake = kind(rig)
    flags = ["--model", rig.model, "--path", str(tmp_path), "--dtype", "float32"]
    flags += ["--sampler", name, "--sampler-url", fake.url]
    async with Experiment.parse(flags).open_backend() as backend:
        model = await new_model(backend, rig.model)
        for _ in range(3):
            _, result = await one_step(backend, model)
            # The fake has only the files, so a gap of 0 shows that it sampled from this very version.
            assert result.metrics["parity/logprob_gap_max"] == 0 < result.metrics["parity/tokens"]
            assert result.metrics["trained/off_policy_turns"] == 0
        assert [loaded[:11] for loaded in fake.loads] == ["errand-0000", "errand-0001", "errand-0002"]
        assert list(fake.adapters) == fake.loads[1:]
        old, base = [await ask(model, name=x, seed=1, logprobs=True) for x in ("errand@0", rig.model)]
        assert old.logprobs == base.logprobs
        assert model._backend._runtimes[rig.model].capabilities.context == CONTEXT - 6 * (name == "sglang")
    assert not fake.adapters


def test_flags_choose_the_backend_and_refuse_what_it_would_ignore(capsys):
    assert isinstance(Experiment.parse(["--model", "m", "--backend", "tinker"]).open_backend(), TinkerBackend)
    for flags, message in [
        (["--backend", "tinker", "--slots", "4"], "--slots has no meaning"),
        (["--sampler", "vllm"], "go together"),
    ]:
        with pytest.raises(SystemExit):
            Experiment.parse(["--model", "m", *flags])
        assert message in capsys.readouterr().err
    with pytest.raises(ValueError, match="go together"):
        LocalBackend(sampler="vllm")


async def test_a_model_file_is_not_trained_on_what_another_service_samples(quantized, tmp_path):
    async with LocalBackend(path=tmp_path, sampler="vllm", sampler_url="http://127.0.0.1:9") as backend:
        with pytest.raises(ValueError, match="vllm cannot read the model file"):
            await new_model(backend, str(quantized()[1]))
