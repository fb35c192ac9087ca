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

    def start(self, slots: list[Slot], sampled: SampledTokens, depth: int) -> None:
        """Start the passes for the next step, behind tokens that the host has not read. Only if `runs_model`.

        The device then drafts while the host delivers those tokens and plans that step.
        """

    def draft(self, chunks: list[ScheduledChunk]) -> Tensor:
        """Return tokens [chunks, depth] for sequences of the last offer, on the device if `runs_model`.

        Row i continues the sequence of chunk i, and its first `chunks[i].drafts` tokens count.
        """

    def follow(self, chunks: list[ScheduledChunk]) -> None:
        """Take note of the chunks of a step that is about to run, with drafts or without."""

    def finish(self, sequence: Sequence) -> None:
        """Take note of a sequence that has ended."""

    def warm_up(self) -> None:
        """Compile the drafter's kernels."""
