"""Causal attention through a table of rows.

Keys are taken in blocks and spans that start at fixed positions of the sequence. A span is one online
softmax, and spans merge in order. A decode step computes its spans in parallel and a prefill one after
the other, with the same arithmetic. For a Q8 pool, `k` is its codes and `v` its scales.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, dot, in_turn, load_run, power_of_two, take_turn
from hipfire_kernels.gpu.q8 import as_words, unpack, value_dims
from hipfire_kernels.gpu.tiles import attention_tiles
from hipfire_kernels.layout import Runs
from hipfire_kernels.q8 import Q8Pool

_SPAN = 512
_NOTHING = tl.constexpr(-1e30)  # the maximum before any key: finite, so that differences are never NaN


@triton.jit
def query_lines(first, length, head, GROUP: tl.constexpr, HEADS: tl.constexpr, BM: tl.constexpr):
    """A tile's lines are (token, query head) pairs of one KV head: token, q's vector index, and mask."""
    line = tl.arange(0, BM)
    token = first + line // GROUP
    real = (line < BM // GROUP * GROUP) & (token < length)
    token = tl.minimum(token, length - 1)
    return token, token * HEADS + head * GROUP + line % GROUP, real


@triton.jit
def _span(q, k, v, head, table, positions, start, end, scale, KV_HEADS: tl.constexpr, BN: tl.constexpr):
    DIM: tl.constexpr = q.shape[1]
    V_DIM: tl.constexpr = DIM // 32 if k.dtype.element_ty.is_int() else DIM
    k, v, d, e = k + head * DIM, v + head * V_DIM, tl.arange(0, DIM), tl.arange(0, V_DIM)
    most = tl.full((q.shape[0],), _NOTHING, tl.float32)
    # tl.sum's order follows the tile's layout; a product with ones has one order.
    ones, total = tl.full((BN, 16), 1.0, tl.float32).to(q.dtype), tl.zeros((q.shape[0], 16), tl.float32)
    acc = tl.zeros(q.shape, tl.float32)
    for block in range(start, end, BN):
        at = block + tl.arange(0, BN)
        rows = tl.load(table + tl.minimum(at, end - 1)).to(tl.int64) * KV_HEADS
        if V_DIM < DIM:
            codes = tl.load(k + rows[:, None] * DIM + d[None, :])
            scales = tl.load(v + rows[:, None] * V_DIM + e[None, :])
            keys = unpack(codes, scales, q.dtype, False).T
        else:
            keys = tl.load(k + rows[None, :] * DIM + d[:, None])
        scores = tl.where(at[None, :] <= positions[:, None], dot(q, keys) * scale, float("-inf"))
        new = tl.maximum(most, tl.max(scores, 1))
        fade, weights = tl.exp2(most - new)[:, None], tl.exp2(scores - new[:, None]).to(q.dtype)
        total = dot(weights, ones, total * fade)
        if V_DIM < DIM:
            values = unpack(codes, scales, q.dtype, True)
        else:
            values = tl.load(v + rows[:, None] * DIM + d[None, :])
        acc = dot(weights, values, acc * fade)
        most = new
    return most[:, None], tl.max(total, 1)[:, None], acc


@triton.jit
def _merge(most, total, acc, span_most, span_total, span_acc):
    new = tl.maximum(most, span_most)
    old_share, new_share = tl.exp2(most - new), tl.exp2(span_most - new)
    return new, total * old_share + span_total * new_share, acc * old_share + span_acc * new_share


@triton.jit(do_not_specialize=["table_row"])
def _prefill(
    q, k, v, out, lse, so_far, table, runs, tiles, table_row, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr,
):  # fmt: skip
    # The last tiles have the most keys, so they start first.
    tile, head = (
        tl.num_programs(0) // KV_HEADS - 1 - tl.program_id(0) // KV_HEADS,
        tl.program_id(0) % KV_HEADS,
    )
    start, length, position, sequence, _, _ = load_run(runs, tl.load(tiles + 2 * tile))
    first = tl.load(tiles + 2 * tile + 1)
    token, vector, real = query_lines(first, length, head, GROUP, GROUP * KV_HEADS, BM)
    base, d = start * GROUP * KV_HEADS, tl.arange(0, DIM)[None, :]
    queries = tl.load(q + base * DIM + (vector[:, None] * DIM + d))
    table += sequence * table_row
    end = position + tl.minimum(first + BM // GROUP, length)
    most, total = tl.full((BM, 1), _NOTHING, tl.float32), tl.zeros((BM, 1), tl.float32)
    # Registers hold one accumulator, so the merged one waits in memory.
    so_far += tl.program_id(0).to(tl.int64) * BM * DIM
    for span in range(0, end, SPAN):
        m, t, a = _span(
            queries,
            k,
            v,
            head,
            table,
            position + token,
            span,
            tl.minimum(span + SPAN, end),
            scale,
            KV_HEADS,
            BN,
        )
        own = so_far + (tl.arange(0, BM)[:, None] * DIM + d)
        most, total, acc = _merge(most, total, tl.load(own, span > 0, 0.0), m, t, a)
        if span + SPAN < end:
            tl.store(own, acc)
            tl.debug_barrier()
        else:
            tl.store(
                out + base * DIM + (vector[:, None] * DIM + value_dims(k, d, DIM)),
                (acc / total).to(q.dtype.element_ty),
                real[:, None],
            )
    tl.store(lse + base + vector[:, None], most + tl.log2(total), real[:, None])


@triton.jit(do_not_specialize=["table_row", "spans"])
def _decode_spans(
    q, k, v, partial, stats, table, runs, table_row, spans, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % KV_HEADS
    start, length, position, sequence, _, _ = load_run(runs, tl.program_id(0) // KV_HEADS)
    end = position + length
    take_turn()
    if tl.program_id(1) * SPAN < end:
        line, d = tl.arange(0, BM)[:, None], tl.arange(0, DIM)[None, :]
        vector = (start * KV_HEADS + head) * GROUP + line
        queries = tl.load(q + vector * DIM + d, line < GROUP, 0.0)
        table += sequence * table_row
        positions = tl.zeros((BM,), tl.int32) + position
        for span in range(tl.program_id(1) * SPAN, end, tl.num_programs(1) * SPAN):
            m, t, a = _span(
                queries, k, v, head, table, positions, span, tl.minimum(span + SPAN, end), scale, KV_HEADS, BN
            )
            at = vector * spans + span // SPAN
            tl.store(partial + at * DIM + value_dims(k, d, DIM), a, line < GROUP)
            tl.store(stats + 2 * at, m, line < GROUP)
            tl.store(stats + 2 * at + 1, t, line < GROUP)


@triton.jit(do_not_specialize=["spans"])
def _decode_merge(
    partial, stats, out, runs, spans, HEADS: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr
):
    start, length, position, _, _, _ = load_run(runs, tl.program_id(0))
    take_turn()
    vector, d = start * HEADS + tl.program_id(1), tl.arange(0, DIM)
    most, total, acc = (
        tl.full((DIM,), _NOTHING, tl.float32),
        tl.zeros((DIM,), tl.float32),
        tl.zeros((DIM,), tl.float32),
    )
    for span in tl.range(0, tl.cdiv(position + length, SPAN), loop_unroll_factor=4):
        at = vector * spans + span
        m, t = tl.load(stats + 2 * at), tl.load(stats + 2 * at + 1)
        most, total, acc = _merge(most, total, acc, m, t, tl.load(partial + at * DIM + d))
    tl.store(out + vector * DIM + d, (acc / total).to(out.dtype.element_ty), d < DIM * length)


@triton.jit
def _store(k, v, keys, values, pages, k_row, v_row, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    take_turn()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    at = tl.load(pages + row).to(tl.int64) * SIZE + column
    tl.store(keys + at, tl.load(k + row * k_row + column, column < SIZE), column < SIZE)
    tl.store(values + at, tl.load(v + row * v_row + column, column < SIZE), column < SIZE)


def store_kv(k: Tensor, v: Tensor, pool: Tensor, pages: Tensor) -> None:
    size = k.shape[1] * k.shape[2]
    _store[(k.shape[0],)](
        k,
        v,
        pool[0],
        pool[1],
        pages,
        k.stride(0),
        v.stride(0),
        size,
        power_of_two(size),
        **in_turn(k),
    )


def attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, runs: Runs, keep: bool = False
) -> tuple[Tensor, ...]:
    """The output; with `keep`, followed by what the backward pass needs."""
    (rows, heads, dim), kv_heads = q.shape, k.shape[1]
    group, scale, out = heads // kv_heads, math.log2(math.e) / math.sqrt(dim), torch.empty_like(q)
    prefill, decode, _, _ = attention_tiles(q)
    shape = group, kv_heads, dim, _SPAN
    if runs.longest == 1 and not keep:
        spans = cdiv(table.shape[1], _SPAN)
        partial, stats = (q.new_empty((rows, heads, spans, x), dtype=torch.float32) for x in (dim, 2))
        _decode_spans[(len(runs) * kv_heads, min(spans, max(8, 512 // (len(runs) * kv_heads))))](
            q, k, v, partial, stats, table, runs.table, table.stride(0), spans, scale,
            *shape, max(16, power_of_two(group)), prefill.columns,
            num_warps=decode.warps, num_stages=decode.stages, **in_turn(k),
        )  # fmt: skip
        _decode_merge[(len(runs), heads)](
            partial, stats, out, runs.table, spans, heads, dim, _SPAN, num_warps=dim // 32, **in_turn(k)
        )
        return (out,)
    lines = max(prefill.rows, power_of_two(group))
    tiles, lse = runs.tiles(lines // group), q.new_empty((rows, heads), dtype=torch.float32)
    so_far = lse.new_empty(tiles.shape[0] * kv_heads, lines, dim)
    _prefill[(tiles.shape[0] * kv_heads,)](
        q, k, v, out, lse, so_far, table, runs.table, tiles, table.stride(0), scale, *shape, lines,
        prefill.columns,
        num_warps=prefill.warps, num_stages=prefill.stages, enable_fp_fusion=False,
    )  # fmt: skip
    return out, out, lse


def attention_q8(q: Tensor, pool: Q8Pool, table: Tensor, runs: Runs) -> Tensor:
    return attention(q, *as_words(pool), table, runs)[0]
