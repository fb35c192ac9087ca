"""A mixture of experts: routing, products grouped by expert, and the weighted sum.

A pair is one row with one of its chosen experts, and is numbered `row * top + choice`. Grouping decides only
which pairs share a tile. Each product goes back to its pair's own place, and a row adds its pairs in order.
Every grid follows from the number of rows alone, so nothing waits for the host.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu import tiles
from hipfire_kernels.gpu.common import cdiv, dot, in_turn, power_of_two, take_turn
from hipfire_kernels.gpu.unpack import mq4_group, mq4_half, scales_of
from hipfire_kernels.layout import Routes
from hipfire_kernels.packed import Packed

_FEW_ROWS = 4  # up to which every pair takes a tile of its own, which saves sorting them


@triton.jit
def _route(logits, chosen, weights, logits_row, E: tl.constexpr, TOP: tl.constexpr, WIDTH: tl.constexpr):
    take_turn()
    row, e = tl.program_id(0), tl.arange(0, WIDTH)
    left = tl.load(logits + row * logits_row + e, e < E, -float("inf"))
    shared = tl.load(logits + row * logits_row + E)
    first, total = tl.max(left), 0.0
    odds, picks = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.int32)
    for choice in tl.static_range(TOP):
        best = tl.max(left)
        pick = tl.min(tl.where(left == best, e, E - 1))  # a real expert, even for a row of NaN
        left = tl.where(e == pick, -float("inf"), left)
        odd = tl.exp(best - first)
        total += odd
        odds, picks = tl.where(e == choice, odd, odds), tl.where(e == choice, pick, picks)
    tl.store(chosen + row * TOP + e, picks, e < TOP)
    tl.store(weights + row * (TOP + 1) + e, odds / total, e < TOP)
    tl.store(weights + row * (TOP + 1) + TOP, tl.sigmoid(shared))


@triton.jit(do_not_specialize=["pairs"])
def _group(chosen, order, spans, pairs, BLOCK: tl.constexpr):
    """A counting sort in which each expert finds its own place, so it needs no atomics."""
    take_turn()
    expert, i = tl.program_id(0), tl.arange(0, BLOCK)
    before = tl.zeros((BLOCK,), tl.int32)
    for at in range(0, pairs, BLOCK):
        before += (tl.load(chosen + at + i, at + i < pairs, expert) < expert).to(tl.int32)
    start = tl.sum(before)
    end = start
    for at in range(0, pairs, BLOCK):
        mine = (tl.load(chosen + at + i, at + i < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine) - 1, at + i, mine > 0)
        end += tl.sum(mine)
    tl.store(spans + 2 * expert, start)
    tl.store(spans + 2 * expert + 1, end)


@triton.jit
def _pairs_of(tile, chosen, order, spans, E: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr):
    """A tile's expert, its pairs and which of them are real. A spare tile gets an expert of E or more."""
    m = tl.arange(0, BM)
    if order is None:
        expert, pair, real = tl.load(chosen + tile), tile + m * 0, m < 1
    else:
        e = tl.arange(0, WIDTH)
        starts, ends = tl.load(spans + 2 * e, e < E, 0), tl.load(spans + 2 * e + 1, e < E, 0)
        counts = tl.cdiv(ends - starts, BM)
        through = tl.cumsum(counts)
        expert = tl.sum((through <= tile).to(tl.int32))
        at = tl.sum(tl.where(e == expert, starts + (tile - through + counts) * BM, 0)) + m
        real = at < tl.sum(tl.where(e == expert, ends, 0))
        pair = tl.load(order + at, real, 0)
    return expert, pair.to(tl.int64), real


