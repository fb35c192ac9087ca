"""Which drafts are drawn against, and which of them are accepted."""

from itertools import takewhile

import numpy as np

from art_hipfire.engine.sampling import SampledTokens
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk
from art_hipfire.models.masks import GrammarMasks, Mask, allows


def drafts_still_follow(chunk: ScheduledChunk) -> bool:
    """Whether a chunk's drafts are of use, now that the token before them has been delivered.

    That token may have ended the turn, asked for a snapshot or made the grammar force others.
    """
    sequence = chunk.slot.sequence
    known = chunk.end - chunk.drafts
    return known == sequence.length and not sequence.finish and known not in sequence.snapshot_points


def drafts_to_check(
    drafts: dict[Sequence, list[int]], masks: GrammarMasks
) -> dict[Sequence, list[tuple[int, Mask | None]]]:
    """Return each sequence's drafts that a draw may follow, with the mask for that draw.

    No draw follows a draft that ends the turn, asks for a snapshot, breaks the grammar or makes the grammar
    force a token. If the engine draws that token itself, it ends the step as it would without drafts.
    """
    found: dict[Sequence, list[tuple[int, Mask | None]]] = {}
    walks = []  # (what has been found so far, a copy of the grammar's matcher, the drafts)
    for sequence, own in drafts.items():
        ordinary = _ordinary_drafts(sequence, own)
        if sequence.matcher and sequence.mask is not None:
            found[sequence] = []
            if ordinary and allows(sequence.mask, ordinary[0]):
                walks.append((found[sequence], sequence.matcher.fork(), ordinary))
        else:
            found[sequence] = [(draft, None) for draft in ordinary]
    while walks:
        tokens = [own[len(checked)] for checked, _, own in walks]
        results = masks.advance([matcher for _, matcher, _ in walks], tokens)
        going_on = []
        for (checked, matcher, own), token, mask in zip(walks, tokens, results, strict=True):
            if isinstance(mask, np.ndarray):
                checked.append((token, mask))
                if len(checked) < len(own) and allows(mask, own[len(checked)]):
                    going_on.append((checked, matcher, own))
        walks = going_on
    return found


def count_accepted(sampled: SampledTokens, sequences: list[Sequence]) -> list[int]:
    """Wait for the draws, and count each sequence's drafts up to the first that differs from its draw."""
    firsts, differing = sampled.draws.rows_until(sequences, np.array(sampled.draws.drafts) != sampled.wait())
    return (differing - firsts).tolist()


def _ordinary_drafts(sequence: Sequence, drafts: list[int]) -> list[int]:
    special = sequence.special_tokens
    return drafts if special.isdisjoint(drafts) else list(takewhile(lambda x: x not in special, drafts))
