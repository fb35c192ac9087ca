"""Causal attention through a page table.

Keys are taken in blocks, and blocks in spans, both of which start at fixed positions of the sequence. Each
span is one online softmax, and spans are merged in order. A short step computes its spans in parallel, each
once for all the sequences that share it. A prefill computes them one after the other, with the same
arithmetic. For a Q8 pool, `k` is the codes and `v` the scales.

With a window, a tile starts at the first block that one of its queries sees. A block or a span that a query
does not see changes no bit of its result. A WINDOW of 0 means none.
"""

import math
from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import (
    dot,
    forward_options,
    let_next_kernel_start,
    load_segment,
    next_power_of_two,
    wait_for_previous_kernel,
)
from hipfire_kernels.gpu.q8 import as_words, unpack, value_dims
from hipfire_kernels.gpu.tiles import attention_tiles
from hipfire_kernels.layout import PLAIN_ATTENTION, AttentionOptions, Segments
from hipfire_kernels.q8 import Q8Pool
from hipfire_kernels.short_step import ItemLimits, ShortStep, SpanLimits

_SPAN = 512
# Programs for narrow items, and for wide ones, of which a multiprocessor holds only one.
_SPAN_PROGRAMS = (1024, 132)
_INITIAL_MAX = tl.constexpr(-1e30)  # finite, so that a difference of maxima is never NaN
_MERGE_BATCH = tl.constexpr(8)  # spans
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def query_vectors(first, length, head, GROUP: tl.constexpr, HEADS: tl.constexpr, BM: tl.constexpr):
    """Map a tile's rows to the (token, query head) pairs of one KV head.

    Returns each row's token, the index of its vector in q, and whether it exists.
    """
    lane = tl.arange(0, BM)
    token = first + lane // GROUP
    valid = (lane < BM // GROUP * GROUP) & (token < length)
    token = tl.minimum(token, length - 1)
    return token, token * HEADS + head * GROUP + lane % GROUP, valid


@triton.jit
def first_key(position, WINDOW: tl.constexpr):
    """Return the earliest position that the query at `position` sees through a window."""
    return tl.maximum(position + 1 - WINDOW, 0)


@triton.jit
def sees(positions, key_positions, WINDOW: tl.constexpr):
    """Return whether queries see keys of their own sequence."""
    visible = key_positions <= positions
    if WINDOW:
        visible &= key_positions > positions - WINDOW
    return visible


@triton.jit
def _attend_span(
    q, k, v, head, table, positions, start, end, scale, KV_HEADS: tl.constexpr, WINDOW: tl.constexpr,
    BN: tl.constexpr,
):  # fmt: skip
    """Run the online softmax over keys [start, end). Returns the maxima, the sums and the weighted values."""
    DIM: tl.constexpr = q.shape[1]
    V_DIM: tl.constexpr = DIM // 32 if k.dtype.element_ty.is_int() else DIM
    k = k + head * DIM
    v = v + head * V_DIM
    d = tl.arange(0, DIM)
    e = tl.arange(0, V_DIM)
    row_max = tl.full((q.shape[0],), _INITIAL_MAX, tl.float32)
    # Sum by a product with ones, which has one order. The order of tl.sum follows the tile's layout.
    ones = tl.full((BN, 16), 1.0, tl.float32).to(q.dtype)
    total = tl.zeros((q.shape[0], 16), tl.float32)
    acc = tl.zeros(q.shape, tl.float32)
    earliest = tl.min(positions)
    for block in range(start, end, BN):
        key_positions = block + tl.arange(0, BN)
        rows = tl.load(table + tl.minimum(key_positions, end - 1)).to(tl.int64) * KV_HEADS
        if V_DIM < DIM:
            codes = tl.load(k + rows[:, None] * DIM + d[None, :])
            scales = tl.load(v + rows[:, None] * V_DIM + e[None, :])
            keys = unpack(codes, scales, q.dtype, False).T
        else:
            keys = tl.load(k + rows[None, :] * DIM + d[:, None])
        scores = dot(q, keys) * scale
        if WINDOW or block + BN > earliest:  # Otherwise every query sees the whole block.
            visible = sees(positions[:, None], key_positions[None, :], WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp2(row_max - new_max)[:, None]
        weights = tl.exp2(scores - new_max[:, None]).to(q.dtype)
        total = dot(weights, ones, total * rescale)
        if V_DIM < DIM:
            values = unpack(codes, scales, q.dtype, True)
        else:
            values = tl.load(v + rows[:, None] * DIM + d[None, :])
        acc = dot(weights, values, acc * rescale)
        row_max = new_max
    return row_max[:, None], tl.max(total, 1)[:, None], acc


@triton.jit
def _merge_spans(row_max, total, acc, span_max, span_total, span_acc):
    """Add one span's online softmax to that of the spans before it."""
    new_max = tl.maximum(row_max, span_max)
    old_scale = tl.exp2(row_max - new_max)
    new_scale = tl.exp2(span_max - new_max)
    return new_max, total * old_scale + span_total * new_scale, acc * old_scale + span_acc * new_scale


@triton.jit
def _to_thread_order(tile):
    """Flatten a product's result in the order in which Hopper's threads hold it, four elements at a time.

    Each thread can then store and load its own elements, with no exchange through shared memory.
    """
    parts = tl.reshape(tile, tile.shape[0] // 16, 2, 8, tile.shape[1] // 8, 4, 2)
    return tl.reshape(tl.permute(parts, 3, 0, 2, 4, 1, 5), tile.numel)


@triton.jit
def _from_thread_order(flat, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Undo `_to_thread_order`."""
    parts = tl.reshape(flat, COLUMNS // 8, ROWS // 16, 8, 4, 2, 2)
    return tl.reshape(tl.permute(parts, 1, 4, 2, 0, 3, 5), ROWS, COLUMNS)


@triton.jit(do_not_specialize=["table_row"])
def _prefill(
    q, k, v, sinks, out, lse, merged, table, segments, tiles, table_row, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, SPAN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Compute one tile of queries for one KV head, and the log-sum-exp that the backward pass needs."""
    # The last tiles have the most keys, so they start first.
    tile = tl.num_programs(0) // KV_HEADS - 1 - tl.program_id(0) // KV_HEADS
    head = tl.program_id(0) % KV_HEADS
    start, length, position, sequence, _, _ = load_segment(segments, tl.load(tiles + 2 * tile))
    first = tl.load(tiles + 2 * tile + 1)
    token, vector, valid = query_vectors(first, length, head, GROUP, GROUP * KV_HEADS, BM)
    base = start * GROUP * KV_HEADS
    d = tl.arange(0, DIM)[None, :]
    queries = tl.load(q + base * DIM + (vector[:, None] * DIM + d))
    table += sequence * table_row
    end = position + tl.minimum(first + BM // GROUP, length)
    row_max = tl.full((BM, 1), _INITIAL_MAX, tl.float32)
    total = tl.zeros((BM, 1), tl.float32)
    if sinks is not None:
        row_max = tl.load(sinks + vector[:, None] % (GROUP * KV_HEADS)) * _LOG2_E
        total += 1.0
    first_span = 0
    if WINDOW:
        first_block = first_key(position + first, WINDOW) // BN * BN
        first_span = first_block // SPAN * SPAN
    # The registers have room for one accumulator, so the merged result is kept in global memory.
    merged += tl.program_id(0).to(tl.int64) * BM * DIM
    for span in range(first_span, end, SPAN):
        span_start = tl.maximum(span, first_block) if WINDOW else span
        span_end = tl.minimum(span + SPAN, end)
        span_max, span_total, span_acc = _attend_span(
            queries, k, v, head, table, position + token, span_start, span_end, scale, KV_HEADS, WINDOW, BN
        )
        has_merged = tl.full((BM * DIM,), span, tl.int32) > first_span
        merged_ptrs = merged + tl.arange(0, BM * DIM)
        acc = _from_thread_order(tl.load(merged_ptrs, has_merged, 0.0), BM, DIM)
        row_max, total, acc = _merge_spans(row_max, total, acc, span_max, span_total, span_acc)
        if span + SPAN < end:
            tl.store(merged_ptrs, _to_thread_order(acc))
            tl.debug_barrier()
        else:
            tl.store(
                out + base * DIM + (vector[:, None] * DIM + value_dims(k, d, DIM)),
                (acc / total).to(q.dtype.element_ty),
                valid[:, None],
            )
    tl.store(lse + base + vector[:, None], row_max + tl.log2(total), valid[:, None])


@triton.jit(do_not_specialize=["table_row", "overlaps"])
def _partial_spans(
    q, k, v, partial, stats, table, tokens, bounds, items, table_row, scale, overlaps, LIST: tl.constexpr,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, SPAN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Compute the partial results of one of a short step's lists of items, for one KV head.

    `overlaps` says that the previous kernel computes the other list. That one let this kernel start only
    when q, k and v were complete, and neither reads what the other writes.
    """
    head = tl.program_id(0) % KV_HEADS
    first_item = tl.load(bounds + LIST) + tl.program_id(0) // KV_HEADS
    end_item = tl.load(bounds + LIST + 1)
    lane = tl.arange(0, BM)
    d = tl.arange(0, DIM)[None, :]
    query_head = head * GROUP + lane % GROUP
    if overlaps:
        let_next_kernel_start()
    else:
        wait_for_previous_kernel()
    for item in tl.range(first_item, end_item, tl.num_programs(0) // KV_HEADS, num_stages=1):
        fields = items + 4 * item
        count = tl.load(fields + 1)
        span = tl.load(fields + 2)
        # The keys end at the last token. A later page may hold a NaN, which a weight of 0 would not undo.
        end = tl.minimum((span + 1) * SPAN, tl.load(tokens + 3 * (tl.load(fields) + count - 1) + 1) + 1)
        pages = table + tl.load(fields + 3).to(tl.int64) * table_row
        token = tokens + 3 * (tl.load(fields) + tl.minimum(lane // GROUP, count - 1))
        vector = tl.load(token) * (GROUP * KV_HEADS) + query_head
        positions = tl.load(token + 1)
        queries = tl.load(q + vector[:, None] * DIM + d)
        start = span * SPAN
        if WINDOW:
            start = tl.maximum(start, first_key(tl.min(positions), WINDOW) // BN * BN)
        span_max, span_total, span_acc = _attend_span(
            queries, k, v, head, pages, positions, start, end, scale, KV_HEADS, WINDOW, BN
        )
        valid = ((lane // GROUP < count) & (positions >= span * SPAN))[:, None]
        index = ((tl.load(token + 2) + span).to(tl.int64) * (GROUP * KV_HEADS) + query_head)[:, None]
        tl.store(partial + index * DIM + value_dims(k, d, DIM), span_acc, valid)
        tl.store(stats + 2 * index, span_max, valid)
        tl.store(stats + 2 * index + 1, span_total, valid)
    # The merge waits only for this kernel, which therefore must not end before the previous one. One program
    # sees to that. If all waited, they would keep the multiprocessors from those that have not yet started.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_previous_kernel()


@triton.jit
def _merge_partials(
    partial, stats, sinks, out, offsets, positions,
    HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Merge the results of `_partial_spans` in order, for one row and query head."""
    first = tl.load(offsets + tl.program_id(0))
    position = tl.load(positions + tl.program_id(0))
    # A row may have room for more results than it has, and a padding row has room for none.
    end = tl.minimum(first + position // SPAN + 1, tl.load(offsets + tl.program_id(0) + 1))
    if WINDOW:
        first += first_key(position, WINDOW) // SPAN
    wait_for_previous_kernel()
    d = tl.arange(0, DIM)
    row_max = tl.full((), _INITIAL_MAX, tl.float32)
    total = tl.zeros((), tl.float32)
    if sinks is not None:
        row_max = tl.load(sinks + tl.program_id(1)) * _LOG2_E
        total += 1.0
    acc = tl.zeros((DIM,), tl.float32)
    for batch in tl.range(first, end, _MERGE_BATCH, num_stages=1):
        # All of a batch's loads start before the first is used.
        spans = ()
        for i in tl.static_range(_MERGE_BATCH):
            index = tl.cast(batch + i, tl.int64) * HEADS + tl.program_id(1)
            remaining = end - batch - i
            span_max = tl.load(stats + 2 * index, remaining > 0)
            span_total = tl.load(stats + 2 * index + 1, remaining > 0)
            spans += ((span_max, span_total, tl.load(partial + index * DIM + d, d < DIM * remaining)),)
        for i in tl.static_range(_MERGE_BATCH):
            if batch + i < end:
                row_max, total, acc = _merge_spans(row_max, total, acc, spans[i][0], spans[i][1], spans[i][2])
    result = acc / tl.where(total == 0, 1.0, total)  # a padding row has no span
    tl.store(out + (tl.program_id(0) * HEADS + tl.program_id(1)) * DIM + d, result.to(out.dtype.element_ty))


@triton.jit
def _store_kv(k, v, keys, values, pages, k_row, v_row, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    offsets = tl.load(pages + row).to(tl.int64) * SIZE + column
    tl.store(keys + offsets, tl.load(k + row * k_row + column, column < SIZE), column < SIZE)
    tl.store(values + offsets, tl.load(v + row * v_row + column, column < SIZE), column < SIZE)


def store_kv(k: Tensor, v: Tensor, pool: Tensor, pages: Tensor) -> None:
    """Write each row's key and value to its page of the pool."""
    size = k.shape[1] * k.shape[2]
    _store_kv[(k.shape[0],)](
        k,
        v,
        pool[0],
        pool[1],
        pages,
        k.stride(0),
        v.stride(0),
        size,
        next_power_of_two(size),
        **forward_options(k),
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    segments: Segments,
    options: AttentionOptions = PLAIN_ATTENTION,
    for_backward: bool = False,
) -> tuple[Tensor, ...]:
    """Attend causally. With `for_backward`, the output is followed by what the backward pass needs."""
    rows, heads, dim = q.shape
    kv_heads = k.shape[1]
    group = heads // kv_heads
    scale = log2_scale(dim, options)
    out = torch.empty_like(q)
    if isinstance(segments, ShortStep):
        _attend_in_parallel(q, k, v, out, table, segments, options)
        return (out,)
    prefill = attention_tiles(q)[0]
    shape = group, kv_heads, dim, options.window or 0, _SPAN
    tile_rows = max(prefill.rows, next_power_of_two(group))
    tiles = segments.tiles(tile_rows // group)
    lse = q.new_empty((rows, heads), dtype=torch.float32)
    merged = lse.new_empty(tiles.shape[0] * kv_heads, tile_rows, dim)
    _prefill[(tiles.shape[0] * kv_heads,)](
        q, k, v, options.sinks, out, lse, merged, table, segments.table, tiles, table.stride(0), scale,
        *shape, tile_rows, prefill.columns,
        num_warps=prefill.warps, num_stages=prefill.stages, enable_fp_fusion=False,
    )  # fmt: skip
    return out, out, lse


def log2_scale(dim: int, options: AttentionOptions) -> float:
    """Return the factor of the scores for a softmax in base 2."""
    return math.log2(math.e) * options.scale if options.scale else math.log2(math.e) / math.sqrt(dim)


def span_limits(layers: Iterable[tuple[int, int, int | None]], like: Tensor) -> SpanLimits:
    """Return the limits of a short step. A layer is its query heads to a KV head, head size and window."""
    kinds = (_item_limits(like.new_empty(0, group, dim), group, window) for group, dim, window in layers)
    return SpanLimits(_SPAN, tuple(dict.fromkeys(kinds)))


def _item_limits(q: Tensor, group: int, window: int | None) -> ItemLimits:
    wide, narrow, _, _ = attention_tiles(q)
    return ItemLimits(max(narrow.rows // group, 1), max(wide.rows // group, 1), window)


def _attend_in_parallel(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, table: Tensor, step: ShortStep, options: AttentionOptions
) -> None:
    rows, heads, dim = q.shape
    kv_heads = k.shape[1]
    group = heads // kv_heads
    lists = step.lists
    wide, narrow, _, _ = attention_tiles(q)
    kind = _item_limits(q, group, options.window)
    first_list = 2 * step.shape.limits.kinds.index(kind)
    shape = dim, options.window or 0, _SPAN
    partial = q.new_empty((step.shape.partials, heads, dim), dtype=torch.float32)
    stats = partial.new_empty(step.shape.partials, heads, 2)
    for overlaps, is_wide in enumerate([1, 0] if kind.has_wide_items(step.shape.rows) else [0]):
        tile = wide if is_wide else narrow
        programs = min(step.shape.partials, max(_SPAN_PROGRAMS[is_wide] // kv_heads, 1)) * kv_heads
        _partial_spans[(programs,)](
            q, k, v, partial, stats, table, lists.tokens, lists.bounds, lists.items, table.stride(0),
            log2_scale(dim, options), overlaps, first_list + is_wide, group, kv_heads, *shape,
            max(tile.rows, next_power_of_two(group)), wide.columns,
            num_warps=tile.warps, num_stages=tile.stages, **forward_options(k),
        )  # fmt: skip
    _merge_partials[(rows, heads)](
        partial, stats, options.sinks, out, lists.offsets, lists.positions, heads, *shape,
        num_warps=max(dim // 128, 1), **forward_options(k),
    )  # fmt: skip


def attention_q8(
    q: Tensor, pool: Q8Pool, table: Tensor, segments: Segments, options: AttentionOptions = PLAIN_ATTENTION
) -> Tensor:
    """Attend causally over a quantised pool."""
    return attention(q, *as_words(pool), table, segments, options)[0]
