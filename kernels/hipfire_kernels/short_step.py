"""The work lists of a short step: decoding rows, and at most a few hundred prompt tokens.

The lists lie at fixed places in one int32 array, and the kernels read their lengths from that array. So one
CUDA graph serves every step that fits its `StepShape`.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hipfire_kernels.layout import Segment, Segments

Ints = NDArray[np.int32]

_TILE = 16  # tokens in a tile of the convolution, and in a chunk of the delta rule
_NARROW_TILES = 4  # queries that fill more narrow tiles than this go in wide ones


class ItemLimits(NamedTuple):
    """For one kind of attention layer: the query tokens that fit its two sizes of tile, and its window."""

    narrow: int
    wide: int
    window: int | None = None

    def has_wide_items(self, rows: int) -> bool:
        """Whether a step has enough rows for a wide item."""
        return rows > _NARROW_TILES * self.narrow


class SpanLimits(NamedTuple):
    """The keys in one span of attention, and the model's kinds of layer. Each kind has items of its own."""

    keys: int
    kinds: tuple[ItemLimits, ...]


class StepLists(NamedTuple):
    """Views of a step's array. An item is a span of keys with a tile of query tokens that attend to it."""

    segments: Any  # [segments, 6] the fields of `Segment`; those of length 0 are padding
    tiles: Any  # [tiles, 2] as `Segments.tiles` gives them
    offsets: Any  # [rows + 1] where each row's partial results start; it has one for each of its spans
    positions: Any  # [rows] each row's position in its sequence
    tokens: Any  # [rows, 3] (row, position, offset), sorted so that tokens with a common prefix are adjacent
    bounds: Any  # [2 * kinds + 1] where each kind's narrow items and wide items start, and the last end
    items: Any  # [items, 5] (first of `tokens`, count of them, span, end of the keys, row of the page table)


