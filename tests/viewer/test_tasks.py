"""The table of tasks, one task's page, and its pairs of rollouts."""

import pytest

from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory
from art_hipfire.viewer.pairs import first_difference
from hipfire_adapters.sampling import SamplingParams
from tests.viewer.support import COURSES, RUN, attempt, reader, turn, write_courses, writer


def kinds(table):
    return {row["task"]: row["kind"] for row in table["tasks"]}


def test_tasks_are_sorted_by_how_they_went(tmp_path):
    write_courses(tmp_path)
    get = reader(tmp_path)
    table = get("tasks", run=RUN)
    assert kinds(table) == {name: name for name in COURSES} and set(table["counts"].values()) == {1}
    (learned,) = get("tasks", run=RUN, kind="learned")["tasks"]
    assert (learned["title"], learned["trend"], learned["latest"]) == ("Do learned.", [0, 0.5, 1], 4)
    assert (table["solved"], learned["early"], learned["late"], learned["rollouts"]) == (3.6, 0, 1, 6)
    assert set(kinds(get("tasks", run=RUN, solved=0)).values()) == {"always"}
    assert kinds(get("tasks", run=RUN, by="missed", find="DO L")) == {"learned": "lost", "lost": "learned"}


def test_a_failure_is_not_a_success_and_equal_zeros_are_not_either(tmp_path):
    failure = StoredTrajectory(exception={"type": "E", "message": "", "traceback": ""})
    with writer(tmp_path) as run:
        run.log_trajectories("train", 1, [StoredGroup([attempt("a", 1), failure]), StoredGroup([failure])])
        run.log_trajectories("val", 1, [StoredGroup([attempt("a", 0), attempt("b", 0)])])
    get = reader(tmp_path)
    table = get("tasks", run=RUN)
    assert (kinds(table), table["unknown"]) == ({"a": "mixed"}, 1)
    assert kinds(get("tasks", run=RUN, split="val")) == {"a": "never", "b": "never"}
    visits = get("task", run=RUN, task="a")["visits"]
    assert [(x["split"], x["rollouts"], x["failed"], x["mean"]) for x in visits] == [
        ("train", 2, 1, 1),
        ("val", 1, 0, 0),
    ]
    assert "no rollout of the task 'c'" in get("task", 404, run=RUN, task="c")["error"]


def test_rollouts_are_paired_by_their_seed_and_then_in_order(tmp_path):
    def seeded(seed, *ids):
        return attempt("a", 0, observations=(turn(ids, params=SamplingParams(max_tokens=9, seed=seed)),))

    with writer(tmp_path) as run:
        run.log_trajectories("val", 0, [StoredGroup([seeded(5, 1), seeded(6, 1, 2, 3), seeded(7, 1)])])
        run.log_trajectories("val", 4, [StoredGroup([attempt("b", 0)])])
        run.log_trajectories("val", 4, [StoredGroup([seeded(6, 1, 2, 4), seeded(8, 1)])])
    pairs = reader(tmp_path)("pairs", run=RUN, task="a", a=0, a_split="val", b=4, b_split="val")["pairs"]
    places = [[side and (side["group"], side["rollout"]) for side in pair["sides"]] for pair in pairs]
    assert places == [[(0, 1), (1, 0)], [(0, 0), (1, 1)], [(0, 2), None]]
    assert [(pair["same_seed"], pair["parting"]) for pair in pairs] == [
        (True, {"turn": 0, "part": "sample", "index": 2}),
        (False, None),
        (False, None),
    ]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([((1, 2), (0,)), ((3,), (0, 1, 2, 8))], None),
        ([((1, 2), (0,)), ((4,), (0, 1, 2, 9))], (1, "prompt", 3)),  # A tool answered differently.
        ([((1, 2), (0,)), ((3, 3), (0, 1, 2, 8))], (1, "sample", 1)),
        ([((7, 2), (0,))], (0, "sample", 0)),
        ([((1, 2), (0,))], (1, "turn", 0)),
    ],
)
def test_the_first_difference(other, expected):
    parting = first_difference([turn((1, 2), (0,)), turn((3,), (0, 1, 2, 8))], [turn(*one) for one in other])
    assert (parting and tuple(parting.values())) == expected
