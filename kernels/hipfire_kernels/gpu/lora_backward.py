"""The gradients of LoRA's second product, shrunk @ b.T, from one read of the output's gradient.

The gradient of `shrunk` is a sum over columns, and that of `b` a sum over rows. Each program takes one block
of both and leaves two partial sums. Those are then added in a fixed order, so there are no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu import tiles
from hipfire_kernels.gpu.common import cdiv, dot
from hipfire_kernels.gpu.linear import locate_tile
from hipfire_kernels.layout import PackedLora

_SUMMED_VALUES = 512  # by one program of `_add_partials`
_HIGHEST_RANK = 32  # above this, the partial sums take more bytes than a second read of the gradient


@triton.jit(do_not_specialize=["M"])
def _partial_gradients(
    grad, shrunk, b, dshrunk_partials, db_partials, M, N, end0, end1, end2, R, grad_row,
    RANK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Store one column tile's part of dshrunk, and one row block's part of db."""
    tile = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1).to(tl.int64)
    part, left, end = locate_tile(tl.program_id(0), end0, end1, end2, N, BN)
    n = left + tl.arange(0, BN)
    r = tl.arange(0, RANK)[None, :]
    b_tile = tl.load(b + n[:, None] * R + part * RANK + r, (n < end)[:, None], 0.0)
    db = tl.zeros((BN, RANK), tl.float32)
    first = tl.program_id(1) * BLOCK_ROWS
    for top in range(first, tl.minimum(first + BLOCK_ROWS, M), BM):
        m = (top + tl.arange(0, BM)[:, None]).to(tl.int64)
        grad_tile = tl.load(grad + m * grad_row + n[None, :], (m < M) & (n < end)[None, :], 0.0)
        shrunk_tile = tl.load(shrunk + m * R + part * RANK + r, m < M, 0.0)
        db = dot(grad_tile.T, shrunk_tile.to(b_tile.dtype), db)
        tl.store(dshrunk_partials + (tile * M + m) * RANK + r, dot(grad_tile, b_tile).to(b_tile.dtype), m < M)
    tl.store(db_partials + (block * N + n[:, None]) * RANK + r, db.to(b_tile.dtype), (n < end)[:, None])


@triton.jit
def _sum_range(partials, row, valid, rows, first, last, RANK: tl.constexpr):
    """Sum partials[first:last] [partials, rows, RANK] in order, at each `row`, which is a column vector."""
    total = tl.zeros((row.shape[0], RANK), tl.float32)
    for index in tl.range(first, last, num_stages=4):
        offsets = (tl.cast(index, tl.int64) * rows + row) * RANK + tl.arange(0, RANK)[None, :]
        total += tl.load(partials + offsets, valid, 0.0).to(tl.float32)
    return total.to(partials.dtype.element_ty)


@triton.jit(do_not_specialize=["M", "blocks"])
def _add_partials(
    dshrunk_partials, db_partials, dshrunk, db, M, N, end0, end1, end2, R, blocks,
    RANK: tl.constexpr, BN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Finish ROWS rows of one projection's columns: of dshrunk in the first programs, and then of db."""
    part = tl.program_id(1)
    first_tile = 0
    start = 0
    end = end0
    for before in tl.static_range(3):
        if before < part:
            first_tile += tl.cdiv(end - start, BN)
            start = end
            end = end1 if before == 0 else end2 if before == 1 else N
    r = part * RANK + tl.arange(0, RANK)[None, :]
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    if tl.program_id(0) < tl.cdiv(M, ROWS):
        last_tile = first_tile + tl.cdiv(end - start, BN)
        total = _sum_range(dshrunk_partials, row, row < M, M, first_tile, last_tile, RANK)
        tl.store(dshrunk + row * R + r, total, row < M)
    else:
        row -= tl.cdiv(M, ROWS) * ROWS
        total = _sum_range(db_partials, row, (row >= start) & (row < end), N, 0, blocks, RANK)
        tl.store(db + row * R + r, total, row < N)


def lora_backward(grad: Tensor, x: Tensor, lora: PackedLora, shrunk: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the gradients of x @ a.T and of b. The latter is zero outside b's diagonal blocks."""
    rows, outputs = grad.shape
    b = lora.b[0]
    width = b.shape[1]
    sizes = lora.sizes
    rank = width // len(sizes)
    grad = grad if grad.stride(1) == 1 else grad.contiguous()
    if shrunk is None:
        shrunk = (x @ lora.a[0].T).to(torch.float32)
    if rank > _HIGHEST_RANK:
        return _separate_products(grad, b, shrunk.to(b.dtype), sizes)
    tile = tiles.lora_backward_tile(grad)
    column_tiles = sum(cdiv(size, tile.columns) for size in sizes)
    blocks = cdiv(rows, tile.depth)
    shape = rows, outputs, sum(sizes[:1]), sum(sizes[:2]), sum(sizes[:3]), width
    partials = grad.new_empty(column_tiles, rows, rank), grad.new_empty(blocks, outputs, rank)
    _partial_gradients[(column_tiles, blocks)](
        grad, shrunk, b, *partials, *shape, grad.stride(0), rank, tile.depth, tile.rows, tile.columns,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
    dshrunk = grad.new_empty(rows, width)
    db = torch.empty_like(b)
    summed_rows = _SUMMED_VALUES // rank
    _add_partials[(cdiv(rows, summed_rows) + cdiv(outputs, summed_rows), len(sizes))](
        *partials, dshrunk, db, *shape, blocks, rank, tile.columns, summed_rows,
        num_warps=2, enable_fp_fusion=True,
    )  # fmt: skip
    return dshrunk, db


def _separate_products(
    grad: Tensor, b: Tensor, shrunk: Tensor, sizes: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Compute `lora_backward` with two of torch's products for each projection."""
    dshrunk, blocks = [], []
    for part, (own_grad, own_b) in enumerate(zip(grad.split(sizes, 1), b.split(sizes), strict=True)):
        dshrunk.append(own_grad @ own_b.chunk(len(sizes), 1)[part])
        blocks.append(own_grad.T @ shrunk.chunk(len(sizes), 1)[part])
    return torch.cat(dshrunk, 1), torch.block_diag(*blocks)
