"""Packing token sequences into a prefix tree, so that what they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from art_hipfire.models.tokens import Tokens, common_prefix

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """A tree of segments, which are runs of tokens without a fork. A row is an index into `tokens`."""

    tokens: Tokens  # depth first
    lengths: list[int]  # of each segment
    parents: list[int]  # the segment that each segment continues, or -1
    rows: list[Rows]  # for each packed sequence, the row of each of its positions


def pack(sequences: Sequence[Tokens], *, cut_at_ends: bool = False) -> PrefixTree:
    """The tree of the sequences. With `cut_at_ends`, each of them ends where a segment does."""
    # Sorted sequences are in depth-first order, and each adds what it does not share with the one before.
    order = sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index]))
    previous_tokens = np.zeros(0, np.int32)
    path = np.zeros(0, np.int64)
    rows = [path] * len(sequences)
    size = 0
    tokens = []
    parent_rows = []
    for index in order:
        shared = common_prefix(previous_tokens, sequences[index])
        new_tokens = sequences[index][shared:]
        path = np.concatenate([path[:shared], np.arange(size, size + len(new_tokens))])
        rows[index] = path
        tokens.append(new_tokens)
        parent_rows.append(np.concatenate([[-1], path])[shared:-1])
        previous_tokens = sequences[index]
        size += len(new_tokens)
    cuts = [path[-1] + 1 for path in rows if cut_at_ends and path[-1] + 1 < size]
    return PrefixTree(np.concatenate(tokens), *_segments(np.concatenate(parent_rows), cuts), rows)


def leaves(sequences: Sequence[Tokens]) -> list[Tokens]:
    """The distinct sequences that no other sequence continues."""
    ordered = sorted(sequences, key=sort_key)
    ended = [tokens for tokens, later in pairwise(ordered) if common_prefix(tokens, later) < len(tokens)]
    return ended + ordered[-1:]


def sort_key(tokens: Tokens) -> bytes:
    """Big-endian bytes compare as the token sequences do."""
    return tokens.astype(">i4").tobytes()


def _segments(parent_rows: Rows, cuts: list[int]) -> tuple[list[int], list[int]]:
    """The segments' lengths and parents. A segment starts at every cut and branch, and after every fork."""
    branches = np.flatnonzero(parent_rows != np.arange(len(parent_rows)) - 1)
    starts = np.unique(np.concatenate([[0, *cuts], branches, parent_rows[branches] + 1]))
    parents = np.searchsorted(starts, parent_rows[starts], side="right") - 1
    return np.diff(starts, append=len(parent_rows)).tolist(), parents.tolist()
