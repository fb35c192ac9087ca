"""The interface of whatever guesses a sequence's next tokens. A wrong guess costs time, and nothing else."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from art_hipfire.engine.sampling import SampledTokens
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot


class DraftOffer(NamedTuple):
    """What a drafter could draft for each of several sequences."""

    lengths: np.ndarray
    kinds: (
        np.ndarray
    )  # indices into `Drafter.prior_acceptance`; acceptance is measured for each kind of draft


class Drafter(Protocol):
    """A source of drafts."""

    runs_model: bool  # whether it drafts on the device, in a pass for each level of depth
    prior_acceptance: np.ndarray  # a guess for each kind of draft; a kind that it rules out is never tried

    def offer(self, sequences: list[Sequence], depth: int) -> DraftOffer:
        """Say, without using the device, what `draft` could give. A last token may be a placeholder."""

    def draft(self, slots: list[Slot], depth: int, sampled: SampledTokens | None) -> Tensor:
        """Return tokens [slots, depth] for slots of the last offer. Those beyond a slot's offer are ignored.

        If `runs_model`, they follow the tokens of `sampled`, which the host has not read, and are on the
        device. It then drafts while the host plans the next step.
        """

    def follow(self, chunks: list[ScheduledChunk]) -> None:
        """Take note of the chunks of a step that is about to run, with drafts or without."""

    def finish(self, sequence: Sequence) -> None:
        """Take note of a sequence that has ended."""

    def warm_up(self) -> None:
        """Compile the drafter's kernels."""
