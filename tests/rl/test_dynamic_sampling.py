import asyncio
import itertools

import pytest

import art_hipfire as art
from tests.support.errand import ask, new_backend, new_model, remark


def has_spread(group):
    return len({member.reward for member in group}) > 1


def numbered(is_tied, delay=lambda number: 0):
    """Endless groups of two, which sample nothing."""

    async def member(number, reward):
        await asyncio.sleep(delay(number))
        return art.Trajectory(reward=0 if is_tied(number) else reward)

    for number in itertools.count():
        yield art.trajectory_group((member(number, reward) for reward in (0, 1)), metadata={"n": number})


def numbers(groups):
    return [group.metadata["n"] for group in groups]


@pytest.mark.parametrize("delay", [lambda n: 0, lambda n: n / 500, lambda n: (8 - n) / 500])
async def test_the_groups_drawn_do_not_depend_on_timing(delay):
    groups = numbered(lambda number: number % 3 != 1, delay)
    useful, sampled = await art.gather_useful_groups(groups, 3, is_useful=has_spread)
    assert (numbers(useful), numbers(sampled)) == ([1, 4, 7], list(range(8)))
    assert numbers([await next(groups)]) == [8]  # none was drawn and then dropped


async def test_it_ends_at_the_limit_or_with_the_groups(caplog):
    useful, sampled = await art.gather_useful_groups(numbered(bool), 2, is_useful=has_spread)
    assert (numbers(useful), len(sampled)) == ([0], 20)
    assert "Only 1 of 20 groups were useful, not 2: max_groups was reached" in caplog.text
    few = itertools.islice(numbered(bool), 3)
    assert len((await art.gather_useful_groups(few, 2, is_useful=has_spread)).sampled) == 3
    assert "there were no more" in caplog.text


async def test_a_group_is_judged_before_it_is_found_useful():
    async def judge(group):
        group.trajectories[0].reward = 1
        return group if group.metadata["n"] else None

    groups = numbered(lambda number: True)
    useful, sampled = await art.gather_useful_groups(groups, 2, is_useful=has_spread, after_each=judge)
    assert numbers(useful) == numbers(sampled) == [1, 2]


async def test_failed_rollouts_count_towards_one_limit():
    async def fail():
        raise KeyError("no such task")

    def failing():
        return (art.trajectory_group([fail()]) for _ in itertools.count())

    with pytest.raises(KeyError):
        await art.gather_useful_groups(failing(), 1, max_exceptions=3, max_groups=4)
    useful, sampled = await art.gather_useful_groups(failing(), 1, max_exceptions=3, max_groups=3)
    assert (useful, [len(group.exceptions) for group in sampled]) == ([], [1, 1, 1])


@pytest.mark.parametrize(("count", "max_groups"), [(0, None), (1.5, None), (3, 2), (1, "9")])
async def test_bad_counts_are_refused(count, max_groups):
    with pytest.raises(ValueError, match="whole number"):
        await art.gather_useful_groups([], count, max_groups=max_groups)


async def test_by_default_a_group_is_useful_if_a_step_trains_on_it(checkpoint, tmp_path):
    async with new_backend(tmp_path) as backend:
        model = await new_model(backend, checkpoint("qwen3"))
        cases = [((1, 1), 1), ((0, 1), 0), ((0, float("nan")), 1), ((0, 1), 1), ((2, 5), 1), ((0, 1), 1)]
        groups = (
            art.trajectory_group(remark(model, reward, temperature=temperature) for reward in rewards)
            for rewards, temperature in cases
        )
        useful, sampled = await art.gather_useful_groups(groups, 2)
        assert useful == sampled[3:] and len(sampled) == 5
        for given in (useful, sampled):
            assert (await backend.train(model, given, verbose=False)).metrics["trained/groups"] == 2

        async def two_turns():
            trajectory = await remark(model, 1, max_tokens=1)
            trajectory.messages_and_choices.append(await ask(model, max_tokens=1))
            return trajectory

        # The rewards are equal, and one of them comes a turn later.
        (tied,) = await art.gather_trajectory_groups([art.trajectory_group([remark(model, 1), two_turns()])])
        for settings, count in [({}, 0), ({"discount": 0.5}, 1), ({"advantage_fn": lambda _: [0, 1]}, 1)]:
            assert len((await art.gather_useful_groups([tied], 1, **settings)).useful) == count
        assert not (await art.gather_useful_groups(useful, 1, advantage_fn=lambda _: [0, 0])).useful


async def test_settings_that_would_be_ignored_are_refused():
    with pytest.raises(TypeError, match="cannot honour discount"):
        await art.gather_useful_groups([], 1, is_useful=has_spread, discount=0.5)
    with pytest.raises(ValueError, match="discuont"):
        await art.gather_useful_groups([], 1, discuont=0.5)
