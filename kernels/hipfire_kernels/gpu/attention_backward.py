"""Gradients of tree attention. Each output has one owner, so there are no atomics."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.attention import query_lines
from hipfire_kernels.gpu.common import dot, load_run, power_of_two
from hipfire_kernels.gpu.tiles import attention_tiles
from hipfire_kernels.layout import Tree

_LN2 = tl.constexpr(math.log(2))


@triton.jit(do_not_specialize=["table_row"])
def _queries(
    q, k, v, out, dout, lse, delta, dq, table, runs, tiles, table_row, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    tile, head = (
        tl.num_programs(0) // KV_HEADS - 1 - tl.program_id(0) // KV_HEADS,
        tl.program_id(0) % KV_HEADS,
    )
    start, length, position, sequence, _, _ = load_run(runs, tl.load(tiles + 2 * tile))
    first = tl.load(tiles + 2 * tile + 1)
    token, vector, real = query_lines(first, length, head, GROUP, GROUP * KV_HEADS, BM)
    vector += start * GROUP * KV_HEADS
    d = tl.arange(0, DIM)[None, :]
    own = vector[:, None] * DIM + d
    queries, grads, norms = tl.load(q + own), tl.load(dout + own), tl.load(lse + vector)[:, None]
    mean = tl.sum(grads.to(tl.float32) * tl.load(out + own).to(tl.float32), 1)
    tl.store(delta + vector, mean, real)
    acc = tl.zeros((BM, DIM), tl.float32)
    end = position + tl.minimum(first + BM // GROUP, length)
    for block in range(0, end, BN):
        at = block + tl.arange(0, BN)
        rows = tl.load(table + sequence * table_row + tl.minimum(at, end - 1)).to(tl.int64)
        theirs = (rows[:, None] * KV_HEADS + head) * DIM + d
        keys = tl.load(k + theirs)
        weights = tl.exp2(dot(queries, keys.T) * scale - norms)
        weights = tl.where(at[None, :] <= (position + token)[:, None], weights, 0.0)
        acc = dot((weights * (dot(grads, tl.load(v + theirs).T) - mean[:, None])).to(keys.dtype), keys, acc)
    tl.store(dq + own, (acc * (scale * _LN2)).to(dq.dtype.element_ty), real[:, None])


@triton.jit
def _keys(
    q, k, v, dout, lse, delta, result, runs, tiles, reach, scale,
    VALUES: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr,
):  # fmt: skip
    """dv if VALUES, else dk: apart, because registers hold one accumulator. A key's queries are one range."""
    tile, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    run, first = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    start, length, _, _, _, _ = load_run(runs, run)
    offset, d = tl.arange(0, BN), tl.arange(0, DIM)[None, :]
    top, real = start + first, (first + offset < length)[:, None]
    own = ((top + offset[:, None]) * KV_HEADS + head) * DIM + d
    keys = tl.load(k + own, real, 0.0)
    if not VALUES:
        values = tl.load(v + own, real, 0.0)
    base = (top * KV_HEADS + head) * GROUP
    q, dout, lse, delta = q + base * DIM, dout + base * DIM, lse + base, delta + base
    lines = (tl.load(reach + run) - top).to(tl.int32) * GROUP
    acc = tl.zeros((BN, DIM), tl.float32)
    for block in range(0, lines, BM):
        line = block + tl.arange(0, BM)
        held = tl.minimum(line, lines - 1)
        vector = held // GROUP * (GROUP * KV_HEADS) + held % GROUP
        queries, grads = tl.load(q + vector[:, None] * DIM + d), tl.load(dout + vector[:, None] * DIM + d)
        weights = tl.exp2(dot(keys, queries.T) * scale - tl.load(lse + vector)[None, :])
        weights = tl.where((offset[:, None] * GROUP <= line[None, :]) & (line < lines)[None, :], weights, 0.0)
        if VALUES:
            acc = dot(weights.to(grads.dtype), grads, acc)
        else:
            dscores = weights * (dot(values, grads.T) - tl.load(delta + vector)[None, :])
            acc = dot(dscores.to(queries.dtype), queries, acc)
    tl.store(result + own, (acc if VALUES else acc * (scale * _LN2)).to(result.dtype.element_ty), real)


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *, tree: Tree
) -> tuple[Tensor, ...]:
    (_, heads, dim), kv_heads, runs = q.shape, k.shape[1], tree.runs
    group, scale, grad = heads // kv_heads, math.log2(math.e) / math.sqrt(dim), grad.contiguous()
    dq, dk, dv, delta = (torch.empty_like(x) for x in (q, k, v, lse))
    _, _, by_query, by_key = attention_tiles(q)
    lines = max(by_query.rows, power_of_two(group))
    tiles = runs.tiles(lines // group)
    _queries[(len(tiles) * kv_heads,)](
        q, k, v, out, grad, lse, delta, dq, tree.table, runs.table, tiles, tree.table.stride(0), scale,
        group, kv_heads, dim, lines, by_query.columns, num_warps=by_query.warps, num_stages=by_query.stages,
        enable_fp_fusion=True,
    )  # fmt: skip
    tiles = runs.tiles(by_key.columns)
    for result in (dk, dv):
        _keys[(len(tiles) * kv_heads,)](
            q, k, v, grad, lse, delta, result, runs.table, tiles, tree.reach, scale, result is dv,
            group, kv_heads, dim, by_key.rows, by_key.columns, num_warps=by_key.warps,
            num_stages=by_key.stages,
            enable_fp_fusion=True,
        )  # fmt: skip
    return dq, dk, dv