class StepShape(NamedTuple):
    """What a step's kernel launches depend on. A step with fewer rows, segments or partials is padded."""

    rows: int
    segments: int
    partials: int  # (token, span) pairs
    mixed: bool  # whether a segment may be longer than one row
    limits: SpanLimits

    def pack(self, segments: Ints, table: Ints) -> Ints:
        """Return the lists for `segments` [n, 6], whose rows are in order. `table` is the page table."""
        array = np.zeros(self.size(0), np.int32)
        lists = self._split(array)
        lists.segments[: len(segments)] = segments
        if self.mixed:
            segment, tile = expand((segments[:, 1] + 2 * _TILE - 2) // _TILE)
            lists.tiles[:, 0] = self.segments - 1  # a segment of length 0
            lists.tiles[: len(tile)] = np.stack([segment, tile * _TILE], 1)
        if not len(segments):
            return array
        positions = row_positions(segments)
        lists.positions[: len(positions)] = positions
        lists.offsets[1 : len(positions) + 1] = positions // self.limits.keys + 1
        lists.offsets.cumsum(out=lists.offsets)
        rows, items = _span_items(segments, positions, table, self.limits)
        lists.tokens[: len(rows)] = np.stack([rows, positions[rows], lists.offsets[rows]], 1)
        lists.bounds[1:] = list(accumulate(map(len, items)))
        return np.concatenate([array, *(part.ravel() for part in items)], dtype=np.int32)

    def unpack(self, array: Tensor) -> "ShortStep":
        """Describe the step whose lists `array` holds when the kernels run."""
        lists = self._split(array)
        longest = Segment(0, 2 if self.mixed else 1, 0, 0, 0, 0)
        return ShortStep([longest] * self.segments, lists.segments, shape=self, lists=lists)

    def size(self, items: int) -> int:
        """The length of the array with so many items of each kind, which never exceed the partials."""
        return sum(map(aligned, self._sizes())) + 5 * items * len(self.limits.kinds)

    def _sizes(self) -> tuple[int, ...]:
        tiles = self.rows // _TILE + self.segments if self.mixed else 0
        bounds = 2 * len(self.limits.kinds) + 1
        return 6 * self.segments, 2 * tiles, self.rows + 1, self.rows, 3 * self.rows, bounds

    def _split(self, array: Any) -> StepLists:
        sizes = self._sizes()
        *starts, end = accumulate(map(aligned, sizes), initial=0)
        segments, tiles, offsets, positions, tokens, bounds = (
            array[start : start + size] for start, size in zip(starts, sizes, strict=True)
        )
        return StepLists(
            segments.reshape(self.segments, 6),
            tiles.reshape(len(tiles) // 2, 2),
            offsets,
            positions,
            tokens.reshape(self.rows, 3),
            bounds,
            array[end:],
        )


@dataclass(frozen=True, eq=False)
class ShortStep(Segments):
    """Segments that only the device knows. `host` tells their number and whether they are single rows."""

    shape: StepShape = field(kw_only=True)
    lists: StepLists = field(kw_only=True)

    def tiles(self, size: int, extra: int = 0) -> Tensor:
        """The one list that the step has. Its last tile of a segment may lie wholly beyond that segment."""
        assert size == _TILE > extra
        return self.lists.tiles


def segments_needed(lengths: Ints) -> int:
    """How many segments a shape needs. One of several rows counts twice, as it may need one more tile."""
    return len(lengths) + int((lengths > 1).sum())


def row_positions(segments: Ints) -> Ints:
    """Each row's position in its sequence."""
    segment, offset = expand(segments[:, 1])
    return segments[segment, 2] + offset


def expand(counts: NDArray[Any]) -> tuple[Ints, Ints]:
    """List the pairs (i, j) with j < counts[i] in order, as two arrays."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    starts = counts.cumsum(dtype=np.int32) - counts
    return owners, np.arange(len(owners), dtype=np.int32) - starts[owners]


def aligned(size: int) -> int:
    """Round up to 16 bytes of int32. Triton compiles a kernel anew for a pointer that is not so aligned."""
    return size + -size % 4


def _span_items(segments: Ints, positions: Ints, table: Ints, limits: SpanLimits) -> tuple[Ints, list[Ints]]:
    """Return the rows in sorted order, and each kind's narrow and wide items over that order.

    Sequences that have the same page at the end of a span share the whole span, since a page belongs to one
    prefix. Their queries go in common tiles, which read the span's keys once.
    """
    starts, lengths, cached, sequences = segments.T[:4]
    span_ends = np.arange(1, positions.max() // limits.keys + 2)[:, None] * limits.keys
    last_pages = table[sequences, np.minimum(span_ends, table.shape[1]) - 1]
    # [spans, segments]. A span that a segment is still filling gets a label of its own.
    labels = np.where(span_ends <= cached, last_pages, ~np.arange(len(segments)))
    order = np.lexsort(labels[::-1])
    labels = labels[:, order]
    owners, offsets = expand(lengths[order])
    rows = starts[order][owners] + offsets

    # A run is the adjacent segments that have the same label in one span.
    opens_run = np.ones(labels.shape, bool)
    opens_run[:, 1:] = labels[:, 1:] != labels[:, :-1]
    run_span, run_segment = opens_run.nonzero()
    run_first = np.flatnonzero(offsets == 0)[run_segment]
    run_tokens = np.diff(run_span * len(rows) + run_first, append=len(labels) * len(rows))

    lists = []
    for kind in limits.kinds:
        is_wide = run_tokens > _NARROW_TILES * kind.narrow
        tile_tokens = np.where(is_wide, kind.wide, kind.narrow)
        run, tile = expand(-(-run_tokens // tile_tokens))
        skipped = tile * tile_tokens[run]
        first = run_first[run] + skipped
        count = np.minimum(tile_tokens[run], run_tokens[run] - skipped)
        span = run_span[run]
        end = np.minimum((span + 1) * limits.keys, positions[rows[first + count - 1]] + 1)
        items = np.stack([first, count, span, end, sequences[order][run_segment[run]]], 1)
        has_keys = end > span * limits.keys
        if kind.window:
            earliest = np.minimum.reduceat(np.tile(positions[rows], len(labels)), span * len(rows) + first)
            has_keys &= end > earliest + 1 - kind.window
        lists += [items[has_keys & ~is_wide[run]], items[has_keys & is_wide[run]]]
    return rows, lists