@triton.jit
def _grouped(
    x, w, headers, out, chosen, order, spans, w_expert, w_output, w_input,
    N: tl.constexpr, K: tl.constexpr, E: tl.constexpr, WIDTH: tl.constexpr, FAN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """With `headers`, w is the codes of an MQ4 weight, transposed, and a tile's columns share one header."""
    take_turn()
    across = tl.cdiv(N, BN)
    expert, pair, real = _pairs_of(tl.program_id(0) // across, chosen, order, spans, E, WIDTH, BM)
    if expert < E:
        left, k = tl.program_id(0) % across * BN, tl.arange(0, BK)
        n = left + tl.arange(0, BN)[None, :]
        column = n if headers is None else left // 256 * 64 + n % 64
        xs = x + (pair // FAN)[:, None] * K + k[None, :]
        ws = w + expert.to(tl.int64) * w_expert + column * w_output + k[:, None] * w_input
        acc = tl.zeros((BM, BN), tl.float32)
        for at in range(0, K, BK):
            inside = k < (BK if K % BK == 0 else K - at)
            a = tl.load(xs + at, real[:, None] & inside[None, :], 0.0)
            b = tl.load(ws + at * w_input, (n < N) & inside[:, None], 0)
            if headers is not None:
                heads = headers + (expert * K + at + k[:, None]) * (N // 128) + left // 256 * 2
                b = mq4_half(b, heads, inside[:, None], left // 128 % 2, n % 256, a.dtype)
            acc = dot(a, b, acc)
        tl.store(out + pair[:, None] * N + n, acc.to(out.dtype.element_ty), real[:, None] & (n < N))


@triton.jit
def _grouped_mq4(
    x, codes, headers, out, chosen, order, spans,
    N: tl.constexpr, K: tl.constexpr, E: tl.constexpr, WIDTH: tl.constexpr, FAN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    take_turn()
    across = tl.cdiv(N, BN)
    expert, pair, real = _pairs_of(tl.program_id(0) // across, chosen, order, spans, E, WIDTH, BM)
    if expert < E:
        n, i = tl.program_id(0) % across * BN + tl.arange(0, BN)[:, None], tl.arange(0, 64)
        line = expert.to(tl.int64) * N + n
        words, heads = codes + line * (K // 4) + i[None, :], headers + line * (K // 128)
        xs = x + (pair // FAN)[None, :] * K + i[:, None]
        acc = tl.zeros((BN, BM), tl.float32)
        for g in range(K // 256):
            acc = mq4_group(acc, words + 64 * g, heads + 2 * g, n < N, xs + 256 * g, real[None, :])
        tl.store(out + pair[None, :] * N + n, acc.to(out.dtype.element_ty), real[None, :] & (n < N))


@triton.jit
def _combine(
    routed, weights, shared, residual, out, N, shared_row, skip_row, TOP: tl.constexpr, BLOCK: tl.constexpr
):
    take_turn()
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    weights += row * (TOP + 1)
    total = tl.load(weights + TOP) * tl.load(shared + row * shared_row + n, n < N).to(tl.float32)
    for choice in tl.static_range(TOP):
        total += tl.load(weights + choice) * tl.load(routed + (row * TOP + choice) * N + n, n < N).to(
            tl.float32
        )
    total += tl.load(residual + row * skip_row + n, n < N).to(tl.float32)
    tl.store(out + row * N + n, total.to(out.dtype.element_ty), n < N)


def route(logits: Tensor, top: int) -> tuple[Tensor, Routes]:
    rows, experts = len(logits), logits.shape[1] - 1
    chosen, weights = logits.new_empty((rows, top), dtype=torch.int32), logits.new_empty((rows, top + 1))
    _route[(rows,)](
        logits, chosen, weights, logits.stride(0), experts, top, power_of_two(experts),
        num_warps=1, **in_turn(logits),
    )  # fmt: skip
    if rows <= _FEW_ROWS:
        return weights, Routes(chosen, None, None)
    order, spans = chosen.new_empty(rows * top), chosen.new_empty((experts, 2))
    _group[(experts,)](chosen, order, spans, rows * top, 1024, **in_turn(logits))
    return weights, Routes(chosen, order, spans)


def grouped_linear(x: Tensor, weight: Tensor | Packed, routes: Routes, transposed: bool = False) -> Tensor:
    (experts, outputs, inputs), pairs = weight.shape, routes.chosen.numel()
    outputs, inputs = (inputs, outputs) if transposed else (outputs, inputs)
    w, headers = (weight.codes, scales_of(weight)) if isinstance(weight, Packed) else (weight, None)
    tile = tiles.expert_tile(len(routes.chosen), x, headers is not None, transposed)
    most = pairs if routes.order is None else min(pairs, pairs // tile.rows + experts)
    grid, out = (most * cdiv(outputs, tile.columns),), x.new_empty((pairs, outputs), dtype=weight.dtype)
    tensors = x.contiguous(), w, headers, out, *routes
    sizes = outputs, inputs, experts, power_of_two(experts), pairs // len(x)
    options = {"num_warps": tile.warps, "num_stages": tile.stages, **in_turn(x)}
    if headers is None or transposed:
        _grouped[grid](*tensors, *(w.mT if transposed else w).stride(), *sizes, *tile[:3], **options)
    else:
        _grouped_mq4[grid](*tensors, *sizes, *tile[:2], **options)
    return out


def combine(routed: Tensor, weights: Tensor, shared: Tensor, residual: Tensor) -> Tensor:
    (rows, width), out = shared.shape, shared.new_empty(shared.shape)
    _combine[(rows, cdiv(width, 1024))](
        routed, weights, shared, residual, out, width, shared.stride(0), residual.stride(0),
        weights.shape[1] - 1, 1024, **in_turn(shared),
    )  # fmt: skip
    return out
