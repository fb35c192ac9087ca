"""What the page is given: curves, groups and conversations."""

import json
import math
import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from art_hipfire.cli import app
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory, read_groups, read_member
from tests.viewer.support import ERRAND, RUN, STORED, attempt, reader, store, turn, writer


@pytest.mark.parametrize("below", ["", "tests", "tests/models", "tests/models/errand"])
def test_the_stored_run_opens_from_any_folder_above_it(below):
    get = reader(STORED / below)
    (run,) = get("runs")["runs"]
    assert (run["project"], run["name"], run["step"], run["reward"]) == ("tests", "errand", 2, 0.5)
    series = get("curves", run=run["id"])["series"]
    assert (series["val/reward"], series["loss/train"][0]) == ([[2], [1]], [1, 2])
    main = get("curves", run=run["id"], only="val/reward absent")
    assert (set(main["series"]), main["own"]) == ({"val/reward", "train/success"}, ["train/success"])
    step = get("step", run=run["id"], step=2)
    assert (step["splits"], step["previous"], step["next"]) == (["train", "val"], 1, None)
    assert step["report"].startswith("trained on 8 tokens of 2 trajectories")
    group = get("group", run=run["id"], step=2, split="train", group=0)
    assert [member["reward"] for member in group["members"]] == [0, 1, None]
    assert group["members"][2]["failure"].endswith("no paint")
    (talk,) = get("rollout", run=run["id"], step=2, split="train", group=0, rollout=1)["conversations"]
    assert [(one["role"], one.get("turn"), one["name"]) for one in talk] == [
        ("user", None, ""),
        ("assistant", 0, ""),
        ("tool", None, "paint"),
        ("assistant", 1, ""),
    ]


def test_throughput_is_tokens_over_the_time_since_the_step_before():
    metrics = reader(STORED)("step", run=ERRAND, step=2)["metrics"]
    assert metrics["throughput/sampled_tokens_per_second"] == pytest.approx(60 / (19.188661 - 13.372967))
    assert metrics["throughput/trainer_tokens_per_second"] == pytest.approx(330 / 4.669173588)


def test_partial_reads_agree_with_the_whole():
    path = Run.find(STORED)[0].trajectories_file("train", 2)
    (whole,), (light,) = read_groups(path), read_groups(path, prompts=False)
    assert [read_member(path, row) for row in range(3)] == whole.members
    full = whole.members[1].observations
    assert full[0].prompt_ids and light.members[1].observations == tuple(
        replace(x, prompt_ids=()) for x in full
    )


def test_a_curve_is_in_order_with_each_steps_last_value_and_follows_the_file(tmp_path):
    get = reader(tmp_path)
    with writer(tmp_path) as run:
        assert get("curves", run=RUN)["series"] == {}
        for step, value in ((3, 1), (1, math.nan), (3, 2)):
            run.log(step, {"train/reward": value})
        run.log_trajectories("a/b", 7, [StoredGroup([StoredTrajectory(reward=1)])])
    curves = get("curves", run=RUN)
    assert (curves["series"], curves["steps"]) == ({"train/reward": [[1, 3], [None, 2]]}, [1, 3, 7])
    assert get("step", run=RUN, step=7, split="train")["split"] == "a/b"
    assert get("group", run=RUN, step=7, split="a/b", group=0)["count"] == 1


def test_a_step_that_compared_no_token_has_no_gap(tmp_path):
    with writer(tmp_path) as run:
        for step in (0, 1):
            run.log(step, {"parity/logprob_gap_max": 0, "parity/tokens": step})
    assert reader(tmp_path)("curves", run=RUN)["series"]["parity/logprob_gap_max"] == [[1], [0]]


