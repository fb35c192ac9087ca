"""Drafts by copying what followed the same tokens in the prompt, in a sibling or in an earlier rollout."""

import numpy as np
import torch
from torch import Tensor

from art_hipfire.engine.sampling import SampledTokens
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot
from art_hipfire.engine.speculation.drafter import DraftOffer
from art_hipfire.engine.speculation.ngram_index import PRIOR_ACCEPTANCE, NgramIndex


class NgramDrafter:
    """Needs no weights and no work on the device."""

    runs_model = False
    prior_acceptance = PRIOR_ACCEPTANCE

    def __init__(self) -> None:
        self._index = NgramIndex()
        self._tokens = np.zeros((0, 0), np.int32)  # of the last offer
        self._rows: dict[int, int] = {}  # by the id of the sequence, which this must not keep alive

    def offer(self, sequences: list[Sequence], depth: int) -> DraftOffer:
        """Look the sequences up. Behind a placeholder, a match's first token is the guess for that one."""
        self._tokens, lengths, kinds = self._index.lookup(sequences, depth + 1)
        self._rows = {id(sequence): row for row, sequence in enumerate(sequences)}
        unknown = np.array([sequence.placeholders for sequence in sequences])
        return DraftOffer((lengths - unknown).clip(0, depth), kinds)

    def draft(self, slots: list[Slot], depth: int, sampled: SampledTokens | None) -> Tensor:
        """Return what the last offer found."""
        return torch.from_numpy(self._tokens[[self._rows[id(slot.sequence)] for slot in slots], :depth])

    def follow(self, chunks: list[ScheduledChunk]) -> None:
        """The index catches up when it is next asked."""

    def finish(self, sequence: Sequence) -> None:
        """Keep the sequence's tokens for its tenant's later rollouts."""
        self._index.finish(sequence)

    def warm_up(self) -> None:
        """There are no kernels to compile."""
