"""The gradients of tree attention. One program writes each output, so there are no atomics.

A sink has no value and is frozen, so it reaches the gradients only through the saved log-sum-exp.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.attention import first_key, log2_scale, query_vectors, sees
from hipfire_kernels.gpu.common import cdiv, dot, load_segment, next_power_of_two
from hipfire_kernels.gpu.tiles import attention_tiles
from hipfire_kernels.layout import PLAIN_ATTENTION, AttentionOptions, Tree, upload
from hipfire_kernels.short_step import row_positions

_LN2 = tl.constexpr(math.log(2))
_INHERITED_TILES = 128  # that `_key_work` aims at
_MOST_PARTS = 8


@triton.jit(do_not_specialize=["table_row"])
def _query_gradients(
    q, k, v, out, dout, lse, delta, dq, table, segments, tiles, table_row, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr,
):  # fmt: skip
    """Compute dq for one tile of queries, and store each query's delta = dout . out for dk."""
    tile = tl.num_programs(0) // KV_HEADS - 1 - tl.program_id(0) // KV_HEADS
    head = tl.program_id(0) % KV_HEADS
    start, length, position, sequence, _, _ = load_segment(segments, tl.load(tiles + 2 * tile))
    first = tl.load(tiles + 2 * tile + 1)
    token, vector, valid = query_vectors(first, length, head, GROUP, GROUP * KV_HEADS, BM)
    vector += start * GROUP * KV_HEADS
    d = tl.arange(0, DIM)[None, :]
    offsets = vector[:, None] * DIM + d
    queries = tl.load(q + offsets)
    grads = tl.load(dout + offsets)
    row_lse = tl.load(lse + vector)[:, None]
    row_delta = tl.sum(grads.to(tl.float32) * tl.load(out + offsets).to(tl.float32), 1)
    tl.store(delta + vector, row_delta, valid)
    acc = tl.zeros((BM, DIM), tl.float32)
    end = position + tl.minimum(first + BM // GROUP, length)
    for block in range(first_key(position + first, WINDOW) if WINDOW else 0, end, BN):
        key_positions = block + tl.arange(0, BN)
        rows = tl.load(table + sequence * table_row + tl.minimum(key_positions, end - 1)).to(tl.int64)
        kv_offsets = (rows[:, None] * KV_HEADS + head) * DIM + d
        keys = tl.load(k + kv_offsets)
        weights = tl.exp2(dot(queries, keys.T) * scale - row_lse)
        weights = tl.where(sees((position + token)[:, None], key_positions[None, :], WINDOW), weights, 0.0)
        acc = dot(
            (weights * (dot(grads, tl.load(v + kv_offsets).T) - row_delta[:, None])).to(keys.dtype), keys, acc
        )
    tl.store(dq + offsets, (acc * (scale * _LN2)).to(dq.dtype.element_ty), valid[:, None])


@triton.jit
def _key_value_gradients(
    q, k, v, dout, lse, delta, result, work, readers, scale,
    VALUES: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    WINDOW: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Compute dv for one tile of keys if VALUES, and else dk.

    These take two launches because the registers have room for one accumulator. The queries that see a key
    are its subtree, which is one range of rows. With a window, they are one range of `readers`.
    """
    head = tl.program_id(0) % KV_HEADS
    work += tl.program_id(0) // KV_HEADS * 6  # a row of `_KeyWork.tiles`
    key_row = tl.load(work).to(tl.int64)
    first_query = tl.load(work + 2).to(tl.int64)
    offset = tl.arange(0, BN)
    d = tl.arange(0, DIM)[None, :]
    valid = (offset < tl.load(work + 1))[:, None]
    offsets = ((key_row + offset[:, None]) * KV_HEADS + head) * DIM + d
    if WINDOW:
        readers += 2 * first_query
        key_positions = tl.load(work + 5) + offset
        base = head * GROUP
    else:
        # Every query sees an inherited key.
        first_lane = offset * tl.where(key_row == first_query, GROUP, 0)
        base = (first_query * KV_HEADS + head) * GROUP
    keys = tl.load(k + offsets, valid, 0.0)
    if not VALUES:
        values = tl.load(v + offsets, valid, 0.0)
    q = q + base * DIM
    dout = dout + base * DIM
    lse = lse + base
    delta = delta + base
    lanes = tl.load(work + 3) * GROUP
    acc = tl.zeros((BN, DIM), tl.float32)
    for block in range(0, lanes, BM):
        lane = block + tl.arange(0, BM)
        clamped = tl.minimum(lane, lanes - 1)
        token = clamped // GROUP
        if WINDOW:
            visible = sees(tl.load(readers + 2 * token + 1)[None, :], key_positions[:, None], WINDOW)
            token = tl.load(readers + 2 * token).to(tl.int64)
        else:
            visible = first_lane[:, None] <= lane[None, :]
        vector = token * (GROUP * KV_HEADS) + clamped % GROUP
        queries = tl.load(q + vector[:, None] * DIM + d)
        grads = tl.load(dout + vector[:, None] * DIM + d)
        weights = tl.exp2(dot(keys, queries.T) * scale - tl.load(lse + vector)[None, :])
        weights = tl.where(visible & (lane < lanes)[None, :], weights, 0.0)
        if VALUES:
            acc = dot(weights.to(grads.dtype), grads, acc)
        else:
            dscores = weights * (dot(values, grads.T) - tl.load(delta + vector)[None, :])
            acc = dot(dscores.to(queries.dtype), queries, acc)
    offsets = ((tl.load(work + 4).to(tl.int64) + offset[:, None]) * KV_HEADS + head) * DIM + d
    tl.store(result + offsets, (acc if VALUES else acc * (scale * _LN2)).to(result.dtype.element_ty), valid)


class _KeyWork(NamedTuple):
    """The programs of `_key_value_gradients`."""

    # [tiles, 6], longest first: the first key's row, the number of keys, the first query, the number of
    # queries, the first row in the result, and the first key's position
    tiles: Tensor
    # [queries, 2] for a window: segment by segment, the row and position of each query that sees the segment
    readers: Tensor | None
    parts: int  # in which the gradients of inherited keys are summed


def _key_work(tree: Tree, size: int, window: int | None) -> _KeyWork:
    """Return the work for tiles of `size` keys.

    All queries may see the inherited keys, so those are shared out among enough programs to fill the GPU.
    """
    memo = tree.segments.memo
    if ("keys", size, window) in memo:
        return memo["keys", size, window]
    inherited_rows = sum(segment.length for segment in tree.inherited)
    parts = min(cdiv(_INHERITED_TILES * size, max(inherited_rows, 1)), _MOST_PARTS)
    positions = row_positions(np.array(tree.segments.host))
    tiles = []
    readers = []
    listed = 0
    for segment, subtree in zip([*tree.segments.host, *tree.inherited], tree.subtrees, strict=True):
        is_inherited = segment.start >= len(positions)
        if window:
            reach = segment.position + segment.length + window - 1
            rows = subtree.start + np.flatnonzero(positions[subtree.start : subtree.stop] < reach)
            rows = rows[positions[rows].argsort(kind="stable")]
            sorted_positions = positions[rows]
            readers.append(np.stack([rows, sorted_positions], 1))
        for offset in range(0, segment.length, size):
            key = segment.start + offset
            position = segment.position + offset
            count = min(size, segment.length - offset)
            if window:
                queries = range(
                    *listed + sorted_positions.searchsorted([position, position + count + window - 1])
                )
            else:
                queries = subtree if is_inherited else range(key, subtree.stop)
            pieces = parts if is_inherited else 1
            cuts = [queries.start + len(queries) * part // pieces for part in range(pieces + 1)]
            for part, (first, last) in enumerate(pairwise(cuts)):
                tiles.append((key, count, first, last - first, key + part * inherited_rows, position))
        listed += len(rows) if window else 0
    tiles.sort(key=lambda tile: -tile[3])
    device = tree.table.device
    work = _KeyWork(upload(tiles, device), upload(np.concatenate(readers), device) if window else None, parts)
    memo["keys", size, window] = work
    return work


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *saved: Tensor,
    tree: Tree,
    options: AttentionOptions = PLAIN_ATTENTION,
) -> tuple[Tensor, ...]:
    """Return the gradients of q, k and v."""
    out, lse = saved
    rows, heads, dim = q.shape
    kv_heads = k.shape[1]
    segments = tree.segments
    group = heads // kv_heads
    scale = log2_scale(dim, options)
    shape = group, kv_heads, dim, options.window or 0
    grad = grad.contiguous()
    dq, delta = (torch.empty_like(x) for x in (q, lse))
    _, _, query_tile, key_tile = attention_tiles(q)
    lanes = max(query_tile.rows, next_power_of_two(group))
    tiles = segments.tiles(lanes // group)
    _query_gradients[(len(tiles) * kv_heads,)](
        q, k, v, out, grad, lse, delta, dq, tree.table, segments.table, tiles, tree.table.stride(0), scale,
        *shape, lanes, query_tile.columns, num_warps=query_tile.warps,
        num_stages=query_tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
    work, readers, parts = _key_work(tree, key_tile.columns, options.window)
    dk, dv = (k.new_empty(rows + parts * (len(k) - rows), kv_heads, dim) for _ in range(2))
    for result in (dk, dv):
        _key_value_gradients[(len(work) * kv_heads,)](
            q, k, v, grad, lse, delta, result, work, readers, scale, result is dv,
            *shape, key_tile.rows, key_tile.columns, num_warps=key_tile.warps, num_stages=key_tile.stages,
            enable_fp_fusion=True,
        )  # fmt: skip
        if tree.inherited:
            result[rows : len(k)] = result[rows:].unflatten(0, (parts, -1)).sum(0)
    return dq, dk[: len(k)], dv[: len(k)]
