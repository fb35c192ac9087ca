"""Which steps of a run were supervised, so that a script which is run again does not repeat them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict


class SftStep(TypedDict):
    """One supervised step, as each later checkpoint records it."""

    step: int
    digest: str  # of the data and the settings
    metrics: dict[str, float | None]


def steps_in_history(rows: Iterable[Mapping[str, Any]], latest_step: int) -> list[SftStep]:
    """Find the SFT steps of a run of format version 1. It has no digests, so the data's size stands in."""
    found = {}
    for row in rows:
        if "loss/first_batch" in row and "trained/trajectories" in row and row["step"] <= latest_step:
            metrics = {key: value for key, value in row.items() if "/" in key}
            digest = _size_digest(int(row["trained/trajectories"]))
            found[row["step"]] = SftStep(step=row["step"], digest=digest, metrics=metrics)
    return [found[step] for step in sorted(found)]


def _size_digest(examples: int) -> str:
    return f"{examples} examples"


class SftLedger:
    """Matches a resumed script's `train_sft` calls with the steps that the run already has.

    A script that has not read the run's step starts from the top, so a call that matches a step is that step.
    A script that has read the step may have skipped ahead by itself, and may mean to train on the same data
    again. Its call counts as done only if the run has since moved on to RL and never came back to that data.
    Otherwise the call is refused: a loop over epochs and a call without a guard look the same from here.
    """

    def __init__(self, steps: Sequence[SftStep], resumed_at: int) -> None:
        self.steps = list(steps)
        self._resumed_at = resumed_at
        self._unclaimed = list(steps)

    def claim(self, digest: str, examples: int, latest_step: int, script_knows_step: bool) -> SftStep | None:
        """Return the earlier step that this call repeats, or None for new work. A step matches once."""
        if latest_step != self._resumed_at:  # The script has trained since the resume, so it has caught up.
            return None
        wanted = (digest, _size_digest(examples))
        match = next((entry for entry in self._unclaimed if entry["digest"] in wanted), None)
        if match is None:
            return None
        may_be_new_work = script_knows_step or match["digest"] != digest
        if may_be_new_work and not self._was_followed_by_rl(match["digest"]):
            if match["digest"] == digest:
                raise RuntimeError(
                    f"Step {match['step']} trained on this data already. The script has read the run's step, "
                    "so this call may be that step again, or a further epoch. To have it skipped, call "
                    "train_sft before get_step() and get_position(). To train on it again, pass repeat=True."
                )
            return None
        self._unclaimed.remove(match)
        return match

    def _was_followed_by_rl(self, digest: str) -> bool:
        """Return whether the run went on from this data to RL, and never trained on the data again."""
        own_steps = [entry["step"] for entry in self.steps if entry["digest"] == digest]
        sft_steps = {entry["step"] for entry in self.steps}
        later_steps = range(own_steps[0], self._resumed_at + 1)
        first_rl_step = next((step for step in later_steps if step not in sft_steps), None)
        return first_rl_step is not None and first_rl_step > own_steps[-1]