def test_damage_is_named_and_hides_nothing_else(tmp_path):
    with writer(tmp_path) as good, writer(tmp_path, "later") as later:
        good.log(1, {"train/reward": 1})
        good.log_trajectories("train", 1, [StoredGroup([StoredTrajectory()])])
    later.run.description_file.write_text('{"format_version": 99}')
    good.run.trajectories_file("train", 1).write_bytes(b"not parquet")
    rows = [{"format_version": 1}, {"format_version": 1, "step": 2, "train/reward": math.inf, "note": "text"}]
    with good.run.history_file.open("a") as file:
        file.write("\0\0\n" + "".join(json.dumps(row) + "\n" for row in rows) + '{"step": 3, "still being wr')
    get = reader(tmp_path)
    refused, listed = get("runs")["runs"]
    assert "upgrade art-hipfire" in refused["error"] and (listed["step"], listed["reward"]) == (2, 1)
    assert "upgrade art-hipfire" in get("curves", 422, run=refused["id"])["error"]
    curves = get("curves", run=RUN)
    assert (curves["series"]["train/reward"], len(curves["problems"])) == ([[1, 2], [1, None]], 2)
    assert "history.jsonl:2: not JSON" in curves["problems"][0]
    step = get("step", run=RUN, step=1)
    assert step["problems"][1:] == curves["problems"] and step["metrics"] == {"train/reward": 1}
    for page in (step, *(get(name, run=RUN) for name in ("damage", "search", "tasks"))):
        assert "0001.parquet" in page["problems"][0]


@pytest.mark.parametrize("backup", [True, False])
@pytest.mark.parametrize("content", [b"", b"\0" * 40, b"[]", b"{}", None])
def test_a_run_with_a_damaged_description_is_shown(tmp_path, content, backup):
    with writer(tmp_path, seed=7) as run:
        run.log(1, {"train/reward": 1})
    place = store(tmp_path, StoredTrajectory(advantage=1.0, observations=(turn(),)))
    file = run.run.description_file
    file.unlink() if content is None else file.write_bytes(content)
    if not backup:
        run.run.backup_of(file).unlink()
    get = reader(tmp_path)
    (listed,) = get("runs")["runs"]
    assert (listed["project"], listed["name"], listed["reward"]) == ("tests", "run", 1)
    curves, tokens = get("curves", run=RUN), get("tokens", **place)
    assert (curves["series"]["train/reward"], curves["about"].get("seed")) == (
        [[1], [1]],
        7 if backup else None,
    )
    assert tokens["turns"][0]["trained"]
    for page in (curves, tokens, get("step", run=RUN, step=1)):
        assert page["problems"] == [listed["problem"]] and "model.json" in listed["problem"]


def test_runs_are_found_from_the_folder_that_holds_dot_art(tmp_path):
    store(tmp_path / ".art", StoredTrajectory())
    get = reader(tmp_path)
    assert [run["id"] for run in get("runs")["runs"]] == [f".art/{RUN}"]
    assert get("step", run=f".art/{RUN}", step=1)["groups"]


def test_a_split_that_is_logged_twice_at_a_step_has_the_mean_of_all_its_rollouts(tmp_path):
    with writer(tmp_path) as run:
        for rewards in ([1, 1, 1], [0]):
            members = [StoredTrajectory(reward=one, metrics={"success": one}) for one in rewards]
            run.log_trajectories("val", 1, [StoredGroup(members)])
            run.log(1, {"val/reward": rewards[0], "val/success": rewards[0], "val/exception_rate": 0})
    get = reader(tmp_path)
    expected = {"val/reward": 0.75, "val/success": 0.75, "val/exception_rate": 0}
    assert get("step", run=RUN, step=1)["metrics"] == expected
    assert get("curves", run=RUN)["series"]["val/reward"] == [[1], [0.75]]


def test_the_steps_that_rewind_sets_aside_are_gone(tmp_path):
    shutil.copytree(STORED, tmp_path / "runs")
    get = reader(tmp_path / "runs")
    assert get("curves", run=ERRAND)["steps"] == [1, 2] and get("search", run=ERRAND)["counts"]
    result = CliRunner().invoke(app, ["rewind", str(tmp_path / "runs" / ERRAND), "--step", "1"])
    assert result.exit_code == 0, result.output
    assert (get("runs")["runs"][0]["step"], get("curves", run=ERRAND)["steps"]) == (1, [1])
    assert get("search", run=ERRAND)["counts"] == get("damage", run=ERRAND)["problems"] == []


