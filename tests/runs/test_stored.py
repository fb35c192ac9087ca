"""A run that an earlier version stored must open and resume. Add a folder for a new format; never redo one.

Each has a rank-2 adapter on the "qwen3.5" test checkpoint: an SFT step, an RL step with a validation,
and a tied step whose script stopped before it was logged. From `v2` on, the validation has two files.
In `v3`, the RL step's trajectories have rewards for their turns, and one has a context for a teacher.
"""

import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import art_hipfire as art
from art_hipfire.cli.replay.resample import replay
from art_hipfire.engine import Engine
from art_hipfire.runs.files import FORMAT_VERSION
from art_hipfire.runs.folder import Run
from art_hipfire.runs.fork import fork_run
from art_hipfire.runs.rewind import rewind_run
from art_hipfire.runs.trajectories import read_groups
from tests.support.damage import cut_short, damage, follow, missing, saved_by_an_editor
from tests.support.errand import new_backend, new_model, remarks, tensors, turns

STORED = Path(__file__).parent / "stored"
LORA = {"rank": 2, "target_modules": ["q_proj", "out_proj"]}
# The runs were sampled in bfloat16, whose sums round differently from one kind of CPU to another.
ROUNDING = 0.05

pytestmark = pytest.mark.filterwarnings("ignore:resuming .* may not be exact")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="v{}".format)
def run(request, tmp_path):
    (run,) = Run.find(shutil.copytree(STORED / f"v{request.param}", tmp_path / "runs"))
    assert run.description()["format_version"] == request.param
    return run


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """Serves the base model under the commit that the runs recorded."""
    snapshot = tmp_path / "0000000"
    snapshot.symlink_to(checkpoint("qwen3.5"))
    monkeypatch.setattr("art_hipfire.models.formats.source._download", lambda *_: snapshot)


@pytest.fixture
def resampled(monkeypatch):
    """The ids and logprobs that the engine last sampled for each prompt and seed."""
    samples = {}
    sample = Engine.sample

    async def record(engine, request, *arguments):
        ids, logprobs = samples[tuple(request.prompt), request.params.seed] = [], []
        async for chunk in sample(engine, request, *arguments):
            ids += chunk.ids
            logprobs += chunk.logprobs
            yield chunk

    monkeypatch.setattr(Engine, "sample", record)
    return samples


def largest_gap(stored_turns, resampled):
    """The largest difference between a stored and a resampled logprob, or infinity if any id differs."""
    gaps = []
    for turn in stored_turns:
        ids, logprobs = resampled[tuple(turn.prompt_ids), turn.params.seed]
        if ids != list(turn.ids):
            return math.inf
        gaps += [abs(then - now) for then, now in zip(turn.logprobs, logprobs, strict=True)]
    return max(gaps)


def test_it_opens(run):
    assert (run.description()["base_model"], run.description()["config"]) == ("example/tiny", {"hue": "é"})
    assert [run.checkpoint(step).version for step in run.steps()] == [0, 1, 2, 2]
    sft, train, val, *_ = run.history()
    assert (sft["step"], train["trained/updates"], train["train/reward"], val["val/reward"]) == (1, 1, 0.5, 1)
    (group,) = read_groups(run.trajectories_file("train", 2))
    lost, won, failed = group.members
    assert (group.details["metadata"], failed.exception["message"]) == ({"task": 1}, "no paint")
    assert (lost.reward, won.reward, won.advantage) == (0, 1, pytest.approx(1, abs=1e-5))
    added = (won.turn_rewards, won.teacher_context)
    assert added == (([0.25, -0.25], "Red.") if run.description()["format_version"] >= 3 else (None, None))
    assert [message["role"] for message in won.messages] == ["user", "assistant", "tool", "assistant"]
    call, answer = won.observations
    assert (call.message.calls[0].name, call.version, answer.history) == ("paint", 1, "appended")
    assert call.params.grammar and call.certificate.complete and len(call.ids) == len(call.logprobs) > 0
    assert answer.prompt_ids[: len(call.prompt_ids + call.ids)] == call.prompt_ids + call.ids


