"""Dynamic sampling: a gather that goes on until enough of its groups have something to teach."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from art_hipfire.common.train_settings import TrainSettings
from art_hipfire.rl.selection import select
from art_hipfire.rl.speed import count_discarded
from art_hipfire.rollouts.gather import AfterEach, name_split, run_group
from art_hipfire.rollouts.groups import TrajectoryGroup
from art_hipfire.rollouts.runner import RolloutRunner, gather_or_cancel

_DRAWS_PER_USEFUL_GROUP = 10
_log = logging.getLogger("art_hipfire")


class UsefulGroups(NamedTuple):
    """What `gather_useful_groups` returns. Both lists are in the order in which the groups were drawn."""

    useful: list[TrajectoryGroup]
    sampled: list[TrajectoryGroup]  # the useful groups and all the others


def is_trainable(group: TrajectoryGroup, settings: TrainSettings, name: str | None = None) -> bool:
    """Whether a step with these settings would use the group, for the model `name` or else for any."""
    sampled_by = {turn.model.partition("@")[0] for member in group for turn in member._turns() if turn}
    return any(
        select([group], model, 0, settings).groups for model in ([name] if name else sorted(sampled_by))
    )


async def gather_useful_groups(
    groups: Iterable[Awaitable[TrajectoryGroup]],
    count: int,
    *,
    is_useful: Callable[[TrajectoryGroup], bool] | None = None,
    max_groups: int | None = None,
    pbar_desc: str | None = "gather",
    max_exceptions: float = 0,
    max_metrics: int | None = None,
    after_each: AfterEach | None = None,
    split: str | None = None,
    timeout: float | None = None,
    **settings: Any,
) -> UsefulGroups:
    """Run `count` groups at once, and draw another in the place of each that is not useful.

    Without `is_useful`, a group is useful if `backend.train` would use it under `settings`.
    At most `max_groups` are drawn. The other options are those of `gather_trajectory_groups`.
    """
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"count must be a whole number from 1, not {count!r}")
    if max_groups is None:
        max_groups = _DRAWS_PER_USEFUL_GROUP * count
    if not isinstance(max_groups, int) or max_groups < count:
        raise ValueError(f"max_groups must be a whole number from count, {count}, not {max_groups!r}")
    if is_useful and settings:
        raise TypeError(f"is_useful decides by itself, so it cannot honour {', '.join(settings)}")
    judge = is_useful or partial(is_trainable, settings=TrainSettings(**settings))
    runner = RolloutRunner(pbar_desc, 0, max_exceptions, max_metrics, timeout)
    split_name = name_split(split, pbar_desc, count)
    draws = enumerate(islice(groups, max_groups))
    verdicts: dict[int, list[tuple[TrajectoryGroup, bool]]] = {}  # by draw

    # Each job replaces only its own useless groups. So, whatever the timing, the groups that are drawn are
    # the shortest run of `groups` that has `count` useful ones.
    async def find_one() -> None:
        for index, item in draws:
            runner.bar.grow(1)
            results = await run_group(item, (split_name, index), runner, after_each)
            verdicts[index] = [(group, judge(group)) for group in results]
            if any(useful for _, useful in verdicts[index]):
                return

    with runner.bar, runner.watchdog:
        await gather_or_cancel([find_one() for _ in range(count)], [])
    ordered = [verdict for index in sorted(verdicts) for verdict in verdicts[index]]
    found = [group for group, useful in ordered if useful]
    count_discarded((group for group, useful in ordered if not useful), found)
    if len(found) < count:
        cause = "max_groups was reached" if len(verdicts) == max_groups else "there were no more"
        _log.warning("Only %d of %d groups were useful, not %d: %s.", len(found), len(verdicts), count, cause)
    return UsefulGroups(found, [group for group, _ in ordered])
