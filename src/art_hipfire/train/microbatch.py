"""A piece of a batch as the tensors that its forward pass and the LM head take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from art_hipfire.common.cancellation import check_cancelled
from art_hipfire.models.tokens import Tokens
from art_hipfire.train.head import HeadTargets
from art_hipfire.train.pieces import BatchPiece, TokenRun
from art_hipfire.train.samples import Targets
from art_hipfire.train.tree import Rows, pack
from hipfire_kernels.layout import Tree


class TrainedSequence(NamedTuple):
    """The tokens that the network runs, and targets whose output indices count through the whole batch."""

    inputs: Tokens
    targets: Targets


@dataclass(frozen=True)
class Microbatch:
    """The tokens that share one forward pass, as one prefix tree."""

    tokens: Tensor
    tree: Tree
    inherited: list[TokenRun]  # for each of the tree's inherited segments
    exported: list[TokenRun]  # for each of its exports
    targets: HeadTargets
    outputs: Tensor  # the batch's tokens that are scored here
    target_indices: Tensor  # for each of those, its entry of `targets`
    trajectories: list[int]  # whose scores are complete once this microbatch's are known
    children: list["Microbatch"]

    def total_tokens(self) -> int:
        """The tokens of this microbatch and of all below it."""
        return len(self.tokens) + sum(child.total_tokens() for child in self.children)


def build_microbatch(
    piece: BatchPiece, sequences: Sequence[TrainedSequence], device: torch.device
) -> Microbatch:
    """Packs a piece and its children."""
    check_cancelled()
    exported = piece.runs if piece.children else []
    branches = _by_inherited_run(piece.runs)
    inherited = sorted({run for base in branches for run in _lineage(base)}, key=lambda run: run.rank)
    packed = {
        base: pack(
            [sequences[run.sequences[0]].inputs[base.end if base else 0 : run.end] for run in runs],
            cut_at_ends=bool(exported),
        )
        for base, runs in branches.items()
    }
    computed = sum(len(branch.lengths) for branch in packed.values())
    segment_of = {None: -1} | {run: computed + index for index, run in enumerate(inherited)}
    lengths: list[int] = []
    parents: list[int] = []
    rows: dict[TokenRun, Rows] = {}  # of each run's positions
    for base, branch in packed.items():
        first_row = sum(lengths)
        for run, path in zip(branches[base], branch.rows, strict=True):
            rows[run] = path[run.start - run.end :] + first_row
        parents += [segment_of[base] if parent < 0 else len(lengths) + parent for parent in branch.parents]
        lengths += branch.lengths
    ends = np.cumsum(lengths)
    exports = [(int(ends.searchsorted(rows[run][-1] + 1)), len(rows[run])) for run in exported]
    lengths += [run.end - run.start for run in inherited]
    parents += [segment_of[run.parent] for run in inherited]

    parts = [
        sequences[sequence].targets.at_rows(run.start, rows[run])
        for run in piece.runs
        for sequence in run.sequences
    ]
    return Microbatch(
        torch.from_numpy(np.concatenate([branch.tokens for branch in packed.values()])).to(device),
        Tree(lengths, parents, device, len(inherited), exports),
        inherited,
        exported,
        *_distinct_targets(Targets.join(parts)),
        piece.trajectories,
        [build_microbatch(child, sequences, device) for child in piece.children],
    )


def _lineage(run: TokenRun | None) -> list[TokenRun]:
    """The run and its ancestors, nearest first."""
    runs = []
    while run:
        runs.append(run)
        run = run.parent
    return runs


def _by_inherited_run(runs: list[TokenRun]) -> dict[TokenRun | None, list[TokenRun]]:
    """Groups runs by their nearest ancestor that is not among them. The groups come depth first."""
    own = set(runs)
    groups: dict[TokenRun | None, list[TokenRun]] = {}
    for run in runs:
        base = next((ancestor for ancestor in _lineage(run) if ancestor not in own), None)
        groups.setdefault(base, []).append(run)
    return dict(sorted(groups.items(), key=lambda group: group[0].rank if group[0] else -1))


def _distinct_targets(targets: Targets) -> tuple[HeadTargets, Tensor, Tensor]:
    """Merges the targets, and the distributions, that trajectories share. Their positions are rows here.

    Also returns each target's output index, and its place among the distinct ones.
    """
    _, firsts, sorted_index = np.unique(_pairs(targets.positions, targets.kinds), True, True)
    distributions = firsts.argsort().argsort()[sorted_index]  # numbered in the order of their first targets
    firsts.sort()
    _, distinct, indices = np.unique(_pairs(distributions, targets.tokens), True, True)
    head_targets = HeadTargets(
        torch.from_numpy(targets.positions[firsts]),
        torch.from_numpy(targets.scales[firsts]),
        targets.masks[firsts].tolist(),
        targets.draws[firsts].tolist(),
        torch.from_numpy(distributions[distinct]),
        torch.from_numpy(targets.tokens[distinct]),
    )
    return head_targets, torch.from_numpy(targets.output_indices), torch.from_numpy(indices)


def _pairs(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """One integer for each pair, which sorts as the pair does."""
    return major << 32 | minor