def test_steps_that_were_rewound_by_hand_are_marked_and_then_gone(tmp_path):
    get = reader(tmp_path)
    with writer(tmp_path) as run:
        for step in (1, 2, 3, 4):
            run.run.checkpoint_folder(step).mkdir(parents=True)
            run.log(step, {"train/reward": step, "trained/updates": 1, "val/reward": step})
            run.log_trajectories("train", step, [StoredGroup([attempt("a", step)])])
        assert get("curves", run=RUN)["kept_step"] is None
        for step in (2, 3, 4):
            run.run.checkpoint_folder(step).rmdir()
        (listed,) = get("runs")["runs"]
        assert (listed["step"], listed["reward"], get("curves", run=RUN)["kept_step"]) == (1, 1, 1)
        assert [visit["step"] for visit in get("task", run=RUN, task="a")["visits"]] == [1]
        # Format version 1 went on from there, and left the old rows and files where they were.
        run.run.checkpoint_folder(2).mkdir()
        run.log(2, {"train/reward": 9, "trained/updates": 1})
    curves = get("curves", run=RUN)
    assert (curves["series"]["train/reward"], curves["series"]["val/reward"]) == (
        [[1, 2], [1, 9]],
        [[1], [1]],
    )
    assert (get("runs")["runs"][0]["step"], curves["kept_step"]) == (2, 2)


def test_a_long_history_is_listed_from_its_end(tmp_path):
    with writer(tmp_path) as run:
        for step in range(40):
            run.log(step, {"train/reward": step, "x" * 5000: 0})
    assert 0 < len(run.run.recent_history()) < 20
    assert reader(tmp_path)("runs")["runs"][0]["reward"] == 39


def test_messages_of_any_shape_are_shown(tmp_path):
    parts = [{"type": "text", "text": "look"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    messages = [
        {"role": "user", "content": parts},
        "loose",
        {"role": 3, "tool_calls": "odd", "content": {"a": 1}},
    ]
    (talk,) = reader(tmp_path)("rollout", **store(tmp_path, StoredTrajectory(messages=messages)))[
        "conversations"
    ]
    assert [one["content"] for one in talk] == ["look\n[image_url]", "loose", '{"a": 1}']
    assert talk[2]["calls"][0]["arguments"] == "odd"


def test_an_example_that_reads_like_a_sample_is_not_taken_for_it(tmp_path):
    exchange = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes"}]
    member = StoredTrajectory(messages=exchange * 2, observations=(turn(content="Yes"),))
    (talk,) = reader(tmp_path)("rollout", **store(tmp_path, member))["conversations"]
    assert [one.get("turn") for one in talk] == [None, None, None, 0]


def test_a_group_says_its_opening_once_and_shortens_long_rollouts(tmp_path):
    def member(word):
        said = ["task", *[word * 1000] * 20]
        return StoredTrajectory(messages=[{"role": "user", "content": text} for text in said])

    group = reader(tmp_path)("group", **store(tmp_path, member("a"), member("b")))
    assert [one["content"] for one in group["opening"]] == ["task"]
    preview = group["members"][1]["messages"]
    assert (len(preview), preview[4], preview[0]["content"]) == (7, {"left_out": 14}, "b" * 400 + "…")


def test_a_splits_files_are_shown_as_one_and_a_damaged_one_is_named(tmp_path):
    with writer(tmp_path) as run:
        for rewards in ([0, 1], [2], [3, 4]):
            groups = [StoredGroup([StoredTrajectory(), StoredTrajectory(reward=one)]) for one in rewards]
            run.log_trajectories("val", 1, groups)
    get = reader(tmp_path)
    place = {"run": RUN, "step": 1, "split": "val"}
    assert [get("rollout", **place, group=group, rollout=1)["reward"] for group in range(5)] == [
        0,
        1,
        2,
        3,
        4,
    ]
    run.run.trajectories_file("val", 1, part=1).write_bytes(b"")
    step = get("step", **place)
    assert [group["members"][1]["reward"] for group in step["groups"]] == [0, 1, 3, 4]
    assert "0001_0001.parquet" in step["problems"][0]
    assert get("group", **place, group=0)["problems"] == step["problems"]
    assert get("rollout", **place, group=0, rollout=0)["problems"] == step["problems"]


def test_a_missing_file_is_named(tmp_path):
    with writer(tmp_path) as run:
        run.log(1, {"train/exception_rate": 0, "val/exception_rate": 0})
        for split in ("train", "val"):
            run.log_trajectories(split, 1, [StoredGroup([StoredTrajectory()])])
    get = reader(tmp_path)
    assert get("step", run=RUN, step=1)["problems"] == get("damage", run=RUN)["problems"] == []
    run.run.trajectories_file("train", 1).unlink()
    step = get("step", run=RUN, step=1)
    assert step["split"] == "val" and "'train' is missing" in step["problems"][0]
    assert "'train' at step 1 is missing" in get("damage", run=RUN)["problems"][0]
