"""One seed gives one run, however it is timed, stopped or killed."""

import asyncio
import errno
import os
import resource
import signal
from pathlib import Path

import pytest

import art_hipfire as art
from art_hipfire.models.formats import source
from art_hipfire.runs.folder import Run
from art_hipfire.runs.writer import RunWriter
from tests.support import errand
from tests.support.errand import ask, new_backend, new_model, remarks

STEPS = 5


def outcome(run):
    return [errand.tensors(run, step) for step in range(STEPS + 1)]


def sampled(run, step):
    return [(turn.prompt_ids, turn.ids, turn.logprobs, turn.message) for turn in errand.turns(run, step)]


def rewards(run):
    keys = ("step", "train/reward", "train/completion_tokens", "trained/tokens")
    return [[row[key] for key in keys] for row in run.history() if "train/reward" in row]


@pytest.fixture(scope="module")
def unbroken(checkpoint, tmp_path_factory):
    return asyncio.run(errand.train(checkpoint(), tmp_path_factory.mktemp("unbroken"), STEPS))


async def test_one_seed_gives_one_run_though_tools_answer_late(checkpoint, tmp_path, unbroken):
    again = await errand.train(checkpoint(), tmp_path, STEPS, name="again", delay=0.05)
    assert outcome(again) == outcome(unbroken)
    assert all(sampled(again, step) == sampled(unbroken, step) for step in range(1, STEPS + 1))
    assert [again.checkpoint(step).version for step in again.steps()] == [0, 1, 1, 3, 4, 5]
    other = await errand.train(checkpoint(), tmp_path, 1, name="other", seed=1)
    assert sampled(other, 1) != sampled(unbroken, 1)


@pytest.mark.parametrize(
    ("groups", "text", "options"),
    [(2, "Go.", {"split": "val"}), (2, "Go.", {"pbar_desc": "val"}), (1, "Go.", {}), (2, "Held out.", {})],
)
async def test_a_validation_that_a_resume_skips_moves_no_training_seed(backend, model, groups, text, options):
    async def gather(model, groups=2, text="Go.", **options):
        rollouts = (art.trajectory_group([errand.remark(model, 0, text=text)]) for _ in range(groups))
        found = await art.gather_trajectory_groups(rollouts, **options)
        return [group.trajectories[0].messages_and_choices[-1].token_ids for group in found]

    await gather(model, groups, text, **options)
    assert await gather(model) == await gather(await new_model(backend, model.base_model, "resumed"))


async def test_stopping_after_a_tie_and_at_an_epochs_end(checkpoint, tmp_path, unbroken):
    for steps in (2, 3, STEPS):
        run = await errand.train(checkpoint(), tmp_path, steps)
    assert outcome(run) == outcome(unbroken)


@pytest.mark.slow
def test_sigkill_in_the_middle_of_saves(checkpoint, tmp_path, unbroken):
    run = Run.at(tmp_path, "tests", "errand")
    for writes in (2, 17, 18):  # a checkpoint takes 14
        assert errand.in_process(checkpoint(), tmp_path, STEPS, writes=writes) == -signal.SIGKILL
        assert list(run.folder.glob("checkpoints/.staging-*"))
    assert run.steps()
    assert errand.in_process(checkpoint(), tmp_path, STEPS) == 0
    assert outcome(run) == outcome(unbroken)
    assert not list(run.folder.rglob(".staging-*"))
    assert rewards(run) == rewards(unbroken)


async def test_a_step_that_was_saved_but_not_logged_is_logged_on_resume(checkpoint, tmp_path, unbroken):
    def stop(*arguments):
        raise InterruptedError

    for steps, write in ((1, "log_trajectories"), (2, "log")):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(RunWriter, write, stop)
            await errand.train(checkpoint(), tmp_path, steps)
        for _ in range(2):
            run = await errand.train(checkpoint(), tmp_path, steps)
        assert rewards(run) == rewards(unbroken)[:steps]
        assert sampled(run, steps) == sampled(unbroken, steps)


async def test_groups_that_were_logged_before_training_are_not_stored_again_on_resume(backend, model):
    groups = await remarks(model, [0, 1], max_tokens=2)
    await model.log(groups, "train")
    await backend.train(model, groups)
    await backend.close()
    await model.register(backend)
    assert model._run.logged_steps() == {0}
    rows = [(row["step"], "train/reward" in row, "loss/train" in row) for row in model._run.history()]
    assert rows == [(0, True, False), (1, False, True)]


@pytest.mark.parametrize("share", [0.5, 1.5], ids=["in the adapter", "in the optimizer"])
async def test_a_full_disk_is_a_clear_error_and_loses_nothing(backend, model, share):
    twin = await new_model(backend, model.base_model, "twin")
    groups, before = await remarks(model, [0, 1]), errand.tensors(model._run, 0)
    greedy = (await ask(model, temperature=0)).logprobs
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(before[0])), limits[1]))
    try:
        with pytest.raises(art.RunError, match=r"could not write .*checkpoints/0001: .*File too large"):
            await backend.train(model, groups, learning_rate=1e-2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in model._run.folder.glob("checkpoints/*")] == ["0000"]
    assert errand.tensors(model._run, 0) == before
    assert (await ask(model, temperature=0)).logprobs == greedy
    await backend.train(model, groups, learning_rate=1e-2)
    await backend.train(twin, await remarks(twin, [0, 1]), learning_rate=1e-2)
    assert errand.tensors(model._run, 1) == errand.tensors(twin._run, 1)


