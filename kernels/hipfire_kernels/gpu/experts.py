"""The kernels of a mixture of experts: routing, products grouped by expert, and the weighted sum.

A (row, chosen expert) pair has the number `row * top + choice`. Grouping decides only which pairs share a
tile. Each product is stored under its pair's number, and a row adds its pairs in order. Every grid follows
from the number of rows alone, so the host never has to wait for the routing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu import mxfp4, tiles
from hipfire_kernels.gpu.common import cdiv, dot, forward_options, next_power_of_two, wait_for_previous_kernel
from hipfire_kernels.gpu.unpack import mq4_group, mq4_half, scale_words
from hipfire_kernels.layout import ExpertRoutes
from hipfire_kernels.mxfp4 import Mxfp4Weight
from hipfire_kernels.packed import ExpertWeight

# Up to this many rows, every pair takes a tile of its own, which saves sorting the pairs.
_FEW_ROWS = 4
_SCRATCH_WEIGHTS = 1 << 28  # the most MXFP4 weights that a backward pass unpacks at once


@triton.jit
def _route(
    logits, bias, chosen, weights, logits_row, E: tl.constexpr, TOP: tl.constexpr, WIDTH: tl.constexpr
):
    wait_for_previous_kernel()
    row = tl.program_id(0)
    e = tl.arange(0, WIDTH)
    remaining = tl.load(logits + row * logits_row + e, e < E, -float("inf"))
    if bias is not None:
        remaining += tl.load(bias + e, e < E, 0.0)
    shared = tl.load(logits + row * logits_row + E)
    maximum = tl.max(remaining)
    total = 0.0
    exps = tl.zeros((WIDTH,), tl.float32)
    picks = tl.zeros((WIDTH,), tl.int32)
    for choice in tl.static_range(TOP):
        best = tl.max(remaining)
        pick = tl.min(tl.where(remaining == best, e, E - 1))  # in range even for a row of NaN
        remaining = tl.where(e == pick, -float("inf"), remaining)
        exp = tl.exp(best - maximum)
        total += exp
        exps = tl.where(e == choice, exp, exps)
        picks = tl.where(e == choice, pick, picks)
    tl.store(chosen + row * TOP + e, picks, e < TOP)
    tl.store(weights + row * (TOP + 1) + e, exps / total, e < TOP)
    tl.store(weights + row * (TOP + 1) + TOP, tl.sigmoid(shared))


@triton.jit(do_not_specialize=["pairs"])
def _sort_pairs(chosen, order, spans, pairs, BLOCK: tl.constexpr):
    """Sort the pairs by expert. Each program counts its own expert's offset, so there are no atomics."""
    wait_for_previous_kernel()
    expert = tl.program_id(0)
    i = tl.arange(0, BLOCK)
    before = tl.zeros((BLOCK,), tl.int32)
    for block in range(0, pairs, BLOCK):
        before += (tl.load(chosen + block + i, block + i < pairs, expert) < expert).to(tl.int32)
    start = tl.sum(before)
    end = start
    for block in range(0, pairs, BLOCK):
        matches = (tl.load(chosen + block + i, block + i < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(matches) - 1, block + i, matches > 0)
        end += tl.sum(matches)
    tl.store(spans + 2 * expert, start)
    tl.store(spans + 2 * expert + 1, end)


@triton.jit
def _tile_pairs(tile, chosen, order, spans, E: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr):
    """Return a tile's expert, its pairs, and which of those exist.

    A spare tile gets an expert of E or more.
    """
    m = tl.arange(0, BM)
    if order is None:
        expert = tl.load(chosen + tile)
        pair = tile + m * 0
        valid = m < 1
    else:
        e = tl.arange(0, WIDTH)
        starts = tl.load(spans + 2 * e, e < E, 0)
        ends = tl.load(spans + 2 * e + 1, e < E, 0)
        counts = tl.cdiv(ends - starts, BM)
        tile_ends = tl.cumsum(counts)
        expert = tl.sum((tile_ends <= tile).to(tl.int32))
        index = tl.sum(tl.where(e == expert, starts + (tile - tile_ends + counts) * BM, 0)) + m
        valid = index < tl.sum(tl.where(e == expert, ends, 0))
        pair = tl.load(order + index, valid, 0)
    return expert, pair.to(tl.int64), valid


@triton.jit
def _store_products(acc, bias, scales, out, expert, pair, valid, n, N: tl.constexpr):
    """Apply the expert's scale and bias, and store columns n of each valid pair."""
    if scales is not None:
        acc *= tl.load(scales + expert)
    if bias is not None:
        # Given a plain sum, Triton may start the product from the bias, which rounds differently.
        acc = tl.fma(tl.load(bias + expert * N + n, n < N, 0.0).to(tl.float32), 1.0, acc)
    tl.store(out + pair * N + n, acc.to(out.dtype.element_ty), valid & (n < N))


@triton.jit
def _grouped_linear(
    x, w, headers, bias, scales, out, chosen, order, spans, w_expert, w_output, w_input,
    N: tl.constexpr, K: tl.constexpr, E: tl.constexpr, WIDTH: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Multiply a tile of pairs by their expert's weight.

    With `headers`, w holds the transposed codes of an MQ4 weight, and a tile's columns share one header.
    """
    wait_for_previous_kernel()
    column_tiles = tl.cdiv(N, BN)
    expert, pair, valid = _tile_pairs(tl.program_id(0) // column_tiles, chosen, order, spans, E, WIDTH, BM)
    if expert < E:
        left = tl.program_id(0) % column_tiles * BN
        k = tl.arange(0, BK)
        n = left + tl.arange(0, BN)[None, :]
        column = n if headers is None else left // 256 * 64 + n % 64
        xs = x + (pair // PAIRS_PER_ROW)[:, None] * K + k[None, :]
        ws = w + expert.to(tl.int64) * w_expert + column * w_output + k[:, None] * w_input
        acc = tl.zeros((BM, BN), tl.float32)
        for k_start in range(0, K, BK):
            in_range = k < (BK if K % BK == 0 else K - k_start)
            a = tl.load(xs + k_start, valid[:, None] & in_range[None, :], 0.0)
            b = tl.load(ws + k_start * w_input, (n < N) & in_range[:, None], 0)
            if headers is not None:
                header_ptrs = headers + (expert * K + k_start + k[:, None]) * (N // 128) + left // 256 * 2
                b = mq4_half(b, header_ptrs, in_range[:, None], left // 128 % 2, n % 256, a.dtype)
            acc = dot(a, b, acc)
        _store_products(acc, bias, scales, out, expert, pair[:, None], valid[:, None], n, N)


@triton.jit
def _grouped_linear_mq4(
    x, codes, headers, bias, scales, out, chosen, order, spans,
    N: tl.constexpr, K: tl.constexpr, E: tl.constexpr, WIDTH: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    wait_for_previous_kernel()
    column_tiles = tl.cdiv(N, BN)
    expert, pair, valid = _tile_pairs(tl.program_id(0) // column_tiles, chosen, order, spans, E, WIDTH, BM)
    if expert < E:
        n = tl.program_id(0) % column_tiles * BN + tl.arange(0, BN)[:, None]
        i = tl.arange(0, 64)
        weight_row = expert.to(tl.int64) * N + n
        words = codes + weight_row * (K // 4) + i[None, :]
        header_ptrs = headers + weight_row * (K // 128)
        xs = x + (pair // PAIRS_PER_ROW)[None, :] * K + i[:, None]
        acc = tl.zeros((BN, BM), tl.float32)
        for g in range(K // 256):
            acc = mq4_group(acc, words + 64 * g, header_ptrs + 2 * g, n < N, xs + 256 * g, valid[None, :])
        _store_products(acc, bias, scales, out, expert, pair[None, :], valid[None, :], n, N)


@triton.jit
def _grouped_linear_mxfp4(
    x, codes, exponents, bias, scales, out, chosen, order, spans,
    N: tl.constexpr, K: tl.constexpr, E: tl.constexpr, WIDTH: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    wait_for_previous_kernel()
    column_tiles = tl.cdiv(N, BN)
    expert, pair, valid = _tile_pairs(tl.program_id(0) // column_tiles, chosen, order, spans, E, WIDTH, BM)
    if expert < E:
        n = tl.program_id(0) % column_tiles * BN + tl.arange(0, BN)[:, None]
        first = expert.to(tl.int64) * (tl.cdiv(K, 128) * N)
        xs = x + (pair // PAIRS_PER_ROW)[None, :] * K
        acc = mxfp4.mxfp4_product(xs, valid[None, :], codes + first * 32, exponents + first, n, N, K)
        _store_products(acc, bias, scales, out, expert, pair[None, :], valid[None, :], n, N)


@triton.jit
def _combine(
    routed,
    weights,
    shared,
    residual,
    out,
    N,
    shared_row,
    residual_row,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    weights += row * (TOP + 1)
    total = tl.load(weights + TOP) * tl.load(shared + row * shared_row + n, n < N).to(tl.float32)
    for choice in tl.static_range(TOP):
        total += tl.load(weights + choice) * tl.load(routed + (row * TOP + choice) * N + n, n < N).to(
            tl.float32
        )
    total += tl.load(residual + row * residual_row + n, n < N).to(tl.float32)
    tl.store(out + row * N + n, total.to(out.dtype.element_ty), n < N)


def route(logits: Tensor, top: int, bias: Tensor | None = None) -> tuple[Tensor, ExpertRoutes]:
    """Choose each row's `top` experts. The weights [rows, top + 1] end with the shared expert's gate."""
    rows = len(logits)
    experts = logits.shape[1] - 1
    chosen = logits.new_empty((rows, top), dtype=torch.int32)
    weights = logits.new_empty((rows, top + 1))
    _route[(rows,)](
        logits, bias, chosen, weights, logits.stride(0), experts, top, next_power_of_two(experts),
        num_warps=1, **forward_options(logits),
    )  # fmt: skip
    if rows <= _FEW_ROWS:
        return weights, ExpertRoutes(chosen, None, None)
    order = chosen.new_empty(rows * top)
    spans = chosen.new_empty((experts, 2))
    _sort_pairs[(experts,)](chosen, order, spans, rows * top, 1024, **forward_options(logits))
    return weights, ExpertRoutes(chosen, order, spans)


def grouped_linear(
    x: Tensor,
    weight: ExpertWeight,
    routes: ExpertRoutes,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """Multiply each pair's input by its expert's weight and scale, and add the expert's bias."""
    experts, outputs, inputs = weight.shape
    out = x.new_empty((routes.chosen.numel(), inputs if transposed else outputs), dtype=weight.dtype)
    if not (transposed and isinstance(weight, Mxfp4Weight)):
        _multiply(x, weight, routes, bias, scales, out, transposed)
        return out
    # Only training comes here. Its many rows repay unpacking a few experts at a time into a scratch tensor.
    step = max(1, _SCRATCH_WEIGHTS // (outputs * inputs))
    for start in range(0, experts, step):
        part = slice(start, start + step)
        if routes.spans is None:
            part_routes = routes._replace(chosen=(routes.chosen - start) % experts)
        else:
            part_routes = routes._replace(spans=routes.spans[part])
        part_bias, part_scales = (None if tensor is None else tensor[part] for tensor in (bias, scales))
        _multiply(x, mxfp4.dequantize(weight[part]), part_routes, part_bias, part_scales, out, transposed)
    return out


def _multiply(
    x: Tensor,
    weight: ExpertWeight,
    routes: ExpertRoutes,
    bias: Tensor | None,
    scales: Tensor | None,
    out: Tensor,
    transposed: bool,
) -> None:
    """Fill the rows of `out` whose pairs go to one of the weight's experts."""
    experts = weight.shape[0]
    pairs, outputs = out.shape
    tile = tiles.expert_tile(len(routes.chosen), x, weight, transposed)
    max_tiles = pairs if routes.order is None else min(pairs, pairs // tile.rows + experts)
    grid = (max_tiles * cdiv(outputs, tile.columns),)
    x = x.contiguous()
    tensors = bias, scales, out, *routes
    sizes = outputs, x.shape[1], experts, next_power_of_two(experts), pairs // len(x)
    options = {"num_warps": tile.warps, "num_stages": tile.stages, **forward_options(x)}
    if isinstance(weight, Mxfp4Weight):
        exponents = mxfp4.exponent_words(weight)
        _grouped_linear_mxfp4[grid](x, weight.codes, exponents, *tensors, *sizes, *tile[:2], **options)
        return
    w, headers = (weight, None) if isinstance(weight, Tensor) else (weight.codes, scale_words(weight))
    if headers is None or transposed:
        strides = (w.mT if transposed else w).stride()
        _grouped_linear[grid](x, w, headers, *tensors, *strides, *sizes, *tile[:3], **options)
    else:
        _grouped_linear_mq4[grid](x, w, headers, *tensors, *sizes, *tile[:2], **options)


def combine(routed: Tensor, weights: Tensor, shared: Tensor, residual: Tensor) -> Tensor:
    """Add the weighted outputs of the shared and the routed experts, in order, to the residual."""
    rows, width = shared.shape
    out = shared.new_empty(shared.shape)
    _combine[(rows, cdiv(width, 1024))](
        routed, weights, shared, residual, out, width, shared.stride(0), residual.stride(0),
        weights.shape[1] - 1, 1024, **forward_options(shared),
    )  # fmt: skip
    return out
