"""What `art.evaluate` counts, prints and stores, on rollouts whose scores are given."""

import asyncio
import math
from collections import Counter
from datetime import date
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pyarrow as pa
import pytest

import art_hipfire as art
from art_hipfire.rollouts.evaluation.comparisons import compare
from art_hipfire.rollouts.evaluation.task_names import task_keys
from art_hipfire.runs.evaluations import evaluation_files, read_evaluation
from art_hipfire.runs.files import DamageError
from art_hipfire.runs.trajectories import read_groups, read_tasks


@pytest.fixture
def model(tmp_path):
    return art.Model(name="m", project="p", base_path=tmp_path)


async def evaluate(model, script, **options):
    """`script` has each task's samples: a reward, a dict of metrics or an exception."""
    taken = Counter()

    async def rollout(model, task):
        outcome = script[task][taken[task]]
        taken[task] += 1
        if isinstance(outcome, BaseException):
            raise outcome
        fields = {"metrics": outcome} if isinstance(outcome, dict) else {"reward": outcome}
        return art.Trajectory(metadata={"task_id": task}, **fields)

    return await art.evaluate(
        model, rollout, list(script), samples=len(next(iter(script.values()))), **options
    )


async def test_a_failed_rollout_is_counted_shown_and_stored_in_its_place_and_never_passes(model, capsys):
    script = {"a": [OSError("down"), 1], "b": [1, 1], "c": [KeyError(), OSError()]}
    evaluation = await evaluate(model, script)
    (result,) = evaluation.checkpoints
    reward = result.metrics["reward"]
    assert (reward.mean.value, reward.tasks, reward.rollouts) == (1, 2, 3)
    assert [reward.pass_at[1].value, reward.pass_at[2].value, reward.pass_all[2].value] == [
        1 / 2,
        2 / 3,
        1 / 3,
    ]
    assert result.metrics["exception_rate"].mean.value == 1 / 2
    output = capsys.readouterr().out
    assert (
        "mean of 3 of 6 rollouts" in output and "m: 3 of 6 rollouts failed (2 OSError, 1 KeyError)." in output
    )
    file = model._folder().folder / result.rollouts_file
    assert [member.reward for member in read_groups(file)[0].members] == [None, 1]
    assert read_tasks(file) == [task for task in evaluation.tasks for _ in range(2)]
    assert len(evaluation.pairs()) == 3


async def test_failure_scores_enter_the_mean_and_the_history_and_still_do_not_pass(model):
    script = {"a": [OSError(), 4], "b": [-2, 2]}
    evaluation = await evaluate(model, script, failure_scores={"reward": 0}, thresholds={"reward": 0})
    reward = evaluation["m"].metrics["reward"]
    assert (reward.mean.value, reward.rollouts, reward.pass_at[1].value) == (1, 4, 0.5)
    assert model._folder().history()[-1]["eval/reward"] == 1


async def test_a_metric_that_some_rollouts_lack_weighs_each_task_that_has_it_alike(model):
    script = {"a": [{"x": 2}, {"x": 4}], "b": [{"x": 9}, {"x": math.nan}], "c": [{}, {"ok": True}]}
    metrics = (await evaluate(model, script))["m"].metrics
    assert (metrics["x"].mean.value, metrics["x"].tasks, metrics["x"].rollouts) == (6, 2, 3)
    assert not metrics["x"].pass_at
    assert metrics["ok"].pass_at[1].value == 1 / 6


async def test_one_sample_of_one_task_has_no_interval(model, capsys):
    await evaluate(model, {"a": [{"x\x1b[2J": 2.5}]})
    assert capsys.readouterr().out.splitlines() == [
        "eval: 1 task, 1 sample of each, 95% intervals",
        "             mean",
        "reward    m  0",
        "x\\x1b[2J  m  2.5",
        "No rollout failed.",
    ]


async def test_a_comparison_pairs_tasks_by_id_and_lists_the_largest_changes_first(model):
    before = await evaluate(model, {"a": [1], "b": [2], "c": [3], "d": [4], "e": [5], "f": [OSError()]})
    after = await evaluate(model, {"e": [5], "d": [3], "c": [4], "b": [7], "a": [-2], "g": [9]})
    difference = after.compare_with(before).metrics["reward"]
    assert (difference.better, difference.worse, difference.tasks) == (["b", "c"], ["a", "d"], 5)
    margin = 2.7764 * math.sqrt(8.8 / 5)  # The changes are -3, 5, 1, -1 and 0.
    assert difference.mean.model_dump() == pytest.approx(
        {"value": 0.4, "low": 0.4 - margin, "high": 0.4 + margin}, abs=1e-3
    )
    with pytest.raises(ValueError, match="same seed"):
        after.compare_with(await evaluate(model, {"a": [1]}, seed=1))


@pytest.mark.parametrize("failure", [OSError(), math.nan])
@pytest.mark.parametrize("good", [1, 5])
async def test_failing_on_hard_samples_or_tasks_is_no_clear_gain(model, failure, good):
    """The later checkpoint solves the same samples, and fails where the earlier one scored 0."""
    script = {f"mixed {n}": [good, 0, good * (n % 2), 0] for n in range(20)} | {"hard": [0] * 4}
    before = await evaluate(model, script)
    after = await evaluate(model, {task: [x or failure for x in own] for task, own in script.items()})
    gain = after.compare_with(before).metrics["reward"]
    assert gain.mean.low <= 0 < gain.mean.value and gain.better == gain.worse == []
    assert (gain.tasks, gain.half_failed_pairs) == (20, 54)
    loss = before.compare_with(after).metrics["reward"]
    assert loss.mean.value < 0 <= loss.mean.high and loss.worse == []


