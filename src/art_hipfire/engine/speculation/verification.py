"""Which drafts are drawn against, and which of them are accepted."""

import math
from collections import Counter
from itertools import groupby, takewhile

import numpy as np

from art_hipfire.engine.sequence import SampledToken, Sequence
from art_hipfire.engine.slot import ScheduledChunk
from art_hipfire.models.masks import GrammarMasks, Mask, allows

Verdict = tuple[int, int]  # a sequence's first row among a step's draws, and its number of right drafts


def masks_after_drafts(
    chunks: list[ScheduledChunk], masks: GrammarMasks
) -> dict[Sequence, list[Mask | None]]:
    """Return each sequence's present mask, and then one for every draft that a draw may follow.

    No draw follows a draft that ends the turn, asks for a snapshot, breaks the grammar or makes the grammar
    force a token. If the engine draws that token itself, it ends the step as it would without drafts.
    """
    found: dict[Sequence, list[Mask | None]] = {}
    walks = []  # (the masks so far, a copy of the grammar's matcher, the drafts)
    for chunk in chunks:
        sequence = chunk.slot.sequence
        drafts = _ordinary_drafts(sequence, chunk.end)
        if sequence.matcher and sequence.mask is not None:
            found[sequence] = [sequence.mask]
            if drafts and allows(sequence.mask, drafts[0]):
                walks.append((found[sequence], sequence.matcher.fork(), drafts))
        else:
            found[sequence] = [None] * (1 + len(drafts))
    while walks:
        tokens = [drafts[len(own) - 1] for own, _, drafts in walks]
        results = masks.advance([matcher for _, matcher, _ in walks], tokens)
        going_on = []
        for (own, matcher, drafts), mask in zip(walks, results, strict=True):
            if isinstance(mask, np.ndarray):
                own.append(mask)
                if len(own) <= len(drafts) and allows(mask, drafts[len(own) - 1]):
                    going_on.append((own, matcher, drafts))
        walks = going_on
    return found


def count_accepted(sequences: list[Sequence], tokens: list[SampledToken]) -> dict[Sequence, Verdict]:
    """Given each row's sequence and draw, count each sequence's drafts up to the first that differs."""
    verdicts = {}
    for sequence, own_rows in groupby(range(len(tokens)), sequences.__getitem__):
        first, *later = own_rows
        accepted = 0
        for draft in sequence.buffer[sequence.length :][: len(later)].tolist():
            drawn = tokens[first + accepted]
            if drawn.id != draft or not math.isfinite(drawn.logprob):
                break
            accepted += 1
        verdicts[sequence] = first, accepted
    return verdicts


def draws_and_drafts(sequences: list[Sequence], drawing: list[Sequence]) -> np.ndarray:
    """Lay out what `count_accepted` compares, for the device. `drawing` has the sequence of each draw.

    Returns [2, sequences, most draws]: the rows of each sequence's draws, and the draft that each must equal
    for the next to count. The last draw's is -1, and both are repeated to fill the array.
    """
    counts = Counter(drawing)
    last_rows = dict(zip(drawing, range(len(drawing)), strict=True))
    lasts, later = np.array([(last_rows[x], counts[x] - 1) for x in sequences]).T
    found = np.full((2, len(sequences), later.max() + 1), -1)
    found[0] = np.minimum((lasts - later)[:, None] + np.arange(found.shape[2]), lasts[:, None])
    for drafts, sequence, count in zip(found[1], sequences, later.tolist(), strict=True):
        drafts[:count] = sequence.buffer[sequence.length :][:count]
    return found


def _ordinary_drafts(sequence: Sequence, end: int) -> list[int]:
    special = (*sequence.params.stop_ids, *sequence.request.diverges_after)
    return list(
        takewhile(lambda token: token not in special, sequence.buffer[sequence.length : end].tolist())
    )
