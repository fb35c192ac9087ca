"""A script with SFT that is run again ends as an unbroken one does, with a guard or without."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import art_hipfire as art
from art_hipfire.rl.sft_ledger import SftLedger
from art_hipfire.runs.writer import RunWriter
from tests.support import errand
from tests.support.errand import new_backend, new_model, remarks


def lesson(answer):
    messages = [{"role": "user", "content": "Say something."}, {"role": "assistant", "content": answer}]
    return [art.Trajectory(messages_and_choices=messages)]


async def rl_step(backend, model):
    await backend.train(model, await remarks(model, [0, 1], max_tokens=2), learning_rate=1e-2)


async def unguarded(backend, model):
    for answer in ("Yes", "Yes", "No"):
        result = await model.train_sft(lesson(answer))
        assert result.metrics["loss/train"] > 0
    for _ in range(await model.get_step(), 5):
        await rl_step(backend, model)


async def guarded_epochs(backend, model):
    for step in range(await model.get_step(), 5):
        await (model.train_sft(lesson("Yes"), repeat=True) if step < 3 else rl_step(backend, model))


@pytest.mark.parametrize("script", [unguarded, guarded_epochs])
async def test_a_run_that_is_stopped_after_every_step_equals_an_unbroken_one(checkpoint, tmp_path, script):
    async def run(path):
        async with new_backend(path) as backend:
            model = await new_model(backend, checkpoint("qwen3"))
            await script(backend, model)
        return model._run

    new_checkpoint = RunWriter.new_checkpoint

    def stop_after(last):
        def guarded(writer, step):
            if step > last:
                raise InterruptedError
            return new_checkpoint(writer, step)

        return guarded

    unbroken = await run(tmp_path / "unbroken")
    for last in (1, 3, 4):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(RunWriter, "new_checkpoint", stop_after(last))
            await run(tmp_path / "broken")
    broken = await run(tmp_path / "broken")
    assert broken.steps() == unbroken.steps() == [0, 1, 2, 3, 4, 5]
    assert errand.tensors(broken, 5) == errand.tensors(unbroken, 5)
    assert [row["step"] for row in broken.history()][:3] == [1, 2, 3]


async def test_a_step_that_was_saved_but_not_logged_is_logged_on_resume(backend, model):
    def stop(*arguments):
        raise InterruptedError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(RunWriter, "log", stop)
        await model.train_sft(lesson("Yes"))
    for unlogged in ("No", "Maybe"):
        await backend.close()
        await model.register(backend)
        (row,) = model._run.history()
        assert (row["step"], row["loss/train"]) == (1, model._run.state(1)["metrics"]["loss/train"])
        await model.train_sft(lesson(unlogged), log_metrics=False)


async def test_a_skip_outlives_its_checkpoint_and_other_work_is_not_skipped(backend, model, capsys):
    await model.train_sft(lesson("Yes"))
    await rl_step(backend, model)
    await model.delete_checkpoints()
    await backend.close()
    await model.register(backend)
    capsys.readouterr()
    assert (await model.train_sft(lesson("Yes"), verbose=False)).step == 1
    assert "step 1 already trained on this data" in capsys.readouterr().err
    await backend.close()
    await model.register(backend)
    assert (await model.train_sft(lesson("Yes"), art.TrainSFTConfig(learning_rate=1e-3))).step == 3


async def test_a_rerun_that_reads_the_step_first_is_refused_and_both_ways_out_work(backend, model):
    await model.get_step()
    await model.train_sft(lesson("Yes"))
    await backend.close()
    rerun = await new_model(backend, model.base_model, model.name)
    await rerun.get_step()
    with pytest.raises(RuntimeError, match=r"Step 1 trained on this data.* before get_step.* repeat=True"):
        await rerun.train_sft(lesson("Yes"))
    assert rerun._run.steps() == [0, 1]
    reordered = await new_model(backend, model.base_model, model.name)
    assert (await reordered.train_sft(lesson("Yes"))).step == 1
    await backend.close()
    await rerun.register(backend)
    assert (await rerun.train_sft(lesson("Yes"), repeat=True)).step == 2


@pytest.mark.parametrize(
    ("history", "skipped"),
    [
        ("A.", True),
        ("AA..", True),
        ("AB.", True),
        (".A.", True),
        ("A", False),
        ("AB", False),
        ("A.A.", False),
    ],
)
def test_a_script_that_has_read_the_step_skips_only_what_the_run_left_for_rl(history, skipped):
    """Each letter is an SFT step on that data, and each dot an RL step."""
    steps = [{"step": n, "digest": data, "metrics": {}} for n, data in enumerate(history, 1) if data != "."]
    with nullcontext() if skipped else pytest.raises(RuntimeError, match="repeat=True"):
        assert SftLedger(steps, len(history)).claim("A", 1, len(history), True)
    assert SftLedger(steps, len(history)).claim("A", 1, len(history), False)["step"] == history.index("A") + 1
    assert SftLedger(steps, len(history)).claim("A", 1, len(history) + 1, False) is None


@pytest.mark.filterwarnings("ignore:resuming .* may not be exact")
async def test_a_run_without_digests_does_not_repeat_the_sft_that_rl_followed(
    checkpoint, tmp_path, monkeypatch
):
    """The stored run has an SFT step on one example, and then two RL steps."""
    shutil.copytree(Path(__file__).parents[1] / "runs" / "stored" / "v1", tmp_path / "runs")
    monkeypatch.setattr("art_hipfire.models.formats.source._download", lambda *_: Path(checkpoint("qwen3.5")))
    lora = {"rank": 2, "target_modules": ["q_proj", "out_proj"]}
    async with new_backend(tmp_path / "runs") as backend:
        model = await new_model(backend, "example/tiny", lora_config=lora)
        skipped = await model.train_sft(lesson("Yes"))
        assert (skipped.step, skipped.metrics["trained/tokens"], model._run.steps()[-1]) == (1, 5, 3)
        assert (await model.train_sft(lesson("Yes") * 2)).step == 4
