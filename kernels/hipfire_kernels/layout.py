"""What the kernels are told of a batch and of a layer's options.

All of a batch's tokens lie on one flat axis, and a row is one of those tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

# The delta rule adds this to the squared length of a query or key before normalising it.
L2_NORM_EPS = 1e-6
RESCORED_TOKENS = 32  # the candidates of a draw from approximate logits
# GELU's tanh approximation equals x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x**2)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@dataclass(frozen=True)
class Activation:
    """How a gated linear unit joins the outputs of its `gate` and `up` projections.

    - "silu" gives silu(gate) * up.
    - "gelu_tanh" gives gelu(gate) * up, with GELU's tanh approximation.
    - "clamped_silu" gives gate * sigmoid(alpha * gate) * (up + 1), after the gate is clamped to at most
      `limit`, and up to within `limit` of 0.
    """

    kind: Literal["silu", "gelu_tanh", "clamped_silu"]
    alpha: float = 1.0
    limit: float = math.inf


SILU = Activation("silu")
GELU_TANH = Activation("gelu_tanh")


@dataclass(frozen=True)
class PackedLora:
    """The LoRA factors of one or more adapters, for a weight that stacks `len(sizes)` projections.

    On a GPU, `a` and `b` are stacked tensors and the rank is a power of two from 16 up. On a CPU they may be
    lists, in which each adapter keeps its own rank.
    """

    a: Tensor | Sequence[Tensor]  # [adapters, parts * rank, inputs]
    b: Tensor | Sequence[Tensor]  # [adapters, outputs, parts * rank]; block-diagonal, already scaled
    sizes: tuple[int, ...]  # outputs of each part
    slots: Tensor | None = None  # [rows] int32: each row's adapter or -1; None gives all rows the first

    def part(self, index: int) -> "PackedLora":
        """Return the factors of one of the stacked projections."""
        start = sum(self.sizes[:index])
        size = self.sizes[index]
        parts = len(self.sizes)
        a = [a.chunk(parts)[index] for a in self.a]
        b = [b[start : start + size].chunk(parts, 1)[index] for b in self.b]
        join = torch.stack if isinstance(self.a, Tensor) else list
        return PackedLora(join(a), join(b), (size,), self.slots)


class AttentionOptions(NamedTuple):
    """How one layer's attention differs from a plain softmax over all earlier tokens."""

    window: int | None = None  # how many of the latest tokens a query sees, its own included
    scale: float | None = None  # multiplies the scores; None means 1 / sqrt(head dim)
    sinks: Tensor | None = None  # [heads] float32: one more logit in each softmax, for a value of zero

    def first_key(self, position: int) -> int:
        """Return the earliest position that the query at `position` sees."""
        return max(position + 1 - self.window, 0) if self.window else 0


PLAIN_ATTENTION = AttentionOptions()


class ExpertRoutes(NamedTuple):
    """The experts that each row chose. A (row, chosen expert) pair has the number `row * top + choice`."""

    chosen: Tensor  # [rows, top]
    order: Tensor | None  # [pairs], sorted by expert; None where a GPU has too few rows to sort
    spans: Tensor | None  # [experts, 2]: where each expert's pairs start and end in `order`


def to_device(host: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor through pinned memory, so as not to wait for the work that is queued on a GPU."""
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def upload(values: Any, device: torch.device) -> Tensor:
    """`to_device` for integers, which become int32."""
    return to_device(torch.tensor(values, dtype=torch.int32, device="cpu"), device)


class Segment(NamedTuple):
    """Consecutive rows that extend one sequence."""

    start: int
    length: int
    position: int  # of the first row, in its sequence
    sequence: int  # the sequence's row in the page table
    source: int  # the state slot that the segment starts from; slot 0 is all zeros
    target: int  # the slot that receives its final state; may be `source`


@dataclass(frozen=True, eq=False)
class Segments:
    """Segments that do not depend on each other's state, described on the host and on the device."""

    host: Sequence[Segment]
    table: Tensor  # [segments, 6] int32
    # work lists, which are built once and used by every layer
    memo: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, segments: Sequence[Segment], device: torch.device) -> "Segments":
        """Copy the segments' fields to `device`."""
        return cls(segments, upload(segments, device))

    def __len__(self) -> int:
        return len(self.host)

    @cached_property
    def longest(self) -> int:
        """The length of the longest segment."""
        return max(segment.length for segment in self.host)

    def moved_to(self, positions: Tensor) -> "Segments":
        """Return these segments of one row each, at other positions."""
        pairs = zip(self.host, positions.tolist(), strict=True)
        return Segments.of([segment._replace(position=at) for segment, at in pairs], self.table.device)

    def tiles(self, size: int, extra: int = 0) -> Tensor:
        """Cover each segment, and `extra` rows beyond it, with tiles of `size` rows.

        Returns [tiles, 2] int32: each tile's segment, and its offset in that segment.
        """
        if (size, extra) not in self.memo:
            pairs = [
                (i, offset)
                for i, segment in enumerate(self.host)
                for offset in range(0, segment.length + extra, size)
            ]
            self.memo[size, extra] = upload(pairs, self.table.device)
        return self.memo[size, extra]


