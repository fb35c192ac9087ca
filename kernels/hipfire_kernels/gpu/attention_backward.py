"""The gradients of tree attention. One program writes each output, so there are no atomics."""

import math
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.attention import query_vectors
from hipfire_kernels.gpu.common import cdiv, dot, load_segment, next_power_of_two
from hipfire_kernels.gpu.tiles import attention_tiles
from hipfire_kernels.layout import PLAIN_ATTENTION, AttentionOptions, Tree

_LN2 = tl.constexpr(math.log(2))
_INHERITED_TILES = 128  # that `_key_work` aims at
_MOST_PARTS = 8


@triton.jit(do_not_specialize=["table_row"])
def _query_gradients(
    q, k, v, out, dout, lse, delta, dq, table, segments, tiles, table_row, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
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
    for block in range(0, end, BN):
        key_positions = block + tl.arange(0, BN)
        rows = tl.load(table + sequence * table_row + tl.minimum(key_positions, end - 1)).to(tl.int64)
        kv_offsets = (rows[:, None] * KV_HEADS + head) * DIM + d
        keys = tl.load(k + kv_offsets)
        weights = tl.exp2(dot(queries, keys.T) * scale - row_lse)
        weights = tl.where(key_positions[None, :] <= (position + token)[:, None], weights, 0.0)
        acc = dot(
            (weights * (dot(grads, tl.load(v + kv_offsets).T) - row_delta[:, None])).to(keys.dtype), keys, acc
        )
    tl.store(dq + offsets, (acc * (scale * _LN2)).to(dq.dtype.element_ty), valid[:, None])


@triton.jit
def _key_value_gradients(
    q, k, v, dout, lse, delta, result, work, scale,
    VALUES: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr,
):  # fmt: skip
    """Compute dv for one tile of keys if VALUES, and else dk.

    These take two launches because the registers have room for one accumulator. The queries that see a key
    are its subtree, which is one range of rows.
    """
    head = tl.program_id(0) % KV_HEADS
    work += tl.program_id(0) // KV_HEADS * 5  # a row of `_key_work`
    first_key = tl.load(work).to(tl.int64)
    first_row = tl.load(work + 2).to(tl.int64)
    offset = tl.arange(0, BN)
    d = tl.arange(0, DIM)[None, :]
    valid = (offset < tl.load(work + 1))[:, None]
    offsets = ((first_key + offset[:, None]) * KV_HEADS + head) * DIM + d
    # Every query sees an inherited key.
    first_lane = offset * tl.where(first_key == first_row, GROUP, 0)
    keys = tl.load(k + offsets, valid, 0.0)
    if not VALUES:
        values = tl.load(v + offsets, valid, 0.0)
    base = (first_row * KV_HEADS + head) * GROUP
    q = q + base * DIM
    dout = dout + base * DIM
    lse = lse + base
    delta = delta + base
    lanes = tl.load(work + 3) * GROUP
    acc = tl.zeros((BN, DIM), tl.float32)
    for block in range(0, lanes, BM):
        lane = block + tl.arange(0, BM)
        clamped = tl.minimum(lane, lanes - 1)
        vector = clamped // GROUP * (GROUP * KV_HEADS) + clamped % GROUP
        queries = tl.load(q + vector[:, None] * DIM + d)
        grads = tl.load(dout + vector[:, None] * DIM + d)
        weights = tl.exp2(dot(keys, queries.T) * scale - tl.load(lse + vector)[None, :])
        weights = tl.where((first_lane[:, None] <= lane[None, :]) & (lane < lanes)[None, :], weights, 0.0)
        if VALUES:
            acc = dot(weights.to(grads.dtype), grads, acc)
        else:
            dscores = weights * (dot(values, grads.T) - tl.load(delta + vector)[None, :])
            acc = dot(dscores.to(queries.dtype), queries, acc)
    offsets = ((tl.load(work + 4).to(tl.int64) + offset[:, None]) * KV_HEADS + head) * DIM + d
    tl.store(result + offsets, (acc if VALUES else acc * (scale * _LN2)).to(result.dtype.element_ty), valid)


def _key_work(tree: Tree, size: int) -> tuple[Tensor, int]:
    """Return the tiles of keys, longest first, and the number of parts in which inherited keys are summed.

    A tile is its first key, its number of keys, the same for its queries, and its first row in the result.
    All queries may see the inherited keys, so those are shared out among enough programs to fill the GPU.
    """
    memo = tree.segments.memo
    if ("keys", size) not in memo:
        inherited_rows = sum(segment.length for segment in tree.inherited)
        parts = min(cdiv(_INHERITED_TILES * size, max(inherited_rows, 1)), _MOST_PARTS)
        work = []
        for segment, queries in zip([*tree.segments.host, *tree.inherited], tree.subtrees, strict=True):
            end = segment.start + segment.length
            for key in range(segment.start, end, size):
                keys = key, min(size, end - key)
                if key < len(tree.positions):
                    work.append((*keys, key, queries.stop - key, key))
                    continue
                cuts = [queries.start + len(queries) * part // parts for part in range(parts + 1)]
                for part, (first, last) in enumerate(pairwise(cuts)):
                    work.append((*keys, first, last - first, key + part * inherited_rows))
        work.sort(key=lambda tile: -tile[3])
        memo["keys", size] = tree.table.new_tensor(work), parts
    return memo["keys", size]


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
    scale = math.log2(math.e) / math.sqrt(dim)
    grad = grad.contiguous()
    dq, delta = (torch.empty_like(x) for x in (q, lse))
    _, _, query_tile, key_tile = attention_tiles(q)
    lanes = max(query_tile.rows, next_power_of_two(group))
    tiles = segments.tiles(lanes // group)
    _query_gradients[(len(tiles) * kv_heads,)](
        q, k, v, out, grad, lse, delta, dq, tree.table, segments.table, tiles, tree.table.stride(0), scale,
        group, kv_heads, dim, lanes, query_tile.columns, num_warps=query_tile.warps,
        num_stages=query_tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
    work, parts = _key_work(tree, key_tile.columns)
    dk, dv = (k.new_empty(rows + parts * (len(k) - rows), kv_heads, dim) for _ in range(2))
    for result in (dk, dv):
        _key_value_gradients[(len(work) * kv_heads,)](
            q, k, v, grad, lse, delta, result, work, scale, result is dv,
            group, kv_heads, dim, key_tile.rows, key_tile.columns, num_warps=key_tile.warps,
            num_stages=key_tile.stages,
            enable_fp_fusion=True,
        )  # fmt: skip
        if tree.inherited:
            result[rows : len(k)] = result[rows:].unflatten(0, (parts, -1)).sum(0)
    return dq, dk[: len(k)], dv[: len(k)]
