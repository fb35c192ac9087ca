"""How long a step spent sampling and updating, and its tokens a second. ART calls the sampler the actor."""

import math
from collections.abc import Iterable, Mapping
from itertools import cycle

from art_hipfire.rollouts.groups import TrajectoryGroup
from art_hipfire.rollouts.trajectories import RolloutTiming


def count_discarded(discarded: Iterable[TrajectoryGroup], kept: Iterable[TrajectoryGroup]) -> None:
    """Makes the `discarded` groups part of the `sampling_speed` of the `kept` ones."""
    heirs = cycle(trajectory for group in kept for trajectory in group)
    for heir, group in zip(heirs, discarded, strict=False):
        heir._discarded = getattr(heir, "_discarded", frozenset()) | _timings([group])


def sampling_speed(groups: Iterable[TrajectoryGroup]) -> dict[str, float]:
    """The time during which any of the groups' rollouts ran, and their rate. Empty if one was not timed."""
    timings = _timings(groups)
    periods = [timing.period for timing in timings if timing.period]
    if len(periods) < len(timings):
        return {}
    seconds = 0.0
    counted_until = -math.inf
    for start, end in sorted(periods):
        seconds += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    tokens = sum(timing.tokens for timing in timings)
    return (
        {"time/step_actor_s": seconds, "throughput/step_actor_tok_per_s": tokens / seconds} if seconds else {}
    )


def speculation_figures(counts: Mapping[str, int]) -> dict[str, float]:
    """The drafted tokens among an engine's `counts`, and the share accepted. Empty if there were none."""
    drafted = counts.get("drafted_tokens")
    if not drafted:
        return {}
    acceptance = counts.get("accepted_drafts", 0) / drafted
    return {"throughput/drafted_tokens": float(drafted), "throughput/draft_acceptance": acceptance}


def training_speed(metrics: Mapping[str, float], seconds: float) -> dict[str, float]:
    """The update's time, under our name and ART's, and the tokens a second if it computed any."""
    speed = {"time/train_seconds": seconds, "time/step_trainer_s": seconds}
    if metrics.get("prefix_tree/tokens"):
        speed["throughput/step_trainer_tok_per_s"] = metrics["prefix_tree/tokens"] / seconds
    return speed


def _timings(groups: Iterable[TrajectoryGroup]) -> set[RolloutTiming]:
    """Those of the groups' rollouts and of any discarded for them. Each rollout counts once."""
    timings = set()
    for trajectory in (trajectory for group in groups for trajectory in group):
        timings.update(getattr(trajectory, "_discarded", ()))  # An earlier release's pickle lacks these.
        if turns := trajectory._recorded_turns():
            tokens = sum(len(turn.ids) for turn in turns)
            timings.add(RolloutTiming(turns[-1].id, getattr(trajectory, "_period", None), tokens))
    return timings