class TreeLevel(NamedTuple):
    """The segments at one depth of a tree."""

    segments: Segments
    targets: Tensor  # [segments]: the slots of their final states
    parents: Tensor  # [parents]: the slots that the segments start from
    incidence: Tensor  # [parents, segments]: 1 where the segment continues the parent, and else 0


class Tree:
    """A prefix tree of segments in depth-first order, so that a subtree is one range of rows.

    There may be several roots. Segment i leaves its recurrent state in slot i + 1. A tree can continue
    segments that an earlier tree computed. Those are inherited: they have keys, values and a final state, but
    no queries, and their rows and slots come last.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        parents: Sequence[int],
        device: torch.device,
        inherited: int = 0,
        exports: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`parents[i]` is the segment that segment i continues, or -1. The last `inherited` are not computed.

        An export is a run of tokens that later trees inherit, given as its last segment and its length.
        """
        count = len(lengths) - inherited
        order = [*range(count, len(lengths)), *range(count)]  # parents first
        starts = [0, *accumulate(lengths)]
        positions = [0] * len(lengths)
        depths = [0] * len(lengths)
        for i in order:
            if (parent := parents[i]) >= 0:
                positions[i] = positions[parent] + lengths[parent]
                depths[i] = depths[parent] + 1 if parent < count else 0
        every = [
            Segment(starts[i], lengths[i], positions[i], i, parents[i] + 1, i + 1)
            for i in range(len(lengths))
        ]
        segments = every[:count]
        self.segments = Segments.of(segments, device)
        self.inherited = every[count:]
        self.slots = len(every) + 1
        self.positions = torch.cat(
            [torch.arange(segment.length) + segment.position for segment in segments]
        ).to(device)
        self.table = _ancestor_rows(every, order).to(device)  # [segments, longest path]
        self.subtrees = _subtrees(every, order, count)
        self.levels = [
            _build_level([segment for segment in segments if depths[segment.sequence] == level], device)
            for level in range(max(depths) + 1)
        ]
        self.export_slots = [i + 1 for i, _ in exports]
        self.export_rows = [self.table[i, : positions[i] + lengths[i]][-length:] for i, length in exports]


def sum_into_parents(dsources: Tensor, dstates: Tensor, level: TreeLevel) -> None:
    """Add the gradients of the children's initial states to that of each parent's final state."""
    # Sum by a matrix product: on a GPU, index_add_ has no fixed order where an index repeats.
    summed = level.incidence @ dsources[level.targets].flatten(1)
    dstates.flatten(1).index_add_(0, level.parents, summed)


def _ancestor_rows(segments: list[Segment], order: list[int]) -> Tensor:
    """For each segment, the row that holds each position on the path from its root."""
    table = torch.zeros(
        len(segments), max(segment.position + segment.length for segment in segments), dtype=torch.int32
    )
    for i in order:
        segment = segments[i]
        table[i, : segment.position] = table[segment.source - 1, : segment.position]
        table[i, segment.position : segment.position + segment.length] = (
            torch.arange(segment.length) + segment.start
        )
    return table


def _subtrees(segments: list[Segment], order: list[int], count: int) -> list[range]:
    """For each segment, the rows whose queries see it. Only the first `count` segments have queries."""
    starts = [segment.start for segment in segments]
    ends = [segment.start + segment.length if i < count else 0 for i, segment in enumerate(segments)]
    for i in reversed(order):
        if (parent := segments[i].source - 1) >= 0:
            starts[parent] = min(starts[parent], starts[i])
            ends[parent] = max(ends[parent], ends[i])
    return list(map(range, starts, ends))


def _build_level(segments: list[Segment], device: torch.device) -> TreeLevel:
    sources = torch.tensor([segment.source for segment in segments])
    parents = sources.unique()
    targets = torch.tensor([segment.target for segment in segments], device=device)
    incidence = (parents[:, None] == sources).float()
    return TreeLevel(Segments.of(segments, device), targets, parents.to(device), incidence.to(device))
