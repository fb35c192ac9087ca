"""The work lists of a short step: decoding rows, and at most a few hundred prompt tokens.

The lists lie at fixed places in one int32 array, and the kernels read their lengths from that array. So one
CUDA graph serves every step that fits its `StepShape`.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hipfire_kernels.layout import Segment, Segments

Ints = NDArray[np.int32]

_TILE = 16  # tokens in a tile of the convolution, and in a chunk of the delta rule
_BEYOND_ANY_SEGMENT = 1 << 20  # the offset of a tile that is padding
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
    items: Any  # [items, 4] (first of `tokens`, count of them, span, row of the page table)


class StepShape(NamedTuple):
    """What a step's kernel launches depend on. A step with fewer rows, segments or partials is padded."""

    rows: int
    segments: int
    partials: int  # (token, span) pairs
    mixed: bool  # whether a segment may be longer than one row
    limits: SpanLimits

    def pack(self, segments: Ints, table: Ints, positions: Ints, furthest: Ints) -> Ints:
        """Return the lists for `segments` [n, 6], whose rows are in order. `table` is the page table.

        The rows are at `positions`. The lists have room for `ShortStep.moved_to` to take each row on as far
        as its position in `furthest`.
        """
        plan = _plan_items(self, *_what_items_depend_on(segments, positions, furthest, table, self.limits))
        array = plan.array.copy()
        lists = self._split(array)
        lists.segments[: len(segments)] = segments
        if self.mixed:
            segment, tile = expand(_tile_counts(segments))
            lists.tiles[: len(tile), 0] = segment
            lists.tiles[: len(tile), 1] = tile * _TILE
        lists.positions[: len(positions)] = positions
        lists.tokens[: len(positions), 1] = positions[plan.rows]
        lists.items[3::4] = segments[:, 3][plan.segments]
        return array

    def blank(self, items: int = 0) -> Ints:
        """Return the lists of a step that is all padding, with room for so many items in all."""
        array = np.zeros(self.size(0) + 4 * items, np.int32)
        self._split(array).tiles[:, 1] = _BEYOND_ANY_SEGMENT
        return array

    def unpack(self, array: Tensor) -> "ShortStep":
        """Describe the step whose lists `array` holds when the kernels run."""
        lists = self._split(array)
        longest = Segment(0, 2 if self.mixed else 1, 0, 0, 0, 0)
        return ShortStep([longest] * self.segments, lists.segments, shape=self, lists=lists)

    def size(self, items: int) -> int:
        """The length of the array with so many items of each kind, which never exceed the partials."""
        return _places(self)[-1].start + 4 * items * len(self.limits.kinds)

    def _split(self, array: Any) -> StepLists:
        segments, tiles, offsets, positions, tokens, bounds, items = (array[x] for x in _places(self))
        return StepLists(
            segments.reshape(self.segments, 6),
            tiles.reshape(len(tiles) // 2, 2),
            offsets,
            positions,
            tokens.reshape(self.rows, 3),
            bounds,
            items,
        )


@lru_cache(256)
def _places(shape: StepShape) -> list[slice]:
    """Return where each of the `StepLists` lies in the array."""
    # Each segment has a tile, and a quarter of them may reach into another one.
    tiles = shape.rows // _TILE + shape.segments * 5 // 4 if shape.mixed else 0
    bounds = 2 * len(shape.limits.kinds) + 1
    sizes = 6 * shape.segments, 2 * tiles, shape.rows + 1, shape.rows, 3 * shape.rows, bounds
    *starts, end = accumulate(map(aligned, sizes), initial=0)
    return [
        *(slice(start, start + size) for start, size in zip(starts, sizes, strict=True)),
        slice(end, None),
    ]


@dataclass(frozen=True, eq=False)
class ShortStep(Segments):
    """Segments that only the device knows. `host` tells their number and whether they are single rows."""

    shape: StepShape = field(kw_only=True)
    lists: StepLists = field(kw_only=True)

    def moved_to(self, positions: Tensor) -> "ShortStep":
        """Change the positions that attention reads, in place and without waiting for the device."""
        self.lists.positions.copy_(positions)
        self.lists.tokens[:, 1] = positions.index_select(0, self.lists.tokens[:, 0])
        return self

    def tiles(self, size: int, extra: int = 0) -> Tensor:
        """The one list that the step has. Its last tile of a segment may lie wholly beyond that segment."""
        assert size == _TILE > extra
        return self.lists.tiles


def segments_needed(segments: Ints, rows: int) -> int:
    """How many segments a mixed shape of so many rows needs, to have room for these and for their tiles."""
    tiles = int(_tile_counts(segments).sum())
    return max(len(segments), -(-(tiles - rows // _TILE) * 4 // 5))


def _tile_counts(segments: Ints) -> Ints:
    """The delta rule's chunks start at multiples of `_TILE`, so a segment's first may begin before it."""
    return (segments[:, 2] % _TILE + segments[:, 1] + (_TILE - 1)) // _TILE


def row_positions(segments: Ints) -> Ints:
    """Each row's position in its sequence. The segments' rows must follow one another from row 0."""
    shifts = (segments[:, 2] - segments[:, 0]).repeat(segments[:, 1])
    return shifts + np.arange(len(shifts), dtype=np.int32)


def expand(counts: NDArray[Any]) -> tuple[Ints, Ints]:
    """List the pairs (i, j) with j < counts[i] in order, as two arrays."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    starts = counts.cumsum(dtype=np.int32) - counts
    return owners, np.arange(len(owners), dtype=np.int32) - starts[owners]


def aligned(size: int) -> int:
    """Round up to 16 bytes of int32. Triton compiles a kernel anew for a pointer that is not so aligned."""
    return size + -size % 4


class _ItemPlan(NamedTuple):
    """A step's array without what changes from token to token, and the indices that fill that in."""

    array: Ints
    rows: Ints  # sorted as `StepLists.tokens` is
    segments: Ints  # for each item, one through whose pages it reads


def _what_items_depend_on(
    segments: Ints, positions: Ints, furthest: Ints, table: Ints, limits: SpanLimits
) -> list[bytes]:
    """Return the arguments of `_plan_items`. They change only when a sequence comes, goes or fills a span.

    Sequences that have the same page at the end of a span share the whole span, since a page belongs to one
    prefix. That page is the span's label. A span that a segment is still filling gets a label of its own.
    """
    last_spans = furthest // limits.keys
    span_ends = np.arange(1, last_spans.max() + 2)[:, None] * limits.keys
    last_pages = table[segments[:, 3], np.minimum(span_ends, table.shape[1]) - 1]
    labels = np.where(span_ends <= segments[:, 2], last_pages, ~np.arange(len(segments), dtype=np.int32))
    windows = [kind.window for kind in limits.kinds if kind.window]
    first_spans = [(positions + (1 - window)) // limits.keys for window in windows]
    return [
        x.astype(np.int32, copy=False).tobytes() for x in (segments[:, 1], labels, last_spans, *first_spans)
    ]


@lru_cache(8)
def _plan_items(shape: StepShape, *arrays: bytes) -> _ItemPlan:
    """Sort the rows so that those with a common prefix are adjacent, and cover each span's rows with tiles.

    The queries in a tile read the span's keys once.
    """
    lengths, labels, last_spans, *first_spans = (np.frombuffer(x, np.int32) for x in arrays)
    labels = labels.reshape(-1, len(lengths))
    order = np.lexsort(labels[::-1])
    labels = labels[:, order]
    owners, offsets = expand(lengths[order])
    rows = (lengths.cumsum() - lengths)[order][owners] + offsets

    # A run is the adjacent segments that have the same label in one span.
    opens_run = np.ones(labels.shape, bool)
    opens_run[:, 1:] = labels[:, 1:] != labels[:, :-1]
    run_span, run_segment = opens_run.nonzero()
    run_first = (offsets == 0).nonzero()[0][run_segment]
    run_starts = run_span * len(rows) + run_first
    run_tokens = np.concatenate([run_starts[1:], [len(labels) * len(rows)]]) - run_starts

    item_lists = []  # each kind's narrow items and then its wide ones, as [(first, count, span, run), items]
    for kind in shape.limits.kinds:
        is_wide = run_tokens > _NARROW_TILES * kind.narrow
        tile_tokens = np.where(is_wide, kind.wide, kind.narrow)
        run, tile = expand(-(-run_tokens // tile_tokens))
        skipped = tile * tile_tokens[run]
        first = run_first[run] + skipped
        count = np.minimum(tile_tokens[run], run_tokens[run] - skipped)
        span = run_span[run]
        has_keys = span <= last_spans[rows[first + count - 1]]
        if kind.window:
            in_every_span = np.tile(first_spans.pop(0)[rows], len(labels))
            has_keys &= span >= np.minimum.reduceat(in_every_span, span * len(rows) + first)
        items = np.array([first, count, span, run])
        item_lists += [items[:, has_keys & ~is_wide[run]], items[:, has_keys & is_wide[run]]]

    *_, run = items = np.concatenate([np.zeros((4, 0), int), *item_lists], 1)
    array = shape.blank(len(run))
    lists = shape._split(array)
    lists.offsets[1 : len(rows) + 1] = last_spans + 1
    lists.offsets.cumsum(out=lists.offsets)
    lists.tokens[: len(rows), 0] = rows
    lists.tokens[: len(rows), 2] = lists.offsets[rows]
    lists.bounds[1:] = list(accumulate(x.shape[1] for x in item_lists))
    lists.items.reshape(-1, 4)[:, :3] = items[:3].T
    return _ItemPlan(array, rows, order[run_segment[run]])
