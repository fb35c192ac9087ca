"""What the two commands do to a run's files, also when they are killed. `test_forked_training` trains on."""

import errno
import os
import re
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

import art_hipfire as art
from art_hipfire.cli import app
from art_hipfire.runs.evaluations import write_evaluation
from art_hipfire.runs.files import discard
from art_hipfire.runs.folder import Run
from art_hipfire.runs.fork import fork_run
from art_hipfire.runs.rewind import describe_steps, restore_run, rewind_run
from art_hipfire.runs.writer import RunWriter
from tests.support.damage import damage, saved_by_an_editor, zeroed
from tests.support.paper_runs import at_each_file_operation, contents, evaluation, paper_run, write_step


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    """A kill loses nothing that the system has been handed, and these tests write thousands of files."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def run(tmp_path):
    return paper_run(tmp_path / "my runs", 3)


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def follow(output):
    return command(*shlex.split(re.search(r"`art-hipfire (.*)`", output)[1]))


def view(run):
    """All that a reader sees."""
    loaded = art.load_run(run.folder)
    weights = [contents(Run(run.checkpoint_folder(step))) for step in loaded.checkpoints]
    return weights, loaded.history(), list(loaded.trajectories()), loaded.evaluations()


def test_a_fork_has_everything_up_to_its_step_and_the_parent_is_untouched(run):
    for steps in ((0, 1), (1, 3)):
        write_evaluation(run, evaluation(*steps))
    (run.folder / "tensorboard").mkdir()
    before = contents(run)
    assert "run_name='try/1'" in command("fork", run.folder, "try/1", "--step", 2)
    fork = Run.at(run.folder.parents[2], "tests", "try/1")
    assert contents(run) == before and not (fork.folder / "tensorboard").exists()
    assert fork.steps() == [0, 1, 2] and fork.checkpoint(2, optimizer=True).position == {"cursor": 2}
    assert fork.history() == fork.backup_history() == run.history()[:4]
    evaluated = [
        [result.step for result in one.checkpoints] for one in art.load_run(fork.folder).evaluations()
    ]
    assert sorted(evaluated) == [[0, 1], [1], [2]] and fork.logged_steps() == {1, 2}
    description = fork.description()
    assert description["run_name"] == "try/1" and description["created_at"] != run.description()["created_at"]
    assert (description["forked_from"]["run_name"], description["forked_from"]["step"]) == ("paper", 2)
    whole = view(fork)
    run.checkpoint_folder(2).joinpath("state.json").write_text("edited in place")
    shutil.rmtree(run.folder)
    assert view(fork) == whole


def test_a_fork_of_the_current_folder_at_its_latest_step_without_hard_links(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.chdir(run.folder)
    damage(run.history_file, saved_by_an_editor)
    command("fork", ".", "copy")
    assert view(Run(run.folder.with_name("copy"))) == view(run)


def test_a_rewind_deletes_nothing_and_its_own_advice_brings_the_steps_back(run):
    before = contents(run)
    expected = view(fork_run(run, "expected", 1))
    output = command("rewind", run.folder, "--step", 1)
    assert view(run) == expected
    assert {data for name, data in before.items() if not name.startswith(("history", ".backup"))} <= {
        *contents(run).values()
    }
    assert "nothing later" in command("rewind", run.folder, "--step", 1)
    assert "is at step 3" in follow(output)
    assert contents(run) == before and not list(run.folder.glob("discarded/*"))


@pytest.mark.parametrize("pruned", [False, True])
def test_a_restore_swaps_two_continuations(run, pruned):
    first = view(run)
    output = command("rewind", run.folder, "--step", 1)
    paper_run(run.folder.parents[2], 4, shift=10)
    if pruned:
        discard(run.checkpoint_folder(1))
        del first[0][1]
    second = view(run)
    for expected in (first, second, first):
        output = follow(output)
        assert view(run) == expected


@pytest.mark.parametrize("pruned", [False, True])
def test_steps_are_not_restored_onto_another_past(run, pruned):
    whole = view(run)
    late = rewind_run(run, 2)
    early = rewind_run(run, 1)
    assert "restore that one first" in command("rewind", run.folder, "--restore", late, status=2)
    paper_run(run.folder.parents[2], 3, shift=10)
    if pruned:
        discard(run.checkpoint_folder(2))
    assert "restore that one first" in command("rewind", run.folder, "--restore", late, status=2)
    for folder in (early, late):
        command("rewind", run.folder, "--restore", folder)
    assert view(run) == whole


def test_checkpoints_on_another_disk(run, monkeypatch):
    rename = Path.rename

    def within_a_disk(source, target):
        if source.parent != Path(target).parent:
            raise OSError(errno.EXDEV, "another disk")
        return rename(source, target)

    before = contents(run)
    monkeypatch.setattr(Path, "rename", within_a_disk)
    output = command("rewind", run.folder, "--step", 0)
    assert run.steps() == [0] and not run.history()
    follow(output)
    assert contents(run) == before


def test_a_run_in_use_can_be_forked_but_not_rewound(run):
    with closing(RunWriter(run)):
        before = contents(run)
        assert "stop that first" in command("rewind", run.folder, "--step", 1, status=2)
        command("fork", run.folder, "copy", "--step", 1)
        assert contents(run) == before


def test_a_fork_at_any_moment_of_its_parents_step_has_that_step_logged_once_or_not_at_all(tmp_path):
    run = paper_run(tmp_path, 0)
    forks = []
    forking = at_each_file_operation(tmp_path, lambda: forks.append(fork_run(run, f"fork{len(forks)}")))
    with closing(RunWriter(run)) as writer, forking:
        write_step(writer, 1)
    assert {fork.steps()[-1] for fork in forks} == {0, 1}
    for fork in forks:
        with closing(RunWriter(fork)) as writer:
            step = writer.resume().step
            unlogged = writer.recover()
        assert bool(unlogged) + sum("trained/updates" in row for row in fork.history()) == step
        assert len(fork.trajectory_files(1, "train")) == step


@pytest.mark.parametrize("deleted", [1, 2])
def test_the_parent_deletes_a_checkpoint_as_it_is_forked(run, deleted):
    def delete():
        if list(run.folder.parent.glob(f".staging-*/checkpoints/{deleted:04d}/*")) and deleted in run.steps():
            discard(run.checkpoint_folder(deleted))

    with at_each_file_operation(run.folder.parent, delete):
        output = command("fork", run.folder, "copy", "--step", 2, status=0 if deleted == 1 else 2)
    if deleted == 1:
        assert Run(run.folder.with_name("copy")).steps() == [0, 2]
    else:
        assert "deleted or rewound during the fork" in output and Run.find(run.folder.parent) == [run]


def killed_at_each_point(run, tmp_path, act):
    """Yields the run as a kill would leave it before each operation of `act`, once for each state."""
    states = {}

    def keep():
        state = frozenset(contents(Run(run.folder.parent)).items())
        if state not in states:
            states[state] = shutil.copytree(run.folder.parent, tmp_path / f"{len(states)}/tests/models")

    with at_each_file_operation(run.folder.parent, keep):
        act()
    assert len(states) > 10
    return [Run(folder / run.folder.name) for folder in states.values()]


def test_a_killed_fork_is_absent_or_whole_and_can_be_made_again(run, tmp_path):
    before = contents(run)
    killed = killed_at_each_point(run, tmp_path, lambda: fork_run(run, "copy", 1))
    expected = view(Run(run.folder.with_name("copy")))
    for parent in killed:
        assert contents(parent) == before
        if Run.find(parent.folder.parent) == [parent]:
            fork_run(parent, "copy", 1)
        assert view(Run(parent.folder.with_name("copy"))) == expected
        assert not list(parent.folder.parent.glob(".staging*"))


@pytest.mark.parametrize("restoring", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_killed_rewind_has_not_begun_or_is_finished_by_the_next_writer(tmp_path, restoring, caplog):
    run = paper_run(tmp_path / "runs", 2)
    cut = view(fork_run(run, "cut", 1))
    shutil.rmtree(run.folder.with_name("cut"))
    if restoring:
        name = rewind_run(run, 1).name
        paper_run(tmp_path / "runs", 2, shift=10)
    before = view(run)
    killed = killed_at_each_point(
        run, tmp_path, lambda: restore_run(run, name) if restoring else rewind_run(run, 1)
    )
    after = view(run)
    assert before != after
    for copy in killed:
        begun = view(copy) != before
        assert view(copy) in (before, cut, after)
        with closing(RunWriter(copy)) as writer:
            writer.resume()
            assert writer.recover() is None
        assert view(copy) == (after if begun else before)
        if begun:
            assert contents(copy) == contents(run)
    assert not caplog.text


def test_bad_arguments_change_nothing(run, tmp_path):
    discard(run.checkpoint_folder(1))
    damage(run.checkpoint_folder(2) / "optimizer.safetensors", zeroed)
    before = contents(run)
    for start in (["fork", run.folder, "copy"], ["rewind", run.folder]):
        for step, problem in {
            1: "no longer has step 1; the steps with a checkpoint are 0, 2 to 3",
            2: "optimizer.safetensors is damaged: .* Step 0 is whole",
            4: "has not reached step 4",
            -1: "Invalid value",
            "last": "Invalid value",
        }.items():
            assert re.search(problem, command(*start, "--step", step, status=2))
    for name in ("", "..", "../out", ".hidden", "a\nb", "x" * 201):
        assert "cannot name a folder" in command("fork", run.folder, name, status=2)
    assert "exists already" in command("fork", run.folder, "paper", status=2)
    assert "either" in command("rewind", run.folder, status=2)
    assert "either" in command("rewind", run.folder, "--step", 0, "--restore", "x", status=2)
    assert "there are none" in command("rewind", run.folder, "--restore", "..", status=2)
    assert "holds 0 runs" in command("rewind", tmp_path / "nowhere", "--step", 0, status=2)
    assert contents(run) == before and [*run.folder.parent.glob("[!.]*")] == [run.folder]


async def test_a_model_that_only_logs_has_no_step_to_go_on_from(tmp_path):
    await art.Model(name="judge", project="tests", base_path=tmp_path).log(metrics={"reward": 1})
    assert "has no checkpoint" in command("fork", tmp_path, "copy", status=2)
    assert "has no checkpoint" in command("rewind", tmp_path, "--step", 0, status=2)


@pytest.mark.parametrize("references", [{"kl_step": 1}, {"kl_lag": 2}, {"teacher": "paper@1"}])
def test_a_deleted_reference_is_named(tmp_path, references):
    run = paper_run(tmp_path, 4, references=references)
    assert "warning" not in command("fork", run.folder, "whole", "--step", 3)
    discard(run.checkpoint_folder(1))
    assert "have been deleted (1)" in command("fork", run.folder, "pruned", "--step", 3)
    assert "have been deleted (1)" in command("rewind", run.folder, "--step", 3)


def test_many_steps_are_named_briefly():
    assert describe_steps(range(0, 2000, 2)) == "0, 2, 4, 6, 8, 10, ..., 1988, 1990, 1992, 1994, 1996, 1998"
