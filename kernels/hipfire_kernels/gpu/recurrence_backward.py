"""Gradients of the gated delta rule over a tree, in the notation of `recurrence`.

Chunks start with each segment here, since gradients need not match any sampled bits. Four kernels find T;
then S and U, first chunk to last; then their gradients, last to first; then the rest.
"""

import functools
import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, dot, load_run
from hipfire_kernels.gpu.recurrence import decays, invert
from hipfire_kernels.gpu.rows import rms_norm, rms_norm_backward
from hipfire_kernels.gpu.tiles import delta_tile, precision
from hipfire_kernels.layout import UNIT_EPS, Tree, pass_up


@triton.jit
def _chunk(start, length, first, C: tl.constexpr):
    """A chunk's rows and which of them exist, as columns."""
    token = first + tl.arange(0, C)[:, None]
    return start + token, token < length


@triton.jit
def _keys(
    qk, rows, real, head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, QUERIES: tl.constexpr
):
    vector = (2 * rows + (0 if QUERIES else 1)) * KEY_HEADS + head // (HEADS // KEY_HEADS)
    return tl.load(qk + vector * K + tl.arange(0, K)[None, :], real, 0.0)


@triton.jit
def _solve(
    qk, gates, inverses, sums, runs, tiles,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, length, _, _, _, _ = load_run(runs, tl.load(tiles + 2 * chunk))
    first, i = tl.load(tiles + 2 * chunk + 1), tl.arange(0, C)
    rows, real = _chunk(start, length, first, C)
    k = _keys(qk, rows, real, head, KEY_HEADS, HEADS, K, False)
    beta = tl.load(gates + rows * 2 * HEADS + head, real, 0.0)
    since = tl.cumsum(
        tl.load(gates + ((start + first + i) * 2 + 1) * HEADS + head, first + i < length, 0.0), 0
    )
    tl.store(sums + (chunk * HEADS + head) * C + i, since)
    inverse = invert(beta * dot(k, k.T) * decays(since), PRECISION)
    tl.store(inverses + ((chunk * HEADS + head) * C + i[:, None]) * C + i[None, :], inverse.to(k.dtype))


@triton.jit
def _scan_on(
    qk, v, gates, states, inverses, sums, starts, written, runs, firsts, v_row,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BV: tl.constexpr,
):  # fmt: skip
    start, length, _, _, source, target = load_run(runs, tl.program_id(2))
    head, i, value = tl.program_id(1), tl.arange(0, C), tl.program_id(0) * BV + tl.arange(0, BV)
    own = value[None, :] * K + tl.arange(0, K)[:, None]
    state = tl.load(states + (source * HEADS + head) * V * K + own)  # transposed: [K, BV]
    base = tl.load(firsts + target - 1).to(tl.int64)
    for number in range(tl.cdiv(length, C)):
        at = (base + number) * HEADS + head
        rows, real = _chunk(start, length, number * C, C)
        k = _keys(qk, rows, real, head, KEY_HEADS, HEADS, K, False)
        since, whole = tl.load(sums + at * C + i)[:, None], tl.load(sums + at * C + C - 1)
        rounded = state.to(k.dtype)
        tl.store(starts + at * V * K + own, rounded)
        miss = tl.load(v + rows * v_row + head * V + value[None, :], real, 0.0) - tl.exp(since) * dot(
            k, rounded
        )
        miss *= tl.load(gates + rows * 2 * HEADS + head, real, 0.0)
        u = dot(tl.load(inverses + (at * C + i[:, None]) * C + i[None, :]), miss.to(k.dtype))
        tl.store(written + (at * C + i[:, None]) * V + value[None, :], u.to(k.dtype))
        state = dot(k.T, (u * tl.exp(whole - since)).to(k.dtype), state * tl.exp(whole))
    tl.store(states + (target * HEADS + head) * V * K + own, state)


@triton.jit
def _scan_back(
    qk, dout, gates, dstates, dsources, inverses, sums, dends, dwritten, runs, firsts, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BV: tl.constexpr,
):  # fmt: skip
    start, length, _, _, _, target = load_run(runs, tl.program_id(2))
    head, i, value = tl.program_id(1), tl.arange(0, C), tl.program_id(0) * BV + tl.arange(0, BV)
    own = value[None, :] * K + tl.arange(0, K)[:, None]
    dstate = tl.load(dstates + (target * HEADS + head) * V * K + own)
    base, count = tl.load(firsts + target - 1).to(tl.int64), tl.cdiv(length, C)
    for back in range(count):
        number = count - 1 - back
        at = (base + number) * HEADS + head
        rows, real = _chunk(start, length, number * C, C)
        q = _keys(qk, rows, real, head, KEY_HEADS, HEADS, K, True)
        k = _keys(qk, rows, real, head, KEY_HEADS, HEADS, K, False)
        since, whole = tl.load(sums + at * C + i), tl.load(sums + at * C + C - 1)
        do = tl.load(dout + (rows * HEADS + head) * V + value[None, :], real, 0.0)
        rounded = dstate.to(k.dtype)
        tl.store(dends + at * V * K + own, rounded)
        later = tl.where(
            i[:, None] <= i[None, :], tl.exp(tl.minimum(since[None, :] - since[:, None], 0.0)), 0.0
        )
        du = dot(
            (dot(k, q.T) * later * scale).to(k.dtype), do, tl.exp(whole - since)[:, None] * dot(k, rounded)
        )
        du = dot(tl.load(inverses + (at * C + i[None, :]) * C + i[:, None]), du.to(k.dtype))
        tl.store(dwritten + (at * C + i[:, None]) * V + value[None, :], du.to(k.dtype))
        dv, grown = du * tl.load(gates + rows * 2 * HEADS + head, real, 0.0), tl.exp(since)[:, None]
        dstate = dot(q.T, (do * (grown * scale)).to(k.dtype), dstate * tl.exp(whole))
        dstate = dot(k.T, (dv * -grown).to(k.dtype), dstate)
    tl.store(dsources + (target * HEADS + head) * V * K + own, dstate)


@triton.jit
def _gradients(
    qk, dout, gates, sums, starts, dends, written, dwritten, dqk, dv, dgates, runs, tiles, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BV: tl.constexpr,
):  # fmt: skip
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, length, _, _, _, _ = load_run(runs, tl.load(tiles + 2 * chunk))
    first, at, i, key = (
        tl.load(tiles + 2 * chunk + 1),
        chunk * HEADS + head,
        tl.arange(0, C),
        tl.arange(0, K)[None, :],
    )
    rows, real = _chunk(start, length, first, C)
    beta = tl.load(gates + rows * 2 * HEADS + head, real, 0.0)
    # A key is used twice: to read what the state holds, and to write.
    dq, dread, dwrite = (
        tl.zeros((C, K), tl.float32),
        tl.zeros((C, K), tl.float32),
        tl.zeros((C, K), tl.float32),
    )
    by_query, by_key = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    dbeta, carried = tl.zeros((C,), tl.float32), 0.0
    for block in range(0, V, BV):
        value = block + tl.arange(0, BV)
        state = tl.load(starts + (at * V + value[:, None]) * K + key)
        dend = tl.load(dends + (at * V + value[:, None]) * K + key)
        u = tl.load(written + (at * C + i[:, None]) * V + value[None, :])
        du = tl.load(dwritten + (at * C + i[:, None]) * V + value[None, :]).to(tl.float32)
        do = tl.load(dout + (rows * HEADS + head) * V + value[None, :], real, 0.0)
        tl.store(dv + (rows * HEADS + head) * V + value[None, :], (du * beta).to(u.dtype), real)
        dbeta += tl.sum(du * u.to(tl.float32), 1)
        carried += tl.sum(state.to(tl.float32) * dend.to(tl.float32))
        minus_dv = (du * -beta).to(u.dtype)
        dq, dread, dwrite = dot(do, state, dq), dot(minus_dv, state, dread), dot(u, dend, dwrite)
        by_query, by_key = dot(do, u.T, by_query), dot(minus_dv, u.T, by_key)
    q = _keys(qk, rows, real, head, KEY_HEADS, HEADS, K, True)
    k = _keys(qk, rows, real, head, KEY_HEADS, HEADS, K, False)
    since, whole = tl.load(sums + at * C + i), tl.load(sums + at * C + C - 1)
    between = decays(since)
    by_query = (by_query * between * scale).to(k.dtype)
    by_key = tl.where(i[:, None] > i[None, :], by_key * between, 0.0).to(k.dtype)
    dwrite *= tl.exp(whole - since)[:, None]
    dwhole = carried * tl.exp(whole) + tl.sum(dwrite * k)
    dq = dot(by_query, k, dq * (tl.exp(since) * scale)[:, None])
    dread = dot(by_key, k, dread * tl.exp(since)[:, None])
    dwrite = dot(by_key.T, k, dot(by_query.T, q, dwrite))
    dsince = tl.sum(dq * q + (dread - dwrite) * k, 1)
    tl.store(dqk + (2 * rows * HEADS + head) * K + key, dq.to(k.dtype), real)
    tl.store(dqk + ((2 * rows + 1) * HEADS + head) * K + key, (dread + dwrite).to(k.dtype), real)
    tl.store(dgates + rows * 2 * HEADS + head, dbeta[:, None] / tl.maximum(beta, 1e-30), real)
    ddecay = tl.sum(tl.where(i[None, :] >= i[:, None], dsince[None, :], 0.0), 1) + dwhole
    tl.store(dgates + (2 * rows + 1) * HEADS + head, ddecay[:, None], real)


def recur_backward(
    grad: Tensor, qk: Tensor, v: Tensor, gates: Tensor, *, tree: Tree
) -> tuple[Tensor | None, ...]:
    dim = qk.shape[2]
    unit = (
        gates.new_full((dim,), dim**-0.5),
        UNIT_EPS / dim,
        None,
    )  # with these, an RMS norm gives unit length
    dqk, dv, dgates = _backward(grad, rms_norm(qk, *unit), v, gates, tree)
    return rms_norm_backward(dqk, qk, *unit)[0], dv, dgates


def _backward(grad: Tensor, qk: Tensor, v: Tensor, gates: Tensor, tree: Tree) -> tuple[Tensor, ...]:
    (_, heads, value_dim), key_heads, key_dim = v.shape, qk.shape[1] // 2, qk.shape[2]
    grad, scale, runs, tile = grad.contiguous(), key_dim**-0.5, tree.runs, delta_tile(grad)
    size, block, tiles = tile.rows, min(tile.columns, value_dim), runs.tiles(tile.rows)
    shape = key_heads, heads, key_dim, value_dim, size
    if "firsts" not in runs.memo:
        counts = (cdiv(run.length, size) for run in runs.host)
        runs.memo["firsts"] = tiles.new_tensor([0, *itertools.accumulate(counts)])
    firsts, chunks = runs.memo["firsts"], len(tiles)
    inverses, sums = grad.new_empty(chunks, heads, size, size), gates.new_empty(chunks, heads, size)
    starts, dends = grad.new_empty(2, chunks, heads, value_dim, key_dim)
    written, dwritten = grad.new_empty(2, chunks, heads, size, value_dim)
    states, dstates = gates.new_zeros(2, len(runs) + 1, heads, value_dim, key_dim)
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    _solve[(chunks, heads)](
        qk, gates, inverses, sums, runs.table, tiles, *shape[:3], size, precision(v), **options
    )
    for level in tree.levels:
        _scan_on[(value_dim // block, heads, len(level.runs))](
            qk, v, gates, states, inverses, sums, starts, written, level.runs.table, firsts, v.stride(0),
            *shape, block, **options,
        )  # fmt: skip
    dsources = states  # which are no longer needed
    for level in reversed(tree.levels):
        _scan_back[(value_dim // block, heads, len(level.runs))](
            qk, grad, gates, dstates, dsources, inverses, sums, dends, dwritten, level.runs.table, firsts,
            scale, *shape, block, **options,
        )  # fmt: skip
        pass_up(dsources, dstates, level)
    dqk, dv, dgates = qk.new_empty(len(qk), 2 * heads, key_dim), v.new_empty(v.shape), torch.empty_like(gates)
    _gradients[(chunks, heads)](
        qk, grad, gates, sums, starts, dends, written, dwritten, dqk, dv, dgates, runs.table, tiles, scale,
        *shape, block, num_warps=8, num_stages=1, enable_fp_fusion=True,
    )  # fmt: skip
    return functools.reduce(torch.add, dqk.unflatten(1, (2 * key_heads, -1)).unbind(2)), dv, dgates
