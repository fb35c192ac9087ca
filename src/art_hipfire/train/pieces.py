"""Cutting a batch into pieces that fit in memory, so that a long shared prefix is still computed once.

The pieces form trees. A leaf piece has whole trajectories, less the runs of tokens that they share with other
pieces. Each such run lies in the nearest piece above all of its readers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from art_hipfire.models.tokens import Tokens, common_prefix
from art_hipfire.train.tree import sort_key

# A shorter run is computed by each piece that needs it, which saves keeping a recurrent state for it.
_MIN_SHARED = 256
_STATE_TOKENS = 1024  # the least that a run counts for in its piece's size, so that few states are kept
# Costs, in forward passes over one token.
_PIECE_COST = 1024
_LIFTED_COST = 1.25  # of a token in a piece with children, which has a second forward pass
_REPEATED_COST = 2.5  # of a token that a second piece computes too


class PieceLimits(NamedTuple):
    """How large a piece may be. One trajectory, or a prompt that dwarfs the rest, may exceed these."""

    tokens: int
    kept_tokens: int  # beyond these, the backward pass is expected to recompute layers
    trajectories: float


@dataclass(eq=False)
class TokenRun:
    """The positions from `start` to `end` of some sequences, which are equal up to `end`."""

    parent: "TokenRun | None"  # the run that ends at `start`
    start: int
    end: int
    sequences: Sequence[int]
    rank: int = 0  # among the shared runs, depth first


@dataclass(eq=False)
class BatchPiece:
    """What one forward pass computes. If the piece has children, they read its runs."""

    runs: list[TokenRun]
    trajectories: list[int]  # whose tokens have all been computed once this piece's have
    children: list["BatchPiece"] = field(default_factory=list)


class _Saving(NamedTuple):
    """Tokens that belong to a piece if it has all the members from `first` to `last`."""

    first: int
    last: int
    tokens: int  # negative for an overlap of two members
    cost: float  # that is saved by that
    run: TokenRun | None = None


def cut_into_pieces(
    sequences: Sequence[Tokens], owners: Sequence[int], limits: PieceLimits
) -> list[BatchPiece]:
    """The root pieces. `owners` has each sequence's trajectory. The result depends on nothing else."""
    keys = [sort_key(tokens) for tokens in sequences]
    owned: dict[int, list[int]] = {}
    for sequence, owner in enumerate(owners):
        owned.setdefault(owner, []).append(sequence)
    trajectories = sorted(owned, key=lambda owner: keys[owned[owner][0]])
    if not trajectories:
        return []
    rank_of = {owner: rank for rank, owner in enumerate(trajectories)}
    ranks = np.array([rank_of[owner] for owner in owners])
    order = sorted(range(len(sequences)), key=keys.__getitem__)
    shared = np.array([0, *(common_prefix(sequences[a], sequences[b]) for a, b in pairwise(order))])
    runs, last_runs = _shared_runs(np.array(order), shared, ranks)

    savings = [_run_saving(run, ranks[run.sequences], run.end - run.start) for run in runs]
    for index, sequence in enumerate(order):
        start = _end(last_runs[sequence])
        savings.append(_Saving(ranks[sequence], ranks[sequence], len(sequences[sequence]) - start, 0))
        if index and last_runs[order[index - 1]] is last_runs[sequence]:
            first, last = sorted(ranks[[order[index - 1], sequence]])
            overlap = shared[index] - start
            savings.append(_Saving(first, last, -overlap, _REPEATED_COST * overlap))
    distinct = sum(map(len, sequences)) - shared.sum()
    fits = distinct <= max(limits.kept_tokens, shared.max() + limits.kept_tokens // 4)
    if fits and len(trajectories) <= limits.trajectories:
        groups = [range(len(trajectories))]
    else:
        groups = _best_groups(len(trajectories), savings, limits, _PIECE_COST)

    _, lifted = _place(groups, savings)
    lifted_runs = {saving.run for saving in lifted}

    def tail(sequence: int) -> TokenRun:
        parent = last_runs[sequence]
        while parent and parent not in lifted_runs:
            parent = parent.parent
        return TokenRun(parent, _end(parent), len(sequences[sequence]), [sequence])

    pieces = []
    for group in groups:
        members = trajectories[group.start : group.stop]
        tails = [tail(sequence) for owner in members for sequence in owned[owner]]
        pieces.append(BatchPiece([run for run in tails if run.end > run.start], members))

    trunk_limits = PieceLimits(limits.kept_tokens, limits.kept_tokens, np.inf)
    while lifted:
        # A piece costs less than a token here, so that as many tokens as possible are placed.
        groups = _best_groups(len(pieces), lifted, trunk_limits, 0.5)
        placed, lifted = _place(groups, lifted)
        pieces = [
            _above(pieces[group.start : group.stop], own) for group, own in zip(groups, placed, strict=True)
        ]
    return _above(pieces, []).children


def _end(run: TokenRun | None) -> int:
    return run.end if run else 0


def _run_saving(run: TokenRun, readers: np.ndarray, tokens: int) -> _Saving:
    return _Saving(readers.min(), readers.max(), tokens, _LIFTED_COST * tokens, run)


def _shared_runs(
    order: np.ndarray, shared: np.ndarray, ranks: np.ndarray
) -> tuple[list[TokenRun], list[TokenRun | None]]:
    """The long runs that trajectories share, depth first, and the last such run of each sequence.

    `order` sorts the sequences, and `shared` is the common prefix of each with the one before it.
    """
    runs: list[TokenRun] = []
    last_runs: list[TokenRun | None] = [None] * len(order)
    subtrees: list[tuple[int, int, TokenRun | None]] = [(0, len(order), None)]
    while subtrees:
        low, high, run = subtrees.pop()
        if high - low == 1:
            last_runs[order[low]] = run
            continue
        fork = int(shared[low + 1 : high].min())
        if fork - _end(run) >= _MIN_SHARED and np.ptp(ranks[order[low:high]]):
            run = TokenRun(run, _end(run), fork, order[low:high].tolist(), len(runs))
            runs.append(run)
        branches = low + 1 + np.flatnonzero(shared[low + 1 : high] == fork)
        subtrees += reversed([(start, stop, run) for start, stop in pairwise([low, *branches, high])])
    return runs, last_runs


def _best_groups(count: int, savings: list[_Saving], limits: PieceLimits, piece_cost: float) -> list[range]:
    """The cheapest way to cut `count` members into ranges, by dynamic programming over the last cut."""
    ending: list[list[_Saving]] = [[] for _ in range(count)]
    for saving in savings:
        ending[saving.last].append(saving)
    sizes = np.zeros(count)  # of the range from each member to `last`
    costs = np.zeros(count + 1)  # of the members before such a range, less what the range saves
    starts = []  # of the last range, in the best cut that ends with each member
    low = 0
    for last in range(count):
        new_shared = np.zeros(last + 1 - low)
        for first, _, tokens, cost, run in ending[last]:
            sizes[low : first + 1] += tokens
            costs[low : first + 1] -= cost
            if run:
                new_shared[: max(first + 1 - low, 0)] += tokens
        size = sizes[low : last + 1]
        fits = size <= np.maximum(limits.tokens, new_shared + limits.tokens // 4)
        fits[-1] = True
        recomputed = np.maximum(size - limits.kept_tokens, 0)
        totals = np.where(fits, costs[low : last + 1] + piece_cost + recomputed, np.inf)
        starts.append(low + int(totals.argmin()))
        costs[last + 1] = totals.min()
        while low <= last and (sizes[low] > limits.tokens or last + 1 - low >= limits.trajectories):
            low += 1
    groups = []
    while count:
        groups.append(range(starts[count - 1], count))
        count = starts[count - 1]
    return groups[::-1]


def _place(groups: list[range], savings: list[_Saving]) -> tuple[list[list[TokenRun]], list[_Saving]]:
    """The runs that lie within each group, and the other runs, with the groups as their members."""
    group_of = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    placed: list[list[TokenRun]] = [[] for _ in groups]
    lifted = []
    for first, last, tokens, _, run in savings:
        if run and group_of[first] == group_of[last]:
            placed[group_of[first]].append(run)
        elif run:
            lifted.append(_run_saving(run, group_of[[first, last]], max(tokens, _STATE_TOKENS)))
    return placed, lifted


def _above(pieces: list[BatchPiece], runs: list[TokenRun]) -> BatchPiece:
    """The parent of `pieces`. It takes the place of those that have no tokens."""
    parent = BatchPiece(runs, [])
    for piece in pieces:
        if piece.runs:
            parent.children.append(piece)
        else:
            parent.children += piece.children
            parent.trajectories += piece.trajectories
    return parent
