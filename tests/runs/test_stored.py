"""A run that an earlier version stored must open and resume. Add a folder for a new format; never redo one.

`stored/v1` has a rank-2 adapter on the "qwen3.5" test checkpoint: an SFT step, an RL step with a validation,
and a tied step whose script stopped before it was logged.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import read_groups
from tests.support.errand import new_backend, new_model, remarks, turns

STORED = Path(__file__).parent / "stored" / "v1"
LORA = {"rank": 2, "target_modules": ["q_proj", "out_proj"]}


def test_it_opens():
    (run,) = Run.find(STORED)
    assert (run.description()["base_model"], run.description()["config"]) == ("example/tiny", {"hue": "é"})
    assert [run.checkpoint(step).version for step in run.steps()] == [0, 1, 2, 2]
    sft, train, val = run.history()
    assert (sft["step"], train["trained/updates"], train["train/reward"], val["val/reward"]) == (1, 1, 0.5, 1)
    (group,) = read_groups(run.trajectories_file("train", 2))
    lost, won, failed = group.members
    assert (group.details["metadata"], failed.exception["message"]) == ({"task": 1}, "no paint")
    assert (lost.reward, won.reward, won.advantage) == (0, 1, pytest.approx(1, abs=1e-5))
    assert [message["role"] for message in won.messages] == ["user", "assistant", "tool", "assistant"]
    call, answer = won.observations
    assert (call.message.calls[0].name, call.version, answer.history) == ("paint", 1, "appended")
    assert call.params.grammar and call.certificate.complete and len(call.ids) == len(call.logprobs) > 0
    assert answer.prompt_ids[: len(call.prompt_ids + call.ids)] == call.prompt_ids + call.ids


@pytest.mark.filterwarnings("ignore:resuming .* may not be exact")
async def test_it_resumes(checkpoint, tmp_path, monkeypatch):
    (run,) = Run.find(shutil.copytree(STORED, tmp_path / "runs"))
    monkeypatch.setattr("art_hipfire.network.source._download", lambda *_: Path(checkpoint("qwen3.5")))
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
