"""The quickstart is an honest task, and reward alone solves it."""

import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import art_hipfire as art
from art_hipfire.runs.folder import Run
from art_hipfire.runs.fork import fork_run
from examples import shop
from tests.support.exported_shop import assert_exports_behave_as_here


def questions(held_out):
    return [task for tool in shop.ABOUT for task in shop.tasks(tool, random.Random(0), held_out=held_out)]


def run_script(path, *flags):
    command = [sys.executable, shop.__file__, "--path", str(path), *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    (run,) = Run.find(path)
    return done.stdout, run.history()


def column(history, name):
    return [row[name] for row in history if name in row]


def trained_turns(run):
    rollouts = art.load_run(run.folder).trajectories("train")
    return [(turn.params.seed, turn.ids, turn.logprobs) for one in rollouts for turn in one.observations]


def test_validation_asks_about_every_tool_and_item_in_words_that_training_never_sees():
    seen, unseen = questions(False), questions(True)
    assert not {task.question for task in seen} & {task.question for task in unseen}
    assert len({(task.tool, task.item) for task in unseen}) == len(shop.ABOUT) * len(shop.ITEMS)


@pytest.mark.parametrize(
    ("reply", "credit"),
    [
        ("91 dollars", 2),
        ("91 dollars and more.", 1),
        ("91 cents", 0.6),
        ("<tool_response>\n91 dollars", 0),
        ("", 0),
    ],
)
def test_a_reply_earns_credit_only_for_a_right_beginning(reply, credit):
    assert shop.reply_credit(reply, "91 dollars") == pytest.approx(credit)


async def test_it_runs_on_a_deltanet_model_and_resumes(taught, tmp_path, capsys):
    for steps in (1, 2):
        await shop.main(shop.Flags(model=taught, path=str(tmp_path), steps=steps, group_size=3))
    (run,) = Run.find(tmp_path)
    assert column(run.history(), "parity/logprob_gap_max") == [0, 0]
    assert [row["step"] for row in run.history() if "val/success" in row] == [0, 1, 0, 2]
    output = capsys.readouterr().out
    assert re.search(r"\nsuccess +step 0 +[01]\.\d+ \[.*\n +step 2 +[01]\.\d+ \[.*\n +change ", output)
    assert output.count("assistant: 'get_") == 4


@pytest.mark.slow
async def test_it_prunes_its_checkpoints_and_trains_a_fork_as_it_does_the_parent(
    taught, tmp_path, monkeypatch, caplog
):
    async def evaluate_briefly(model, rollout, tasks, **options):
        return await evaluate(model, rollout, tasks[:1], **options | {"samples": 1})

    evaluate = art.evaluate
    monkeypatch.setattr(art, "evaluate", evaluate_briefly)
    flags = {"model": taught, "path": str(tmp_path), "steps": 3, "group_size": 2}
    await shop.main(shop.Flags(**flags))
    (parent,) = Run.find(tmp_path)
    assert {0, 3} <= set(parent.steps()) and len(parent.steps()) <= 3
    assert "kept as the best" not in caplog.text
    fork = fork_run(parent, "again", 0)
    await shop.main(shop.Flags(**flags, run_name="again"))
    assert fork.steps() == parent.steps()
    assert trained_turns(fork) == trained_turns(parent) != []


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="installing needs uv on the PATH")
def test_it_runs_outside_the_checkout_on_the_wheel_and_its_own_dependencies(taught, tmp_path):
    def uv(*arguments, cwd):
        done = subprocess.run(
            ["uv", "--quiet", *arguments], cwd=cwd, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr

    root, python = Path(shop.__file__).parents[1], tmp_path / "env/bin/python"
    uv("build", "--wheel", "--out-dir", tmp_path, cwd=root)
    uv("venv", "--python", sys.executable, tmp_path / "env", cwd=root)
    uv("pip", "install", "--python", python, *tmp_path.glob("*.whl"), cwd=root)
    command = [python, "-I", shutil.copy(shop.__file__, tmp_path), "--model", taught, "--steps", "1"]
    done = subprocess.run(
        [*command, "--group-size", "3"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    shutil.rmtree(tmp_path / "env")  # gigabytes, where uv cannot link to its cache
    assert done.returncode == 0 and "parity/logprob_gap_max 0\n" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.quickstart
@pytest.mark.usefixtures("smollm2")
def test_the_quickstart_learns_and_its_exports_behave_alike(tmp_path):
    output, history = run_script(tmp_path)
    before, after = column(history, "val/success")
    assert before < 0.3 and after >= 0.9, output
    assert set(column(history, "parity/logprob_gap_max")) - {None} == {0}  # None: every group tied
    assert set(column(history, "history/rebuilt_turns")) == {0}
    assert_exports_behave_as_here(Run.find(tmp_path)[0], tmp_path / "exports")
