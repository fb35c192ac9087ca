"""How long a step spent sampling and updating, and its tokens a second. ART calls the sampler the actor."""

import math
from collections.abc import Iterable, Mapping

from art_hipfire.rollouts.groups import TrajectoryGroup


def sampling_speed(groups: Iterable[TrajectoryGroup]) -> dict[str, float]:
    """The time during which any of the groups' rollouts ran, and their rate. Empty if one was not timed."""
    periods = []
    tokens = 0
    for trajectory in (trajectory for group in groups for trajectory in group):
        turns = trajectory._recorded_turns()
        if turns:
            period = getattr(trajectory, "_period", None)  # An earlier release's pickle has none.
            if period is None:
                return {}
            periods.append(period)
            tokens += sum(len(turn.ids) for turn in turns)
    seconds = 0.0
    counted_until = -math.inf
    for start, end in sorted(periods):
        seconds += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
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
