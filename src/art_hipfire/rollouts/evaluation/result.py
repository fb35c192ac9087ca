"""What `evaluate` returns."""

from itertools import chain

from pydantic import PrivateAttr

from art_hipfire.rollouts.evaluation import comparisons
from art_hipfire.rollouts.evaluation.table import format_table
from art_hipfire.rollouts.evaluation.task_names import matching_ids
from art_hipfire.rollouts.trajectories import Trajectory
from art_hipfire.runs.evaluations import CheckpointResult, Comparison, StoredEvaluation

Outcomes = list[list[Trajectory | Exception]]  # by task and then by sample


class Evaluation(StoredEvaluation):
    """The scores and statistics of one call to `evaluate`. Printing it gives the table.

    Its methods take a checkpoint as a step, as "base", or as a label in the table.
    """

    _outcomes: dict[str, Outcomes] = PrivateAttr(default_factory=dict)  # by label

    def __str__(self) -> str:
        return format_table(self)

    def __repr__(self) -> str:
        return format_table(self)  # A notebook shows this, and the scores would fill its page.

    def __getitem__(self, checkpoint: int | str) -> CheckpointResult:
        for result in self.checkpoints:
            if checkpoint in (result.step, result.label):
                return result
        labels = ", ".join(result.label for result in self.checkpoints)
        raise KeyError(f"{checkpoint!r} was not evaluated; there are {labels}")

    def rollouts(self, checkpoint: int | str) -> Outcomes:
        """Return each task's list of trajectories, in which a failed rollout is its exception."""
        return self._outcomes[self[checkpoint].label]

    def pairs(self) -> list[tuple[Trajectory, Trajectory]]:
        """List the first and the last checkpoint's rollouts that shared their noise, if neither failed."""
        before = chain.from_iterable(self._outcomes[self.checkpoints[0].label])
        after = chain.from_iterable(self._outcomes[self.checkpoints[-1].label])
        return [
            (old, new)
            for old, new in zip(before, after, strict=True)
            if isinstance(old, Trajectory) and isinstance(new, Trajectory)
        ]

    def compare(self, before: int | str, after: int | str) -> Comparison:
        """Return the paired differences from one of this evaluation's checkpoints to another."""
        old = self[before]
        new = self[after]
        same_weights = old.version == new.version
        return comparisons.compare(old, new, (self.tasks, self.tasks), same_weights=same_weights)

    def compare_with(self, earlier: StoredEvaluation) -> Comparison:
        """Return the paired differences from another evaluation's last checkpoint to this one's last.

        The other may be of a checkpoint that has since been deleted, or of another run.
        """
        if (earlier.seed, earlier.samples) != (self.seed, self.samples):
            raise ValueError("evaluations share their noise only if they have the same seed and samples")
        ids = matching_ids(earlier, self)
        if all(task is None for task in ids):
            raise ValueError(
                "these evaluations have no task in common. If the tasks are the same but their opening "
                'messages differ, give each trajectory metadata["task_id"].'
            )
        return comparisons.compare(earlier.checkpoints[-1], self.checkpoints[-1], (ids, self.tasks))
