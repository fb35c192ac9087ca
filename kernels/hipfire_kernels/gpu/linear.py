"""x @ weight.T with LoRA, bias and residual, in one launch.

Every output walks the inner axis in order into one float32 accumulator, and then adds its LoRA product to
the same accumulator, so its bits are the same for every tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, dot, power_of_two
from hipfire_kernels.gpu.tiles import Tile, linear_tile
from hipfire_kernels.layout import Lora

_FUSED_ROWS = 64  # up to here, a second launch for x @ a.T costs more than repeating it in every tile
_FUSED_RANK = 16
_SHRINK = Tile(64, 32, 64, 4, 4)


@triton.jit
def _product(x, w, a, K, FUSED: tl.constexpr, EVEN: tl.constexpr, BK: tl.constexpr):
    """x @ w.T and, if FUSED, x @ a.T, for columns of row pointers."""
    k = tl.arange(0, BK)
    x, w, a = x[:, None] + k[None, :], w[None, :] + k[:, None], a[None, :] + k[:, None]
    acc = tl.zeros((x.shape[0], w.shape[1]), tl.float32)
    low = tl.zeros((x.shape[0], a.shape[1]), tl.float32)
    for done in range(0, K, BK):
        xs = tl.load(x) if EVEN else tl.load(x, k[None, :] < K - done, 0.0)
        acc = dot(xs, tl.load(w) if EVEN else tl.load(w, k[:, None] < K - done, 0.0), acc)
        if FUSED:
            low = dot(xs, tl.load(a) if EVEN else tl.load(a, k[:, None] < K - done, 0.0), low)
        x, w, a = x + BK, w + BK, a + BK
    return acc, low


@triton.jit
def _locate(tile, end0, end1, end2, N, BN: tl.constexpr):
    """Tiles do not straddle stacked projections. Gives a tile's part, first column and that part's end."""
    tiles0 = tl.cdiv(end0, BN)
    tiles1 = tiles0 + tl.cdiv(end1 - end0, BN)
    tiles2 = tiles1 + tl.cdiv(end2 - end1, BN)
    in0, in1, in2 = tile < tiles0, tile < tiles1, tile < tiles2
    part = tl.where(in0, 0, tl.where(in1, 1, tl.where(in2, 2, 3)))
    before = tl.where(in0, 0, tl.where(in1, tiles0, tl.where(in2, tiles1, tiles2)))
    start = tl.where(in0, 0, tl.where(in1, end0, tl.where(in2, end1, end2)))
    return (
        part,
        start + (tile - before) * BN,
        tl.where(in0, end0, tl.where(in1, end1, tl.where(in2, end2, N))),
    )


@triton.jit(do_not_specialize=["M"])
def _linear(
    x, w, out, bias, residual, a, b, low, slots, M, N, K, end0, end1, end2, R, x_row, out_row, skip_row, low_row,
    RANK: tl.constexpr, EVEN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take eight row tiles of one column tile, so that both operands stay in L2.
    down = tl.cdiv(M, BM)
    band = 8 * (tl.num_programs(0) // down)
    top = tl.program_id(0) // band * 8
    height, inside = tl.minimum(down - top, 8), tl.program_id(0) % band
    part, first, end = _locate(inside // height, end0, end1, end2, N, BN)
    m, n = (top + inside % height) * BM + tl.arange(0, BM), first + tl.arange(0, BN)
    rows, columns = tl.minimum(m, M - 1).to(tl.int64), tl.minimum(n, end - 1).to(tl.int64)
    xs, ws = x + rows * x_row, w + columns * K

    if b is None:
        acc, _ = _product(xs, ws, ws, K, False, EVEN, BK)
    else:
        r = part * RANK + tl.arange(0, RANK)
        slot = tl.zeros((BM,), tl.int32) if slots is None else tl.load(slots + rows)
        last = tl.max(slot)
        bs = b + columns[None, :] * R + r[:, None]
        if low is None:
            last = tl.maximum(last, 0)
            acc, shrunk = _product(xs, ws, a + (last * R + r) * K, K, True, EVEN, BK)
            acc = dot(
                tl.where(slot[:, None] == last, shrunk, 0).to(x.dtype.element_ty),
                tl.load(bs + last * N * R),
                acc,
            )
            last -= 1
        else:
            acc, _ = _product(xs, ws, ws, K, False, EVEN, BK)
        for s in tl.range(tl.min(tl.where(slot < 0, last + 1, slot)), last + 1, num_stages=1):
            if low is None:
                own, _unused = _product(xs, a + (s * R + r) * K, ws, K, False, EVEN, BK)
            else:
                own = tl.load(low + rows[:, None] * low_row + s * R + r[None, :])
            acc = dot(
                tl.where(slot[:, None] == s, own, 0).to(x.dtype.element_ty), tl.load(bs + s * N * R), acc
            )

    inside_out = (m < M)[:, None] & (n < end)[None, :]
    if bias is not None:
        acc += tl.load(bias + columns).to(tl.float32)[None, :]
    if residual is not None:
        acc += tl.load(residual + rows[:, None] * skip_row + n[None, :], inside_out).to(tl.float32)
    tl.store(out + rows[:, None] * out_row + n[None, :], acc.to(out.dtype.element_ty), inside_out)


def lora_rank(rank: int) -> int:
    return max(16, power_of_two(rank))


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora: Lora | None, residual: Tensor | None
) -> Tensor:
    return _launch(x, weight, bias, lora, residual, x.dtype, linear_tile(x.shape[0], weight))


def logits(x: Tensor, weight: Tensor) -> Tensor:
    return _launch(x, weight, None, None, None, torch.float32, linear_tile(x.shape[0], weight))


def _launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora: Lora | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    tile: Tile,
) -> Tensor:
    (rows, inputs), outputs = x.shape, weight.shape[0]
    # Aligned rows, so that the kernels that read them compile alike for one row and for many.
    out = x.new_empty((rows, outputs + -outputs % 16), dtype=dtype)
    a = b = low = slots = None
    sizes, width = (outputs,), 0
    if lora is not None:
        a, b, sizes, slots = lora.a, lora.b, lora.sizes, lora.slots
        assert isinstance(a, Tensor)
        width = a.shape[1]
        if rows > _FUSED_ROWS or width > _FUSED_RANK * len(sizes):
            low = _launch(x, a.flatten(0, 1), None, None, None, x.dtype, _SHRINK)
    ends = sum(sizes[:1]), sum(sizes[:2]), sum(sizes[:3])
    grid = cdiv(rows, tile.rows) * sum(cdiv(size, tile.columns) for size in sizes)
    _linear[(grid,)](
        x, weight, out, bias, residual, a, b, low, slots, rows, outputs, inputs, *ends, width,
        x.stride(0), out.stride(0), 0 if residual is None else residual.stride(0), 0 if low is None else low.stride(0),
        width // len(sizes), inputs % tile.depth == 0, tile.rows, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip
    return out[:, :outputs] if outputs % 16 else out