async def test_a_gain_that_failures_cannot_explain_stays_clear(model):
    script = {str(n): [0, n % 2] for n in range(20)}
    before = await evaluate(model, script | {"broken": [OSError()] * 2})
    later = {task: [1, 1] for task in script} | {"0": [OSError(), 1], "broken": [OSError()] * 2}
    gain = (await evaluate(model, later)).compare_with(before).metrics["reward"]
    assert gain.mean.low > 0.5 and len(gain.better) == 20 and gain.half_failed_pairs == 1


async def test_failures_are_reported_without_the_table_too(model, caplog):
    await evaluate(model, {"a": [OSError(), 1]}, verbose=False)
    assert "1 of 2 rollouts failed (1 OSError). The means leave them out" in caplog.text
    caplog.clear()
    await evaluate(model, {"a": [OSError(), 1]}, verbose=False, failure_scores={"reward": 0})
    assert "1 of 2 rollouts failed" in caplog.text and "leave them out" not in caplog.text


async def test_tasks_that_open_alike_are_paired_by_value_in_any_order(model):
    async def guess(model, secret):
        return art.Trajectory(messages_and_choices=[{"role": "user", "content": "Guess."}], reward=secret)

    before = await art.evaluate(model, guess, [3, 5, 8, 13], samples=1)
    for secrets in ([13, 8, 5, 3], [8, 21, 3], [8]):
        change = (await art.evaluate(model, guess, secrets, samples=1)).compare_with(before).metrics["reward"]
        assert (change.tasks, change.better, change.worse) == (len(set(secrets) - {21}), [], [])


async def test_a_rollout_that_changes_its_task_is_reported(model, caplog):
    async def append(model, task):
        task["messages"].append("Hi.")
        return art.Trajectory()

    await art.evaluate(model, append, [{"messages": []}])
    assert "The tasks changed" in caplog.text


async def test_other_weights_that_happen_to_agree_keep_an_interval(model):
    result = (await evaluate(model, {"a": [1], "b": [0], "c": [0]}))["m"]
    change = compare(result, result, ("abc", "abc")).metrics["reward"].mean
    assert change.low < change.value == 0 < change.high


async def test_it_is_stored_whole_and_a_repeat_by_a_resumed_script_replaces_it(model):
    script = {"a": [1, 0], "b": [1, 1]}
    await evaluate(model, script)
    evaluation = await evaluate(art.Model(name="m", project="p", base_path=model.base_path), script)
    (file,) = evaluation_files(model._folder())
    assert read_evaluation(file).model_dump() == evaluation.model_dump()
    (stored,) = art.load_run(model.base_path).evaluations()
    assert evaluation.compare_with(stored).metrics["reward"].tasks == 2
    await evaluate(model, script, thresholds={"reward": 0})
    assert len(evaluation_files(model._folder())) == 2
    file.write_text('{"format_version": 3}')
    with pytest.raises(DamageError, match=f"{file.name} is damaged: split"):
        read_evaluation(file)


async def test_if_every_rollout_fails_the_error_is_raised(model):
    with pytest.raises(KeyError, match="typo"):
        await evaluate(model, {"a": [KeyError("typo")], "b": [OSError()]})
    assert not evaluation_files(model._folder())


async def test_a_rollout_that_hangs_fails_at_the_timeout(model):
    async def rollout(model, seconds):
        await asyncio.sleep(seconds)
        return art.Trajectory()

    evaluation = await art.evaluate(model, rollout, [0, 60], samples=1, timeout=0.2)
    assert evaluation["m"].scores["exception_rate"] == [[0], [1]]


async def test_a_threshold_for_an_unknown_metric_warns(model):
    with pytest.warns(UserWarning, match="sucess"):
        await evaluate(model, {"a": [1]}, thresholds={"sucess": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": []}, "no tasks"),
        ({"tasks": "one question"}, "not one str"),
        ({"tasks": pa.table({"question": ["a"]})}, "give its rows"),
        ({"split": "train"}, "overwrite the training curves"),
        ({"samples": 0}, "at least 1"),
        ({"checkpoints": []}, "no checkpoints"),
        ({"checkpoints": [0]}, "served elsewhere"),
        ({"split": "../x"}, "cannot name a folder"),
        ({"thresholds": 4}, "must map names"),
        ({"failure_scores": {"reward": math.nan}}, "finite numbers"),
    ],
)
async def test_bad_arguments_are_refused_before_any_rollout(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        await art.evaluate(model, lambda *_: pytest.fail("it ran"), **{"tasks": ["a"]} | options)


def test_a_tasks_noise_ignores_orders_and_addresses_that_change_between_processes():
    one = {"tags": {"a", "b", 1, 9}, "sandbox": object(), "n": 1}
    other = {"n": 1, "sandbox": object(), "tags": {9, 1, "b", "a"}}
    assert task_keys([one]) == task_keys([other]) != task_keys([other | {"n": 2}])
    tasks = [SimpleNamespace(question=text) for text in "ab"]
    assert task_keys(tasks) == task_keys(tasks[::-1])[::-1]
    assert task_keys([{1, 9}]) == task_keys([{9, 1}])


@pytest.mark.parametrize("make", [lambda n: date(2024, 1, n), lambda n: UUID(int=n), Decimal, range])
def test_tasks_that_differ_in_a_standard_type_keep_their_noise_in_any_order(make):
    tasks = [{"value": make(n)} for n in (1, 2)]
    assert task_keys(tasks) == task_keys(tasks[::-1])[::-1]