async def test_it_resumes(run, hub, tmp_path):
    async with new_backend(tmp_path / "runs") as backend:
        model = await new_model(backend, "example/tiny", lora_config=LORA)
        assert (await model.get_step(), await model.get_position()) == (3, {"cursor": 7})
        assert (run.history()[-1]["skipped/groups_tied"], len(turns(run, 3))) == (1, 2)
        # At a rate of 0, what is saved is what was loaded.
        result = await backend.train(model, await remarks(model, [0, 1]), learning_rate=0)
    assert (result.step, result.metrics["trained/off_policy_turns"]) == (4, 0)

    def both(name):
        return [load_file(run.checkpoint_folder(step) / f"{name}.safetensors") for step in (3, 4)]

    torch.testing.assert_close(*both("adapter_model"), rtol=0, atol=0)
    old, new = both("optimizer")
    assert (old["updates"], new["updates"]) == (2, 3)
    assert all((new[key] >= 0.98 * old[key]).all() for key in old if key.startswith("square."))


@pytest.mark.parametrize(
    ("run", "prompt", "answer", "rate"),
    [(2, "Say something.", "Hello.", 5e-5), (3, "Hi.", "Yes.", 0.01)],
    indirect=["run"],
)
async def test_it_knows_the_data_of_its_sft_step(run, hub, tmp_path, prompt, answer, rate):
    rows = [{"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}]
    async with new_backend(tmp_path / "runs") as backend:
        model = await new_model(backend, "example/tiny", lora_config=LORA)
        assert (await model.train_sft(rows, art.TrainSFTConfig(learning_rate=rate))).step == 1


@pytest.mark.parametrize("how", ["fork", "rewind"])
async def test_it_forks_and_rewinds(run, hub, tmp_path, how):
    rows, adapter, position = run.history(), tensors(run, 2), run.state(2)["position"]
    if how == "fork":
        run = fork_run(run, "fork", 2)
    else:
        rewind_run(run, 2)
    async with new_backend(tmp_path / "runs") as backend:
        model = await new_model(backend, "example/tiny", lora_config=LORA, run_name=run.folder.name)
        assert (await model.get_step(), await model.get_position()) == (2, position)
        assert (run.history(), run.logged_steps(), tensors(run, 2)) == (rows, {2}, adapter)
        await backend.train(model, await remarks(model, [0, 1]), verbose=False)
    assert load_file(run.checkpoint_folder(3) / "optimizer.safetensors")["updates"] == 3


async def test_it_replays(run, hub, resampled):
    found = await replay(run, 2, "cpu")
    assert (found.turns, found.foreign) == (4 + len(run.trajectory_files(2, "val")), 0)
    assert largest_gap(turns(run, 2, split=None), resampled) < ROUNDING


@pytest.mark.parametrize("run", [2], indirect=True)
async def test_the_adapter_of_the_step_before_does_not_pass_for_rounding(run, hub, resampled, monkeypatch):
    monkeypatch.setattr(Run, "checkpoint_of", lambda run, version: run.checkpoint(version - 1))
    await replay(run, 2, "cpu")
    assert largest_gap(turns(run, 2, split=None), resampled) > ROUNDING


@pytest.mark.parametrize("run", [1], indirect=True)
async def test_without_checksums_a_cut_or_missing_file_still_stops_a_resume(run, hub, tmp_path):
    async with new_backend(tmp_path / "runs") as backend:
        for file in sorted(run.checkpoint_folder(3).iterdir()):
            whole = file.read_bytes()
            for how in (cut_short, missing):
                damage(file, how)
                with pytest.raises(art.RunError, match=f"0003/{file.name}.* go on from step 2") as stop:
                    await new_model(backend, "example/tiny", lora_config=LORA)
                file.write_bytes(whole)
        follow(stop.value)
        for file in run.folder.rglob("*.json*"):
            damage(file, saved_by_an_editor)
        model = await new_model(backend, "example/tiny", lora_config=LORA)
        await backend.train(model, [], verbose=False)
        await model.delete_checkpoints()
    assert run.steps() == [2, 3] and [row["step"] for row in run.history()] == [1, 2, 2]


@pytest.mark.parametrize("run", [1], indirect=True)
async def test_a_resume_names_the_ban_on_unused_ids_and_both_sides_of_it_replay(
    run, hub, tmp_path, resampled
):
    old_turns = turns(run, 2, split=None)
    async with new_backend(tmp_path / "runs") as backend:
        with pytest.warns(UserWarning, match="unused_ids was allowed and is banned"):
            model = await new_model(backend, "example/tiny", lora_config=LORA)
        await model.log(await remarks(model, [1], text="Say more."), step=2)
    found = await replay(run, 2, "cpu")
    assert found.turns == 6
    (new_turn,) = [turn for turn in turns(run, 2, split=None) if turn not in old_turns]
    assert largest_gap(old_turns, resampled) < ROUNDING
    assert largest_gap([new_turn], resampled) == 0  # This machine sampled it.