@pytest.mark.parametrize("file", ["optimizer.safetensors", "groups.parquet"])
async def test_a_step_is_not_kept_unless_its_weights_and_rollouts_reach_the_disk(
    backend, model, monkeypatch, file
):
    """The system reports a lost write only once, so no sync's error may be dropped."""
    groups = await remarks(model, [0, 1], max_tokens=2)
    open_file, fsync = os.open, os.fsync
    names = {}  # Noted at opening: a search of the run would race with the thread that renames its folders.

    def note_name(path, *args, **options):
        descriptor = open_file(path, *args, **options)
        names[descriptor] = Path(path).name
        return descriptor

    def fail_once(descriptor):
        if names.get(descriptor) == file:
            monkeypatch.undo()
            raise OSError(errno.EIO, "lost")
        fsync(descriptor)

    monkeypatch.setattr(os, "open", note_name)
    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(art.RunError, match="lost"):
        await backend.train(model, groups)
    assert model._run.steps() == [0] and await model.get_step() == 0


async def test_a_step_is_published_as_it_was_stored(backend, model):
    position = {"seen": (1, 2)}
    result = await backend.train(model, await remarks(model, [0, 1], max_tokens=2), position=position)
    position.clear()
    assert backend._training(model).checkpoint == model._run.checkpoint(1, optimizer=True)
    modes = {path.stat().st_mode for path in Path(result.checkpoint_path).glob("adapter_*")}
    assert len(modes) == 1


async def test_a_run_has_one_writer(model, backend, tmp_path):
    async with new_backend(tmp_path) as second:
        with pytest.raises(art.RunError, match="open in another backend or process"):
            await new_model(second, model.base_model)
        await backend.train(model, [], position={"cursor": 7})
        await backend.train(model, [])
        await backend.close()
        resumed = await new_model(second, model.base_model)
        assert (await resumed.get_step(), await resumed.get_position()) == (2, {"cursor": 7})


async def test_other_settings_do_not_resume_a_run(model, backend, tmp_path, checkpoint):
    await backend.close()
    for seed, base, lora, key in (
        (1, model.base_model, None, "seed"),
        (0, checkpoint("qwen3"), None, "base_model"),
        (0, model.base_model, {"rank": 4}, "lora_config"),
    ):
        async with new_backend(tmp_path, seed=seed) as other:
            with pytest.raises(art.RunError, match=f"was started with {key}="):
                await new_model(other, base, lora_config=lora)
    state = model._run.checkpoint_folder(0) / "state.json"
    state.write_text(state.read_text().replace('"torch": "', '"torch": "0'))
    async with new_backend(tmp_path) as other:
        with pytest.warns(UserWarning, match="may not be exact: torch was 0"):
            await new_model(other, model.base_model)


async def test_a_resume_names_a_new_hub_revision_and_context(checkpoint, tmp_path, monkeypatch):
    async def register(commit, context):
        (tmp_path / commit).symlink_to(checkpoint("qwen3"))
        monkeypatch.setattr(source, "_download", lambda *_: Path(tmp_path, commit))
        async with new_backend(tmp_path, context=context) as backend:
            await new_model(backend, "example/tiny")

    await register("aaa", 256)
    with pytest.warns(UserWarning, match="revision was aaa and is bbb; context was 256 and is 512$"):
        await register("bbb", 512)


async def test_a_run_may_be_logged_to_before_it_is_registered(backend, checkpoint, tmp_path):
    model = art.TrainableModel(name="early", project="tests", base_model=checkpoint(), base_path=tmp_path)
    await model.log(metrics={"tasks": 3})
    await model.register(backend)
    assert (model._run.description()["seed"], model._run.history()[0]["val/tasks"]) == (0, 3)


async def test_delete_checkpoints_keeps_the_latest_and_the_best(backend, model, caplog):
    for score in (0.2, 0.9, float("nan"), 0.1):
        await backend.train(model, [])
        await model.log(metrics={"reward": score})
    await model.delete_checkpoints()
    assert model._run.steps() == [2, 4]
    assert model._run.checkpoint_of(0).step == 2 and not caplog.text


async def test_delete_checkpoints_waits_for_a_named_metric_but_not_for_the_default(backend, model, caplog):
    for score in (0.9, 0.1):
        await backend.train(model, [])
        await model.log(metrics={"accuracy": score})
    await model.delete_checkpoints("val/acuracy")
    assert model._run.steps() == [0, 1, 2] and "until val/acuracy has been logged" in caplog.text
    await model.delete_checkpoints("accuracy")
    assert model._run.steps() == [1, 2]
    await model.delete_checkpoints()
    assert model._run.steps() == [2] and "No checkpoint has a logged val/reward" in caplog.text


async def test_delete_checkpoints_keeps_the_kl_reference(backend, model):
    for _ in range(2):
        await backend.train(model, [], kl_penalty_coef=0.1, kl_penalty_reference_step=0)
        await model.delete_checkpoints()
    assert model._run.steps() == [0, 2]
