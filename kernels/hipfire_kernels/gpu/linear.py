"""x @ weight.T with LoRA, bias and residual.

Every output walks the inner axis in order into one float32 accumulator, and then adds its LoRA product to the
same accumulator, so its bits are the same for every tile size. LoRA's first product (the shrink, x @ a.T) is
always the ordered sum of a fixed number of pieces, which small batches compute in parallel.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hipfire_kernels.gpu import tiles
from hipfire_kernels.gpu.common import cdiv, dot, forward_options, next_power_of_two, wait_for_previous_kernel
from hipfire_kernels.gpu.packed import mq4_product, q8_product
from hipfire_kernels.gpu.unpack import dequantize, rotate, scale_words
from hipfire_kernels.layout import PackedLora
from hipfire_kernels.packed import QuantizedWeight

_SHRINK_PIECES = 8


class _Operands(NamedTuple):
    """What the main product reads, and how it is cut up."""

    x: Tensor  # rotated, for MQ4
    w: Tensor  # the weight, or a quantised weight's codes
    scales: Tensor | None  # of those codes
    tile: tiles.Tile
    split: int  # the number of split-K pieces
    slots: Tensor | None  # each row's adapter
    shrunk: Tensor | None  # [pieces, rows, LoRA's width] float32; x @ a.T is their sum


@triton.jit
def _tile_product(
    x,
    x_row,
    rows,
    w,
    w_row,
    columns,
    start,
    end,
    EVEN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Multiply the first `rows` of x by the first `columns` rows of w, over the inner range [start, end).

    EVEN says that the range is a multiple of BK, so that it needs no mask.
    """
    m = tl.arange(0, BM)[:, None]
    n = tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK)
    x_offsets = m * x_row + k[None, :]
    w_offsets = n * w_row + k[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for k_start in range(start, end, BK):
        xs = tl.load(
            x + k_start + x_offsets, m < rows if EVEN else (m < rows) & (k[None, :] < end - k_start), 0.0
        )
        ws = tl.load(
            w + k_start + w_offsets,
            n < columns if EVEN else (n < columns) & (k[:, None] < end - k_start),
            0.0,
        )
        acc = dot(xs, ws, acc)
    return acc


@triton.jit(do_not_specialize=["M"])
def _lora_shrink(
    x, a, slots, shrunk, M, K, R, piece, x_row,
    PIECES_EACH: tl.constexpr, EVEN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Store the sum of PIECES_EACH pieces of x @ a.T in `shrunk`, for the rows that use one adapter."""
    wait_for_previous_kernel()
    column_tiles = tl.cdiv(R, BN)
    top = tl.program_id(0) * BM
    slot = tl.program_id(1) // column_tiles
    left = tl.program_id(1) % column_tiles * BN
    m = top + tl.arange(0, BM)
    r = left + tl.arange(0, BN)
    uses_slot = tl.load(slots + m, m < M, -1) == slot
    if tl.max(uses_slot.to(tl.int32)) > 0:
        x = x + top.to(tl.int64) * x_row
        a = a + (slot * R + left) * K
        total = tl.zeros((BM, BN), tl.float32)
        for i in range(PIECES_EACH):
            start = (tl.program_id(2) * PIECES_EACH + i) * piece
            total += _tile_product(
                x, x_row, M - top, a, K, R - left, start, tl.minimum(start + piece, K), EVEN, BM, BN, BK
            )
        offsets = (tl.program_id(2) * M + m[:, None]) * R + r[None, :]
        tl.store(shrunk + offsets, total, uses_slot[:, None] & (r < R)[None, :])


@triton.jit
def locate_tile(tile, end0, end1, end2, N, BN: tl.constexpr):
    """Return a column tile's projection, the tile's first column, and the end of that projection.

    A weight stacks up to four projections, which end at end0, end1, end2 and N. No tile straddles two.
    """
    tiles0 = tl.cdiv(end0, BN)
    tiles1 = tiles0 + tl.cdiv(end1 - end0, BN)
    tiles2 = tiles1 + tl.cdiv(end2 - end1, BN)
    in0 = tile < tiles0
    in1 = tile < tiles1
    in2 = tile < tiles2
    part = tl.where(in0, 0, tl.where(in1, 1, tl.where(in2, 2, 3)))
    before = tl.where(in0, 0, tl.where(in1, tiles0, tl.where(in2, tiles1, tiles2)))
    start = tl.where(in0, 0, tl.where(in1, end0, tl.where(in2, end1, end2)))
    end = tl.where(in0, end0, tl.where(in1, end1, tl.where(in2, end2, N)))
    return part, start + (tile - before) * BN, end


@triton.jit
def _load_lora_b(b, adapter, n, r, N, R):
    b += tl.cast(adapter, tl.int64) * N * R  # many adapters of a vocabulary's size would overflow int32
    return tl.load(b + n[None, :] * R + r[:, None], (n < N)[None, :], 0.0)


@triton.jit
def _add_adapter(acc, hidden, b_tile, slot, adapter):
    """Add one adapter's update. Rows that use another adapter, or none, get exact zeros."""
    # The mask is all ones on this adapter's rows. With tl.where, Triton fails to compile for gfx1100.
    keep = tl.minimum(tl.abs(slot - adapter), 1)[:, None] - 1
    return dot(
        (hidden.to(tl.int32, bitcast=True) & keep).to(tl.float32, bitcast=True).to(b_tile.dtype), b_tile, acc
    )


@triton.jit
def _sum_pieces(shrunk, m, r, M, R, PIECES: tl.constexpr):
    hidden = tl.zeros((m.shape[0], r.shape[0]), tl.float32)
    for piece in tl.static_range(PIECES):
        hidden += tl.load(shrunk + (piece * M + m[:, None]) * R + r[None, :], (m < M)[:, None], 0.0)
    return hidden


@triton.jit
def _lora_expand(acc, hidden, b, b_tile, slot, first, last, n, r, N, R):
    """Add each row's LoRA update. `b_tile` is the factor of adapter `last`, if that has been prefetched."""
    if b_tile is not None:
        acc = _add_adapter(acc, hidden, b_tile, slot, last)
        last -= 1
    for adapter in tl.range(first, last + 1, num_stages=1):
        acc = _add_adapter(acc, hidden, _load_lora_b(b, adapter, n, r, N, R), slot, adapter)
    return acc


@triton.jit
def _dense_product(
    x, x_row, top, M, w, left, end, K, start, stop,
    EVEN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BULK: tl.constexpr,
):  # fmt: skip
    """Compute one tile for an unquantised weight. With BULK, x and w are tensor descriptors."""
    if BULK:
        acc = tl.zeros((BM, BN), tl.float32)
        for k_start in range(start, stop, BK):
            acc = dot(x.load([top, k_start]), w.load([left, k_start]).T, acc)
    else:
        xs = x + top.to(tl.int64) * x_row
        ws = w + left.to(tl.int64) * K
        acc = _tile_product(xs, x_row, M - top, ws, K, end - left, start, stop, EVEN, BM, BN, BK)
    return acc


@triton.jit(do_not_specialize=["M"])
def _linear(
    x, w, scales, out, bias, residual, shrunk, b, slots, M, N, K, end0, end1, end2, R, x_row, out_row,
    residual_row, RANK: tl.constexpr, PIECES: tl.constexpr, EVEN: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, BULK: tl.constexpr, SPLIT: tl.constexpr, TOGETHER: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the output.

    `scales` is None unless the weight is quantised. x is [M, K] and w is [N, K].
    R is LoRA's RANK times the number of stacked projections.
    """
    # With LoRA, x was complete before _lora_shrink let this kernel start. The wait then comes later, just
    # before `shrunk` is read.
    if shrunk is None:
        wait_for_previous_kernel()

    # Neighbouring programs take eight row tiles of one column tile, so that both operands stay in L2.
    row_tiles = tl.cdiv(M, BM)
    band = 8 * (tl.num_programs(0) // row_tiles)
    band_start = tl.program_id(0) // band * 8
    in_band = tl.program_id(0) % band
    height = tl.minimum(row_tiles - band_start, 8)
    part, left, end = locate_tile(in_band // height, end0, end1, end2, N, BN)
    top = (band_start + in_band % height) * BM
    m = top + tl.arange(0, BM)
    n = left + tl.arange(0, BN)
    rows = m[:, None].to(tl.int64)
    valid = (m < M)[:, None] & (n < end)[None, :]

    # A short tile is done in microseconds, so it prefetches the operands of its epilogue. That would hold up
    # the first TMA loads of a middling tile, which fetches them TOGETHER after its product. A tall tile has
    # no registers to spare for either.
    PREFETCH: tl.constexpr = BM <= 16
    if shrunk is not None:
        slot = tl.load(slots + m, m < M, -1)
        r = part * RANK + tl.arange(0, RANK)
        last = tl.maximum(tl.max(slot), 0)
        first = tl.min(tl.where(slot < 0, last + 1, slot))
        if PREFETCH:
            b_tile = _load_lora_b(b, last, n, r, N, R)
    if PREFETCH and residual is not None:
        residual_tile = tl.load(residual + rows * residual_row + n[None, :], valid)

    if scales is not None:
        x += top.to(tl.int64) * x_row
        if w.dtype.element_ty == tl.int8:
            acc = q8_product(x, x_row, M - top, w, scales, left, end, K, BM, BN, BK)
        else:
            acc = mq4_product(x, M - top, w, scales, left, end, K, SPLIT, BK > 256, BM, BN)
    elif SPLIT == 1:
        acc = _dense_product(x, x_row, top, M, w, left, end, K, 0, K, EVEN, BM, BN, BK, BULK)
    else:
        acc = tl.zeros((BM, BN), tl.float32)
        piece = K // 256 // SPLIT * 256
        for k_start in range(0, K, piece):
            acc += _dense_product(
                x, x_row, top, M, w, left, end, K, k_start, k_start + piece, EVEN, BM, BN, BK, BULK
            )

    if TOGETHER and residual is not None:
        residual_tile = tl.load(residual + rows * residual_row + n[None, :], valid)
    if shrunk is not None:
        wait_for_previous_kernel()
        hidden = _sum_pieces(shrunk, m, r, M, R, PIECES)
        if TOGETHER:
            b_tile = _load_lora_b(b, last, n, r, N, R)
        acc = _lora_expand(
            acc, hidden, b, b_tile if PREFETCH or TOGETHER else None, slot, first, last, n, r, N, R
        )
    if bias is not None:
        acc += tl.load(bias + n, n < end).to(tl.float32)[None, :]
    if residual is not None:
        if not (PREFETCH or TOGETHER):
            residual_tile = tl.load(residual + rows * residual_row + n[None, :], valid)
        acc += residual_tile.to(tl.float32)
    tl.store(out + rows * out_row + n[None, :], acc.to(out.dtype.element_ty), valid)


def lora_rank(rank: int) -> int:
    """Return the rank to which a LoRA is padded. tl.dot needs a power of two from 16 up."""
    return max(16, next_power_of_two(rank))


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None,
    lora: PackedLora | None,
    residual: Tensor | None,
) -> Tensor:
    """Compute x @ weight.T + each row's LoRA update + bias + residual."""
    return _launch_product(x, _prepare(x, weight, lora), bias, lora, residual, x.dtype)


def start_linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None,
    lora: PackedLora | None,
    residual: Tensor | None,
) -> tuple[Callable[[], Tensor], Tensor | None]:
    """Launch LoRA's shrink. Return the rest of `linear`, and x @ a.T in float32.

    An MQ4 weight leaves all for later: it is unpacked before the shrink, and the caller may skip the rest.
    """
    if lora is None or (isinstance(weight, QuantizedWeight) and weight.rotated):
        return partial(linear, x, weight, bias, lora, residual), None
    operands = _prepare(x, weight, lora)
    pieces = operands.shrunk
    assert pieces is not None
    # This sum may come before the main product: an ordinary launch waits until the shrink has ended.
    shrunk = pieces[0] if len(pieces) == 1 else pieces.sum(0)
    return partial(_launch_product, x, operands, bias, lora, residual, x.dtype), shrunk


def logits(x: Tensor, weight: Tensor | QuantizedWeight, lora: PackedLora | None = None) -> Tensor:
    """Compute x @ weight.T + each row's LoRA update, as float32."""
    return _launch_product(x, _prepare(x, weight, lora), None, lora, None, torch.float32)


@lru_cache(4)
def _zero_slots(rows: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, dtype=torch.int32, device=device)


def _launch_shrink(x: Tensor, a: Tensor, slots: Tensor) -> Tensor:
    rows = x.shape[0]
    adapters, width, inputs = a.shape
    tile, parallel = tiles.shrink_tile(rows, a)
    piece = 64 * cdiv(inputs, 64 * _SHRINK_PIECES)
    pieces = _SHRINK_PIECES if parallel else 1
    shrunk = x.new_empty((pieces, rows, width), dtype=torch.float32)
    _lora_shrink[(cdiv(rows, tile.rows), adapters * cdiv(width, tile.columns), pieces)](
        x, a, slots, shrunk, rows, inputs, width, piece, x.stride(0),
        _SHRINK_PIECES // pieces, inputs % tile.depth == piece % tile.depth == 0, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages, **forward_options(x),
    )  # fmt: skip
    return shrunk


def _prepare(x: Tensor, weight: Tensor | QuantizedWeight, lora: PackedLora | None) -> _Operands:
    """Launch the kernels that the main product reads from. The shrink is last, as `_linear` relies on."""
    if isinstance(weight, Tensor):
        product = x, weight, None, tiles.linear_tile(len(x), weight), 1
    else:
        tile, unpacked = tiles.packed_tile(len(x), weight)
        rotated = rotate(x, weight.awq) if weight.rotated else x  # MQ4's products have a dtype of their own
        w = dequantize(weight, rotated.dtype) if unpacked else weight.codes
        product = rotated, w, None if unpacked else scale_words(weight), tile, tiles.split_k_pieces(weight)
    if lora is None:
        return _Operands(*product, None, None)
    assert isinstance(lora.a, Tensor)
    slots = _zero_slots(len(x), x.device) if lora.slots is None else lora.slots
    return _Operands(*product, slots, _launch_shrink(x, lora.a, slots))


def _launch_product(
    x: Tensor,
    prepared: _Operands,
    bias: Tensor | None,
    lora: PackedLora | None,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    rows, inputs = x.shape
    x_operand, w, scales, tile, split, slots, shrunk = prepared
    outputs = w.shape[0]
    # Align the output's rows, so that the kernels that read them compile alike for one row and for many.
    out = x.new_empty((rows, outputs + -outputs % 16), dtype=dtype)
    b, sizes = (None, (outputs,)) if lora is None else (lora.b, lora.sizes)
    pieces, _, width = (0, 0, 0) if shrunk is None else shrunk.shape
    operands = x_operand, w
    bulk = tile.bulk and inputs % 8 == x_operand.stride(0) % 8 == 0  # TMA needs rows aligned to 16 bytes
    if bulk:
        operands = [
            TensorDescriptor.from_tensor(t, [n, tile.depth]) for t, n in zip(operands, tile, strict=False)
        ]
    rank = width // len(sizes)
    together = bulk and tile.rows <= 64 and tile.columns <= 128 and rank <= 16
    # Without `maxnreg`, ptxas saves registers by spacing the epilogue's loads out again.
    options = forward_options(x) | ({"maxnreg": 255} if together else {})
    _linear[(cdiv(rows, tile.rows) * sum(cdiv(size, tile.columns) for size in sizes),)](
        *operands, scales, out, bias, residual, shrunk, b, slots, rows, outputs, inputs,
        sum(sizes[:1]), sum(sizes[:2]), sum(sizes[:3]), width,
        x_operand.stride(0), out.stride(0), 0 if residual is None else residual.stride(0),
        rank, pieces, inputs % tile.depth == 0, *tile[:3], bulk, split, together,
        num_warps=tile.warps, num_stages=tile.stages, **options,
    )  # fmt: skip
    return out[:, :outputs] if outputs % 16 else out
